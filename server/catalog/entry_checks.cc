#include "server/catalog/entry_checks.h"

#include "core/fail.h"
#include "shm/channel/ring_format.h"
#include "shm/table/table_format.h"

namespace tensord::server {
namespace {

// The kind of thing that may live in such a segment.
std::optional<EntryKind> kind_in(SegmentKind segment) {
  switch (segment) {
    case SegmentKind::kTensor:
    case SegmentKind::kNamedSlab: return EntryKind::kTensor;
    case SegmentKind::kBundle: return EntryKind::kBundle;
    case SegmentKind::kBroadcast:
    case SegmentKind::kChannel: return EntryKind::kChannel;
    case SegmentKind::kTable: return EntryKind::kTable;
    default: return std::nullopt;
  }
}

}  // namespace

void check_entry(const EntryRecord& entry, const SegmentRecord& segment) {
  const Contents& contents = entry.contents;
  if (kind_in(segment.kind) != entry.kind)
    fail_invalid("the segment was allocated for another kind of thing");
  if (contents.table.has_value() != segment.is_table())
    fail_invalid("a table has fields, and nothing else does");
  if (contents.table) {
    if (!contents.members.empty()) fail_invalid("a table has no members");
    shm::check_table(*contents.table, segment.header);
  }
  if (entry.kind == EntryKind::kChannel) return shm::check_channel(contents, segment.header);
  if (contents.queue) fail_invalid("only a channel has a queue");
  if (entry.kind == EntryKind::kTensor && contents.members.size() != 1)
    fail_invalid("a tensor has one member, not ", contents.members.size());
  check_keys(contents);
  check_placement(contents, segment.header.lock_count, segment.data_bytes());
}

std::string describe_channel(const Contents& channel) {
  std::string text = str_cat(channel.queue->is_broadcast ? "a broadcast" : "a", " channel of ",
                             channel.queue->slots, " slots that ",
                             channel.queue->drops_oldest ? "drops" : "blocks", ", for");
  if (const auto capacity = shm::free_form_capacity(channel))
    return str_cat(text, " free-form messages of up to ", *capacity, " bytes");
  for (const Member& field : channel.members)
    text += str_cat(field.key.empty() ? "" : " " + quote(field.key), " ", field.layout.dtype, " ",
                    field.layout.shape);
  return text;
}

std::string describe_table(const TableSpec& table) {
  constexpr std::size_t kMostShown = 8;
  std::string text = table.capacity != 0 ? str_cat("a table with a capacity of ", table.capacity)
                                         : "a growing table";
  for (std::size_t i = 0; i < std::min(table.fields.size(), kMostShown); ++i)
    text += str_cat(i == 0 ? ", for " : ", ", quote(table.fields[i].key), " ",
                    to_string(table.fields[i]));
  return table.fields.size() > kMostShown ? text + ", ..." : text;
}

std::string describe(const EntryRecord& entry) {
  if (entry.contents.table) return describe_table(*entry.contents.table);
  if (entry.kind == EntryKind::kBundle) return "a bundle";
  if (entry.kind == EntryKind::kChannel) return describe_channel(entry.contents);
  const Layout& layout = entry.contents.members[0].layout;
  return str_cat("a ", layout.dtype, " tensor of shape ", layout.shape);
}

std::uint64_t payload_bytes(const Contents& contents) {
  return storage_bytes(contents) * (contents.queue ? contents.queue->slots : 1);
}

std::uint64_t description_bytes(const Contents& contents) {
  constexpr std::uint64_t kOverhead =
      192;  // Of a member or an item of metadata, with its allocations.
  std::uint64_t bytes = 0;
  for (const Member& member : contents.members)
    bytes += kOverhead + member.key.size() + 2 * sizeof(std::int64_t) * member.layout.shape.size();
  for (const auto& [key, value] : contents.metadata) bytes += kOverhead + key.size() + value.size();
  return bytes;
}

const Member& member_of(const EntryRecord& entry, std::string_view key) {
  if (entry.contents.table)
    fail_invalid("it is a table, which has no members; open the table, and ask that for its field");
  if (entry.kind != EntryKind::kBundle) fail_invalid("it is not a bundle, so it has no members");
  for (const Member& member : entry.contents.members) {
    if (member.key == key) return member;
  }
  fail(ErrorCode::kNotFound, "the bundle has no member ", quote(key));
}

}  // namespace tensord::server
