#pragma once

#include <tensord/message.h>

#include <memory>
#include <optional>
#include <string_view>

namespace tensord {
namespace internal {
struct SubscriptionImpl;
}  // namespace internal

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
  std::uint64_t senders = 0;  // Living processes that have sent, up to 512.
  std::uint64_t subscribers = 0;
};

// One subscriber's share of a broadcast channel: every message that is sent from its start on. Its
// copies are the same subscriber, which ends with close() or with the last of them. A forked child
// cannot use it.
class TENSORD_API Subscription {
 public:
  Subscription(const Subscription&) = default;  // With no move, so that no handle is ever empty.
  Subscription& operator=(const Subscription&) = default;
  ~Subscription() = default;

  // As Channel's.
  [[nodiscard]] Message receive(Timeout timeout = kForever) const;
  [[nodiscard]] std::optional<Message> next(Timeout timeout = kForever) const;
  [[nodiscard]] std::optional<Message> try_receive() const;
  int fileno() const;

  // Senders no longer wait for it, and its receivers get Closed. Messages that it holds stay valid.
  void close() const noexcept;

 private:
  friend class Channel;
  explicit Subscription(std::shared_ptr<internal::SubscriptionImpl> impl)
      : impl_(std::move(impl)) {}

  std::shared_ptr<internal::SubscriptionImpl> impl_;
};

// A bounded queue of preallocated slots, for any number of senders and receivers. Each message goes
// to one receiver, or in a broadcast to every subscriber, and a sender's messages keep their order.
// Traffic makes no call to the daemon.
class TENSORD_API Channel {
 public:
  Channel(const Channel&) = default;  // With no move, so that no handle is ever empty.
  Channel& operator=(const Channel&) = default;
  ~Channel() = default;

  const std::string& name() const& noexcept;  // Empty for an unnamed one.
  std::string name() const&& { return name(); }
  std::vector<MemberSpec> fields() const;  // One with an empty key, if it was given a shape.
  std::size_t slots() const noexcept;
  Overflow overflow() const noexcept;
  bool broadcast() const noexcept;
  // The bytes that a free-form message may have. Nothing if it has fields instead.
  std::optional<std::uint64_t> capacity() const noexcept;
  bool stale() const noexcept;  // Whether its name has been deleted, or given to something else.
  ChannelStatus status() const noexcept;
  Store store() const;

  // Waits for a slot to fill. Throws Timeout, or Closed.
  [[nodiscard]] Slot send(Timeout timeout = kForever) const;
  [[nodiscard]] Slot send(const SendOptions& options) const;

  // Sends copies as a free-form message, and returns its sequence number. It takes what
  // Store::publish() takes. One that is refused, such as for its size, takes no slot.
  std::uint64_t put(const std::vector<std::pair<std::string, Operand>>& tensors,
                    const Metadata& metadata = {}, Timeout timeout = kForever) const;

  // Waits for the oldest message. Throws Timeout, or Closed once the channel is closed and drained.
  [[nodiscard]] Message receive(Timeout timeout = kForever) const;

  // The same, with nothing in place of Closed: `while (auto message = channel.next())`.
  [[nodiscard]] std::optional<Message> next(Timeout timeout = kForever) const;

  // These never wait, and return nothing in place of Timeout.
  [[nodiscard]] std::optional<Slot> try_send(std::optional<std::int64_t> rows = {}) const;
  [[nodiscard]] std::optional<std::uint64_t> try_put(
      const std::vector<std::pair<std::string, Operand>>& tensors,
      const Metadata& metadata = {}) const;
  [[nodiscard]] std::optional<Message> try_receive() const;

  // For poll() and event loops: it is readable while a message waits, and once the channel is
  // closed and drained. Then call try_receive(), since another receiver may be quicker. Never read
  // or close it: it lasts as long as this handle and its messages.
  int fileno() const;

  // The way to receive from a broadcast channel, which has room for 64 subscribers.
  [[nodiscard]] Subscription subscribe() const;

  // For everyone, and for good. Slots that are being filled can still be committed.
  void close_send() const noexcept;

  // As Tensor's, for the slots, which is what span() shows. A tensor that this handle receives from
  // now on is a copy in pinned memory, which is reused only once the GPU's queued work has ended.
  Channel pin_memory() const;

  // As Tensor's, for Store::claim_channel().
  std::string make_reference(Timeout lifetime = kForever) const;

 private:
  friend struct internal::Access;
  friend struct internal::ChannelAccess;
  explicit Channel(std::shared_ptr<internal::ChannelImpl> impl) : impl_(std::move(impl)) {}
  [[gnu::visibility("hidden")]] Slot claim(Timeout timeout) const;
  [[gnu::visibility("hidden")]] std::optional<Slot> try_claim() const;

  std::shared_ptr<internal::ChannelImpl> impl_;
};

}  // namespace tensord
