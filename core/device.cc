// The names of devices, and of the ways to share their memory.
#include <tensord/cuda.h>
#include <tensord/device.h>

#include "core/fail.h"
#include "core/parse_number.h"

namespace tensord {

Device::Device(std::string_view name) : is_cuda_(name != "cpu") {
  if (name == "cpu" || name == "cuda") return;
  constexpr std::string_view kPrefix = "cuda:";
  index_ =
      name.starts_with(kPrefix) ? parse_number<int>(name.substr(kPrefix.size())).value_or(-1) : -1;
  if (index_ < 0) fail_invalid("unknown device ", quote(name), "; use cpu, cuda or cuda:N");
}

std::string to_string(const Device& device) {
  return device.is_cuda() ? str_cat("cuda:", device.index()) : "cpu";
}

CudaSharing parse_cuda_sharing(std::string_view name) {
  if (name == "vmm") return CudaSharing::kVmm;
  if (name == "ipc") return CudaSharing::kIpc;
  fail_invalid("unknown way of sharing ", quote(name), "; use vmm or ipc");
}

}  // namespace tensord
