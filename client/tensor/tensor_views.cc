// Views of a tensor.
#include "client/tensor/tensor_impl.h"
#include "core/views.h"

namespace tensord {

using internal::impl_of;
using internal::operation;
using internal::TensorImpl;

namespace {

// A view with the layout that `change` makes of the tensor's.
template <typename Change>
Tensor derive(const Tensor& tensor, std::string_view verb, const Change& change) {
  const TensorImpl& impl = impl_of(tensor);
  return operation(verb, impl, [&] {
    Layout layout = change(impl.layout);
    check_layout(layout, impl.storage.byte_size);
    return internal::Access::tensor({impl.store, impl.lock, impl.storage, std::move(layout)},
                                    internal::Access::within(tensor));
  });
}

// An empty or expanded tensor could be cut into more parts than memory holds handles.
std::size_t checked_parts(std::int64_t count) {
  constexpr std::int64_t kMostParts = 100'000'000;
  if (count > kMostParts)
    fail_invalid("split: that makes ", count, " parts; the limit is ", kMostParts);
  return static_cast<std::size_t>(count);
}

}  // namespace

const Tensor Tensor::select(std::int64_t dim, std::int64_t index) const& {
  return derive(*this, "select",
                [&](const Layout& layout) { return views::select(layout, dim, index); });
}

const Tensor Tensor::narrow(std::int64_t dim, std::int64_t start, std::int64_t length) const& {
  return derive(*this, "narrow",
                [&](const Layout& layout) { return views::narrow(layout, dim, start, length); });
}

const Tensor Tensor::slice(std::int64_t dim, std::int64_t start, std::int64_t stop,
                           std::int64_t step) const& {
  return derive(*this, "slice",
                [&](const Layout& layout) { return views::slice(layout, dim, start, stop, step); });
}

const Tensor Tensor::view(const Shape& shape) const& {
  return derive(*this, "view", [&](const Layout& layout) {
    if (auto result = views::reshape(layout, views::infer_shape(layout, shape))) return *result;
    fail_invalid("the shape ", layout.shape, " with strides ", layout.strides,
                 " cannot be viewed as ", shape, "; use reshape");
  });
}

const Tensor Tensor::view_dtype(DType dtype) const& {
  return derive(*this, "view",
                [&](const Layout& layout) { return views::reinterpret(layout, dtype); });
}

const Tensor Tensor::storage() const& {
  return derive(*this, "storage", [&](const Layout& /*layout*/) {
    return contiguous_layout({static_cast<std::int64_t>(impl_->storage.byte_size)}, DType::kUInt8);
  });
}

const Tensor Tensor::transpose(std::int64_t dim0, std::int64_t dim1) const& {
  return derive(*this, "transpose",
                [&](const Layout& layout) { return views::transpose(layout, dim0, dim1); });
}

const Tensor Tensor::t() const& {
  return derive(*this, "t", [](const Layout& layout) {
    if (layout.shape.size() > 2)
      fail_invalid("the shape ", layout.shape, " has more than 2 dimensions; use transpose");
    return views::transpose(layout, 0, -1);
  });
}

const Tensor Tensor::permute(const std::vector<std::int64_t>& dims) const& {
  return derive(*this, "permute",
                [&](const Layout& layout) { return views::permute(layout, dims); });
}

const Tensor Tensor::expand(const Shape& shape) const& {
  return derive(*this, "expand",
                [&](const Layout& layout) { return views::expand(layout, shape); });
}

const Tensor Tensor::squeeze(std::optional<std::int64_t> dim) const& {
  return derive(*this, "squeeze",
                [&](const Layout& layout) { return views::squeeze(layout, dim); });
}

const Tensor Tensor::unsqueeze(std::int64_t dim) const& {
  return derive(*this, "unsqueeze",
                [&](const Layout& layout) { return views::unsqueeze(layout, dim); });
}

const Tensor Tensor::as_strided(const Shape& shape, const Strides& strides,
                                std::optional<std::int64_t> storage_offset) const& {
  return derive(*this, "as_strided", [&](const Layout& layout) {
    return Layout{layout.dtype, shape, strides, storage_offset.value_or(layout.offset)};
  });
}

Tensor& Tensor::resize_(const Shape& shape) & {
  return *this = derive(*this, "resize_", [&](const Layout& layout) {
    if (shape == layout.shape) return layout;
    Layout resized = contiguous_layout(shape, layout.dtype);
    resized.offset = layout.offset;
    with_context("shared storage cannot grow",
                 [&] { check_layout(resized, impl_->storage.byte_size); });
    return resized;
  });
}

std::vector<Tensor> Tensor::split_with_sizes(const std::vector<std::int64_t>& sizes,
                                             std::int64_t dim) const {
  operation("split", impl_of(*this), [&] {
    std::int64_t left = size(dim);
    for (const std::int64_t part : sizes) left = part < 0 || left < 0 ? -1 : left - part;
    if (left != 0) fail_invalid("the sizes ", sizes, " do not add up to ", size(dim));
  });
  std::vector<Tensor> parts;
  parts.reserve(sizes.size());
  for (std::int64_t start = 0; const std::int64_t part : sizes) {
    parts.push_back(narrow(dim, start, part));
    start += part;
  }
  return parts;
}

std::vector<Tensor> Tensor::split(std::int64_t size, std::int64_t dim) const {
  const std::int64_t total = this->size(dim);
  if (size < (total > 0 ? 1 : 0))
    fail_invalid("split: the size is ", size, " but must be positive");
  if (total == 0) return {*this};
  std::vector<std::int64_t> sizes(checked_parts(total / size), size);
  if (total % size != 0) sizes.push_back(total % size);
  return split_with_sizes(sizes, dim);
}

std::vector<Tensor> Tensor::chunk(std::int64_t chunks, std::int64_t dim) const {
  if (chunks < 1) fail_invalid("chunk: the number of chunks is ", chunks, " but must be positive");
  const std::int64_t total = size(dim);
  if (total == 0) return std::vector(checked_parts(chunks), *this);
  return split((total - 1) / chunks + 1, dim);
}

Tensor Tensor::reshape(const Shape& shape) const {
  const TensorImpl& impl = impl_of(*this);
  const Shape inferred =
      operation("reshape", impl, [&] { return views::infer_shape(impl.layout, shape); });
  return (views::reshape(impl.layout, inferred) ? *this : clone()).view(inferred);
}

Tensor Tensor::flatten(std::int64_t start_dim, std::int64_t end_dim) const {
  const TensorImpl& impl = impl_of(*this);
  return reshape(operation(
      "flatten", impl, [&] { return views::flattened_shape(impl.layout, start_dim, end_dim); }));
}

}  // namespace tensord
