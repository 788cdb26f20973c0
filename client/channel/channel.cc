// Making and opening channels, and waiting for their slots.
#include "client/channel/window.h"
#include "core/names.h"

namespace tensord {

using internal::ChannelImpl;
using Outcome = shm::Ring::Outcome;

namespace {

std::optional<std::int64_t> common_rows(const Contents& contents) {
  const Shape& first = contents.members[0].layout.shape;
  for (const Member& field : contents.members) {
    if (field.layout.shape.empty() || field.layout.shape[0] != first[0]) return std::nullopt;
  }
  return first[0];
}

void check_rows(const ChannelImpl& channel, std::int64_t rows) {
  if (!channel.rows)
    fail_invalid("send: rows cannot be given, since the fields of ", channel.label(),
                 " share no first dimension");
  if (rows < 0 || rows > *channel.rows)
    fail_invalid("send: rows is ", rows, " but a slot of ", channel.label(), " has ",
                 *channel.rows);
}

[[noreturn]] void fail_timeout(ChannelImpl& channel, std::string_view what, Timeout waited) {
  const shm::Ring::Census census = channel.ring.census();
  fail(ErrorCode::kTimeout,
       is_interrupted() ? "interrupted" : "timed out after " + format_duration(waited.duration()),
       " waiting for ", what, " ", channel.label(), ": of its ", channel.contents.queue->slots,
       " slots, ", census.filling, " are being filled, ", census.ready, " wait for a receiver and ",
       census.held, " are being read",
       census.pinned == 0 ? "" : str_cat("; ", census.pinned, " are still shown by kept views"));
}

// A process that died in an op on the slot has torn what is about to be overwritten anyway.
void mend_fields(const ChannelImpl& channel, std::uint32_t slot) {
  const std::span<shm::LockCell> cells = channel.ring.cells_of(slot);
  for (std::size_t field = 0; field < cells.size(); ++field) {
    if (cells[field].word().bits != 0) [[unlikely]]
      channel.fields_of(slot)[field].clear_torn();
  }
}

}  // namespace

ChannelImpl::ChannelImpl(std::shared_ptr<StoreImpl> owner, std::string_view given_name,
                         Attached attached)
    : store(std::move(owner)),
      name(given_name),
      segment(std::move(attached.segment)),
      contents(std::move(attached.contents)),
      rows(common_rows(contents)),
      ring(*segment, contents),
      file(store->open_data(*segment, 0, segment->data().size())),
      spares(shm::channel_lock_count(contents)) {
  tensors.reserve(shm::channel_lock_count(contents));
  for (std::uint32_t slot = 0; slot < contents.queue->slots; ++slot) {
    for (std::size_t i = 0; const Member& field : contents.members) {
      tensors.push_back(make_tensor(store, segment,
                                    field.key.empty() ? name : str_cat(name, ":", field.key),
                                    {"", shm::field_storage(contents, slot, i++), field.layout}));
    }
  }
}

std::string ChannelImpl::label() const {
  return name.empty() ? "an unnamed channel" : "the channel " + quote(name);
}

const std::string& Channel::name() const noexcept { return impl_->name; }
std::size_t Channel::slots() const noexcept { return impl_->contents.queue->slots; }
Store Channel::store() const { return internal::Access::store(impl_->store); }
void Channel::close_send() const noexcept { impl_->ring.close(); }

Overflow Channel::overflow() const noexcept {
  return impl_->contents.queue->drops_oldest ? Overflow::kDropOldest : Overflow::kBlock;
}

std::vector<MemberSpec> Channel::fields() const {
  std::vector<MemberSpec> specs;
  for (const Member& field : impl_->contents.members)
    specs.push_back({field.key, field.layout.shape, field.layout.dtype});
  return specs;
}

ChannelStatus Channel::status() const noexcept {
  const shm::Ring::Census census = impl_->ring.census();
  const shm::RingHeader& header = impl_->ring.header();
  return {census.ready,          census.filling,           census.held, header.next_sequence.load(),
          header.dropped.load(), header.closed.load() != 0};
}

Slot Channel::send(Timeout timeout) const {
  std::shared_ptr<ChannelImpl> owner = impl_;
  internal::Window::make_room(*impl_, true);
  const shm::Ring::Claim claim = impl_->ring.claim_empty(timeout);
  if (claim.outcome == Outcome::kClosed)
    fail(ErrorCode::kClosed, "send: ", impl_->label(), " is closed");
  if (claim.outcome == Outcome::kNothing) fail_timeout(*impl_, "a free slot in", timeout);
  Slot slot(std::move(owner), claim.slot, Slot::State::kFilling);
  mend_fields(*impl_, claim.slot);
  return slot;
}

Slot Channel::send(const SendOptions& options) const {
  if (options.rows) check_rows(*impl_, *options.rows);
  Slot slot = send(options.timeout);
  slot.rows_ = options.rows.value_or(Slot::kAllRows);
  return slot;
}

// It is not held if the channel is closed and drained.
Message Channel::take(Timeout timeout) const {
  // Made before the wait, where its cost delays no message.
  Message message(std::shared_ptr<ChannelImpl>(impl_), 0, Message::State::kConsumed);
  message.interruptions_ = interruptions_in_flight();
  internal::Window::make_room(*impl_, false);
  const shm::Ring::Claim claim = impl_->ring.claim_oldest(timeout);
  if (claim.outcome == Outcome::kNothing) fail_timeout(*impl_, "a message from", timeout);
  if (claim.outcome == Outcome::kClosed) {
    if (impl_->ring.header().closed.load() != shm::kPurged) return message;
    fail(ErrorCode::kClosed, "receive: the store of ", impl_->label(),
         " was purged before its senders had finished; open it again");
  }
  const std::uint64_t rows = impl_->ring.rows(claim.slot);
  if (impl_->rows && std::cmp_less_equal(rows, *impl_->rows))
    message.rows_ = static_cast<std::int64_t>(rows);
  message.index_ = claim.slot;
  message.generation_ = fork_generation();
  message.state_ = Message::State::kHeld;
  message.sequence_ = claim.sequence;
  message.redelivered_ = claim.redelivered;
  return message;
}

std::optional<Message> Channel::next(Timeout timeout) const {
  Message message = take(timeout);
  if (message.state_ != Message::State::kHeld) return std::nullopt;
  return message;
}

Message Channel::receive(Timeout timeout) const {
  Message message = take(timeout);
  if (message.state_ != Message::State::kHeld)
    fail(ErrorCode::kClosed, "receive: ", impl_->label(), " is closed, and has no message left");
  return message;
}

Channel Store::channel(Name name, const Shape& shape, DType dtype,
                       const ChannelOptions& options) const {
  return channel(name, std::vector<MemberSpec>{{"", shape, dtype}}, options);
}

Channel Store::channel(Name name, const std::vector<MemberSpec>& fields,
                       const ChannelOptions& options) const {
  return internal::operation("channel", name, [&] {
    if (name) check_name(*name);
    if (options.slots && (*options.slots < 1 || *options.slots > shm::kMaxChannelSlots))
      fail_invalid("a channel has 1 to ", shm::kMaxChannelSlots, " slots, not ", *options.slots);
    std::vector<Member> members;
    members.reserve(fields.size());
    for (const MemberSpec& field : fields)
      members.push_back({field.key, {}, {field.dtype, field.shape, {}}});
    const Contents one_slot = shm::plan_channel(std::move(members), 1, false);
    return make_channel(impl_, name.value_or(""), impl_->create_channel(name, one_slot, options));
  });
}

Channel Store::channel(std::string_view name, Timeout timeout) const {
  return internal::operation("channel", name, [&] {
    check_name(name);
    internal::Attached attached = impl_->open(name, MapMode::kReadWrite, 0, timeout);
    internal::check_kind(attached, EntryKind::kChannel, name);
    return make_channel(impl_, name, std::move(attached));
  });
}

}  // namespace tensord
