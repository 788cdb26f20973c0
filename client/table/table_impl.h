// What is behind a Table, and behind the Rows that are read from one.
#pragma once

#include "client/tensor/tensor_impl.h"
#include "shm/table/table_data.h"

namespace tensord::internal {

// Immutable. The segment is mapped twice, so that no view of a row can be written through.
struct TableImpl {
  TableImpl(std::shared_ptr<StoreImpl> owner, std::string_view given_name, TableSpec given_spec,
            const std::shared_ptr<const shm::Segment>& writable,
            std::shared_ptr<const shm::Segment> readonly);

  // The rows that there are now.
  shm::RowRange rows() const;

  // Keeps appenders out. For writing it stays pending, so its holder's death tears nothing.
  shm::LockSet lock(shm::Mode mode, Timeout timeout = kForever) const;

  std::shared_ptr<StoreImpl> store;
  std::string name;
  TableSpec spec;
  std::shared_ptr<const shm::Lockable> append_lock;  // Keeps the writable mapping.
  std::shared_ptr<const shm::Segment> readable;
  shm::TableData data;
};

struct RowsImpl {
  struct Column {
    shm::ColumnView view;
    std::shared_ptr<std::byte> values{};  // These two have a copy. A view needs only the table.
    std::vector<std::int64_t> offsets{};
  };

  std::shared_ptr<const TableImpl> table;
  std::int64_t size = 0;
  std::vector<Column> columns{};
};

// For what has been attached writable.
Table make_table(const std::shared_ptr<StoreImpl>& store, std::string_view name, Attached attached);

// The position of the field with that key. Throws NotFound.
std::size_t field_index(std::span<const Field> fields, std::string_view key);

// Runs `body`. An error that leaves it begins with the operation and the table's name.
template <typename Body>
decltype(auto) operation(std::string_view verb, const TableImpl& subject, const Body& body) {
  return operation(verb, subject.name.empty() ? kUnnamed : Name(subject.name), body);
}

}  // namespace tensord::internal
