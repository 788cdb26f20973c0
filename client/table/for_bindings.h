// What the Python package needs of tables beyond the public interface, of which this is no part.
#pragma once

#include <tensord/store.h>

#include "client/table/batch.h"

namespace tensord::internal {

// For a growing table: each field's bytes in one row, without the cost of a Row.
TENSORD_API void view_row(const Table& table, std::int64_t index, std::span<shm::ByteSpan> fields);

// One field of the rows, in Arrow's layout. If that is a copy, `copy` has its values.
struct ColumnMemory {
  const shm::ColumnView& view;
  const std::shared_ptr<std::byte>& copy;
};
TENSORD_API ColumnMemory column_of(const Rows& rows, std::size_t field);

// As Table::gather() of Python's slice start:stop:step, which it resolves when it reads.
TENSORD_API Rows copy_slice(const Table& table, std::optional<std::int64_t> start,
                            std::optional<std::int64_t> stop, std::int64_t step);

// Creates or replaces the name with an unnamed table, atomically. Returns the version.
TENSORD_API std::uint64_t give_name(const Table& table, std::string_view name);

}  // namespace tensord::internal
