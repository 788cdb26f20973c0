// The calls into libhdf5 are in a module that is loaded on first use, since libhdf5 brings some
// thirty libraries with it. The module has no lock: its caller makes one call at a time.
#pragma once

#include <memory>
#include <span>

#include "formats/arrays.h"
#include "formats/skip.h"
#include "formats/source.h"

namespace tensord::formats::hdf5 {

// A file that is open for reading.
class Reader {
 public:
  struct Access {
    Shape chunk_shape;    // Of the least box that is worth reading. Empty if any will do.
    bool reads_in_place;  // Whether read() may be given the whole tensor.
  };

  virtual ~Reader() = default;

  virtual Access access(std::size_t index) const = 0;

  // Reads the box of that shape at `start`, in the tensor's dtype. `into` is row-major, and has the
  // shape of the whole tensor if `into_whole`, and else that of the box.
  virtual void read(std::size_t index, Dims start, Dims shape, void* into, bool into_whole) = 0;

  // As in Source.
  std::vector<StoredTensor> tensors;
  Metadata metadata;
  std::vector<Refusal> refused;

  Metadata arrays;  // As in note_arrays().
  std::uint64_t user_block_bytes = 0;
};

// What a file is to hold.
struct FileContents {
  // Those that are the bytes of an array of strings are row-major in host memory.
  std::vector<NamedView> tensors;
  std::map<std::size_t, Array> arrays;  // As in FoundArrays.
  Metadata metadata;
  // Notes that are needless if every `tied_to` becomes a link and every array has a type in HDF5.
  Metadata spare_notes;
  std::size_t user_block_bytes = 0;  // To leave free at the start.
};

// Where each tensor's elements belong in a file. Nothing for one that has no room of its own.
using Offsets = std::vector<std::optional<std::uint64_t>>;

struct Module {
  std::unique_ptr<Reader> (*open)(const std::string& path, const Skip& skip);

  // Writes all of a file but the elements.
  Offsets (*lay_out)(const std::string& path, FileContents contents);
};

// The name of the module's one symbol, which is a Module.
inline constexpr const char* kModuleSymbol = "tensord_hdf5_module";

}  // namespace tensord::formats::hdf5
