#include "shm/channel/ring_format.h"

#include <algorithm>

#include "core/fail.h"

namespace tensord::shm {
namespace {

std::uint64_t slots_offset(const Queue& queue) {
  const std::uint64_t audience =
      ring_array_bytes(kMaxSubscribers) + round_up(queue.slots * sizeof(SlotReaders), 64);
  return sizeof(RingHeader) + 3 * ring_array_bytes(queue.slots) +
         (queue.is_broadcast ? audience : 0);
}

std::uint64_t slot_stride(const Contents& channel) {
  const Storage& last = channel.members.back().storage;
  return round_up(last.byte_offset + last.byte_size, kStorageAlignment) -
         slots_offset(*channel.queue);
}

}  // namespace

Member free_form_field(std::uint64_t capacity) {
  if (capacity == 0 || capacity > kMaxBytes)
    fail_invalid("the capacity must be from 1 byte to ", format_bytes(kMaxBytes));
  const auto size = static_cast<std::int64_t>(capacity + kEnvelopeAllowance);
  return {std::string(kFreeFormKey), {}, {DType::kUInt8, {size}, {}}};
}

Contents plan_channel(std::vector<Member> fields, const Queue& queue) {
  const std::uint32_t slots = queue.slots;
  if (slots == 0 || slots > kMaxChannelSlots)
    fail_invalid("a channel has 1 to ", kMaxChannelSlots, " slots, not ", slots);
  if (fields.empty() || fields.size() > kMaxChannelFields)
    fail_invalid("a channel has 1 to ", kMaxChannelFields, " fields, not ", fields.size());
  Contents channel{std::move(fields), {}, queue};
  check_keys(channel);
  std::uint64_t offset = slots_offset(queue);
  for (std::uint32_t lock = 0; Member & field : channel.members) {
    field.layout = contiguous_layout(field.layout.shape, field.layout.dtype);
    field.storage = {lock++, offset, nbytes(field.layout)};
    offset += round_up(field.storage.byte_size, kStorageAlignment);
    if (offset > kMaxBytes / slots)
      fail_invalid("the size overflows: the limit is ", format_bytes(kMaxBytes));
  }
  return channel;
}

std::uint32_t channel_lock_count(const Contents& channel) {
  return channel.queue->slots * static_cast<std::uint32_t>(channel.members.size());
}

std::uint64_t channel_bytes(const Contents& channel) {
  return slots_offset(*channel.queue) + channel.queue->slots * slot_stride(channel);
}

Storage field_storage(const Contents& channel, std::uint32_t slot, std::size_t field) {
  Storage storage = channel.members[field].storage;
  storage.lock_index += slot * static_cast<std::uint32_t>(channel.members.size());
  storage.byte_offset += slot * slot_stride(channel);
  return storage;
}

std::optional<std::int64_t> common_rows(const Contents& channel) {
  const Shape& first = channel.members[0].layout.shape;
  for (const Member& field : channel.members) {
    if (field.layout.shape.empty() || field.layout.shape[0] != first[0]) return std::nullopt;
  }
  return first[0];
}

std::optional<std::uint64_t> free_form_capacity(const Contents& channel) {
  const Member& field = channel.members[0];
  const bool is_free_form = channel.members.size() == 1 && field.key == kFreeFormKey &&
                            field.layout.dtype == DType::kUInt8 && field.layout.shape.size() == 1 &&
                            field.storage.byte_size > kEnvelopeAllowance;
  if (!is_free_form) return std::nullopt;
  return field.storage.byte_size - kEnvelopeAllowance;
}

void check_channel(const Contents& channel, const Header& header) {
  if (!channel.queue || plan_channel(channel.members, *channel.queue).members != channel.members ||
      channel_lock_count(channel) > header.lock_count ||
      channel_bytes(channel) > header.data_bytes ||
      channel.queue->is_broadcast != (header.format_version == kBroadcastFormat)) {
    fail_invalid("the channel's description does not fit its segment");
  }
}

}  // namespace tensord::shm
