// Sending and receiving: the waits for a slot and for a message.
#include "client/channel/channel_access.h"
#include "client/channel/loan.h"
#include "shm/channel/senders.h"

namespace tensord {

using internal::ChannelImpl;
using internal::Inbox;
using internal::Seat;
using internal::Window;
using Claim = shm::Ring::Claim;
using Outcome = shm::Ring::Outcome;

// Where messages come from: a channel, or one seat in its audience.
struct internal::Inbox {
  const std::shared_ptr<ChannelImpl>& channel;
  const std::shared_ptr<Seat>* seat;
  Readiness& readiness;
};

// The seat outlasts this if one of its messages does.
struct internal::SubscriptionImpl {
  explicit SubscriptionImpl(std::shared_ptr<ChannelImpl> channel)
      : seat(std::make_shared<Seat>(std::move(channel))),
        readiness(seat->channel->ring, shm::Ring::Side::kReceivers,
                  [this] { return seat->subscriber.has_news(); }) {}
  SubscriptionImpl(const SubscriptionImpl&) = delete;
  SubscriptionImpl& operator=(const SubscriptionImpl&) = delete;
  ~SubscriptionImpl() { close(); }

  void close() const noexcept {
    if (!seat->subscriber.is_inherited()) seat->subscriber.stop();
  }

  Inbox inbox() {
    if (seat->subscriber.is_inherited()) {
      fail_invalid("the subscription to ", seat->channel->label(),
                   " belongs to the process that this one was forked from; subscribe again here");
    }
    return {seat->channel, &seat, readiness};
  }

  std::shared_ptr<Seat> seat;
  Readiness readiness;
};

namespace {

void check_rows(const ChannelImpl& channel, std::int64_t rows) {
  if (!channel.rows)
    fail_invalid("send: rows cannot be given, since the fields of ", channel.label(),
                 " share no first dimension");
  if (rows < 0 || rows > *channel.rows)
    fail_invalid("send: rows is ", rows, " but a slot of ", channel.label(), " has ",
                 *channel.rows);
}

void check_has_fields(const ChannelImpl& channel) {
  if (channel.capacity) [[unlikely]]
    fail_invalid("send: ", channel.label(), " has free-form messages; use put");
}

Inbox inbox_of(const std::shared_ptr<ChannelImpl>& channel) {
  if (channel->ring.queue().is_broadcast) [[unlikely]]
    fail_invalid(channel->label(),
                 " is a broadcast; call subscribe(), and receive from the result");
  return {channel, nullptr, channel->for_receivers};
}

// The end of a timeout's message, if the wait was for a process that can be named.
std::string blame(const ChannelImpl& channel, bool is_sending) {
  const shm::Ring& ring = channel.ring;
  if (!is_sending) {
    const shm::Senders senders = shm::count_senders(*channel.segment);
    if (senders.living != 0 || senders.one_dead == 0) return "";
    return str_cat("; all of its senders have died or exited, such as ",
                   ring.liveness().describe(senders.one_dead));
  }
  if (!ring.audience()) return "";
  const auto reader_of = [&](std::uint32_t slot) { return ring.audience()->one_reader_of(slot); };
  const shm::Ring::Candidate oldest = ring.oldest_ready(reader_of);
  const shm::SessionId slowest = oldest ? reader_of(oldest.slot) : 0;
  return slowest != 0 ? "; the slowest subscriber is " + ring.liveness().describe(slowest) : "";
}

[[noreturn, gnu::noinline]] void fail_timeout(ChannelImpl& channel, bool is_sending,
                                              Timeout waited) {
  const shm::Ring::Census census = channel.ring.census();
  fail(ErrorCode::kTimeout,
       is_interrupted() ? "interrupted" : "timed out after " + format_duration(waited.duration()),
       " waiting for ", is_sending ? "a free slot in " : "a message from ", channel.label(),
       ": of its ", channel.contents.queue->slots, " slots, ", census.filling,
       " are being filled, ", census.ready, " wait for a receiver and ", census.held,
       " are being read",
       census.pinned == 0 ? "" : str_cat("; ", census.pinned, " are still shown by kept views"),
       blame(channel, is_sending));
}

[[noreturn, gnu::noinline]] void fail_drained(const Inbox& inbox) {
  const ChannelImpl& channel = *inbox.channel;
  if (inbox.seat != nullptr && (*inbox.seat)->subscriber.has_stopped())
    fail(ErrorCode::kClosed, "receive: the subscription to ", channel.label(), " is closed");
  fail(ErrorCode::kClosed, "receive: ", channel.label(), " is closed, and has no message left");
}

// A purge is no proper end of a stream, so it fails a loop too.
[[gnu::noinline]] void check_not_purged(const ChannelImpl& channel) {
  if (channel.ring.header().closed.load() == shm::kPurged) {
    fail(ErrorCode::kClosed, "receive: the store of ", channel.label(),
         " was purged before its senders had finished; open it again");
  }
}

// Returns whether the claim has a slot.
bool finish_claim(ChannelImpl& channel, const Claim& claim) {
  channel.for_senders.refresh();
  if (claim.outcome == Outcome::kClosed)
    fail(ErrorCode::kClosed, "send: ", channel.label(), " is closed");
  return claim.outcome == Outcome::kTaken;
}

}  // namespace

// A process that died in an op on the slot has torn what is about to be overwritten anyway.
void Slot::mend_fields() const {
  const std::span<shm::LockCell> cells = channel_->ring.cells_of(index_);
  for (std::size_t field = 0; field < cells.size(); ++field) {
    if (cells[field].word().bits != 0) [[unlikely]]
      channel_->fields_of(index_)[field].clear_torn();
  }
}

Slot Channel::claim(Timeout timeout) const {
  impl_->ring.prefetch();
  std::shared_ptr<ChannelImpl> owner = impl_;
  Window::make_room(*impl_, true);
  const Claim claim = impl_->ring.claim_empty(timeout);
  if (!finish_claim(*impl_, claim)) fail_timeout(*impl_, true, timeout);
  Slot slot(std::move(owner), claim.slot, Slot::State::kFilling);
  slot.mend_fields();
  return slot;
}

std::optional<Slot> Channel::try_claim() const {
  Window::make_room(*impl_, true);
  const Claim claim = impl_->ring.poll_empty();
  if (!finish_claim(*impl_, claim)) return std::nullopt;
  Slot slot(std::shared_ptr<ChannelImpl>(impl_), claim.slot, Slot::State::kFilling);
  slot.mend_fields();
  return slot;
}

Slot Channel::send(Timeout timeout) const {
  check_has_fields(*impl_);
  return claim(timeout);
}

Slot Channel::send(const SendOptions& options) const {
  if (options.rows) check_rows(*impl_, *options.rows);
  Slot slot = send(options.timeout);
  slot.rows_ = options.rows.value_or(Slot::kAllRows);
  return slot;
}

std::optional<Slot> Channel::try_send(std::optional<std::int64_t> rows) const {
  check_has_fields(*impl_);
  if (rows) check_rows(*impl_, *rows);
  std::optional<Slot> slot = try_claim();
  if (slot) slot->rows_ = rows.value_or(Slot::kAllRows);
  return slot;
}

// It is made before the wait, where its cost delays nothing.
Message::Message(const Inbox& inbox) noexcept
    : SlotView(std::shared_ptr<ChannelImpl>(inbox.channel), 0, State::kConsumed),
      interruptions_(interruptions_in_flight()) {
  if (inbox.seat == nullptr) return;
  seat_ = *inbox.seat;
  is_readonly_ = !channel_->is_pinned;
}

// With no timeout it polls.
[[gnu::always_inline]] inline Message::Arrival Message::take(const Inbox& inbox,
                                                             const Timeout* timeout) {
  ChannelImpl& channel = *channel_;
  shm::Ring& ring = channel.ring;
  Window::make_room(channel, false);
  const Claim claim = timeout == nullptr
                          ? (seat_ ? ring.poll_for(seat_->subscriber) : ring.poll_oldest())
                      : seat_ ? ring.claim_for(seat_->subscriber, *timeout)
                              : ring.claim_oldest(*timeout);
  inbox.readiness.refresh();
  if (claim.outcome == Outcome::kClosed) {
    check_not_purged(channel);
    return Arrival::kNever;
  }
  if (claim.outcome == Outcome::kNothing) {
    if (timeout != nullptr) fail_timeout(channel, false, *timeout);
    return Arrival::kNotYet;
  }
  const std::uint64_t rows = ring.rows(claim.slot);
  if (channel.rows && std::cmp_less_equal(rows, *channel.rows))
    rows_ = static_cast<std::int64_t>(rows);
  index_ = claim.slot;
  generation_ = fork_generation();
  state_ = State::kHeld;
  sequence_ = claim.sequence;
  if (seat_) {
    missed_ = seat_->subscriber.receipt(claim.slot).missed;
    deliveries_ = seat_->subscriber.receipt(claim.slot).deliveries;
  } else if (claim.redelivered) {
    deliveries_ = ring.count_redelivery(claim.slot);
  }
  return Arrival::kNow;
}

Message Message::receive(const Inbox& inbox, Timeout timeout) {
  Message message(inbox);
  if (message.take(inbox, &timeout) == Arrival::kNever) fail_drained(inbox);
  return message;
}

std::optional<Message> Message::next(const Inbox& inbox, Timeout timeout) {
  std::optional<Message> message{Message(inbox)};
  if (message->take(inbox, &timeout) == Arrival::kNever) message.reset();
  return message;
}

std::optional<Message> Message::try_receive(const Inbox& inbox) {
  std::optional<Message> message{Message(inbox)};
  const Arrival arrival = message->take(inbox, nullptr);
  if (arrival == Arrival::kNever) fail_drained(inbox);
  if (arrival == Arrival::kNotYet) message.reset();
  return message;
}

Message Channel::receive(Timeout timeout) const {
  return Message::receive(inbox_of(impl_), timeout);
}
std::optional<Message> Channel::next(Timeout timeout) const {
  return Message::next(inbox_of(impl_), timeout);
}
std::optional<Message> Channel::try_receive() const {
  return Message::try_receive(inbox_of(impl_));
}
int Channel::fileno() const { return inbox_of(impl_).readiness.descriptor(); }

Subscription Channel::subscribe() const {
  if (!broadcast()) {
    fail_invalid(
        "subscribe: ", impl_->label(),
        " gives each message to one receiver; receive from it, or create it as a broadcast");
  }
  return with_context(
      [&] { return "subscribe to " + impl_->label(); },
      [&] { return Subscription(std::make_shared<internal::SubscriptionImpl>(impl_)); });
}

Message Subscription::receive(Timeout timeout) const {
  return Message::receive(impl_->inbox(), timeout);
}
std::optional<Message> Subscription::next(Timeout timeout) const {
  return Message::next(impl_->inbox(), timeout);
}
std::optional<Message> Subscription::try_receive() const {
  return Message::try_receive(impl_->inbox());
}
int Subscription::fileno() const { return impl_->inbox().readiness.descriptor(); }
void Subscription::close() const noexcept { impl_->close(); }

int internal::ChannelAccess::senders_fileno(const Channel& channel) {
  return channel.impl_->for_senders.descriptor();
}

bool internal::ChannelAccess::is_purged(const Channel& channel) noexcept {
  return channel.impl_->ring.header().closed.load() == shm::kPurged;
}

void internal::ChannelAccess::time_out(const Channel& channel, bool is_sending, Timeout waited) {
  fail_timeout(*channel.impl_, is_sending, waited);
}

}  // namespace tensord
