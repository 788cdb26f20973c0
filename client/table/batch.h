// This is exported for the Python package, and is no part of the public interface.
#pragma once

#include <tensord/table.h>

#include "shm/table/table_data.h"

namespace tensord::ops {
struct View;
}  // namespace tensord::ops

namespace tensord::internal {

inline constexpr std::string_view kIsPickledTable =
    "it is a read-only copy that pickle made; pickle table.reference() to share the table";

// Rows on their way into a table. Each field is checked and converted as it is added, so that the
// append itself only copies bytes. Whatever needs no conversion is not copied before then, and so
// must outlive the batch, as must the fields.
//
// Each of these adds more rows to the field at a position. An error does not say which field.
class TENSORD_API Batch {
 public:
  explicit Batch(std::span<const Field> fields) : fields_(fields), columns_(fields.size()) {}

  // From an array whose first dimension is the rows.
  void add_rows(std::size_t field, const Operand& rows);

  void add_row(std::size_t field, const Operand& row);

  // For bytes that are known to be one row of the field, or if that is fixed, any number of rows.
  void add_checked(std::size_t field, shm::ByteSpan bytes);

  // For text or bytes.
  void add_text(std::size_t field, std::string_view row);

  // In Arrow's layout, for a field that is not fixed.
  void add_packed(std::size_t field, const Operand& items, std::span<const std::int64_t> offsets);

  // Refuses columns of unequal lengths.
  std::uint64_t row_count() const;

  std::span<const Field> fields() const noexcept { return fields_; }
  std::span<const shm::NewValues> columns() const noexcept { return columns_; }

  // As Table::append(), for a table with those fields. An error does not say which table.
  std::int64_t append_to(const Table& table, Timeout timeout) const;

 private:
  template <typename Pick>
  shm::ByteSpan take(std::size_t field, const Operand& operand, const Pick& pick);
  [[gnu::visibility("hidden")]] shm::ByteSpan converted(const ops::View& view, DType dtype,
                                                        bool may_change);
  void add_run(std::size_t field, shm::ByteSpan bytes);

  std::span<const Field> fields_;
  std::vector<shm::NewValues> columns_;
  std::vector<std::shared_ptr<void>> copies_;
};

}  // namespace tensord::internal
