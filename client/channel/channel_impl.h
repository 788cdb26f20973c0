// What is behind a Channel.
#pragma once

#include "client/channel/readiness.h"
#include "client/tensor/tensor_impl.h"
#include "shm/channel/subscriber.h"

namespace tensord::internal {

class PinnedBuffers;

// Immutable, apart from the ring and what is kept for views.
struct ChannelImpl {
  ChannelImpl(std::shared_ptr<StoreImpl> owner, std::string_view given_name, Attached attached);

  std::string label() const;

  std::span<const Tensor> fields_of(std::uint32_t slot) const noexcept {
    return std::span(tensors).subspan(slot * contents.members.size(), contents.members.size());
  }

  std::shared_ptr<StoreImpl> store;
  std::string name;
  std::shared_ptr<const shm::Segment> segment;
  Contents contents;
  std::optional<std::int64_t> rows;       // The first dimension, if all the fields have the same.
  std::optional<std::uint64_t> capacity;  // If its messages are free-form.
  shm::Ring ring;
  std::atomic<std::uint32_t> has_sent_in{0};  // The fork generation that the senders include.
  std::vector<Tensor> tensors;                // Made once, so that a message allocates nothing.

  // For each field of each slot, the mappings of the last windows on it. They have page tables.
  struct Spares {
    Mapping shared;
    Mapping copy_on_write;
    Mapping read_only;
  };
  Fd file;                     // The segment's, so that windows need no daemon.
  std::vector<Spares> spares;  // Under fork_mutex().
  std::atomic<std::uint32_t> kept_windows{0};
  std::atomic<bool> sender_keeps_views{false};  // As it did last time.

  std::shared_ptr<PinnedBuffers> pinned_buffers;  // Set once, before the flag.
  std::atomic<bool> is_pinned{false};

  Readiness for_senders;
  Readiness for_receivers;
};

// What a subscription and its messages share.
struct Seat {
  explicit Seat(std::shared_ptr<ChannelImpl> in)
      : channel(std::move(in)), subscriber(channel->ring) {}

  std::shared_ptr<ChannelImpl> channel;
  shm::Subscriber subscriber;
};

inline Channel make_channel(const std::shared_ptr<StoreImpl>& store, std::string_view name,
                            Attached attached) {
  return Access::channel(std::make_shared<ChannelImpl>(store, name, std::move(attached)));
}

}  // namespace tensord::internal
