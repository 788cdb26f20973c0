#include "server/names/binding.h"

#include "core/fail.h"
#include "server/catalog/entry_checks.h"
#include "shm/channel/ring_format.h"

namespace tensord::server {

Cells cells_of(const Binding& binding) {
  const EntryRecord& record = binding.record;
  if (record.kind == EntryKind::kTensor)
    return {record.segment, record.contents.members[0].storage.lock_index, 1};
  return {record.segment, 0,
          record.kind == EntryKind::kBundle ? binding.lease.record().header.lock_count : 0};
}

Blueprint tensor_blueprint(const Layout& layout, const Scalar& fill, const MemorySpace& space,
                           bool exist_ok) {
  check_fits(fill, layout.dtype);
  const auto check = [=](const Binding& existing) {
    const EntryRecord& record = existing.record;
    if (!exist_ok) fail_taken(existing);
    if (record.kind != EntryKind::kTensor || record.contents.members[0].layout != layout)
      fail_taken(existing,
                 str_cat(", not a contiguous ", layout.dtype, " tensor of shape ", layout.shape));
    if (!space.is_where(existing.lease.record()))
      fail_taken(existing, " on another device, or shared in another way");
  };
  return {EntryKind::kTensor,
          {{{"", {}, layout}}, {}},
          space,
          {to_element(fill, layout.dtype), element_size(layout.dtype)},
          check};
}

Blueprint channel_blueprint(std::vector<Member> fields, std::optional<std::uint32_t> slots,
                            std::optional<bool> drops_oldest) {
  constexpr std::uint32_t kDefaultSlots = 8;
  const Contents planned = shm::plan_channel(std::move(fields), slots.value_or(kDefaultSlots),
                                             drops_oldest.value_or(false));
  const auto check = [=](const Binding& existing) {
    if (existing.record.kind != EntryKind::kChannel) fail_taken(existing);
    const Contents& actual = existing.record.contents;
    Contents wanted = planned;
    wanted.queue = {slots.value_or(actual.queue->slots),
                    drops_oldest.value_or(actual.queue->drops_oldest)};
    const auto same = [](const Member& a, const Member& b) {
      return a.key == b.key && a.layout == b.layout;
    };
    if (wanted.queue != actual.queue ||
        !std::is_permutation(actual.members.begin(), actual.members.end(), wanted.members.begin(),
                             wanted.members.end(), same))
      fail_taken(existing, ", not " + describe_channel(wanted));
  };
  return {EntryKind::kChannel, planned, {}, Filling::zeros(), check};
}

Binding stage(Allocator& allocator, Blueprint blueprint) {
  Contents& contents = blueprint.contents;
  std::vector<std::uint64_t> sizes;
  sizes.reserve(contents.members.size());
  for (const Member& member : contents.members) sizes.push_back(nbytes(member.layout));
  auto [lease, storages] =
      blueprint.kind == EntryKind::kChannel
          ? Allocation{allocator.allocate_channel(contents), {}}
          : allocator.allocate(blueprint.kind, blueprint.space, sizes, blueprint.filling);
  for (std::size_t i = 0; i < storages.size(); ++i) contents.members[i].storage = storages[i];
  const std::uint64_t bytes = payload_bytes(contents);
  return {
      {blueprint.kind, 0, lease.record().header.id, std::move(contents)}, bytes, std::move(lease)};
}

Binding stage(SegmentTable& table, EntryRecord record, const shm::Ticket* ticket) {
  const std::uint64_t bytes = payload_bytes(record.contents);
  SegmentTable::Lease lease = table.lease(record.segment, ticket, bytes);
  return {std::move(record), bytes, std::move(lease)};
}

void fail_taken(const Binding& binding, std::string_view difference) {
  fail(ErrorCode::kAlreadyExists, "the name is taken by ", describe(binding.record), difference);
}

}  // namespace tensord::server
