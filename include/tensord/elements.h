// Direct access to a tensor's elements, through objects that keep its memory alive.
#pragma once

#include <array>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <type_traits>
#include <utility>

namespace tensord {

class Rows;
class Tensor;

namespace internal {
// For a static_assert that fails only where its template is used.
template <typename>
inline constexpr bool kNever = false;

template <typename T>
void refuse_temporary() {
  static_assert(kNever<T>,
                "tensord: this would point into a temporary, whose memory may go with it; keep the "
                "temporary in a variable, or use span<T>() and keep its result as `auto`");
}
}  // namespace internal

// What span() returns for a temporary: the same elements, and a hold on them.
template <typename T>
class OwningSpan {
 public:
  T* data() const noexcept { return values_.data(); }
  std::size_t size() const noexcept { return values_.size(); }
  std::size_t size_bytes() const noexcept { return values_.size_bytes(); }
  bool empty() const noexcept { return values_.empty(); }
  auto begin() const noexcept { return values_.begin(); }
  auto end() const noexcept { return values_.end(); }
  T& front() const { return values_.front(); }
  T& back() const { return values_.back(); }
  T& operator[](std::size_t index) const { return values_[index]; }

  // Only a variable converts to a std::span. These do not compile, and say why. The second is no
  // template, so that it is chosen over std::span's own constructor.
  // NOLINTBEGIN(google-explicit-constructor)
  template <typename U>
  operator std::span<U>() && {
    internal::refuse_temporary<U>();
    return {};
  }
  operator std::span<const T>() && {
    internal::refuse_temporary<T>();
    return {};
  }
  // NOLINTEND(google-explicit-constructor)

 private:
  friend class Rows;
  friend class Tensor;
  OwningSpan(std::span<T> values, std::shared_ptr<const void> owner) noexcept
      : values_(values), owner_(std::move(owner)) {}

  std::span<T> values_;
  std::shared_ptr<const void> owner_;
};

// N dimensions of T, with any strides, as `a[i][j]` or `a(i, j)`. It owns nothing, and like a
// pointer it checks no index.
template <typename T, std::size_t N>
class StridedElements {
  static_assert(N > 0, "tensord: a tensor without dimensions has no accessor; use at<T>({})");

 public:
  T* data() const noexcept { return data_; }
  std::int64_t size(std::size_t dim) const noexcept { return sizes_[dim]; }
  std::int64_t stride(std::size_t dim) const noexcept { return strides_[dim]; }

  // An element if N is 1, and otherwise the StridedElements of the other dimensions.
  decltype(auto) operator[](std::int64_t index) const noexcept {
    if constexpr (N == 1) {
      return data_[index * strides_[0]];
    } else {
      return StridedElements<T, N - 1>(data_ + index * strides_[0], &sizes_[1], &strides_[1]);
    }
  }

  template <std::integral... Indices>
  T& operator()(Indices... indices) const noexcept {
    static_assert(sizeof...(Indices) == N, "tensord: give one index for each dimension");
    std::int64_t offset = 0;
    std::size_t dim = 0;
    ((offset += static_cast<std::int64_t>(indices) * strides_[dim++]), ...);
    return data_[offset];
  }

 protected:
  // It copies the sizes and the strides, so that a loop can keep them in registers.
  StridedElements(T* data, const std::int64_t* sizes, const std::int64_t* strides) noexcept
      : StridedElements(data, sizes, strides, std::make_index_sequence<N>()) {}

 private:
  friend class StridedElements<T, N + 1>;

  template <std::size_t... kDims>
  StridedElements(T* data, const std::int64_t* sizes, const std::int64_t* strides,
                  std::index_sequence<kDims...> /*dims*/) noexcept
      : data_(data), sizes_{sizes[kDims]...}, strides_{strides[kDims]...} {}

  T* data_;
  std::array<std::int64_t, N> sizes_;
  std::array<std::int64_t, N> strides_;
};

// What Tensor::accessor() returns: StridedElements, and a hold on them.
template <typename T, std::size_t N>
class Accessor : public StridedElements<T, N> {
 public:
  decltype(auto) operator[](std::int64_t index) const& noexcept {
    return StridedElements<T, N>::operator[](index);
  }

  // A temporary's part takes over its hold.
  decltype(auto) operator[](std::int64_t index) && noexcept {
    if constexpr (N == 1) {
      return std::as_const(*this)[index];
    } else {
      return Accessor<T, N - 1>(std::as_const(*this)[index], std::move(owner_));
    }
  }

 private:
  friend class Tensor;
  friend class Accessor<T, N + 1>;

  Accessor(T* data, const std::int64_t* sizes, const std::int64_t* strides,
           std::shared_ptr<const void> owner) noexcept
      : StridedElements<T, N>(data, sizes, strides), owner_(std::move(owner)) {}
  Accessor(const StridedElements<T, N>& elements, std::shared_ptr<const void> owner) noexcept
      : StridedElements<T, N>(elements), owner_(std::move(owner)) {}

  std::shared_ptr<const void> owner_;
};

}  // namespace tensord
