#include <tensord/device.h>

#include <charconv>

#include "core/fail.h"

namespace tensord {

Device::Device(std::string_view name) : is_cuda_(name != "cpu") {
  if (name == "cpu" || name == "cuda") return;
  constexpr std::string_view kPrefix = "cuda:";
  if (name.starts_with(kPrefix)) {
    const auto [end, error] = std::from_chars(name.begin() + kPrefix.size(), name.end(), index_);
    if (error == std::errc() && end == name.end() && index_ >= 0) return;
  }
  fail_invalid("unknown device ", quote(name), "; use cpu, cuda or cuda:N");
}

std::string to_string(const Device& device) {
  return device.is_cuda() ? str_cat("cuda:", device.index()) : "cpu";
}

}  // namespace tensord
