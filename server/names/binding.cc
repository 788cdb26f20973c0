#include "server/names/binding.h"

#include <algorithm>

#include "core/fail.h"
#include "server/catalog/entry_checks.h"
#include "shm/channel/ring_format.h"

namespace tensord::server {
namespace {

// What malloc() takes for that.
constexpr std::uint64_t heap_bytes(std::uint64_t bytes) {
  return bytes == 0 ? 0 : std::max<std::uint64_t>(round_up(bytes + 8, 16), 32);
}

// On the heap and in the catalog, whose pages have a little overhead.
std::uint64_t text_cost(std::string_view text) {
  const bool is_inline = text.size() <= std::string().capacity();
  return (is_inline ? 0 : heap_bytes(text.size() + 1)) + text.size() + text.size() / 64;
}

constexpr std::uint64_t kTreeNodeBytes = 32;
constexpr std::uint64_t kStoredNameBytes = 32;  // The rest of its row.
constexpr std::uint64_t kStoredMemberBytes = 24;
constexpr std::uint64_t kStoredDimensionBytes = 6;

Allocation allocate_for(Allocator& allocator, const Blueprint& blueprint) {
  const Contents& contents = blueprint.contents;
  if (contents.table) return {allocator.allocate_table(*contents.table), {}};
  if (contents.queue) return {allocator.allocate_channel(contents), {}};
  std::vector<std::uint64_t> sizes;
  sizes.reserve(contents.members.size());
  for (const Member& member : contents.members) sizes.push_back(nbytes(member.layout));
  return allocator.allocate(blueprint.kind, blueprint.space, sizes, blueprint.filling, 0,
                            blueprint.tracks_holds);
}

}  // namespace

std::uint64_t least_description_cost(std::size_t members) {
  return members * (sizeof(Member) + kStoredMemberBytes);
}

std::uint64_t description_cost(std::string_view name, const Contents& contents) {
  // The registry and the segment table each have the name in a node.
  std::uint64_t bytes =
      2 * (heap_bytes(kTreeNodeBytes + 2 * sizeof(std::string)) + text_cost(name)) +
      heap_bytes(sizeof(Binding) + 16) + kStoredNameBytes +
      least_description_cost(contents.members.size());
  for (const Member& member : contents.members) {
    const std::size_t rank = member.layout.shape.size();
    bytes += text_cost(member.key) + 2 * heap_bytes(rank * sizeof(std::int64_t)) +
             rank * kStoredDimensionBytes;
  }
  for (const Field& field : contents.table ? contents.table->fields : std::span<const Field>()) {
    bytes += sizeof field + kStoredMemberBytes + text_cost(field.key) +
             heap_bytes(field.shape.size() * sizeof(std::int64_t));
  }
  for (const auto& [key, value] : contents.metadata)
    bytes += heap_bytes(kTreeNodeBytes + 2 * sizeof(std::string)) + 8 + text_cost(key) +
             text_cost(value);
  return bytes;
}

void charge_description(Reclaimer& reclaimer, DescriptionCharge& charge, EntryKind kind,
                        std::uint64_t bytes) {
  if (kind != EntryKind::kBundle) return reclaimer.raise(charge, bytes);
  with_context("for its keys, shapes and metadata", [&] { reclaimer.raise(charge, bytes); });
}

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
    const shm::Header& header = existing.lease.record().header;
    if (header.undo_bytes < std::min(space.undo_bytes, header.data_bytes)) {
      fail_taken(existing, header.undo_bytes == 0
                               ? " that is not atomic"
                               : " whose undo log holds only " + format_bytes(header.undo_bytes));
    }
  };
  return {EntryKind::kTensor,
          {{{"", {}, layout}}, {}},
          space,
          {to_element(fill, layout.dtype), element_size(layout.dtype)},
          check};
}

Blueprint channel_blueprint(std::vector<Member> fields, std::optional<std::uint32_t> slots,
                            std::optional<bool> drops_oldest, std::optional<bool> is_broadcast) {
  constexpr std::uint32_t kDefaultSlots = 8;
  const Contents planned = shm::plan_channel(
      std::move(fields),
      {slots.value_or(kDefaultSlots), drops_oldest.value_or(false), is_broadcast.value_or(false)});
  const auto check = [=](const Binding& existing) {
    if (existing.record.kind != EntryKind::kChannel) fail_taken(existing);
    const Contents& actual = existing.record.contents;
    Contents wanted = planned;
    wanted.queue = {slots.value_or(actual.queue->slots),
                    drops_oldest.value_or(actual.queue->drops_oldest),
                    is_broadcast.value_or(actual.queue->is_broadcast)};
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

Blueprint table_blueprint(TableSpec spec) {
  const shm::TableLayout checked(spec);
  const auto check = [spec](const Binding& existing) {
    const std::optional<TableSpec>& actual = existing.record.contents.table;
    if (!actual) fail_taken(existing);
    const auto sorted = [](std::vector<Field> fields) {
      std::ranges::sort(fields, {}, &Field::key);
      return fields;
    };
    if ((spec.capacity != 0 && spec.capacity != actual->capacity) ||
        sorted(spec.fields) != sorted(actual->fields))
      fail_taken(existing, ", not " + describe_table(spec));
  };
  return {EntryKind::kTable, {{}, {}, {}, std::move(spec)}, {}, Filling::any(), check};
}

Binding stage(Allocator& allocator, Blueprint blueprint) {
  Contents& contents = blueprint.contents;
  contents.members.shrink_to_fit();
  DescriptionCharge charge;
  charge_description(allocator.reclaimer(), charge, blueprint.kind, description_cost("", contents));
  auto [lease, storages] = allocate_for(allocator, blueprint);
  for (std::size_t i = 0; i < storages.size(); ++i) contents.members[i].storage = storages[i];
  const std::uint64_t bytes = payload_bytes(contents);
  return {{blueprint.kind, 0, lease.record().header.id, std::move(contents)},
          bytes,
          std::move(lease),
          std::move(charge)};
}

Binding stage(SegmentTable& table, EntryRecord record, const shm::Ticket* ticket) {
  const std::uint64_t bytes = payload_bytes(record.contents);
  SegmentTable::Lease lease = table.lease(record.segment, ticket, record.contents);
  return {std::move(record), bytes, std::move(lease)};
}

void check_retention(const Binding& binding) {
  const EntryRecord& record = binding.record;
  if (record.retention.seals() && record.kind != EntryKind::kBundle)
    fail_invalid("keep, persist and evictable are only for bundles, and this is ",
                 record.contents.table ? "a table" : "one tensor");
  if (record.retention.persist && binding.lease.record().gpu)
    fail(ErrorCode::kUnsupported, "persist is only for host memory; give the device \"cpu\"");
}

void fail_not_found() { fail(ErrorCode::kNotFound, "nothing has this name"); }

void fail_taken(const Binding& binding, std::string_view difference) {
  fail(ErrorCode::kAlreadyExists, "the name is taken by ", describe(binding.record), difference);
}

}  // namespace tensord::server
