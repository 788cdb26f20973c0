#include "formats/files.h"

#include "core/fail.h"
#include "formats/hdf5/hdf5.h"
#include "formats/numpy/numpy.h"
#include "formats/safetensors.h"

namespace tensord::formats {
namespace {

[[noreturn]] void fail_pytorch() {
  fail(ErrorCode::kUnsupported,
       "PyTorch's checkpoints are pickles, which only tensorctl and the Python package handle");
}

}  // namespace

std::unique_ptr<Source> open_source(const Located& located) {
  switch (located.format) {
    case Format::kSafetensors: return open_safetensors(located.files);
    case Format::kNpy: return open_npy(located.files.at(0).path);
    case Format::kNpz: return open_npz(located.files.at(0).path);
    case Format::kHdf5: return open_hdf5(located.files.at(0).path);
    case Format::kPyTorch: break;
  }
  fail_pytorch();
}

std::unique_ptr<AtomicFile> write_file(const std::string& path, Format format,
                                       std::span<const NamedView> tensors,
                                       const Metadata& metadata) {
  if (format == Format::kPyTorch) fail_pytorch();
  const bool by_path = format == Format::kHdf5;
  auto file = std::make_unique<AtomicFile>(
      path, by_path ? AtomicFile::Written::kByPath : AtomicFile::Written::kByDescriptor);
  if (format == Format::kSafetensors) write_safetensors(file->fd(), tensors, metadata);
  if (format == Format::kNpy) write_npy(file->fd(), tensors.front().view);
  if (format == Format::kNpz) write_npz(file->fd(), tensors, metadata);
  if (format == Format::kHdf5) write_hdf5(*file, tensors, metadata);
  return file;
}

}  // namespace tensord::formats
