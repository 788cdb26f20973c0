// The calls into libhdf5 are in a module that is loaded on first use, since libhdf5 brings some
// thirty libraries with it. The module has no lock: its caller makes one call at a time.
#pragma once

#include <memory>
#include <span>

#include "formats/source.h"

namespace tensord::formats::hdf5 {

// A file that is open for reading.
class Reader {
 public:
  virtual ~Reader() = default;

  // The shape of the chunks that a tensor is stored in. Empty if it is stored in one piece.
  virtual const Shape& chunk_shape(std::size_t index) const = 0;

  // Reads the box of that shape at `start`, in the tensor's dtype. `into` is row-major, and has the
  // shape of the whole tensor if `into_whole`, and else that of the box.
  virtual void read(std::size_t index, Dims start, Dims shape, void* into, bool into_whole) = 0;

  std::vector<StoredTensor> tensors;
  Metadata metadata;
  std::vector<std::string> skipped;  // As in Source.
};

struct Module {
  std::unique_ptr<Reader> (*open)(const std::string& path);

  // Writes all of a file but the elements. Returns the offset at which each tensor's belong, which
  // means nothing for one that is tied or empty.
  std::vector<std::uint64_t> (*lay_out)(const std::string& path, std::span<const NamedView> tensors,
                                        const Metadata& metadata);
};

// The name of the module's one symbol, which is a Module.
inline constexpr const char* kModuleSymbol = "tensord_hdf5_module";

}  // namespace tensord::formats::hdf5
