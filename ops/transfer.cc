#include "ops/transfer.h"

#include <algorithm>
#include <new>

#include "core/cast.h"
#include "core/fail.h"
#include "ops/loop/bulk_copy.h"
#include "ops/loop/thread_pool.h"
#include "os/prefault.h"

namespace tensord::ops {
namespace {

Layout contiguous_like(Dims shape, DType dtype) {
  return contiguous_layout({shape.begin(), shape.end()}, dtype);
}

std::shared_ptr<std::byte> host_scratch(std::uint64_t bytes) {
  auto* const data = static_cast<std::byte*>(::operator new(bytes, std::nothrow));
  if (data == nullptr) {
    fail(ErrorCode::kOutOfMemory, "cannot allocate ", format_bytes(bytes),
         " for a copy of an operand");
  }
  return {data, [](std::byte* unused) { ::operator delete(unused); }};
}

// Whether it is one of a run of bytes in host memory, to another.
bool is_plain_copy(const View& to, const View& from) {
  return to.accelerator == nullptr && from.accelerator == nullptr && to.dtype == from.dtype &&
         std::ranges::equal(to.shape, from.shape) && is_contiguous(to.shape, to.strides) &&
         is_contiguous(from.shape, from.strides) && !may_overlap(to, from);
}

// The part of `view` that has that shape and begins at `start`.
View box_of(View view, Dims start, Dims shape) {
  for (std::size_t d = 0; d < start.size(); ++d)
    view.data += start[d] * view.strides[d] * static_cast<std::int64_t>(element_size(view.dtype));
  view.shape = shape;
  return view;
}

// Halves the outermost dimension that can be.
void split(const View& whole, std::int64_t most, Shape& start, Shape& shape,
           const std::function<void(const View&, Dims)>& visit) {
  if (numel(shape) <= most) return visit(box_of(whole, start, shape), start);
  std::size_t d = 0;
  while (shape[d] == 1) ++d;
  const std::int64_t size = shape[d];
  shape[d] = size / 2;
  split(whole, most, start, shape, visit);
  start[d] += size / 2;
  shape[d] = size - size / 2;
  split(whole, most, start, shape, visit);
  start[d] -= size / 2;
  shape[d] = size;
}

void upload(const View& out, const View& source) {
  for_each_chunk(out, element_size(out.dtype), [&](const View& chunk, Dims start) {
    write_from_host(
        chunk, [&](const View& staged) { copy({staged}, box_of(source, start, chunk.shape)); });
  });
}

void download(const View& out, const View& source) {
  for_each_chunk(source, element_size(source.dtype), [&](const View& chunk, Dims start) {
    std::optional<PrivateCopy> gathered;
    const View dense = is_contiguous(chunk.shape, chunk.strides)
                           ? chunk
                           : gathered.emplace(chunk, chunk.dtype, chunk.accelerator).view();
    const Layout layout = contiguous_like(chunk.shape, chunk.dtype);
    source.accelerator->download({dense.data, nbytes(layout)}, [&](std::byte* staged) {
      copy({box_of(out, start, chunk.shape)}, view_of(staged, layout));
    });
  });
}

}  // namespace

Scratch::Scratch(Dims shape, DType dtype, const Accelerator* accelerator)
    : layout_(contiguous_like(shape, dtype)),
      accelerator_(accelerator),
      bytes_(accelerator != nullptr ? accelerator->scratch(nbytes(layout_))
                                    : host_scratch(nbytes(layout_))) {}

PrivateCopy::PrivateCopy(const View& source, DType dtype, const Accelerator* accelerator)
    : Scratch(source.shape, dtype, accelerator) {
  if (numel(source.shape) > 0) copy({view()}, source);
}

HostBytes::HostBytes(const View& view) {
  const bool will_do = view.accelerator == nullptr && is_contiguous(view.shape, view.strides);
  bytes_ = {will_do ? view.data : copy_.emplace(view, view.dtype).view().data, bytes_in(view)};
}

std::size_t bytes_in(const View& view) {
  return static_cast<std::size_t>(numel(view.shape)) * element_size(view.dtype);
}

Scalar read_scalar(const View& view) {
  return load_scalar(HostBytes(view).get().data(), view.dtype);
}

void for_each_chunk(const View& view, std::size_t element_bytes,
                    const std::function<void(const View&, Dims)>& visit, std::size_t most_bytes) {
  Shape start(view.shape.size());
  Shape shape(view.shape.begin(), view.shape.end());
  const auto most = static_cast<std::int64_t>(most_bytes / element_bytes);
  if (numel(shape) > 0) split(view, most, start, shape, visit);
}

void write_from_host(const View& chunk, const std::function<void(const View&)>& produce) {
  if (chunk.accelerator == nullptr) return produce(chunk);
  if (!is_contiguous(chunk.shape, chunk.strides)) {
    const Scratch dense(chunk.shape, chunk.dtype, chunk.accelerator);
    write_from_host(dense.view(), produce);
    return copy({chunk}, dense.view());
  }
  const Layout layout = contiguous_like(chunk.shape, chunk.dtype);
  chunk.accelerator->upload({chunk.data, nbytes(layout)},
                            [&](std::byte* staged) { produce(view_of(staged, layout)); });
}

void copy_bytes(std::byte* to, const Accelerator* accelerator, std::span<const std::byte> from) {
  if (accelerator == nullptr) return bulk_copy(to, from);
  const Layout layout = contiguous_layout({std::ssize(from)}, DType::kUInt8);
  copy({view_of(to, layout, accelerator)}, view_of(const_cast<std::byte*>(from.data()), layout));
}

bool try_bulk_copy(const Destination& out, const View& source, std::uint64_t least_bytes) {
  if (bytes_in(out.view) < least_bytes || !is_plain_copy(out.view, source)) return false;
  if (out.before_writing) out.before_writing();
  bulk_copy(out.view.data, {source.data, bytes_in(source)});
  return true;
}

void prepare_to_fill(std::span<std::byte> mapping) {
  static constexpr std::size_t kStep = 16 << 20;
  if (mapping.size() < 64 << 10) return;
  parallel_for(static_cast<std::int64_t>((mapping.size() + kStep - 1) / kStep), num_threads(),
               [mapping](Tasks& tasks) {
                 while (const std::optional<std::int64_t> task = tasks.next()) {
                   const std::span rest = mapping.subspan(static_cast<std::size_t>(*task) * kStep);
                   prefault_pages(rest.first(std::min(kStep, rest.size())));
                 }
               });
}

void CopyBatch::add(const View& out, const View& source) {
  const std::uint64_t bytes = bytes_in(out);
  if (bytes == 0 || !is_plain_copy(out, source)) {
    if (out.accelerator != nullptr && source.accelerator != out.accelerator)
      return upload(out, source);
    return copy({out}, source);
  }
  for (std::uint64_t done = 0; done < bytes; done += kBulkShareBytes)
    pieces_.push_back(
        {out.data + done, {source.data + done, std::min(kBulkShareBytes, bytes - done)}});
  bytes_ += bytes;
}

void CopyBatch::run() const {
  parallel_for(std::ssize(pieces_), bytes_ > kBulkShareBytes ? num_threads() : 1,
               [this](Tasks& tasks) {
                 while (const std::optional<std::int64_t> task = tasks.next()) {
                   const Piece& piece = pieces_[static_cast<std::size_t>(*task)];
                   bulk_copy(piece.to, piece.from);
                 }
               });
}

void copy_over_repeats(View to, View from) {
  Shape shape(to.shape.begin(), to.shape.end());
  for (std::size_t d = 0; d < shape.size(); ++d) {
    if (to.strides[d] == 0) shape[d] = 1;
  }
  to.shape = from.shape = shape;
  if (!repeats_elements(to)) return copy({to}, from);
  const auto shortest = std::ranges::min_element(
      shape, {}, [](std::int64_t size) { return size == 1 ? INT64_MAX : size; });
  const auto d = shortest - shape.begin();
  const auto width = static_cast<std::int64_t>(element_size(to.dtype));
  for (std::int64_t left = std::exchange(*shortest, 1); left > 0; --left) {
    copy_over_repeats(to, from);
    to.data += to.strides[d] * width;
    from.data += from.strides[d] * width;
  }
}

void transfer(const Destination& out, const View& source) {
  const Accelerator* const target = out.view.accelerator;
  for (const Accelerator* side : {target, source.accelerator}) {
    if (side != nullptr) side->begin();
  }
  if (out.before_writing) out.before_writing();
  if (target == nullptr) return download(out.view, source);
  upload(out.view, source);
  target->finish();
}

}  // namespace tensord::ops
