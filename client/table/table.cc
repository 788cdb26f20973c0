// Making, opening and describing tables, and waiting for their rows.
#include <algorithm>

#include "client/store/attach.h"
#include "client/table/for_bindings.h"
#include "client/table/table_impl.h"
#include "core/names.h"
#include "tensord/v1/tensord.pb.h"

namespace tensord {

using internal::Access;
using internal::TableImpl;

TableImpl::TableImpl(std::shared_ptr<StoreImpl> owner, std::string_view given_name,
                     TableSpec given_spec, const std::shared_ptr<const shm::Segment>& writable,
                     std::shared_ptr<const shm::Segment> readonly)
    : store(std::move(owner)),
      name(given_name),
      spec(std::move(given_spec)),
      append_lock(shm::Lockable::make(writable, {shm::kAppendLock}, name)),
      readable(std::move(readonly)),
      data(spec, writable->data().data(), readable->data().data()) {}

// A ring that seems to have shrunk mostly has its rows back once the appender has finished. Without
// that wait, an index from one moment's size could be out of range at the next.
shm::RowRange TableImpl::rows() const {
  const shm::RowRange seen = data.rows();
  if (!data.is_shortened(seen)) [[likely]]
    return seen;
  const shm::LockSet no_appends = lock(shm::Mode::kRead);
  return data.rows();
}

shm::LockSet TableImpl::lock(shm::Mode mode, Timeout timeout) const {
  shm::LockRequest request{append_lock.get(), mode};
  return {std::span(&request, 1), timeout};
}

Table internal::make_table(const std::shared_ptr<StoreImpl>& store, std::string_view name,
                           Attached attached) {
  v1::Segment described;
  client::encode(*attached.segment, described);
  auto readable = client::attach(store->link(), described, MapMode::kReadOnly);
  if (!readable || !attached.contents.table) fail(ErrorCode::kNotFound, "its store was purged");
  return Access::table(std::make_shared<TableImpl>(store, name, std::move(*attached.contents.table),
                                                   attached.segment, std::move(readable)));
}

std::size_t internal::field_index(std::span<const Field> fields, std::string_view key) {
  const auto found = std::ranges::find(fields, key, &Field::key);
  if (found == fields.end()) fail(ErrorCode::kNotFound, "the table has no field ", quote(key));
  return static_cast<std::size_t>(found - fields.begin());
}

std::uint64_t internal::give_name(const Table& table, std::string_view name) {
  const TableImpl& impl = Access::impl(table);
  return impl.store->commit(name, EntryKind::kTable, {impl.append_lock->segment, {}},
                            {{}, {}, {}, impl.spec}, true, {}, {});
}

const std::string& Table::name() const& noexcept { return impl_->name; }
const std::vector<Field>& Table::fields() const& noexcept { return impl_->spec.fields; }
Store Table::store() const { return Access::store(impl_->store); }
bool Table::stale() const noexcept { return impl_->readable->retired() != 0; }

std::optional<std::int64_t> Table::capacity() const noexcept {
  if (!impl_->data.is_ring()) return std::nullopt;
  return impl_->spec.capacity;
}

std::int64_t Table::size() const {
  return internal::operation("read", *impl_, [&] { return std::ssize(impl_->rows()); });
}

std::int64_t Table::appended() const {
  return internal::operation("read", *impl_,
                             [&] { return static_cast<std::int64_t>(impl_->data.rows().end); });
}

std::int64_t Table::wait(std::int64_t rows, Timeout timeout) const {
  return internal::operation("wait", *impl_, [&] {
    if (rows < 0) fail_invalid("rows cannot be negative");
    const shm::TableData& data = impl_->data;
    const Deadline deadline(timeout);
    // A rebinding wakes nobody.
    while (!data.await_appended(rows, Deadline(deadline.remaining(kInterruptInterval)))) {
      if (impl_->store->is_private()) fail_invalid(internal::kIsPickledTable);
      impl_->append_lock->check_not_replaced();
      if (impl_->readable->retired() == shm::kPurged)
        fail(ErrorCode::kConflict, "its store was purged; open it again");
      if (deadline.should_give_up()) {
        fail(ErrorCode::kTimeout, "only ", data.rows().end, " of ", rows, " rows have come",
             is_interrupted() ? "" : " after " + format_duration(timeout.duration()));
      }
    }
    return static_cast<std::int64_t>(data.rows().end);
  });
}

Table Store::table(Name name, const std::vector<Field>& fields, const TableOptions& options) const {
  return internal::operation("table", name, [&] {
    if (name) check_name(*name);
    if (options.capacity && *options.capacity < 1)
      fail_invalid("the capacity must be positive, not ", *options.capacity);
    const TableSpec spec{fields, static_cast<std::uint64_t>(options.capacity.value_or(0))};
    return make_table(impl_, name.value_or(""), impl_->create_table(name, spec));
  });
}

Table Store::table(std::string_view name, Timeout timeout) const {
  return internal::operation("table", name, [&] {
    check_name(name);
    internal::Attached attached = impl_->open(name, MapMode::kReadWrite, 0, timeout);
    internal::check_kind(attached, EntryKind::kTable, name);
    return make_table(impl_, name, std::move(attached));
  });
}

}  // namespace tensord
