// References whose sender knows how they travel. This is exported for the Python package, and is no
// part of the public interface.
#pragma once

#include <tensord/store.h>

namespace tensord::internal {

// What the daemon can tell by that nobody will claim a reference.
struct Route {
  Timeout lifetime = kForever;
  std::uint64_t carrier = 0;  // Random, and the same for all that go through one queue.
  bool ends_with_sender = false;
};

TENSORD_API std::string make_reference(const Tensor& tensor, const Route& route);
TENSORD_API std::string make_reference(const Bundle& bundle, const Route& route);
TENSORD_API std::string make_reference(const Table& table, const Route& route);

// For a queue that nobody can read any longer.
TENSORD_API void drop_references(const Store& store, std::uint64_t carrier);

}  // namespace tensord::internal
