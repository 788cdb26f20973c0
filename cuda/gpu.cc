// The back end of a build with the CUDA Toolkit.
#include "cuda/gpu.h"

#include <algorithm>
#include <cstring>

#include "core/fail.h"
#include "cuda/launcher.h"
#include "cuda/memory.h"
#include "cuda/staging.h"

namespace tensord::cuda {
namespace {

constexpr std::string_view kCannotInspect = "cannot inspect the GPU";

std::string format_uuid(const CUuuid& uuid) {
  std::array<std::uint64_t, 2> halves{};
  for (std::size_t i = 0; i < sizeof uuid.bytes; ++i)
    halves[i / 8] = halves[i / 8] << 8 | static_cast<std::uint8_t>(uuid.bytes[i]);
  std::string digits = format_hex(halves[0]) + format_hex(halves[1]);
  for (const std::size_t dash : {20, 16, 12, 8}) digits.insert(dash, "-");
  return "GPU-" + digits;
}

Properties inspect(int ordinal, CUdevice device) {
  const Driver& cuda = driver();
  CUuuid uuid{};
  std::array<char, 256> name{};
  std::size_t bytes = 0;
  check(cuda.device_uuid(&uuid, device), kCannotInspect);
  check(cuda.device_name(name.data(), name.size() - 1, device), kCannotInspect);
  check(cuda.device_bytes(&bytes, device), kCannotInspect);
  const auto has = [&](int attribute) {
    int value = 0;  // A driver that does not know the attribute leaves it so.
    cuda.device_attribute(&value, static_cast<CUdevice_attribute>(attribute), device);
    return value != 0;
  };
  constexpr int kMpsEnabled = 133;  // Toolkits before 12.3 have no name for it.
  return {str_cat("cuda:", ordinal),
          format_uuid(uuid),
          name.data(),
          bytes,
          has(CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED) &&
              has(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED),
          has(kMpsEnabled)};
}

class DriverGpu final : public Gpu {
 public:
  DriverGpu(int ordinal, CUdevice device)
      : context_(device), properties_(inspect(ordinal, device)) {}

  const Properties& properties() const noexcept override { return properties_; }
  void check_usable() const override { driver(); }

  void begin() const override {
    const Current cuda(context_);
    const std::optional<CUstream> stream = cuda.own(named_stream());
    // Frameworks' streams are not ordered with the default one. During a capture, this fails.
    if (!stream) return cuda.wait_for(std::nullopt);
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    check(cuda->is_capturing(*stream, &status), "cannot use the named stream");
    if (status != CU_STREAM_CAPTURE_STATUS_NONE) check(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "");
  }

  void finish() const override {
    const Current cuda(context_);
    cuda.wait_for(cuda.stream());
  }

  void wait_for(NamedStream stream) const override {
    const Current cuda(context_);
    cuda.wait_for(cuda.own(stream));
  }

  std::shared_ptr<std::byte> scratch(std::uint64_t bytes) const override {
    const Current cuda(context_);
    CUstream stream = cuda.stream();
    CUdeviceptr address = 0;
    check(cuda->allocate_on_stream(&address, std::max<std::uint64_t>(bytes, 1), stream),
          "cannot allocate " + format_bytes(bytes) + " on the GPU for a copy of an operand");
    return {from_device(address), [this, stream](std::byte* data) {
              clean_up(context_, [&](const Current& later) {
                later->free_on_stream(to_device(data), stream);
              });
            }};
  }

  void upload(std::span<std::byte> to,
              const std::function<void(std::byte*)>& produce) const override {
    staging_.upload(Current(context_), to, produce);
  }

  void download(std::span<const std::byte> from,
                const std::function<void(std::byte*)>& consume) const override {
    staging_.download(Current(context_), from, consume);
  }

  void run(const ops::Elementwise& work, std::span<const ops::SliceOffsets> slices,
           const std::function<void()>& before_writing) const override {
    launcher_.run(Current(context_), work, slices, before_writing);
  }

  std::uint64_t padded(std::uint64_t bytes, CudaSharing sharing) const override {
    return padded_size(context_, bytes, sharing);
  }

  std::unique_ptr<Memory> allocate(GpuBuffer buffer) const override {
    return allocate_memory(context_, std::move(buffer));
  }

  std::unique_ptr<Memory> import(GpuBuffer buffer, Fd descriptor, bool reexport) const override {
    return import_memory(context_, std::move(buffer), std::move(descriptor), reexport);
  }

  void fill(std::span<std::byte> range, std::span<const std::byte> pattern) const override {
    constexpr std::string_view kFailure = "cannot fill the GPU's memory";
    if (range.empty()) return;
    const Current cuda(context_);
    CUstream stream = cuda.stream();
    const CUdeviceptr start = to_device(range.data());
    if (std::equal(pattern.begin() + 1, pattern.end(), pattern.begin())) {
      check(cuda->set_bytes(start, static_cast<unsigned char>(pattern[0]), range.size(), stream),
            kFailure);
    } else {
      // What has been filled is copied after itself.
      check(cuda->upload(start, pattern.data(), pattern.size(), stream), kFailure);
      for (std::size_t done = pattern.size(); done < range.size(); done *= 2)
        check(cuda->copy(start + done, start, std::min(done, range.size() - done), stream),
              kFailure);
    }
    cuda.wait_for(stream);
  }

 private:
  Context context_;
  Properties properties_;
  mutable Staging staging_;
  mutable Launcher launcher_;
};

std::vector<const Gpu*> enumerate() {
  int count = 0;
  check(driver().device_count(&count), kCannotInspect);
  if (count == 0) check(CUDA_ERROR_NO_DEVICE, "CUDA is unavailable");
  std::vector<const Gpu*> gpus;
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    CUdevice device = 0;
    check(driver().device(&device, ordinal), kCannotInspect);
    gpus.push_back(new DriverGpu(ordinal, device));
  }
  return gpus;
}

}  // namespace

const std::vector<const Gpu*>& visible_gpus() {
  driver();
  static const auto& gpus = *new std::vector(enumerate());
  return gpus;
}

const Gpu& gpu_holding(const void* address) {
  const std::vector<const Gpu*>& gpus = visible_gpus();
  int ordinal = -1;
  const CUresult result =
      driver().pointer_attribute(&ordinal, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, to_device(address));
  if (result != CUDA_ERROR_INVALID_VALUE) check(result, "cannot inspect the array's address");
  if (ordinal < 0 || ordinal >= std::ssize(gpus))
    fail_invalid("the array's address is not in a GPU's memory");
  return *gpus[static_cast<std::size_t>(ordinal)];
}

}  // namespace tensord::cuda
