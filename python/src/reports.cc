// The connection's calls that only describe a store.
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "client/store/first_names.h"
#include "python/src/argument.h"

namespace tensord::python {
namespace {

// With a limit of 0, all of them.
nb::list list(const Store& store, nb::handle prefix, std::uint32_t limit) {
  const auto fetch = [&, text = to_text(prefix, "the prefix")] {
    return limit == 0 ? store.list(text) : internal::list_first(store, text, limit);
  };
  nb::list rows;
  for (const Entry& entry : call(Work::kLong, fetch)) {
    rows.append(
        nb::make_tuple(entry.name, to_string(entry.kind), entry.nbytes,
                       entry.dtype == DType{} ? "" : to_string(entry.dtype), to_tuple(entry.shape),
                       entry.device, entry.lost, entry.atomic, entry.undo_bytes, entry.keep,
                       entry.persist, entry.evictable, entry.disk_version, entry.only_on_disk,
                       entry.kind == EntryKind::kTable ? nb::cast(entry.row_count) : nb::none()));
  }
  return rows;
}

bool contains(const Store& store, nb::handle name) {
  std::string text;
  return nb::try_cast(name, text) && call(Work::kLong, [&] { return store.contains(text); });
}

nb::tuple locks(const Store& store, nb::handle prefix) {
  const LockReport report =
      call(Work::kLong, [&, text = to_text(prefix, "the prefix")] { return store.locks(text); });
  nb::list held;
  for (const HeldLock& lock : report.held) {
    held.append(nb::make_tuple(lock.name, lock.key, lock.storage_count, lock.write, lock.holder,
                               lock.held_for.count()));
  }
  return nb::make_tuple(held, report.torn, report.truncated);
}

nb::list holder_rows(const std::vector<Holder>& holders) {
  nb::list rows;
  for (const Holder& each : holders) {
    rows.append(nb::make_tuple(each.name, to_string(each.state), each.nbytes, each.reference_count,
                               each.pid, each.process, each.has_gone));
  }
  return rows;
}

nb::list holders(const Store& store) {
  return holder_rows(call(Work::kLong, [&] { return store.holders(); }));
}

nb::tuple status(const Store& store) {
  const Status s = call(Work::kLong, [&] { return store.status(); });
  nb::list gpus;
  for (const GpuStatus& gpu : s.gpus)
    gpus.append(nb::make_tuple(gpu.uuid, gpu.name, gpu.limit_bytes, gpu.used_bytes));
  return nb::make_tuple(s.version, s.pid, s.limit_bytes, s.used_bytes, s.unnamed_bytes,
                        s.stranded_bytes, s.pooled_bytes, s.tensor_count, s.bundle_count,
                        s.channel_count, s.segment_count, s.deleted_bytes, s.store_id, gpus,
                        holder_rows(s.holders), s.pinned_bytes, s.description_bytes, s.daemon_bytes,
                        s.catalog_bytes, s.shm_free_bytes, s.shm_others_bytes, s.disk_bytes,
                        s.earlier_bytes, from_bytes(s.data_dir), s.table_count);
}

}  // namespace

void bind_reports(nb::class_<Store>& connection) {
  connection.def("list", list, nb::arg().none(), nb::arg())
      .def("contains", contains, nb::arg().none())
      .def("locks", locks, nb::arg().none())
      .def("status", status)
      .def("holders", holders);
}

}  // namespace tensord::python
