// The slots that senders and receivers hold, and the views that they lend.
//
// A view may be kept for any time, so it never shows the channel's own mapping. It shows a *loan*:
// a private copy of a small field, or a Window on a large one. The receiver of a pinned channel
// gets its copies from PinnedBuffers.
#include <algorithm>
#include <cstring>

#include "client/channel/channel_access.h"
#include "client/channel/loan.h"
#include "client/channel/pinned_buffers.h"
#include "client/tensor/operands.h"
#include "shm/channel/senders.h"

namespace tensord {

using internal::ChannelAccess;
using internal::ChannelImpl;
using internal::impl_of;
using internal::Loan;
using internal::Window;

namespace {

// Copying this much takes about as long as asking the kernel whether a window has been written to.
constexpr std::uint64_t kLargestCopy = 64 << 10;
// And this much, as keeping a sender's window, which loses its page tables.
constexpr std::uint64_t kLargestCopyIfKept = 512 << 10;

std::uint64_t bit_of(std::size_t field) noexcept { return std::uint64_t{1} << field; }

std::span<std::byte> bytes_in(const Tensor& whole, std::optional<std::int64_t> rows) noexcept {
  const internal::TensorImpl& impl = impl_of(whole);
  const std::uint64_t all = impl.storage.byte_size;
  return impl.segment().data().subspan(impl.storage.byte_offset,
                                       rows && all > 0 ? all / impl.layout.shape[0] * *rows : all);
}

// Before the first write, since the sender may die after it.
void mark_used(shm::LockCell& cell) noexcept {
  if (cell.is_blank.load(std::memory_order_relaxed) != 0) cell.is_blank.store(0);
}

[[gnu::noinline]] void make_blank(const Tensor& whole, shm::LockCell& cell) noexcept {
  std::ranges::fill(bytes_in(whole, std::nullopt), std::byte{0});
  cell.is_blank.store(1);
}

std::shared_ptr<std::byte> allocate(std::size_t size) {
  struct alignas(kLargestElement) Block {
    std::array<std::byte, kLargestElement> bytes;
  };
  // NOLINTNEXTLINE(modernize-avoid-c-arrays): its size is known only now
  const auto blocks = std::make_shared_for_overwrite<Block[]>(size / sizeof(Block) + 1);
  return {blocks, blocks[0].bytes.data()};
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

SlotView::SlotView(std::shared_ptr<ChannelImpl>&& channel, std::uint32_t index,
                   State state) noexcept
    : channel_(std::move(channel)), index_(index), generation_(fork_generation()), state_(state) {}

SlotView::SlotView(SlotView&& other) noexcept
    : channel_(std::move(other.channel_)),
      seat_(std::move(other.seat_)),
      index_(other.index_),
      generation_(other.generation_),
      rows_(other.rows_),
      state_(other.state_),
      is_readonly_(other.is_readonly_),
      loans_(std::move(other.loans_)),
      written_(other.written_) {}

SlotView& SlotView::operator=(SlotView&& other) noexcept {
  if (this == &other) return *this;
  let_go();
  channel_ = std::move(other.channel_);
  seat_ = std::move(other.seat_);
  index_ = other.index_;
  generation_ = other.generation_;
  rows_ = other.rows_;
  state_ = other.state_;
  is_readonly_ = other.is_readonly_;
  written_ = other.written_;
  loans_ = std::move(other.loans_);
  return *this;
}

SlotView::~SlotView() {
  if (channel_) let_go();
}

bool SlotView::has_slot() const noexcept {
  return channel_ && state_ != State::kConsumed && generation_ == fork_generation();
}

void SlotView::end_loans() {
  bool is_any_kept = false;
  for (Loan& loan : loans_) {
    loan.tensor = {};
    if (loan.memory.use_count() == 1) continue;
    is_any_kept = true;
    if (loan.window != nullptr) loan.window->keep();
  }
  if (state_ == State::kFilling)
    channel_->sender_keeps_views.store(is_any_kept, std::memory_order_relaxed);
  loans_.clear();
}

void SlotView::free_slot(bool gives_back) noexcept {
  if (seat_)
    return gives_back ? seat_->subscriber.requeue(index_) : seat_->subscriber.release(index_);
  return gives_back ? channel_->ring.requeue(index_) : channel_->ring.free(index_);
}

void SlotView::let_go(bool gives_back) noexcept {
  if (has_slot()) {
    try {
      if (!loans_.empty()) end_loans();
      free_slot(gives_back);
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
      // A view can still write to the slot, which therefore stays this process's until it ends.
    }
  }
  loans_.clear();
  seat_.reset();
  channel_.reset();
}

ChannelImpl& SlotView::held() const {
  if (!channel_)
    fail_invalid("the slot has been committed or released, and may hold another message by now");
  if (generation_ != fork_generation() && state_ != State::kConsumed)
    fail_invalid("the slot belongs to the process that this one was forked from");
  return *channel_;
}

std::size_t SlotView::index() const {
  held();
  return index_;
}

std::size_t SlotView::find(std::optional<std::string_view> key) const {
  const ChannelImpl& channel = held();
  if (channel.capacity) [[unlikely]] {
    fail_invalid(channel.label(),
                 " has free-form messages; pick a tensor by its key, or in Python call state()");
  }
  const std::vector<Member>& fields = channel.contents.members;
  for (std::size_t i = 0; i < fields.size(); ++i) {
    if (key ? fields[i].key == *key : fields.size() == 1) return i;
  }
  std::string keys;
  for (const Member& field : fields) keys += (keys.empty() ? "" : ", ") + quote(field.key);
  if (key)
    fail(ErrorCode::kNotFound, channel.label(), " has no field ", quote(*key), ", only ", keys);
  fail_invalid(channel.label(), " has several fields; pick one of ", keys);
}

Loan* SlotView::loan_of(std::size_t field) const noexcept {
  const auto found = std::ranges::find(loans_, field, &Loan::field);
  return found != loans_.end() ? &*found : nullptr;
}

Loan& SlotView::lend(std::size_t field) const {
  if (Loan* const loan = loan_of(field)) return *loan;
  const Tensor& whole = held().fields_of(index_)[field];
  const std::span<std::byte> bytes = bytes_in(whole, rows());
  const bool is_filling = state_ == State::kFilling;
  if (is_filling) mark_used(channel_->ring.cells_of(index_)[field]);
  if (!is_filling && channel_->is_pinned) [[unlikely]] {
    if (std::shared_ptr<std::byte> copy = channel_->pinned_buffers->take(field)) {
      std::memcpy(copy.get(), bytes.data(), bytes.size());
      return loans_.emplace_back(Loan{field, std::move(copy)});
    }
  }
  const bool will_be_kept =
      is_filling && channel_->sender_keeps_views.load(std::memory_order_relaxed);
  // A span may go on writing to the slot, and the view must then show that.
  if (bytes.size() > (will_be_kept ? kLargestCopyIfKept : kLargestCopy) ||
      ((written_ & bit_of(field)) != 0 && !bytes.empty())) {
    const auto window = Window::open(channel_, index_, field, bytes.size(),
                                     is_filling     ? MapMode::kReadWrite
                                     : is_readonly_ ? MapMode::kReadOnly
                                                    : MapMode::kCopyOnWrite);
    return loans_.emplace_back(Loan{field, {window, window->data()}, window.get()});
  }
  std::shared_ptr<std::byte> copy = allocate(bytes.size());
  if (is_filling)
    std::memset(copy.get(), 0, bytes.size());
  else
    std::memcpy(copy.get(), bytes.data(), bytes.size());
  return loans_.emplace_back(Loan{field, std::move(copy)});
}

// It has a lock of its own, since the slot's belongs to whichever message is there.
const Tensor& SlotView::lend_tensor(std::size_t field) const {
  Loan& loan = lend(field);
  if (!loan.tensor.defined()) {
    const Tensor& whole = channel_->fields_of(index_)[field];
    const std::span bytes(loan.memory.get(), bytes_in(whole, rows()).size());
    const auto home = state_ == State::kFilling ? shm::Home::kSlot : shm::Home::kMessage;
    Layout layout = impl_of(whole).layout;
    if (rows()) layout.shape[0] = rows_;
    loan.tensor = make_tensor(channel_->store,
                              std::make_shared<const shm::Segment>(
                                  home, bytes, loan.memory, channel_->segment->shared_liveness(),
                                  is_readonly_ ? MapMode::kReadOnly : MapMode::kReadWrite),
                              whole.name(), {"", {0, 0, bytes.size()}, std::move(layout)});
  }
  return loan.tensor;
}

const Tensor SlotView::tensor() const& {
  const std::lock_guard lock(mutex_);
  return lend_tensor(find(std::nullopt));
}

const Tensor SlotView::operator[](std::string_view key) const& {
  if (held().capacity) return member(key);
  const std::lock_guard lock(mutex_);
  return lend_tensor(find(key));
}

std::span<std::byte> SlotView::only_field(DType dtype, bool for_writing) const {
  const std::size_t field = find(std::nullopt);
  const Tensor& whole = channel_->fields_of(index_)[field];
  if (const DType own = impl_of(whole).layout.dtype; own != dtype)
    fail_invalid(channel_->label(), " is ", own, " but was accessed as ", dtype);
  if (for_writing && is_readonly_) {
    fail(ErrorCode::kPermissionDenied, "a message from ", channel_->label(),
         " is read by other subscribers too; ask for a span of const elements");
  }
  return bytes(field, for_writing);
}

std::span<std::byte> SlotView::bytes(std::size_t field, bool for_writing) const {
  const std::span<std::byte> in_slot = bytes_in(channel_->fields_of(index_)[field], rows());
  const bool is_filling = state_ == State::kFilling;
  const std::lock_guard lock(mutex_);
  if (loan_of(field) != nullptr || (for_writing && !is_filling))
    return {lend(field).memory.get(), in_slot.size()};
  if (is_filling) {
    mark_used(channel_->ring.cells_of(index_)[field]);
    written_ |= bit_of(field);
  }
  return in_slot;
}

void Slot::copy_(const Operand& source) const { copy_into(find(std::nullopt), source); }
void Slot::copy_(std::string_view key, const Operand& source) const {
  copy_into(find(key), source);
}

void Slot::copy_into(std::size_t field, const Operand& source) const {
  const Tensor& whole = channel_->fields_of(index_)[field];
  std::unique_lock lock(mutex_);
  const bool is_lent = loan_of(field) != nullptr;
  const Tensor target = is_lent ? lend_tensor(field) : rows() ? whole.narrow(0, 0, rows_) : whole;
  lock.unlock();
  mark_used(channel_->ring.cells_of(index_)[field]);
  copy_exactly(target, source);
  lock.lock();
  written_ |= bit_of(field);
}

std::uint64_t Slot::commit() {
  ChannelImpl& channel = held();
  if (channel.has_sent_in.load(std::memory_order_relaxed) != fork_generation()) [[unlikely]] {
    shm::note_sender(*channel.segment, internal::lasting_session(*channel.store, *channel.segment));
    channel.has_sent_in.store(fork_generation(), std::memory_order_relaxed);
  }
  for (const Loan& loan : loans_) {
    written_ |= bit_of(loan.field);
    if (loan.window != nullptr) continue;
    const std::span<std::byte> bytes = bytes_in(channel.fields_of(index_)[loan.field], rows());
    std::memcpy(bytes.data(), loan.memory.get(), bytes.size());
  }
  const std::span<shm::LockCell> cells = channel.ring.cells_of(index_);
  for (std::size_t field = 0; field < cells.size(); ++field) {
    if ((written_ & bit_of(field)) == 0 && cells[field].is_blank.load() == 0)
      make_blank(channel.fields_of(index_)[field], cells[field]);
  }
  try {
    if (!loans_.empty()) end_loans();
  } catch (const std::exception&) {
    let_go();
    throw;
  }
  static_assert(static_cast<std::uint64_t>(kAllRows) == shm::Ring::kAllRows);
  const std::uint64_t sequence = channel.ring.publish(index_, static_cast<std::uint64_t>(rows_));
  channel_.reset();
  return sequence;
}

Message::~Message() {
  if (channel_ && interruptions_in_flight() > interruptions_) [[unlikely]]
    requeue();
}

std::size_t ChannelAccess::field_index(const SlotView& view, std::optional<std::string_view> key) {
  return view.find(key);
}

std::shared_ptr<std::byte> ChannelAccess::field_memory(const SlotView& view, std::size_t field) {
  view.held();
  const std::lock_guard lock(view.mutex_);
  return view.lend(field).memory;
}

void ChannelAccess::consume_and_keep(SlotView& message) {
  if (!message.has_slot()) return;
  const ChannelImpl& channel = *message.channel_;
  for (std::size_t field = 0; field < channel.contents.members.size(); ++field) message.lend(field);
  for (const Loan& loan : message.loans_) {
    if (loan.window != nullptr) loan.window->keep();
  }
  message.state_ = SlotView::State::kConsumed;
  message.free_slot(false);
  message.seat_.reset();
}

std::shared_ptr<void> internal::private_view_of_message(std::span<const std::byte> bytes) {
  if (const std::shared_ptr<Window> window = Window::reopen_copy_on_write(bytes.data()))
    return {window, window->data()};
  std::shared_ptr<std::byte> copy = allocate(bytes.size());
  std::memcpy(copy.get(), bytes.data(), bytes.size());
  return copy;
}

}  // namespace tensord
