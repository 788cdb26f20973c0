// What every file format offers to load and takes to save.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "core/layout.h"
#include "ops/view.h"

namespace tensord::formats {

using Metadata = std::map<std::string, std::string>;

struct StoredTensor {
  std::string key;
  Layout layout;                         // Row-major, however the file has it.
  std::optional<std::size_t> tied_to{};  // An earlier tensor, not itself tied, that this one is.
};

// An entry of a sound file that tensord cannot keep.
struct Refusal {
  std::string key;
  std::string cause;  // Such as "it holds Python objects".
};

// Told how many more elements have been read.
using Progress = std::function<void(std::int64_t)>;

// An open file whose index has been read and checked.
class Source {
 public:
  Source() = default;
  Source(const Source&) = delete;
  Source& operator=(const Source&) = delete;
  virtual ~Source() = default;

  // `into` has the tensor's shape, any dtype, and any strides that repeat no element. On an
  // accelerator, the last of it may still be on its way on return. Tensors may be read in any
  // order, and more than once.
  virtual void read(std::size_t index, const ops::View& into, const Progress& progress) = 0;

  std::vector<StoredTensor> tensors;
  Metadata metadata;
  std::vector<Refusal> refused;       // The load fails, unless it is told to skip them.
  std::vector<std::string> warnings;  // A sentence for each entry that is no part of the data.
};

struct NamedView {
  std::string key;
  ops::View view;
  std::optional<std::size_t> tied_to{};  // As in StoredTensor.
};

}  // namespace tensord::formats
