#include "shm/table/table_format.h"

#include <algorithm>
#include <unordered_set>

#include "core/fail.h"
#include "core/names.h"

namespace tensord::shm {
namespace {

// A process has 128 TiB of addresses, and maps a table twice. This is the most for all of a table's
// fixed values and offsets, and again for all of its other values.
constexpr std::uint64_t kMostAddresses = std::uint64_t{4} << 40;

// A ring has an eighth more positions than its capacity, or that many bytes of them if that is
// more.
constexpr std::uint64_t kLeastSpareBytes = 256 << 10;

[[noreturn]] void fail_too_large() {
  fail_invalid("the size overflows: a table's limit is ", format_bytes(kMostAddresses));
}

// Returns the size of a row, or of an item.
std::uint64_t check_field(const Field& field, bool is_in_ring) {
  check_key(field.key);
  if (field.kind < FieldKind::kFixed || field.kind > FieldKind::kBytes)
    fail_invalid("no kind of field has the number ", static_cast<int>(field.kind));
  if (is_in_ring && field.kind != FieldKind::kFixed)
    fail_invalid("it is ", to_string(field), ", but with a capacity all shapes must be fixed");
  if (!field.has_numbers() && field != Field{field.key, field.kind})
    fail_invalid("text and bytes have neither a dtype nor a shape");
  check_shape(field.shape, field.dtype);
  if (field.shape.size() >= kMaxRank) fail_invalid("its rows would have too many dimensions");
  const std::uint64_t bytes = item_bytes(field);
  if (bytes == 0) fail_invalid("the shape ", field.shape, " has no elements");
  if (bytes > kMostAddresses) fail_too_large();
  return bytes;
}

}  // namespace

TableLayout::TableLayout(const TableSpec& spec) {
  if (spec.fields.empty() || spec.fields.size() > kMaxTableFields)
    fail_invalid("a table has 1 to ", kMaxTableFields, " fields, not ", spec.fields.size());
  std::unordered_set<std::string_view> keys;
  std::size_t regions = 0;
  std::uint64_t row_bytes = 0;  // What every row takes.
  for (const Field& field : spec.fields) {
    if (!keys.insert(field.key).second) fail_invalid("the key ", quote(field.key), " is repeated");
    Place& place = places.emplace_back();
    place.item_bytes = with_context([&] { return "field " + quote(field.key); },
                                    [&] { return check_field(field, spec.capacity != 0); });
    if (field.kind != FieldKind::kFixed) place.offsets = regions++;
    place.values = regions++;
    row_bytes += place.offsets ? sizeof(std::int64_t) : place.item_bytes;
  }

  if (std::max<std::uint64_t>(spec.capacity, 1) > kMostAddresses / row_bytes) fail_too_large();
  const std::uint64_t spare =
      std::max({spec.capacity / 8, kLeastSpareBytes / row_bytes, std::uint64_t{1}});
  const std::uint64_t room = std::min(spec.room_bytes, kMostAddresses);
  positions = spec.capacity != 0 ? spec.capacity + spare : room / row_bytes + 1;

  starts = {round_up(table_head_bytes(regions), kRegionAlignment)};
  const auto add_region = [&](std::uint64_t bytes) {
    starts.push_back(starts.back() + round_up(bytes, kRegionAlignment));
  };
  for (const Place& place : places) {
    if (place.offsets) {
      add_region((positions + 1) * sizeof(std::int64_t));
      add_region(std::min(room, kMostAddresses / (regions - places.size())));
    } else {
      add_region(positions * place.item_bytes);
    }
  }
}

void check_table(const TableSpec& spec, const Header& header) {
  const TableLayout layout(spec);
  if (header.format_version != kTableFormat || layout.lock_count() != header.lock_count ||
      layout.data_bytes() != header.data_bytes)
    fail_invalid("the table's description does not fit its segment");
}

}  // namespace tensord::shm
