// Channels, and the slots that senders and receivers hold.
#include <algorithm>

#include "client/channel/channel_impl.h"
#include "client/tensor/operands.h"
#include "core/names.h"

namespace tensord {

using internal::ChannelImpl;
using internal::impl_of;
using Outcome = shm::Ring::Outcome;

namespace {

std::string label_of(const ChannelImpl& channel) {
  return channel.name.empty() ? "an unnamed channel" : "the channel " + quote(channel.name);
}

std::optional<std::int64_t> common_rows(const Contents& contents) {
  const Shape& first = contents.members[0].layout.shape;
  for (const Member& field : contents.members) {
    if (field.layout.shape.empty() || field.layout.shape[0] != first[0]) return std::nullopt;
  }
  return first[0];
}

void check_rows(const ChannelImpl& channel, std::int64_t rows) {
  if (!channel.rows)
    fail_invalid("send: rows cannot be given, since the fields of ", label_of(channel),
                 " share no first dimension");
  if (rows < 0 || rows > *channel.rows)
    fail_invalid("send: rows is ", rows, " but a slot of ", label_of(channel), " has ",
                 *channel.rows);
}

[[noreturn]] void fail_timeout(ChannelImpl& channel, std::string_view what, Timeout waited) {
  const shm::Ring::Census census = channel.ring.census();
  fail(ErrorCode::kTimeout,
       is_interrupted() ? "interrupted" : "timed out after " + format_duration(waited.duration()),
       " waiting for ", what, " ", label_of(channel), ": of its ", channel.contents.queue->slots,
       " slots, ", census.filling, " are being filled, ", census.ready, " wait for a receiver and ",
       census.held, " are being read");
}

// A process that died in an op on the slot has torn what is about to be overwritten anyway.
void mend_fields(const ChannelImpl& channel, std::uint32_t slot) {
  for (const Tensor& field : channel.fields_of(slot)) {
    if (impl_of(field).lock->storage_lock().cell().word().bits != 0) [[unlikely]]
      field.clear_torn();
  }
}

void copy_exactly(const Tensor& field, const Operand& source) {
  internal::operation("copy_", impl_of(field), [&] {
    internal::Operands operands;
    const ops::View view = operands.add_array(source, "source");
    if (view.dtype == field.dtype() && std::equal(view.shape.begin(), view.shape.end(),
                                                  field.shape().begin(), field.shape().end()))
      return;
    fail_invalid("the slot is ", field.dtype(), " of shape ", field.shape(), " but the source is ",
                 view.dtype, " of shape ", view.shape, "; convert it, or send fewer rows");
  });
  field.copy_(source);
}

}  // namespace

ChannelImpl::ChannelImpl(std::shared_ptr<StoreImpl> owner, std::string_view given_name,
                         Attached attached)
    : store(std::move(owner)),
      name(given_name),
      segment(std::move(attached.segment)),
      contents(std::move(attached.contents)),
      rows(common_rows(contents)),
      ring(*segment, *contents.queue) {
  tensors.reserve(shm::channel_lock_count(contents));
  for (std::uint32_t slot = 0; slot < contents.queue->slots; ++slot) {
    for (std::size_t i = 0; const Member& field : contents.members) {
      tensors.push_back(make_tensor(store, segment,
                                    field.key.empty() ? name : str_cat(name, ":", field.key),
                                    {"", shm::field_storage(contents, slot, i++), field.layout}));
    }
  }
}

SlotView::SlotView(std::shared_ptr<ChannelImpl> channel, std::uint32_t index,
                   std::optional<std::int64_t> rows) noexcept
    : channel_(std::move(channel)), index_(index), generation_(fork_generation()), rows_(rows) {}

SlotView& SlotView::operator=(SlotView&& other) noexcept {
  if (this == &other) return *this;
  let_go();
  channel_ = std::move(other.channel_);
  index_ = other.index_;
  generation_ = other.generation_;
  rows_ = other.rows_;
  return *this;
}

SlotView::~SlotView() { let_go(); }

void SlotView::let_go() noexcept {
  if (channel_ && generation_ == fork_generation()) channel_->ring.free(index_);
  channel_.reset();
}

ChannelImpl& SlotView::held() const {
  if (!channel_)
    fail_invalid("the slot has been committed or released, and may hold another message by now");
  if (generation_ != fork_generation())
    fail_invalid("the slot belongs to the process that this one was forked from");
  return *channel_;
}

std::size_t SlotView::index() const {
  held();
  return index_;
}

const Tensor& SlotView::field(std::optional<std::string_view> key) const {
  const ChannelImpl& channel = held();
  const std::vector<Member>& fields = channel.contents.members;
  for (std::size_t i = 0; i < fields.size(); ++i) {
    if (key ? fields[i].key == *key : fields.size() == 1) return channel.fields_of(index_)[i];
  }
  std::string keys;
  for (const Member& field : fields) keys += (keys.empty() ? "" : ", ") + quote(field.key);
  if (key)
    fail(ErrorCode::kNotFound, label_of(channel), " has no field ", quote(*key), ", only ", keys);
  fail_invalid(label_of(channel), " has several fields; pick one of ", keys);
}

Tensor SlotView::tensor() const {
  const Tensor& whole = field(std::nullopt);
  return rows_ ? whole.narrow(0, 0, *rows_) : whole;
}

Tensor SlotView::operator[](std::string_view key) const {
  const Tensor& whole = field(key);
  return rows_ ? whole.narrow(0, 0, *rows_) : whole;
}

void Slot::copy_(const Operand& source) const { copy_exactly(tensor(), source); }

void Slot::copy_(std::string_view key, const Operand& source) const {
  copy_exactly((*this)[key], source);
}

std::uint64_t Slot::commit() {
  const std::uint64_t sequence =
      held().ring.publish(index_, rows_ ? static_cast<std::uint64_t>(*rows_) : shm::Ring::kAllRows);
  channel_.reset();
  return sequence;
}

Message::~Message() {
  if (channel_ && interruptions_in_flight() > interruptions_) [[unlikely]]
    requeue();
}

void Message::requeue() noexcept {
  if (channel_ && generation_ == fork_generation()) channel_->ring.requeue(index_);
  channel_.reset();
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
  const shm::Ring::Claim claim = impl_->ring.claim_empty(timeout);
  if (claim.outcome == Outcome::kClosed)
    fail(ErrorCode::kClosed, "send: ", label_of(*impl_), " is closed");
  if (claim.outcome == Outcome::kNothing) fail_timeout(*impl_, "a free slot in", timeout);
  Slot slot(std::move(owner), claim.slot, std::nullopt);
  mend_fields(*impl_, claim.slot);
  return slot;
}

Slot Channel::send(const SendOptions& options) const {
  if (options.rows) check_rows(*impl_, *options.rows);
  Slot slot = send(options.timeout);
  slot.rows_ = options.rows;
  return slot;
}

std::optional<Message> Channel::next(Timeout timeout) const {
  std::shared_ptr<ChannelImpl> owner = impl_;  // Before the wait, where its cost delays no message.
  const shm::Ring::Claim claim = impl_->ring.claim_oldest(timeout);
  if (claim.outcome == Outcome::kClosed) return std::nullopt;
  if (claim.outcome == Outcome::kNothing) fail_timeout(*impl_, "a message from", timeout);
  const std::uint64_t rows = impl_->ring.rows(claim.slot);
  const bool is_partial = impl_->rows && std::cmp_less_equal(rows, *impl_->rows);
  Message message(std::move(owner), claim.slot,
                  is_partial ? std::optional(static_cast<std::int64_t>(rows)) : std::nullopt);
  message.sequence_ = claim.sequence;
  message.redelivered_ = claim.redelivered;
  message.interruptions_ = interruptions_in_flight();
  return message;
}

Message Channel::receive(Timeout timeout) const {
  std::optional<Message> message = next(timeout);
  if (!message)
    fail(ErrorCode::kClosed, "receive: ", label_of(*impl_), " is closed, and has no message left");
  return std::move(*message);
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
