// Copies of views, wherever their memory is.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "ops/accelerator.h"
#include "ops/ops.h"

namespace tensord::ops {

// Contiguous and uninitialised, in memory of its own: the accelerator's, or else the host's.
class Scratch {
 public:
  Scratch(Dims shape, DType dtype, const Accelerator* accelerator);

  View view() const { return view_of(bytes_.get(), layout_, accelerator_); }
  const std::shared_ptr<std::byte>& memory() const noexcept { return bytes_; }

 private:
  Layout layout_;
  const Accelerator* accelerator_;
  std::shared_ptr<std::byte> bytes_;
};

class PrivateCopy : public Scratch {
 public:
  PrivateCopy(const View& source, DType dtype, const Accelerator* accelerator = nullptr);
};

// A view's elements in host memory, row-major: its own if they are so already, else a copy.
class HostBytes {
 public:
  explicit HostBytes(const View& view);

  std::span<std::byte> get() const noexcept { return bytes_; }

 private:
  std::optional<PrivateCopy> copy_;
  std::span<std::byte> bytes_;
};

// For a view of one element.
Scalar read_scalar(const View& view);

// Cuts a view into boxes that follow each other in row-major order, and that have at most
// `most_bytes` at that many bytes an element. `visit` gets each with the index of its first
// element.
void for_each_chunk(const View& view, std::size_t element_bytes,
                    const std::function<void(const View&, Dims)>& visit,
                    std::size_t most_bytes = Accelerator::kLargestTransfer);

// Has `produce` write a chunk's elements through a view of host memory: the chunk itself, or a
// staging buffer, which may still be on its way on return.
void write_from_host(const View& chunk, const std::function<void(const View&)>& produce);

// From host memory to the accelerator's, or else the host's. It has finished on return.
void copy_bytes(std::byte* to, const Accelerator* accelerator, std::span<const std::byte> from);

// Of its elements, without any gaps between them.
std::size_t bytes_in(const View& view);

// copy() past the cache, if it is a plain one in host memory, of at least that many bytes.
bool try_bulk_copy(const Destination& out, const View& source, std::uint64_t least_bytes);

// For a whole shared mapping that is about to be filled. Where it has no huge pages, a fault for
// each page would take several times as long as the filling.
void prepare_to_fill(std::span<std::byte> mapping);

// Many copies into new memory, which no queued work uses. Threads share them all at once, since
// most of a model's tensors are too small to be shared one by one.
class CopyBatch {
 public:
  // As copy() between views of one shape, of which `out` is dense. It may be put off until run().
  void add(const View& out, const View& source);

  // On return it has finished with the sources, though an accelerator may still be writing.
  void run() const;

 private:
  struct Piece {
    std::byte* to;
    std::span<const std::byte> from;
  };

  std::vector<Piece> pieces_;
  std::uint64_t bytes_ = 0;
};

// copy() between views of one shape, where `to` may repeat elements. It gets one of their values.
void copy_over_repeats(View to, View from);

// copy() between views of one shape, with elements, that are not on the same device. On an
// accelerator, `out` is contiguous.
void transfer(const Destination& out, const View& source);

}  // namespace tensord::ops
