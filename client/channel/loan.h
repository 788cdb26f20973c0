// What a view of a slot shows.
#pragma once

#include "client/channel/window.h"

namespace tensord::internal {

struct Loan {
  std::size_t field = 0;
  std::shared_ptr<std::byte> memory;
  Window* window = nullptr;  // Null for a copy. Otherwise `memory` owns it.
  Tensor tensor{};           // Undefined until it is asked for.
};

// For Tensor::map_copy_on_write(): the bytes of a loan again, where a write reaches nobody else.
std::shared_ptr<void> private_view_of_message(std::span<const std::byte> bytes);

}  // namespace tensord::internal
