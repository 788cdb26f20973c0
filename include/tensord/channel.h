#pragma once

#include <tensord/message.h>

#include <memory>
#include <optional>
#include <string_view>

namespace tensord {

// A contiguous tensor's description.
struct MemberSpec {
  std::string key;
  Shape shape;
  DType dtype = DType::kFloat32;
};

// What a sender does when no slot is free. The numbers are those of the protocol.
enum class Overflow {
  kBlock = 1,
  kDropOldest = 2,  // It takes the slot of the oldest message that no receiver holds.
};

struct SendOptions {
  Timeout timeout = kForever;
  // Use only that much of each field's first dimension, which they must all share.
  std::optional<std::int64_t> rows{};
};

// It may be out of date on return.
struct ChannelStatus {
  std::uint64_t pending = 0;  // Messages that wait for a receiver.
  std::uint64_t filling = 0;  // Slots that senders have.
  std::uint64_t held = 0;     // Slots that receivers have.
  std::uint64_t sent = 0;
  std::uint64_t dropped = 0;
  bool closed = false;
};

// A bounded queue of preallocated slots, for any number of senders and receivers. Each message goes
// to one receiver, and a sender's messages keep their order. Traffic makes no call to the daemon.
class TENSORD_API Channel {
 public:
  Channel(const Channel&) = default;  // With no move, so that no handle is ever empty.
  Channel& operator=(const Channel&) = default;
  ~Channel() = default;

  const std::string& name() const noexcept;  // Empty for an unnamed one.
  std::vector<MemberSpec> fields() const;    // One with an empty key, if it was given a shape.
  std::size_t slots() const noexcept;
  Overflow overflow() const noexcept;
  ChannelStatus status() const noexcept;
  Store store() const;

  // Waits for a slot to fill. Throws Timeout, or Closed.
  [[nodiscard]] Slot send(Timeout timeout = kForever) const;
  [[nodiscard]] Slot send(const SendOptions& options) const;

  // Waits for the oldest message. Throws Timeout, or Closed once the channel is closed and drained.
  [[nodiscard]] Message receive(Timeout timeout = kForever) const;

  // The same, with nothing in place of Closed: `while (auto message = channel.next())`.
  [[nodiscard]] std::optional<Message> next(Timeout timeout = kForever) const;

  // For everyone, and for good. Slots that are being filled can still be committed.
  void close_send() const noexcept;

  // As Tensor's, for the slots, which is what span() shows. A tensor that this handle receives from
  // now on is a copy in pinned memory, which is reused only once the GPU's queued work has ended.
  Channel pin_memory() const;

  // As Tensor's, for Store::claim_channel().
  std::string make_reference(Timeout lifetime = kForever) const;

 private:
  friend struct internal::Access;
  explicit Channel(std::shared_ptr<internal::ChannelImpl> impl) : impl_(std::move(impl)) {}
  [[gnu::visibility("hidden")]] bool take(Message& message, Timeout timeout) const;

  std::shared_ptr<internal::ChannelImpl> impl_;
};

}  // namespace tensord
