// The layout of a channel in its segment's data area. It is part of the segment's format, and a
// test pins it. All zeros is an empty channel.
//
//   RingHeader | state words | sequence numbers | row counts | slot 0's fields | slot 1's ...
//
// Each of the three arrays has a u64 for each slot, and is padded to whole cache lines. They are
// apart so that a message moves only the first between cores. A broadcast channel has two more
// after them, for shm/channel/audience.h: the seats, and the SlotReaders of each slot.
#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

#include "core/contents.h"
#include "shm/format.h"

namespace tensord::shm {

inline constexpr std::uint32_t kMaxChannelSlots = 4096;
inline constexpr std::size_t kMaxChannelFields = 64;
inline constexpr std::uint32_t kMaxSubscribers = 64;

// A free-form channel has one field of bytes with this key. See proto/envelope.h.
inline constexpr std::string_view kFreeFormKey = "tensord.envelope";

// A slot has this much beyond the channel's capacity, for keys, shapes and padding.
inline constexpr std::uint64_t kEnvelopeAllowance = 4096;

struct RingHeader {
  alignas(64) std::atomic<std::uint32_t> closed;  // 1, or kPurged if a purge has closed it.
  std::atomic<std::uint32_t> for_receivers;       // Signals, as in futex.h.
  std::atomic<std::uint32_t> for_senders;
  alignas(64) std::atomic<std::uint64_t> next_sequence;
  std::atomic<std::uint64_t> dropped;
};

// A state word is `value << kOwnerShift | flags | state`.
enum class SlotState : std::uint64_t {
  kFree = 0,
  kFilling = 1,  // The value is the sender's session.
  kReady = 2,    // The value is the message's sequence number.
  kHeld = 3,     // The value is the receiver's session.
};
inline constexpr std::uint64_t kStateMask = 3;
inline constexpr std::uint64_t kRedelivered = 4;
// While a broadcast's sender may have drawn its number. The slot's place among the sequence numbers
// then has the least that it can be.
inline constexpr std::uint64_t kCommitting = 8;

constexpr SlotState state_of(std::uint64_t word) noexcept {
  return static_cast<SlotState>(word & kStateMask);
}
constexpr std::uint64_t value_of(std::uint64_t word) noexcept { return word >> kOwnerShift; }

// A seat is 0, or `session << kOwnerShift | flags`.
inline constexpr std::uint64_t kListening = 1;

// Each has a bit for each seat.
struct SlotReaders {
  std::atomic<std::uint64_t> unread;
  std::atomic<std::uint64_t> reading;
};

constexpr std::uint64_t ring_array_bytes(std::uint32_t slots) {
  return round_up(slots * sizeof(std::uint64_t), 64);
}

// The only field of a channel whose messages may have that many bytes.
Member free_form_field(std::uint64_t capacity);

// Checks a channel's description, and gives its fields the storages that they have in slot 0. Of
// each field it takes the key, dtype and shape.
Contents plan_channel(std::vector<Member> fields, const Queue& queue);

// These take what plan_channel() has made.
std::uint32_t channel_lock_count(const Contents& channel);
std::uint64_t channel_bytes(const Contents& channel);
Storage field_storage(const Contents& channel, std::uint32_t slot, std::size_t field);

// The first dimension, if all the fields have the same.
std::optional<std::int64_t> common_rows(const Contents& channel);

// The bytes that a message may have, if the channel is free-form.
std::optional<std::uint64_t> free_form_capacity(const Contents& channel);

// Refuses what plan_channel() did not make, or a segment that is not for it.
void check_channel(const Contents& channel, const Header& header);

}  // namespace tensord::shm
