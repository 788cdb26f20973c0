#include "server/names/registry.h"

#include <algorithm>
#include <unordered_map>

#include "core/fail.h"
#include "core/names.h"
#include "os/crash_point.h"
#include "server/catalog/entry_checks.h"
#include "server/host/log.h"

namespace tensord::server {
namespace {

template <typename... Parts>
[[noreturn]] void fail_taken(const Binding& binding, const Parts&... difference) {
  fail(ErrorCode::kAlreadyExists, "the name is taken by ", describe(binding.record), difference...);
}

void check_agrees(const Binding& binding, const Registry::Create& create) {
  const EntryRecord& record = binding.record;
  if (!create.exist_ok) fail_taken(binding);
  if (record.kind != EntryKind::kTensor || record.contents.members[0].layout != create.layout)
    fail_taken(binding, ", not a contiguous ", create.layout.dtype, " tensor of shape ",
               create.layout.shape);
  if (!create.space.is_where(binding.lease.record()))
    fail_taken(binding, " on another device, or shared in another way");
}

// The order of the fields does not matter.
void check_agrees(const Binding& binding, const Registry::CreateChannel& create) {
  if (binding.record.kind != EntryKind::kChannel) fail_taken(binding);
  const Contents& actual = binding.record.contents;
  Contents wanted = create.planned;
  if (!create.slots_matter) wanted.queue->slots = actual.queue->slots;
  if (!create.overflow_matters) wanted.queue->drops_oldest = actual.queue->drops_oldest;
  const auto same = [](const Member& a, const Member& b) {
    return a.key == b.key && a.layout == b.layout;
  };
  if (wanted.queue != actual.queue ||
      !std::is_permutation(actual.members.begin(), actual.members.end(), wanted.members.begin(),
                           wanted.members.end(), same)) {
    fail_taken(binding, ", not ", describe_channel(wanted));
  }
}

std::shared_ptr<Binding> leased(EntryRecord record, SegmentTable& table,
                                const shm::Ticket* ticket) {
  const std::uint64_t bytes = payload_bytes(record.contents);
  SegmentTable::Lease lease = table.lease(record.segment, ticket, bytes);
  return std::make_shared<Binding>(Binding{std::move(record), bytes, std::move(lease)});
}

// Those whose versions users see.
Cells cells_of(const Binding& binding) {
  const EntryRecord& record = binding.record;
  if (record.kind == EntryKind::kTensor)
    return {record.segment, record.contents.members[0].storage.lock_index, 1};
  return {record.segment, 0,
          record.kind == EntryKind::kBundle ? binding.lease.record().header.lock_count : 0};
}

// A name's next tensors start above its last ones, so that no version stands for two states.
Unbinding unbinding_of(const Binding& binding, const SegmentFiles& files) {
  // Calls that found the old tensor in time, and whoever still holds it, go on counting.
  constexpr std::uint64_t kMargin = 1'000'000;
  const Cells cells = cells_of(binding);
  Unbinding unbinding{.segment = cells.segment, .lock_index = cells.first};
  if (cells.count == 0) return unbinding;
  const std::optional<std::uint64_t> highest = files.highest_version(cells);
  unbinding.first_version = highest ? *highest + kMargin : above_lost_counts();
  return unbinding;
}

void check_revision(const BindingPtr& binding, std::optional<std::uint64_t> expected) {
  const std::uint64_t actual = binding ? binding->record.revision : 0;
  if (!expected || *expected == actual) return;
  fail(ErrorCode::kConflict, binding ? str_cat("it is at version ", actual) : "it does not exist",
       " but version ", *expected, " was expected");
}

[[noreturn]] void fail_not_found() { fail(ErrorCode::kNotFound, "nothing has this name"); }

}  // namespace

// Marks a name as being created, and lets go of the mutex, for as long as it lives.
class Registry::Reservation {
 public:
  Reservation(Registry& registry, std::unique_lock<std::mutex>& lock, const std::string& name)
      : registry_(registry), lock_(lock), position_(registry.creating_.insert(name).first) {
    lock.unlock();
  }
  Reservation(const Reservation&) = delete;
  Reservation& operator=(const Reservation&) = delete;
  ~Reservation() {
    lock_.lock();
    registry_.waiters_.wake(*position_);
    registry_.creating_.erase(position_);
  }

 private:
  Registry& registry_;
  std::unique_lock<std::mutex>& lock_;
  std::set<std::string>::iterator position_;
};

Registry::Registry(Catalog& catalog, Snapshot& snapshot, SegmentTable& table, Allocator& allocator,
                   const SegmentFiles& files, const GpuMemory& gpus, const Limits& limits)
    : catalog_(catalog),
      table_(table),
      allocator_(allocator),
      files_(files),
      gpus_(gpus),
      max_names_(limits.names),
      waiters_(limits.waiting_calls),
      log_(catalog.revision()) {
  std::unordered_map<shm::SegmentId, std::optional<std::string>> damage;
  for (auto& [name, record] : snapshot.entries) {
    const auto [known, is_new] = damage.try_emplace(record.segment);
    if (is_new) known->second = files.damage(record.segment);
    // The name stays, so that opening it explains the damage and deleting it works.
    if (known->second)
      log_line(LogLevel::kError, "cannot serve ", quote(name), ": ", *known->second);
    const BindingPtr binding = leased(std::move(record), table, nullptr);
    if (gpus.is_lost(binding->lease.record()))
      log_line(LogLevel::kError, quote(name), " was on a GPU, and is lost");
    count(*binding, 1);
    bindings_.emplace(std::move(name), binding);
  }
  // The last daemon may have died between its last change and telling the clients.
  for (const Unbinding& last : snapshot.unbindings) {
    if (last.revision == catalog.revision() && table.data_bytes(last.segment) != 0)
      files.retire(table.keep(last.segment, nullptr).record(), last.lock_index);
  }
}

BindingPtr Registry::create(const std::string& name, const Create& create,
                            const Cancelled& cancelled) {
  const DType dtype = create.layout.dtype;
  check_fits(create.fill, dtype);
  const auto make = [&] {
    const std::uint64_t bytes = nbytes(create.layout);
    auto [lease, storages] =
        allocator_.allocate(EntryKind::kTensor, create.space, std::span(&bytes, 1),
                            {to_element(create.fill, dtype), element_size(dtype)});
    const shm::SegmentId segment = lease.record().header.id;
    return Binding{{EntryKind::kTensor, 0, segment, {{{"", storages[0], create.layout}}, {}}},
                   bytes,
                   std::move(lease)};
  };
  return find_or_make(
      name, create.request, cancelled,
      [&](const Binding& binding) { check_agrees(binding, create); }, make);
}

BindingPtr Registry::create(const std::string& name, const CreateChannel& create,
                            const Cancelled& cancelled) {
  const auto make = [&] {
    SegmentTable::Lease lease = allocator_.allocate_channel(create.planned);
    const shm::SegmentId segment = lease.record().header.id;
    return Binding{{EntryKind::kChannel, 0, segment, create.planned},
                   payload_bytes(create.planned),
                   std::move(lease)};
  };
  return find_or_make(
      name, create.request, cancelled,
      [&](const Binding& binding) { check_agrees(binding, create); }, make);
}

BindingPtr Registry::find_or_make(const std::string& name, RequestId request,
                                  const Cancelled& cancelled,
                                  const std::function<void(const Binding&)>& check,
                                  const std::function<Binding()>& make) {
  const auto existing = [&] {
    BindingPtr binding = find(name);
    const auto revision = catalog_.revision_made_by(request);
    if (revision && !(binding && binding->record.revision == *revision))
      fail(ErrorCode::kNotFound, "it was created, but has been deleted or replaced since");
    if (binding && !revision) check(*binding);
    return binding;
  };
  check_name(name);
  std::unique_lock lock(mutex_);
  while (creating_.contains(name)) waiters_.pause(lock, {name}, Deadline(kForever), cancelled);
  if (BindingPtr binding = existing()) return binding;
  std::shared_ptr<Binding> made;
  {
    const Reservation reservation(*this, lock, name);
    made = std::make_shared<Binding>(make());
    crash_point("a tensor is filled");
  }
  if (BindingPtr binding = existing()) return binding;  // A commit does not wait for us.
  return rebind(name, std::move(made), request);
}

std::uint64_t Registry::commit(const std::string& name, Commit commit) {
  check_name(name);
  // Before the segment is looked up: it may be gone again by the time of a retry.
  if (const auto revision = catalog_.revision_made_by(commit.request)) return *revision;
  auto binding =
      leased({commit.kind, 0, commit.segment, std::move(commit.contents)}, table_, &commit.ticket);
  check_entry(binding->record, binding->lease.record());
  gpus_.check_not_lost(binding->lease.record());
  const std::lock_guard lock(mutex_);
  if (const auto revision = catalog_.revision_made_by(commit.request)) return *revision;
  const BindingPtr old = find(name);
  check_revision(old, commit.if_revision);
  if (old && (!commit.overwrite || old->record.kind != commit.kind)) fail_taken(*old);
  return rebind(name, std::move(binding), commit.request)->record.revision;
}

BindingPtr Registry::open(std::string_view name, std::uint64_t newer_than, Timeout timeout,
                          const Cancelled& cancelled) {
  const Deadline deadline(timeout);
  std::unique_lock lock(mutex_);
  while (true) {
    BindingPtr binding = find(name);
    if (binding && binding->record.revision > newer_than) return binding;
    if (deadline.expired()) {
      if (binding) fail(ErrorCode::kTimeout, "it is still at version ", binding->record.revision);
      if (timeout.duration().count() == 0) fail_not_found();
      fail(ErrorCode::kTimeout, "the name did not appear in time");
    }
    binding.reset();  // Waiting must not keep an old version's memory.
    waiters_.pause(lock, {name}, deadline, cancelled);
  }
}

bool Registry::is_at(std::string_view name, std::uint64_t revision) {
  const std::lock_guard lock(mutex_);
  const BindingPtr binding = find(name);
  return binding && binding->record.revision == revision;
}

void Registry::remove(const std::string& name, std::optional<std::uint64_t> if_revision,
                      RequestId request) {
  check_name(name);
  const std::lock_guard lock(mutex_);
  if (catalog_.revision_made_by(request)) return;
  const BindingPtr binding = find(name);
  if (!binding) fail_not_found();
  check_revision(binding, if_revision);
  rebind(name, nullptr, request);
}

std::vector<std::pair<std::string, BindingPtr>> Registry::list(std::string_view prefix,
                                                               std::string_view after,
                                                               std::size_t limit) {
  std::vector<std::pair<std::string, BindingPtr>> page;
  const std::lock_guard lock(mutex_);
  auto next = after < prefix ? bindings_.lower_bound(prefix) : bindings_.upper_bound(after);
  for (; next != bindings_.end() && next->first.starts_with(prefix) && page.size() < limit;
       ++next) {
    page.emplace_back(*next);
  }
  return page;
}

std::uint64_t Registry::revision() {
  const std::lock_guard lock(mutex_);
  return log_.revision();
}

std::vector<Event> Registry::events_after(std::uint64_t revision, std::string_view prefix,
                                          const Cancelled& cancelled) {
  std::unique_lock lock(mutex_);
  while (log_.revision() == revision)
    waiters_.pause(lock, {prefix, true}, Deadline(kForever), cancelled);
  return log_.after(revision);
}

Registry::Counts Registry::counts() {
  const std::lock_guard lock(mutex_);
  return counts_;
}

void Registry::interrupt_waits() {
  const std::lock_guard lock(mutex_);
  waiters_.interrupt();
}

BindingPtr Registry::find(std::string_view name) const {
  const auto found = bindings_.find(name);
  return found != bindings_.end() ? found->second : nullptr;
}

// Binds the name to `binding`, or frees it if that is null.
BindingPtr Registry::rebind(const std::string& name, std::shared_ptr<Binding> binding,
                            RequestId request) {
  const BindingPtr old = find(name);
  if (binding) check_room(old.get(), *binding);
  const auto unbinding = old ? std::optional(unbinding_of(*old, files_)) : std::nullopt;
  const std::uint64_t first_version =
      std::max(catalog_.first_version(name), unbinding ? unbinding->first_version : 0);
  if (binding && first_version != 0) files_.raise_versions(cells_of(*binding), first_version);
  const std::uint64_t revision =
      catalog_.change(name, old ? old->record.revision : 0, binding ? &binding->record : nullptr,
                      request, unbinding);
  if (binding) {
    binding->record.revision = revision;
    count(*binding, 1);
    bindings_[name] = binding;
  } else {
    bindings_.erase(name);
  }
  if (old) {
    count(*old, -1);
    files_.retire(old->lease.record(), unbinding->lock_index);
  }
  log_.add({name, (binding ? binding : old)->record.kind, revision, !binding});
  waiters_.wake(name);
  crash_point("a change is applied");
  return binding;
}

void Registry::check_room(const Binding* old, const Binding& binding) const {
  if (old == nullptr && bindings_.size() >= max_names_)
    fail(ErrorCode::kOutOfMemory, "the limit of ", max_names_,
         " names is reached; delete some, or raise --max-names");
  const std::uint64_t freed = old != nullptr ? description_bytes(old->record.contents) : 0;
  if (description_bytes_ - freed + description_bytes(binding.record.contents) >
      kMaxDescriptionBytes) {
    fail(ErrorCode::kOutOfMemory,
         "the keys, shapes and metadata of all the names would pass the limit of ",
         format_bytes(kMaxDescriptionBytes), "; delete some");
  }
}

// `change` is 1 or -1.
void Registry::count(const Binding& binding, int change) {
  const EntryKind kind = binding.record.kind;
  (kind == EntryKind::kTensor   ? counts_.tensors
   : kind == EntryKind::kBundle ? counts_.bundles
                                : counts_.channels) += change;
  description_bytes_ += change * description_bytes(binding.record.contents);
}

}  // namespace tensord::server
