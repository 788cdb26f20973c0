#include "server/values/channel_calls.h"

#include "ops/transfer.h"
#include "proto/envelope.h"
#include "shm/channel/senders.h"

namespace tensord::server {

using Claim = shm::Ring::Claim;
using Outcome = shm::Ring::Outcome;

AttachedChannel::AttachedChannel(const CallContext& call, const std::string& name,
                                 std::shared_ptr<shm::Liveness> session)
    : call_(call),
      data_(call, std::move(session)),
      binding_(with_context([&] { return quote(name); },
                            [&] { return open_as(call, name, EntryKind::kChannel); })),
      contents_(binding_->record.contents),
      target_(data_.attachments.whole(*binding_, name)),
      ring_(*target_.lock->segment, contents_) {}

std::uint64_t AttachedChannel::send(std::span<const FieldValues> fields,
                                    std::map<std::string, std::string> metadata) {
  for (const FieldValues& field : fields) {
    if (!field.lengths.empty()) fail_invalid("lengths are for a table, and not for ", label());
  }
  if (shm::free_form_capacity(contents_)) return send_free_form(fields, std::move(metadata));
  if (!metadata.empty()) fail_invalid(label(), " has fixed fields, and so takes no metadata");
  return send_fixed(fields);
}

std::uint64_t AttachedChannel::send_fixed(std::span<const FieldValues> fields) {
  // The first field says whether the message has fewer rows than a slot.
  const std::optional<std::int64_t> most_rows = shm::common_rows(contents_);
  const bool is_short =
      most_rows && !fields.empty() && !fields[0].shape.empty() && fields[0].shape[0] < *most_rows;
  std::vector<std::string_view> keys;
  keys.reserve(contents_.members.size());
  for (const Member& member : contents_.members) keys.push_back(member.key);
  std::vector<std::span<const std::byte>> values(keys.size());
  const auto check = [&](std::size_t index, const FieldValues& given) {
    const Layout& own = contents_.members[index].layout;
    const Layout layout = given.checked_layout(own.dtype);
    Shape wanted = own.shape;
    if (is_short) wanted[0] = fields[0].shape[0];
    if (layout.dtype != own.dtype || layout.shape != wanted) {
      fail_invalid("it is ", layout.dtype, " of shape ", layout.shape, " but must be ", own.dtype,
                   " of shape ", wanted);
    }
    values[index] = given.bytes();
  };
  with_context([&] { return label(); }, [&] { for_each_field(keys, fields, check); });
  return publish(is_short ? fields[0].shape[0] : shm::Ring::kAllRows, [&](std::uint32_t slot) {
    for (std::size_t i = 0; i < values.size(); ++i)
      ops::copy_bytes(bytes_of(slot, i).data(), nullptr, values[i]);
  });
}

std::uint64_t AttachedChannel::send_free_form(std::span<const FieldValues> fields,
                                              std::map<std::string, std::string> metadata) {
  Contents message{{}, std::move(metadata)};
  std::vector<std::uint64_t> sizes;
  for (const FieldValues& field : fields) {
    if (!field.dtype) fail_invalid("field ", quote(field.key), " needs a dtype for ", label());
    message.members.push_back({field.key,
                               {static_cast<std::uint32_t>(sizes.size())},
                               with_context([&] { return "field " + quote(field.key); },
                                            [&] { return field.checked_layout(*field.dtype); })});
    sizes.push_back(field.data.size());
  }
  const proto::EnvelopeLayout envelope(std::move(message), sizes);
  envelope.check_fits(shm::free_form_capacity(contents_).value(), shm::kEnvelopeAllowance,
                      [&] { return label(); });
  return publish(envelope.bytes(), [&](std::uint32_t slot) {
    const std::span<std::byte> bytes = bytes_of(slot, 0);
    envelope.write_head(bytes);
    for (std::size_t i = 0; i < fields.size(); ++i)
      ops::copy_bytes(bytes.data() + envelope.offset_of(i), nullptr, fields[i].bytes());
  });
}

std::uint64_t AttachedChannel::publish(std::uint64_t rows,
                                       const std::function<void(std::uint32_t)>& fill) {
  shm::note_sender(*target_.lock->segment, ring_.liveness().self());
  const Claim claim = [&] {
    // Or one full channel could keep the daemon's memory for messages from all other calls.
    const RunningCall::Waiting waiting(call_.running, RunningCall::Waiting::For::kSlot, 0);
    return await([&](Timeout wait) { return ring_.claim_empty(wait); }, kForever,
                 "a free slot in ");
  }();
  if (claim.outcome == Outcome::kClosed) fail(ErrorCode::kClosed, label(), " is closed");
  try {
    for (shm::LockCell& cell : ring_.cells_of(claim.slot)) cell.is_blank.store(0);
    fill(claim.slot);
    data_.attachments.check_intact();
    if (is_interrupted() || call_.running.is_cut_off()) throw Interrupted();
  } catch (...) {
    ring_.free(claim.slot);
    throw;
  }
  return ring_.publish(claim.slot, rows);
}

Claim AttachedChannel::await(const std::function<Claim(Timeout)>& claim, Timeout timeout,
                             std::string_view what) {
  // At the name. A claim sees an interruption by itself, and wakes often when it has just begun.
  constexpr std::chrono::seconds kLookInterval{1};
  const Deadline deadline(std::min(timeout.duration(), call_.client.time_left().duration()));
  while (true) {
    if (const Claim result = claim(deadline.remaining(kLookInterval))) return result;
    data_.attachments.check_intact();
    data_.attachments.check_current(target_);
    if (is_interrupted()) throw Interrupted();
    if (deadline.expired()) fail(ErrorCode::kTimeout, "timed out waiting for ", what, label());
  }
}

std::span<std::byte> AttachedChannel::bytes_of(std::uint32_t slot, std::size_t field) const {
  const Storage storage = shm::field_storage(contents_, slot, field);
  return {target_.data + storage.byte_offset, storage.byte_size};
}

ChannelReceiver::ChannelReceiver(const CallContext& call, const std::string& name)
    : channel_(call, name, call.store.new_session(call.client.principal())) {
  if (channel_.ring_.queue().is_broadcast)
    with_context(channel_.label(), [&] { subscriber_.emplace(channel_.ring_); });
}

ChannelReceiver::~ChannelReceiver() { let_go(true); }

bool ChannelReceiver::deliver(Timeout timeout, const std::function<void(Delivery)>& describe,
                              FieldStream& stream) {
  shm::Ring& ring = channel_.ring_;
  held_ = channel_.await(
      [&](Timeout wait) {
        return subscriber_ ? ring.claim_for(*subscriber_, wait) : ring.claim_oldest(wait);
      },
      timeout, "a message from ");
  if (held_.outcome == Outcome::kClosed) return false;
  const std::uint32_t slot = held_.slot;
  Delivery delivery{{held_.sequence, 0, 1}};
  if (subscriber_) {
    delivery.receipt = subscriber_->receipt(slot);
  } else if (held_.redelivered) {
    delivery.receipt.deliveries = ring.count_redelivery(slot);
  }
  Contents message = contents_of(slot);
  delivery.metadata = std::move(message.metadata);
  describe(std::move(delivery));
  for (const Member& member : message.members) {
    stream.begin(member.key, member.layout.dtype, member.layout.shape);
    stream.add(ops::view_of(channel_.target_.data + member.storage.byte_offset, member.layout));
  }
  channel_.data_.attachments.check_intact();
  stream.finish();
  return true;
}

// With offsets that count from the start of the data area.
Contents ChannelReceiver::contents_of(std::uint32_t slot) {
  const Contents& channel = channel_.contents_;
  const std::optional<std::int64_t> most_rows = shm::common_rows(channel);
  const std::uint64_t rows = channel_.ring_.rows(slot);
  Contents message{channel.members, {}};
  for (std::size_t i = 0; Member & field : message.members) {
    field.storage = shm::field_storage(channel, slot, i++);
    if (most_rows && std::cmp_less(rows, *most_rows))
      field.layout.shape[0] = static_cast<std::int64_t>(rows);
  }
  if (!shm::free_form_capacity(channel)) return message;
  const Member envelope = message.members[0];
  try {
    message = proto::open_envelope(channel_.bytes_of(slot, 0).first(nbytes(envelope.layout)));
  } catch (const Error& error) {
    const std::uint64_t sequence = held_.sequence;
    let_go(false);  // Or it would fail every receiver in turn, and hold up those behind it.
    fail(ErrorCode::kTorn, "message ", sequence, " from ", channel_.label(),
         " is damaged, and was dropped: ", error.what(), "; receive again");
  }
  for (Member& member : message.members) member.storage.byte_offset += envelope.storage.byte_offset;
  return message;
}

void ChannelReceiver::settle(std::uint64_t sequence, bool gives_back) {
  if (sequence != held_.sequence) {
    fail_invalid("the request is about message ", sequence, " but the last one from ",
                 channel_.label(), " was ", held_.sequence);
  }
  let_go(gives_back);
}

void ChannelReceiver::let_go(bool gives_back) noexcept {
  const Claim claim = std::exchange(held_, {});
  if (claim.outcome != Outcome::kTaken) return;
  if (subscriber_)
    return gives_back ? subscriber_->requeue(claim.slot) : subscriber_->release(claim.slot);
  return gives_back ? channel_.ring_.requeue(claim.slot) : channel_.ring_.free(claim.slot);
}

}  // namespace tensord::server
