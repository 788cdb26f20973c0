// The checksum of an export or a message's header: 64-bit XXH3.
#pragma once

#include <cstdint>
#include <memory>
#include <string_view>

struct XXH3_state_s;

namespace tensord::proto {

class Checksum {
 public:
  Checksum();
  static std::uint64_t of(std::string_view bytes) noexcept;

  void add(std::string_view bytes) noexcept;
  std::uint64_t value() const noexcept;

 private:
  std::shared_ptr<XXH3_state_s> state_;
};

}  // namespace tensord::proto
