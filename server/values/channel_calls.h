// What the calls on a channel's messages do. The daemon is a sender or a receiver like any other.
#pragma once

#include "server/values/data_call.h"
#include "server/values/fields.h"
#include "shm/channel/subscriber.h"

namespace tensord::server {

// A channel, for as long as one call uses it. Its errors name the channel. Not thread-safe.
class AttachedChannel {
 public:
  // The slots are held in that session.
  AttachedChannel(const CallContext& call, const std::string& name,
                  std::shared_ptr<shm::Liveness> session);

  // Returns the sequence number. A message that is refused takes no slot.
  std::uint64_t send(std::span<const FieldValues> fields,
                     std::map<std::string, std::string> metadata);

  void close() noexcept { ring_.close(); }

 private:
  friend class ChannelReceiver;

  // Repeats a claim until it has an outcome, for as long as the name stands for this channel.
  shm::Ring::Claim await(const std::function<shm::Ring::Claim(Timeout)>& claim, Timeout timeout,
                         std::string_view what);

  std::uint64_t send_fixed(std::span<const FieldValues> fields);
  std::uint64_t send_free_form(std::span<const FieldValues> fields,
                               std::map<std::string, std::string> metadata);
  std::uint64_t publish(std::uint64_t rows, const std::function<void(std::uint32_t slot)>& fill);
  std::span<std::byte> bytes_of(std::uint32_t slot, std::size_t field) const;
  std::string label() const { return "the channel " + quote(target_.lock->name); }

  const CallContext& call_;
  DataCall data_;
  const BindingPtr binding_;
  const Contents& contents_;
  const Target target_;
  shm::Ring ring_;
};

// Holds one message at a time, and gives it back unless it is acknowledged. It has a session of its
// own, so that other receivers wait for its message after a close as they would for any process's.
class ChannelReceiver {
 public:
  struct Delivery {
    shm::Subscriber::Receipt receipt;
    std::map<std::string, std::string> metadata{};
  };

  ChannelReceiver(const CallContext& call, const std::string& name);
  ChannelReceiver(const ChannelReceiver&) = delete;
  ChannelReceiver& operator=(const ChannelReceiver&) = delete;
  ~ChannelReceiver();

  // Takes the next message, calls `describe`, and sends it. False if the channel is closed and
  // drained.
  bool deliver(Timeout timeout, const std::function<void(Delivery)>& describe, FieldStream& stream);

  // Consumes the message, or gives it back. Refuses the number of any other.
  void settle(std::uint64_t sequence, bool gives_back);

 private:
  Contents contents_of(std::uint32_t slot);
  void let_go(bool gives_back) noexcept;

  AttachedChannel channel_;
  std::optional<shm::Subscriber> subscriber_;
  shm::Ring::Claim held_;
};

}  // namespace tensord::server
