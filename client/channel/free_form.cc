// Sending and reading free-form messages.
#include <algorithm>

#include "client/channel/channel_access.h"
#include "client/channel/envelope.h"
#include "client/channel/loan.h"

namespace tensord {

using internal::ChannelAccess;
using internal::ChannelImpl;
using internal::Envelope;
using internal::impl_of;

namespace {

// Before a slot is taken, which could drop another message.
Envelope pack(const ChannelImpl& channel,
              const std::vector<std::pair<std::string, Operand>>& tensors,
              const Metadata& metadata) {
  if (!channel.capacity)
    fail_invalid("put: ", channel.label(), " has fixed fields; fill a slot from send");
  return with_context("put", [&] {
    Envelope envelope(tensors, metadata);
    envelope.layout().check_fits(*channel.capacity, shm::kEnvelopeAllowance,
                                 [&] { return channel.label(); });
    return envelope;
  });
}

// All members are views of one storage, which is the whole message.
Tensor view_of(const Tensor& envelope, Member member) {
  internal::TensorImpl view = impl_of(envelope);
  view.layout = std::move(member.layout);
  view.layout.offset +=
      static_cast<std::int64_t>(member.storage.byte_offset / element_size(view.layout.dtype));
  return internal::Access::tensor(std::move(view));
}

}  // namespace

std::uint64_t Slot::commit(Envelope& envelope) {
  rows_ = static_cast<std::int64_t>(envelope.layout().bytes());
  with_context("put", [&] { envelope.write(bytes(0, true)); });
  return commit();
}

std::uint64_t Channel::put(const std::vector<std::pair<std::string, Operand>>& tensors,
                           const Metadata& metadata, Timeout timeout) const {
  Envelope envelope = pack(*impl_, tensors, metadata);
  return claim(timeout).commit(envelope);
}

std::optional<std::uint64_t> Channel::try_put(
    const std::vector<std::pair<std::string, Operand>>& tensors, const Metadata& metadata) const {
  Envelope envelope = pack(*impl_, tensors, metadata);
  std::optional<Slot> slot = try_claim();
  return slot ? std::optional(slot->commit(envelope)) : std::nullopt;
}

std::span<const std::byte> ChannelAccess::envelope(const SlotView& message) {
  const ChannelImpl& channel = message.held();
  if (!channel.capacity)
    fail_invalid(channel.label(),
                 " has fixed fields, and no free-form messages; read those fields");
  return message.bytes(0, false);
}

Contents ChannelAccess::contents(const SlotView& message) {
  const std::span<const std::byte> bytes = envelope(message);
  return with_context(
      [&] { return str_cat("a message from ", message.channel_->label(), " is damaged"); },
      [&] { return proto::open_envelope(bytes); });
}

Tensor ChannelAccess::envelope_tensor(const SlotView& message) {
  envelope(message);
  const std::lock_guard lock(message.mutex_);
  return message.lend_tensor(0);
}

Tensor SlotView::member(std::string_view key) const {
  Contents contents = ChannelAccess::contents(*this);
  const auto found = std::ranges::find(contents.members, key, &Member::key);
  if (found == contents.members.end()) {
    fail(ErrorCode::kNotFound, "the message has no tensor ", quote(key),
         contents.metadata.contains(std::string(key)) ? ", but has text or a number there" : "");
  }
  return view_of(ChannelAccess::envelope_tensor(*this), std::move(*found));
}

std::vector<std::pair<std::string, Tensor>> Message::tensors() const {
  Contents contents = ChannelAccess::contents(*this);
  const Tensor envelope = ChannelAccess::envelope_tensor(*this);
  std::vector<std::pair<std::string, Tensor>> tensors;
  tensors.reserve(contents.members.size());
  for (const Member& member : contents.members)
    tensors.emplace_back(member.key, view_of(envelope, member));
  return tensors;
}

Metadata Message::metadata() const { return ChannelAccess::contents(*this).metadata; }

}  // namespace tensord
