// Sending and receiving: the waits for a slot and for a message.
#include "client/channel/window.h"

namespace tensord {

using internal::ChannelImpl;
using Outcome = shm::Ring::Outcome;

namespace {

void check_rows(const ChannelImpl& channel, std::int64_t rows) {
  if (!channel.rows)
    fail_invalid("send: rows cannot be given, since the fields of ", channel.label(),
                 " share no first dimension");
  if (rows < 0 || rows > *channel.rows)
    fail_invalid("send: rows is ", rows, " but a slot of ", channel.label(), " has ",
                 *channel.rows);
}

[[noreturn, gnu::noinline]] void fail_timeout(ChannelImpl& channel, std::string_view what,
                                              Timeout waited) {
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

Slot Channel::send(Timeout timeout) const {
  impl_->ring.prefetch();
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

// The message is made before the wait, where its cost delays nothing. Returns false if the channel
// is closed and drained.
[[gnu::always_inline]] inline bool Channel::take(Message& message, Timeout timeout) const {
  message.interruptions_ = interruptions_in_flight();
  internal::Window::make_room(*impl_, false);
  const shm::Ring::Claim claim = impl_->ring.claim_oldest(timeout);
  if (claim.outcome == Outcome::kNothing) fail_timeout(*impl_, "a message from", timeout);
  if (claim.outcome == Outcome::kClosed) {
    if (impl_->ring.header().closed.load() != shm::kPurged) return false;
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
  return true;
}

std::optional<Message> Channel::next(Timeout timeout) const {
  std::optional<Message> message(
      Message(std::shared_ptr<ChannelImpl>(impl_), 0, Message::State::kConsumed));
  if (!take(*message, timeout)) message.reset();
  return message;
}

Message Channel::receive(Timeout timeout) const {
  Message message(std::shared_ptr<ChannelImpl>(impl_), 0, Message::State::kConsumed);
  if (!take(message, timeout))
    fail(ErrorCode::kClosed, "receive: ", impl_->label(), " is closed, and has no message left");
  return message;
}

}  // namespace tensord
