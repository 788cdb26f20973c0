#pragma once

#include <tensord/field.h>
#include <tensord/tensor.h>

#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <variant>
#include <vector>

namespace tensord {
namespace internal {
class Batch;
struct RowsImpl;
struct TableImpl;

template <typename T>
concept ArrayLike = std::convertible_to<T, Operand> && !std::convertible_to<T, Scalar> &&
                    !std::convertible_to<T, std::string_view>;

template <typename T>
concept RowLike = ArrayLike<T> || std::convertible_to<T, std::string_view>;
}  // namespace internal

// Rows that were read from a table at one moment. Their spans and texts are valid for as long as
// this object is. A key that is no field throws NotFound.
class TENSORD_API Rows {
 public:
  Rows(const Rows&) = default;  // With no move, so that no handle is ever empty.
  Rows& operator=(const Rows&) = default;
  ~Rows() = default;

  std::int64_t size() const noexcept;

  // A field's elements in all of the rows, one row after another, or in one. T must be the dtype's
  // element type, which for bytes is std::uint8_t.
  template <typename T>
  std::span<const T> span(std::string_view key, std::optional<std::int64_t> row = {}) const& {
    const std::span<const std::byte> all = bytes(key, row, dtype_of<T>());
    return {reinterpret_cast<const T*>(all.data()), all.size() / sizeof(T)};
  }

  // For a field of text or bytes.
  std::string_view text(std::string_view key, std::int64_t row) const&;

  // For a temporary.
  template <typename T>
  OwningSpan<const T> span(std::string_view key, std::optional<std::int64_t> row = {}) const&& {
    return {span<T>(key, row), impl_};
  }
  template <typename T = void>
  std::string_view text(std::string_view /*key*/, std::int64_t /*row*/) const&& {
    internal::refuse_temporary<T>();
    return {};
  }

 private:
  friend struct internal::Access;
  explicit Rows(std::shared_ptr<const internal::RowsImpl> impl) : impl_(std::move(impl)) {}
  std::span<const std::byte> bytes(std::string_view key, std::optional<std::int64_t> row,
                                   DType dtype) const;

  std::shared_ptr<const internal::RowsImpl> impl_;
};

// The same for one row.
class Row {
 public:
  template <typename T>
  std::span<const T> span(std::string_view key) const& {
    return one_.span<T>(key, 0);
  }
  std::string_view text(std::string_view key) const& { return one_.text(key, 0); }

  // For a temporary.
  template <typename T>
  OwningSpan<const T> span(std::string_view key) const&& {
    return Rows(one_).span<T>(key, 0);
  }
  template <typename T = void>
  std::string_view text(std::string_view key) const&& {
    return Rows(one_).text<T>(key, 0);
  }

 private:
  friend class Table;
  explicit Row(const Rows& one) : one_(one) {}

  Rows one_;
};

// One field of the rows to append, in memory that must outlive that call unless it is a temporary
// container. Numbers are converted to the field's dtype, and refused if they do not fit it.
class Column {
 public:
  // NOLINTBEGIN(google-explicit-constructor): all of these are meant to convert

  // An array or a tensor whose first dimension is the rows.
  template <std::convertible_to<Operand> Array>
  Column(Array&& rows)  // NOLINT(bugprone-forwarding-reference-overload)
      : value_(std::in_place_type<Operand>, std::forward<Array>(rows)) {}

  // One of those for each row.
  template <internal::ArrayLike Array>
  Column(const std::vector<Array>& rows) : value_(std::vector<Operand>(rows.begin(), rows.end())) {}

  // Text, or bytes.
  template <std::convertible_to<std::string_view> Text>
  Column(const std::vector<Text>& rows) : value_(Texts(rows.begin(), rows.end())) {}
  Column(std::initializer_list<std::string_view> rows) : value_(Texts(rows)) {}

  // A temporary vector of rows is kept. Moving it leaves them where they are.
  template <internal::RowLike Each>
  Column(std::vector<Each>&& rows) : Column(std::as_const(rows)) {
    owner_ = std::make_shared<std::vector<Each>>(std::move(rows));
  }

  // NOLINTEND(google-explicit-constructor)

 private:
  friend class Table;
  using Texts = std::vector<std::string_view>;
  void add_to(internal::Batch& batch, std::size_t field) const;

  std::variant<Operand, std::vector<Operand>, Texts> value_;
  std::shared_ptr<const void> owner_;
};

// Rows that any number of processes append and read. Rows never change, and a killed appender
// leaves all of its rows or none.
//
// A table grows as rows come, and its readers take no lock. One with a capacity is a *ring*
// instead: it keeps the newest rows, and index 0 is the oldest of those.
class TENSORD_API Table {
 public:
  Table(const Table&) = default;  // With no move, so that no handle is ever empty.
  Table& operator=(const Table&) = default;
  ~Table() = default;

  const std::string& name() const& noexcept;  // Empty for an unnamed one.
  const std::vector<Field>& fields() const& noexcept;
  std::optional<std::int64_t> capacity() const noexcept;
  Store store() const;

  // Whether its name has been deleted, or given to another table.
  bool stale() const noexcept;

  std::int64_t size() const;
  std::int64_t appended() const;  // The same, with the rows that a ring has dropped.

  // Takes one column for each field, all of one length. Returns appended() as it was just before,
  // which in a growing table is the index of the first new row. The timeout is for other appenders.
  // A full store is OutOfMemory.
  std::int64_t append(const std::vector<std::pair<std::string, Column>>& columns,
                      Timeout timeout = kForever) const;

  // Waits until appended() is at least `rows`, and returns it. Throws Timeout, or Conflict if the
  // table is replaced or purged.
  std::int64_t wait(std::int64_t rows, Timeout timeout = kForever) const;

  // These three show a growing table's own memory, and give copies of a ring's. Negative indices
  // count from the end, and rows() clamps its bounds as a slice in Python does.
  Row operator[](std::int64_t index) const;
  Rows rows(std::int64_t start = 0, std::int64_t stop = INT64_MAX) const;
  Tensor column(std::string_view key) const;  // Read-only, for a field with a fixed shape.

  // Copies, in that order.
  Rows gather(std::span<const std::int64_t> indices) const;

  // As Tensor's, for Store::claim_table().
  std::string make_reference(Timeout lifetime = kForever) const;

  // For a temporary, as in Tensor.
  std::string name() const&& { return name(); }
  std::vector<Field> fields() const&& { return fields(); }

 private:
  friend struct internal::Access;
  explicit Table(std::shared_ptr<internal::TableImpl> impl) : impl_(std::move(impl)) {}

  std::shared_ptr<internal::TableImpl> impl_;
};

}  // namespace tensord
