#include "shm/channel/ring_format.h"

#include <algorithm>

#include "core/fail.h"

namespace tensord::shm {
namespace {

std::uint64_t slots_offset(std::uint32_t slots) {
  return sizeof(RingHeader) + 3 * ring_array_bytes(slots);
}

std::uint64_t slot_stride(const Contents& channel) {
  const Storage& last = channel.members.back().storage;
  return round_up(last.byte_offset + last.byte_size, kStorageAlignment) -
         slots_offset(channel.queue->slots);
}

}  // namespace

Contents plan_channel(std::vector<Member> fields, std::uint32_t slots, bool drops_oldest) {
  if (slots == 0 || slots > kMaxChannelSlots)
    fail_invalid("a channel has 1 to ", kMaxChannelSlots, " slots, not ", slots);
  if (fields.empty() || fields.size() > kMaxChannelFields)
    fail_invalid("a channel has 1 to ", kMaxChannelFields, " fields, not ", fields.size());
  Contents channel{std::move(fields), {}, Queue{slots, drops_oldest}};
  check_keys(channel);
  std::uint64_t offset = slots_offset(slots);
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
  return slots_offset(channel.queue->slots) + channel.queue->slots * slot_stride(channel);
}

Storage field_storage(const Contents& channel, std::uint32_t slot, std::size_t field) {
  Storage storage = channel.members[field].storage;
  storage.lock_index += slot * static_cast<std::uint32_t>(channel.members.size());
  storage.byte_offset += slot * slot_stride(channel);
  return storage;
}

void check_channel(const Contents& channel, std::uint32_t lock_count, std::uint64_t data_bytes) {
  if (!channel.queue ||
      plan_channel(channel.members, channel.queue->slots, false).members != channel.members ||
      channel_lock_count(channel) > lock_count || channel_bytes(channel) > data_bytes) {
    fail_invalid("the channel's description does not fit its segment");
  }
}

}  // namespace tensord::shm
