#pragma once

#include <tensord/export.h>

#include <string>
#include <string_view>

namespace tensord {

// Where a tensor's bytes are: "cpu", "cuda" or "cuda:N".
class TENSORD_API Device {
 public:
  Device() = default;  // The CPU.
  // NOLINTBEGIN(google-explicit-constructor): a device is usually written as its name
  Device(std::string_view name);
  Device(const char* name) : Device(std::string_view(name)) {}
  Device(const std::string& name) : Device(std::string_view(name)) {}
  // NOLINTEND(google-explicit-constructor)

  bool is_cuda() const noexcept { return is_cuda_; }
  int index() const noexcept { return index_; }

  friend bool operator==(const Device&, const Device&) = default;

 private:
  bool is_cuda_ = false;
  int index_ = 0;
};

TENSORD_API std::string to_string(const Device& device);

}  // namespace tensord
