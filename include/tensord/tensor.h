#pragma once

#include <tensord/device.h>
#include <tensord/elements.h>
#include <tensord/error.h>
#include <tensord/guard.h>
#include <tensord/operand.h>
#include <tensord/rounding.h>

#include <algorithm>
#include <iosfwd>
#include <limits>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace tensord {

class Store;

// A dtype, shape and strides over shared storage, which has one lock and one version.
//
// A handle: copies and views refer to the same storage, and `const` protects the handle, not the
// elements. The memory stays valid while any handle to it lives, whatever happens to its name or
// the daemon. Methods mean what they do in PyTorch, and dimensions may count from the end.
class TENSORD_API Tensor {
 public:
  Tensor() = default;  // Undefined: anything but defined() and assignment throws.
  Tensor(const Tensor&) = default;
  Tensor(Tensor&&) noexcept = default;
  ~Tensor() = default;

  bool defined() const noexcept { return impl_ != nullptr; }

  // Assigning to a variable makes it another handle. Assigning to a temporary is copy_(), as in
  // libtorch: `t[0] = t[1]` copies a row, and `t[0][1] = 5` sets an element.
  Tensor& operator=(const Tensor&) & = default;
  Tensor& operator=(Tensor&&) & noexcept = default;
  Tensor operator=(const Operand& source) const&& { return copy_(source); }

  // --- Description

  // As it was opened or created: "NAME" or "NAME:KEY". Empty for an unnamed tensor.
  const std::string& name() const&;
  DType dtype() const;
  Device device() const;
  const Shape& shape() const&;
  const Strides& stride() const&;
  std::int64_t size(std::int64_t dim) const;
  std::int64_t stride(std::int64_t dim) const&;
  std::int64_t dim() const;
  std::int64_t numel() const;
  std::uint64_t nbytes() const;  // Of this view's elements.
  std::int64_t storage_offset() const;
  bool is_contiguous() const;
  bool is_shared() const;  // True, except for a field of a received message.
  bool readonly() const;
  bool atomic() const;  // See CreateOptions.
  bool shares_storage(const Tensor& other) const;
  Store store() const;

  // --- Direct access. It takes no lock, and changes the version only under write(). T must be the
  // dtype's element type, and const if the tensor is read-only. On a GPU the addresses are the
  // device's, and span(), at() and accessor() are refused. A torn tensor throws Torn, except inside
  // a guard that was taken with allow_torn or repair.

  void* data_ptr() const&;  // Only an address: it checks none of that.

  template <typename T>
  T* data() const& {
    return static_cast<T*>(checked_data(dtype_of<T>(), !std::is_const_v<T>));
  }

  // For a contiguous tensor.
  template <typename T>
  std::span<T> span() const& {
    return {data<T>(), contiguous_count()};
  }

  // Checks the index, which may count from the end.
  template <typename T>
  T& at(const std::vector<std::int64_t>& index) const& {
    return data<T>()[element_offset(index)];
  }

  // For loops over a tensor of N dimensions, with any strides.
  template <typename T, std::size_t N>
  Accessor<T, N> accessor() const {
    check_accessor(N);
    return {data<T>(), shape().data(), stride().data(), impl_};
  }

  // The start of a new, writable mapping of the storage, for code that cannot be told that memory
  // is read-only. A write stays private, and its page stops following the store. Calls the daemon.
  // A GPU has no such mappings.
  std::shared_ptr<void> map_copy_on_write() const;

  // Registers the storage with CUDA, in place, so that copies to and from a GPU are direct and can
  // be asynchronous. Locks do not wait for those. It lasts while this process holds the storage,
  // and a member pins its whole bundle. It does nothing for a tensor on a GPU or a message's field.
  // Returns this tensor. Throws Unsupported if this process cannot use CUDA.
  Tensor pin_memory() const;

  // --- Passing it on

  // Bytes from which Store::claim() makes this view again, in any process. Until the first claim,
  // or for `lifetime` at most, they keep the memory even if every holder has gone. Once this
  // process has ended, they keep it only until the store needs the room.
  std::string make_reference(Timeout lifetime = kForever) const;

  // --- Reading a copy, under the read lock. These convert as copy_ does.

  Scalar item() const;  // For a tensor of one element.

  template <typename T>
  T item() const {
    T value{};
    check_one_element();
    copy_out(&value, dtype_of<T>());
    return value;
  }

  // Every element, in row-major order.
  template <typename T>
  std::vector<T> tolist() const {
    std::vector<std::conditional_t<std::is_same_v<T, bool>, char, T>> values(
        static_cast<std::size_t>(numel()));
    copy_out(values.data(), dtype_of<T>());
    if constexpr (std::is_same_v<T, bool>) {
      return {values.begin(), values.end()};
    } else {
      return values;
    }
  }

  // --- Locks and versions. A lock that cannot be had in time throws Timeout, and names the holder.
  // One on a torn tensor throws Torn.

  [[nodiscard]] Guard read(Timeout timeout = kForever) const;
  [[nodiscard]] Guard read(const ReadOptions& options) const;
  [[nodiscard]] Guard write(Timeout timeout = kForever) const;
  [[nodiscard]] Guard write(const WriteOptions& options) const;

  // A handle that is inside the guard, as are its views, on any thread and for as long as the guard
  // lasts. Ops through it still happen one at a time.
  Tensor under(const Guard& guard) const;

  // How many write locks on the storage have been released. It starts at 0, unless gRPC clients
  // have used an earlier tensor of this name: then it starts above that one.
  std::uint64_t version() const;

  // Sleeps until the version is above `newer_than`, and returns it.
  std::uint64_t wait(std::uint64_t newer_than, Timeout timeout = kForever) const;

  // Whether its name has been deleted, or given to another tensor. It makes no call to the daemon.
  // In the second case it can still be read, but a write or a wait throws Conflict.
  bool stale() const;

  // Whether a writer died or was interrupted. Overwriting the whole storage with copy_, fill_ or
  // zero_ mends that, as does a write lock for repair. clear_torn() accepts the data as it is.
  bool torn() const;
  void clear_torn() const;

  // --- Views: the same storage and lock. For why they are const, see "Temporaries".

  static constexpr std::int64_t kEnd = std::numeric_limits<std::int64_t>::max();

  const Tensor operator[](std::int64_t index) const& { return select(0, index); }
  const Tensor select(std::int64_t dim, std::int64_t index) const&;
  const Tensor narrow(std::int64_t dim, std::int64_t start, std::int64_t length) const&;
  const Tensor slice(std::int64_t dim, std::int64_t start, std::int64_t stop = kEnd,
                     std::int64_t step = 1) const&;
  const Tensor view(const Shape& shape) const&;
  // The same bytes as another dtype. If its size differs, the last dimension must be contiguous.
  const Tensor view_dtype(DType dtype) const&;
  const Tensor storage() const&;  // All the bytes of the storage, as uint8.
  const Tensor transpose(std::int64_t dim0, std::int64_t dim1) const&;
  const Tensor t() const&;
  const Tensor permute(const std::vector<std::int64_t>& dims) const&;
  const Tensor expand(const Shape& shape) const&;
  const Tensor expand_as(const Tensor& other) const& { return expand(other.shape()); }
  const Tensor squeeze(std::optional<std::int64_t> dim = std::nullopt) const&;
  const Tensor unsqueeze(std::int64_t dim) const&;
  std::vector<Tensor> chunk(std::int64_t chunks, std::int64_t dim = 0) const;
  std::vector<Tensor> split(std::int64_t size, std::int64_t dim = 0) const;
  std::vector<Tensor> split_with_sizes(const std::vector<std::int64_t>& sizes,
                                       std::int64_t dim = 0) const;
  // Any layout within the storage. The offset counts elements from the storage's start.
  const Tensor as_strided(const Shape& shape, const Strides& strides,
                          std::optional<std::int64_t> storage_offset = std::nullopt) const&;

  // Makes this handle alone a contiguous view of that shape, which must fit in the storage.
  Tensor& resize_(const Shape& shape) &;

  // --- A view if possible. Otherwise, and always for clone(), a contiguous unnamed copy.

  Tensor clone() const;
  Tensor contiguous() const;
  Tensor reshape(const Shape& shape) const;
  Tensor flatten(std::int64_t start_dim = 0, std::int64_t end_dim = -1) const;
  Tensor to(DType dtype) const;
  Tensor to(const Device& device) const;
  Tensor to(const Device& device, DType dtype) const;
  Tensor cpu() const { return to(Device()); }
  Tensor cuda() const { return to(Device("cuda")); }

  // --- In-place ops. Each holds this tensor's write lock and its operands' read locks, and returns
  // this tensor. One that throws has changed nothing.

  Tensor fill_(const Operand& value) const;
  Tensor zero_() const;
  Tensor copy_(const Operand& source) const;
  Tensor add_(const Operand& other, const Scalar& alpha = 1) const;
  Tensor sub_(const Operand& other, const Scalar& alpha = 1) const;
  Tensor mul_(const Operand& other) const;
  Tensor div_(const Operand& other, Rounding rounding = Rounding::kNone) const;
  Tensor neg_() const;
  Tensor abs_() const;
  Tensor sqrt_() const;
  Tensor exp_() const;
  Tensor log_() const;
  Tensor pow_(const Operand& exponent) const;
  Tensor relu_() const;
  Tensor clamp_(const std::optional<Operand>& min,
                const std::optional<Operand>& max = std::nullopt) const;
  Tensor lerp_(const Operand& end, const Operand& weight) const;
  Tensor addcmul_(const Operand& a, const Operand& b, const Scalar& value = 1) const;
  Tensor addcdiv_(const Operand& a, const Operand& b, const Scalar& value = 1) const;
  Tensor masked_fill_(const Operand& mask, const Operand& value) const;
  Tensor index_add_(std::int64_t dim, const Operand& index, const Operand& source,
                    const Scalar& alpha = 1) const;
  Tensor index_copy_(std::int64_t dim, const Operand& index, const Operand& source) const;
  // Without a seed, every call differs. The numbers are not PyTorch's for the same seed.
  Tensor uniform_(double from = 0, double to = 1,
                  std::optional<std::uint64_t> seed = std::nullopt) const;
  Tensor normal_(double mean = 0, double std = 1,
                 std::optional<std::uint64_t> seed = std::nullopt) const;

  Tensor operator+=(const Operand& other) const { return add_(other); }
  Tensor operator-=(const Operand& other) const { return sub_(other); }
  Tensor operator*=(const Operand& other) const { return mul_(other); }
  Tensor operator/=(const Operand& other) const { return div_(other); }

  // --- Temporaries. One may be the last handle to its memory, so it gives copies, and nothing that
  // could outlive it. A view of a variable is not the last. Its type says so by being const, and it
  // therefore has the direct access of a variable: `t[0].data<float>()`.

  std::string name() const&& { return name(); }
  Shape shape() const&& { return shape(); }
  Strides stride() const&& { return stride(); }
  Tensor resize_(const Shape& shape) const&& {
    Tensor resized = *this;
    return resized.resize_(shape);
  }

  template <typename T>
  OwningSpan<T> span() && {
    return {span<T>(), impl_};
  }
  template <typename T>
  const T at(const std::vector<std::int64_t>& index) && {
    return at<T>(index);
  }
  // These two do not compile, and say why.
  template <typename T>
  T* data() && {
    internal::refuse_temporary<T>();
    return nullptr;
  }
  template <typename T = void>
  T* data_ptr() && {
    internal::refuse_temporary<T>();
    return nullptr;
  }

  // A view of a temporary may be the last handle too.
  Tensor operator[](std::int64_t index) && { return select(0, index); }
  Tensor select(std::int64_t dim, std::int64_t index) && { return select(dim, index); }
  Tensor narrow(std::int64_t dim, std::int64_t start, std::int64_t length) && {
    return narrow(dim, start, length);
  }
  Tensor slice(std::int64_t dim, std::int64_t start, std::int64_t stop = kEnd,
               std::int64_t step = 1) && {
    return slice(dim, start, stop, step);
  }
  Tensor view(const Shape& shape) && { return view(shape); }
  Tensor view_dtype(DType dtype) && { return view_dtype(dtype); }
  Tensor storage() && { return storage(); }
  Tensor transpose(std::int64_t dim0, std::int64_t dim1) && { return transpose(dim0, dim1); }
  Tensor t() && { return t(); }
  Tensor permute(const std::vector<std::int64_t>& dims) && { return permute(dims); }
  Tensor expand(const Shape& shape) && { return expand(shape); }
  Tensor expand_as(const Tensor& other) && { return expand_as(other); }
  Tensor squeeze(std::optional<std::int64_t> dim = std::nullopt) && { return squeeze(dim); }
  Tensor unsqueeze(std::int64_t dim) && { return unsqueeze(dim); }
  Tensor as_strided(const Shape& shape, const Strides& strides,
                    std::optional<std::int64_t> storage_offset = std::nullopt) && {
    return as_strided(shape, strides, storage_offset);
  }

 private:
  friend struct internal::Access;

  void* checked_data(DType dtype, bool for_writing) const;
  std::size_t contiguous_count() const;
  std::int64_t element_offset(const std::vector<std::int64_t>& index) const;
  void check_accessor(std::size_t rank) const;
  void check_one_element() const;
  void copy_out(void* to, DType dtype) const;

  std::shared_ptr<const internal::TensorImpl> impl_;
  std::shared_ptr<shm::GuardState> within_;  // See under().
};

// The values and the description, with only the edges of a tensor of over 1,000 elements. It waits
// for no lock, and shows "..." for values that it cannot have at once.
TENSORD_API std::string to_string(const Tensor& tensor);
TENSORD_API std::ostream& operator<<(std::ostream& out, const Tensor& tensor);

// As their to_string().
TENSORD_API std::ostream& operator<<(std::ostream& out, DType dtype);
TENSORD_API std::ostream& operator<<(std::ostream& out, ErrorCode code);
template <std::same_as<Device> T>  // These two are not for what only converts.
std::ostream& operator<<(std::ostream& out, const T& device) {
  return out << to_string(device);
}
template <std::same_as<Scalar> T>
std::ostream& operator<<(std::ostream& out, const T& scalar) {
  return out << to_string(scalar);
}

// Takes several locks at once, in an order that cannot deadlock. A tensor may be in both lists.
[[nodiscard]] TENSORD_API Guard lock(const std::vector<Tensor>& read,
                                     const std::vector<Tensor>& write, Timeout timeout = kForever);

// These return a new unnamed tensor, in the store of their first tensor.

TENSORD_API Tensor cat(const std::vector<Tensor>& tensors, std::int64_t dim = 0);

TENSORD_API Tensor add(const Operand& a, const Operand& b);
TENSORD_API Tensor sub(const Operand& a, const Operand& b);
TENSORD_API Tensor mul(const Operand& a, const Operand& b);
TENSORD_API Tensor div(const Operand& a, const Operand& b);

namespace internal {
template <typename A, typename B>
concept EitherIsTensor = std::same_as<A, Tensor> || std::same_as<B, Tensor>;
}  // namespace internal

template <typename A, typename B>
requires internal::EitherIsTensor<A, B> Tensor operator+(const A& a, const B& b) {
  return add(a, b);
}
template <typename A, typename B>
requires internal::EitherIsTensor<A, B> Tensor operator-(const A& a, const B& b) {
  return sub(a, b);
}
template <typename A, typename B>
requires internal::EitherIsTensor<A, B> Tensor operator*(const A& a, const B& b) {
  return mul(a, b);
}
template <typename A, typename B>
requires internal::EitherIsTensor<A, B> Tensor operator/(const A& a, const B& b) {
  return div(a, b);
}

}  // namespace tensord
