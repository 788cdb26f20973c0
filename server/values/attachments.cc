#include "server/values/attachments.h"

#include <algorithm>

#include "core/fail.h"
#include "server/values/fault_guard.h"

namespace tensord::server {
namespace {

void check_has_members(const EntryRecord& record) {
  if (record.kind == EntryKind::kChannel)
    fail_invalid("it is a channel, not a tensor or a bundle; call Send or Receive");
  if (record.kind == EntryKind::kTable) fail_invalid("it is a table, not a tensor or a bundle");
}

std::string address_of(const EntryRecord& record, std::string_view name, const Member& member) {
  return record.kind == EntryKind::kBundle ? str_cat(name, ":", member.key) : std::string(name);
}

}  // namespace

class Attachments::Mapped : public shm::Segment {
 public:
  using Segment::Segment;

  bool has_faulted() const noexcept {
    return control_guard_.has_faulted() || data_guard_.has_faulted() || log_guard_.has_faulted();
  }

 private:
  FaultGuard control_guard_{control()};
  FaultGuard data_guard_{external() != nullptr ? std::span<std::byte>() : data()};
  FaultGuard log_guard_{log()};
};

Attachments::Attachments(ServerState& store, MemberIndex& members,
                         std::shared_ptr<shm::Liveness> liveness)
    : store_(store), members_(members), liveness_(std::move(liveness)) {}

Attachments::~Attachments() = default;

std::shared_ptr<const Attachments::Mapped> Attachments::map(const SegmentRecord& record,
                                                            std::span<std::byte> on_gpu) const {
  const shm::SegmentId id = record.header.id;
  // The file's header is consistent, but only the catalog's says what the members may reach.
  const auto check = [&](const shm::Header& header) {
    if (header.lock_count != record.header.lock_count ||
        header.data_bytes != record.header.data_bytes ||
        header.undo_bytes != record.header.undo_bytes)
      fail(ErrorCode::kUnavailable, "segment ", format_hex(id),
           " is damaged: its header was overwritten");
  };
  RecentMappings& recent = store_.segments().recent_mappings();
  const bool is_reusable = !record.gpu && liveness_ == store_.liveness();
  if (auto mapped = std::static_pointer_cast<const Mapped>(is_reusable ? recent.find(id) : nullptr);
      mapped && !mapped->has_faulted()) {
    check(shm::read_header(store_.files().borrow(id)->get(), id));
    return mapped;
  }
  const auto external =
      record.gpu ? std::make_shared<shm::ExternalData>(shm::ExternalData{on_gpu, record.gpu->grace})
                 : nullptr;
  auto mapped =
      std::make_shared<const Mapped>(store_.files().open_existing(id).get(), shm::SegmentKey{id},
                                     MapMode::kReadWrite, liveness_, external);
  check(mapped->header());
  if (is_reusable) recent.keep(mapped);
  return mapped;
}

Target Attachments::attach(const SegmentTable::Lease& lease, const Member& member,
                           std::string name) {
  const SegmentRecord& record = lease.record();
  const shm::SegmentId id = record.header.id;
  const GpuMemory::Location on_gpu = store_.gpus().locate(record);
  if (!segments_.contains(id)) {
    std::shared_ptr<const Mapped> mapped = map(record, on_gpu.bytes);
    leases_.push_back(store_.segments().keep(id, nullptr));
    segments_.emplace(id, std::move(mapped));
  }
  const std::shared_ptr<const Mapped>& segment = segments_.at(id);
  return {shm::Lockable::make(segment, member.storage, std::move(name)), member.storage,
          member.layout, segment->data().data() + member.storage.byte_offset, on_gpu.gpu};
}

Target Attachments::whole(const Binding& binding, std::string name) {
  Target target = attach(binding.lease, {}, std::move(name));
  target.revision = binding.record.revision;
  return target;
}

Target Attachments::tensor(const std::string& address) {
  return std::move(find(address, false).front());
}

std::vector<Target> Attachments::tensors(const std::string& address) { return find(address, true); }

std::vector<Target> Attachments::find(const std::string& address, bool may_be_bundle) {
  return with_context(
      [&] { return quote(address); },
      [&] {
        const Address parsed = parse_address(address);
        while (true) {
          const auto known = bindings_.find(parsed.name);
          const bool is_known = known != bindings_.end();
          const BindingPtr binding = is_known ? known->second : store_.registry().open(parsed.name);
          if (binding->record.kind == EntryKind::kBundle && !parsed.key && !may_be_bundle)
            fail_invalid("it is a bundle, not a tensor; name one of its members as NAME:KEY");
          std::vector<Target> targets = tensors(*binding, parsed);
          for (const Target& target : targets) target.storage_lock().cell().reported.store(1);
          // A rebinding just now may have missed the marks.
          if (!is_known && store_.registry().open(parsed.name) != binding) continue;
          bindings_.emplace(parsed.name, binding);
          return targets;
        }
      });
}

std::vector<Target> Attachments::tensors(const Binding& binding, const Address& address) {
  const EntryRecord& record = binding.record;
  check_has_members(record);
  std::vector<Target> targets;
  for (const Member& member : address.key ? std::span(&members_.find(record, *address.key), 1)
                                          : std::span(record.contents.members)) {
    targets.emplace_back(attach(binding.lease, member, address_of(record, address.name, member)))
        .revision = record.revision;
  }
  return targets;
}

void Attachments::for_each_storage(const Binding& binding, std::string_view name,
                                   const std::function<void(const Target&)>& visit) {
  check_has_members(binding.record);
  std::vector<const Member*> members;
  members.reserve(binding.record.contents.members.size());
  for (const Member& member : binding.record.contents.members) members.push_back(&member);
  const auto lock_index = [](const Member* member) { return member->storage.lock_index; };
  std::ranges::sort(members, {},
                    [&](const Member* member) { return std::pair(lock_index(member), member); });
  members.erase(std::ranges::unique(members, {}, lock_index).begin(), members.end());
  for (const Member* const member : members)
    visit(attach(binding.lease, *member, address_of(binding.record, name, *member)));
}

std::span<std::byte> Attachments::buffer(std::uint64_t bytes) {
  const Allocation allocation =
      store_.allocator().allocate(std::nullopt, {}, std::span(&bytes, 1), Filling::any());
  return {attach(allocation.lease, {"", allocation.storages.at(0), {}}).data, bytes};
}

void Attachments::check_current(const Target& target) const {
  with_context(
      [&] { return target.lock->label(); },
      [&] {
        if (store_.registry().open(parse_address(target.lock->name).name)->record.revision !=
            target.revision)
          fail(ErrorCode::kConflict, "the name has been rebound meanwhile; call again");
      });
}

bool Attachments::await_version(const Target& target, std::uint64_t newer_than,
                                const Deadline& deadline) const {
  while (true) {
    const bool has_changed =
        target.storage_lock().wait(newer_than, Deadline(deadline.remaining(kInterruptInterval)));
    check_intact();
    check_current(target);
    if (has_changed || deadline.should_give_up()) return has_changed;
  }
}

void Attachments::check_intact() const {
  for (const auto& [id, segment] : segments_) {
    if (segment->has_faulted())
      fail(ErrorCode::kUnavailable, "segment ", format_hex(id),
           " is damaged: it was truncated during the call");
  }
}

}  // namespace tensord::server
