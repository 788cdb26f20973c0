#include "server/values/value_calls.h"

#include "core/fail.h"
#include "ops/transfer.h"
#include "server/catalog/entry_checks.h"
#include "server/values/value_stream.h"
#include "shm/table/table_data.h"

namespace tensord::server {
namespace {

using namespace std::chrono_literals;

Target select(const CallContext& call, DataCall& data, const Selection& selection) {
  data.use_names_of(selection.lock_token);
  Target target = data.attachments.tensor(selection.address);
  target.layout = selection.slice(std::move(target.layout));
  call.running.keep_revision(target.revision);
  return target;
}

// The layout of those rows, which it checks.
Layout gathered(const Target& target, Dims rows) {
  return with_context([&] { return target.lock->label(); },
                      [&] {
                        Shape shape = target.layout.shape;
                        if (shape.empty()) fail_invalid("a single value has no rows");
                        const shm::RowRange all{0, static_cast<std::uint64_t>(shape[0])};
                        for (const std::int64_t row : rows) all.at(row);
                        shape[0] = std::ssize(rows);
                        return contiguous_layout(std::move(shape), target.layout.dtype);
                      });
}

// Waits until the tensor has left that version, or is torn. False if it loses its name first.
bool await_change(const CallContext& call, const Binding& binding, const std::string& name,
                  std::uint64_t version) {
  DataCall data(call);
  const Target target = data.attachments.tensors(binding, {name, {}}).front();
  try {
    if (!data.attachments.await_version(target, version, Deadline(kForever))) throw Interrupted();
    return true;
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kNotFound && error.code() != ErrorCode::kConflict) throw;
    return false;
  }
}

// It rises with each write to any of them. Damage counts as none, and is for the export to report.
std::uint64_t count_writes(const CallContext& call, const Cells& cells) {
  return call.store.files().versions(cells).value_or(SegmentFiles::Versions()).sum;
}

BindingPtr await_other_state(const CallContext& call, const std::string& name, const Stamp& known) {
  Registry& registry = call.store.registry();
  const std::uint64_t revision = known.store_id == call.store.id() ? known.revision : 0;
  while (true) {
    // It cannot be written, and looking at it would keep it from being evicted.
    if (registry.is_sealed_at(name, revision))
      return registry.open(name, revision, kForever, call.cancelled);
    BindingPtr binding = registry.open(name, 0, kForever, call.cancelled);
    const Cells cells = cells_of(*binding);
    if (binding->record.revision != revision || count_writes(call, cells) != known.version)
      return binding;
    if (binding->record.kind == EntryKind::kTensor) {
      if (await_change(call, *binding, name, known.version)) return binding;
      continue;
    }
    // No one futex tells of a write to any member, so look again: the more members, the later.
    binding.reset();
    try {
      return registry.open(name, revision, 50ms + cells.count * 2us, call.cancelled);
    } catch (const Error& error) {
      if (error.code() != ErrorCode::kTimeout) throw;
    }
  }
}

// A stream's pieces, as one run of exactly `total` bytes.
class Payload {
 public:
  Payload(const Receive<std::string>& receive, std::uint64_t total)
      : receive_(receive), total_(total) {}

  // Fills the memory with the next bytes, which must be elements of the dtype.
  void take(std::span<std::byte> into, const cuda::Gpu* gpu, DType dtype) {
    while (!into.empty()) {
      if (!has_more()) fail_invalid("the data has ", taken_, " bytes but must have ", total_);
      const auto bytes = rest_.first(std::min(rest_.size(), into.size()));
      check_values(dtype, bytes);
      ops::copy_bytes(into.data(), gpu, bytes);
      into = into.subspan(bytes.size());
      rest_ = rest_.subspan(bytes.size());
      taken_ += bytes.size();
    }
  }

  void expect_end() {
    if (has_more()) fail_invalid("the data has more than the ", total_, " bytes that it must have");
  }

 private:
  bool has_more() {
    while (rest_.empty() && receive_(piece_)) rest_ = std::as_bytes(std::span(piece_));
    return !rest_.empty();
  }

  const Receive<std::string>& receive_;
  const std::uint64_t total_;
  std::uint64_t taken_ = 0;
  std::string piece_;
  std::span<const std::byte> rest_;  // Of the piece.
};

}  // namespace

void read_values(const CallContext& call, const Selection& selection,
                 const ReadConditions& conditions,
                 const std::function<void(const Layout&, std::uint64_t, std::uint64_t)>& describe,
                 const std::function<void(std::string)>& send) {
  stream_values(call, send, [&](DataCall& data, ValueStream& stream) {
    if (conditions.kept_version) {
      if (!selection.lock_token.empty())
        fail_invalid("give bundle_version or lock_token, not both");
      const std::string name(parse_address(selection.address).name);
      data.attachments.set_bindings({{name, with_context(quote(name), [&] {
                                        return call.store.registry().open_version(
                                            name, *conditions.kept_version, call.cancelled);
                                      })}});
    }
    const Target target = select(call, data, selection);
    const std::uint64_t bundle_version = parse_address(selection.address).key ? target.revision : 0;
    if (conditions.bundle_version && *conditions.bundle_version != bundle_version) {
      fail(ErrorCode::kConflict, target.lock->label(), " is of bundle version ", bundle_version,
           " but version ", *conditions.bundle_version, " was expected");
    }
    const Layout layout = selection.rows ? gathered(target, *selection.rows) : target.layout;
    data.lock({{target.lock.get(), shm::Mode::kRead, conditions.allow_torn}}, selection.lock_token);
    describe(layout, data.version(target), bundle_version);
    stream.begin(nbytes(layout));
    if (!selection.rows) return stream.add(target.view());
    if (nbytes(layout) > 0) stream.add_rows(target.view(), *selection.rows);
  });
}

void export_values(const CallContext& call, const std::string& name, std::optional<Stamp> unless,
                   const std::function<std::uint64_t(const EntryRecord&)>& describe,
                   const std::function<void(const Stamp&, std::string)>& send) {
  check_name(name);
  Stamp stamp{call.store.id()};
  const auto send_piece = [&](std::string piece) { send(stamp, std::move(piece)); };
  stream_values(call, send_piece, [&](DataCall& data, ValueStream& stream) {
    BindingPtr binding =
        unless ? await_other_state(call, name, *unless) : call.store.registry().open(name);
    const Cells cells = cells_of(*binding);
    stamp.revision = binding->record.revision;
    call.running.keep_revision(stamp.revision);
    call.running.hold_memory(2 * description_bytes(binding->record.contents));

    std::vector<std::span<std::byte>> storages;
    std::uint64_t bytes = 0;
    const cuda::Gpu* gpu = nullptr;
    std::uint64_t described = 0;
    {
      std::vector<std::shared_ptr<const shm::Lockable>> locks;
      std::vector<shm::LockRequest> requests;
      data.attachments.for_each_storage(*binding, name, [&](const Target& target) {
        requests.push_back({locks.emplace_back(target.lock).get(), shm::Mode::kRead});
        bytes += storages.emplace_back(target.data, target.storage.byte_size).size();
        gpu = target.gpu;
      });
      described = describe(binding->record);
      binding.reset();
      data.lock(std::move(requests), "");
    }
    stamp.version = count_writes(call, cells);
    // The client may take long from here on.
    call.running.hold_memory(
        std::min(call.running.held_memory(), described + std::span(storages).size_bytes()));
    stream.begin(bytes);
    for (const std::span<std::byte> storage : storages) {
      const std::array shape = {std::ssize(storage)};
      stream.add({storage.data(), DType::kUInt8, shape, std::array<std::int64_t, 1>{1}, gpu});
    }
  });
}

std::uint64_t write_values(const CallContext& call, const Selection& selection,
                           std::optional<DType> dtype, std::optional<std::uint64_t> if_version,
                           const Receive<std::string>& receive) {
  DataCall data(call);
  const Target target = select(call, data, selection);
  const Layout layout = contiguous_layout(target.layout.shape, dtype.value_or(target.layout.dtype));
  const std::span<std::byte> collected =
      with_context("the daemon collects a write before it applies it, so write in slices",
                   [&] { return data.await_buffer(nbytes(layout)); });
  with_context([&] { return str_cat(target.lock->label(), ", ", layout.dtype, " ", layout.shape); },
               [&] {
                 Payload payload(receive, collected.size());
                 payload.take(collected, nullptr, layout.dtype);
                 payload.expect_end();
               });

  const StopGate::Pass pass = call.stop.admit_call();
  const bool repairs = target.lock->is_covered_by(target.layout);
  data.lock({{target.lock.get(), shm::Mode::kWrite, repairs}}, selection.lock_token);
  return data.change(target, if_version, [&](const ops::Destination& out) {
    ops::copy(out, ops::view_of(collected.data(), layout));
  });
}

std::uint64_t publish_values(const CallContext& call, const std::string& name,
                             const std::function<Contents()>& describe, const MemorySpace& space,
                             const Registry::Conditions& conditions,
                             const Receive<std::string>& receive) {
  check_name(name);
  DataCall data(call);
  Binding staged = call.running.with_room([&] {
    Blueprint blueprint{EntryKind::kBundle, describe(), space, Filling::any()};
    check_keys(blueprint.contents);
    return stage(call.store.allocator(), std::move(blueprint));
  });
  call.running.keep_bytes(staged.bytes);
  Payload payload(receive, staged.bytes);
  for (const Member& member : staged.record.contents.members) {
    const Target target = data.attachments.attach(staged.lease, member);
    payload.take({target.data, member.storage.byte_size}, target.gpu, member.layout.dtype);
  }
  payload.expect_end();
  data.attachments.check_intact();

  const StopGate::Pass pass = call.stop.admit_call();
  return call.store.registry().commit(
      name, [&] { return std::move(staged); }, conditions);
}

std::uint64_t put_values(const CallContext& call, const std::string& name, const Layout& layout,
                         std::span<const std::byte> values, const MemorySpace& space,
                         const Registry::Conditions& conditions) {
  check_data(layout, values);
  const auto staged = [&] {
    // Nobody maps it yet, so a small one can be freed alone.
    const Blueprint blueprint{
        EntryKind::kTensor, {{{"", {}, layout}}, {}}, space, Filling::any(), {}, true};
    Binding binding = stage(call.store.allocator(), blueprint);
    DataCall data(call);
    const Target target =
        data.attachments.attach(binding.lease, binding.record.contents.members[0]);
    ops::copy_bytes(target.data, target.gpu, values);
    data.attachments.check_intact();
    return binding;
  };
  return call.running.with_room(
      [&] { return call.store.registry().commit(name, staged, conditions); });
}

}  // namespace tensord::server
