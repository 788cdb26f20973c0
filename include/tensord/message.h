// The slots of a channel, as a sender and as a receiver has them.
#pragma once

#include <tensord/bundle.h>

#include <memory>
#include <mutex>
#include <optional>
#include <string_view>

namespace tensord {
namespace internal {
struct ChannelAccess;
struct ChannelImpl;
class Envelope;
struct Inbox;
struct Loan;
struct Seat;
}  // namespace internal

// One slot of a channel, which is this object's alone until it is let go. In a forked child it
// holds nothing.
//
// Its tensors may be kept: they go on showing this message, and a change to one then reaches nobody
// else. A reference to a received one stands for a read-only copy, and a sender's has none.
class TENSORD_API SlotView {
 public:
  SlotView(const SlotView&) = delete;
  SlotView& operator=(const SlotView&) = delete;

  // The field of a channel that has only one.
  const Tensor tensor() const&;
  // A field, or a tensor of a free-form message. Throws NotFound.
  const Tensor operator[](std::string_view key) const&;

  // The same elements, valid only until the slot is let go. It is the quickest way to them, for a
  // receiver if T is const. Such a span need not show that receiver's own later changes.
  template <typename T>
  std::span<T> span() const& {
    const std::span<std::byte> all = only_field(dtype_of<T>(), !std::is_const_v<T>);
    return {reinterpret_cast<T*>(all.data()), all.size() / sizeof(T)};
  }

  // How much of each field's first dimension the message uses, if the sender said. For a
  // free-form message, its size in bytes.
  std::optional<std::int64_t> rows() const noexcept {
    return rows_ == kAllRows ? std::nullopt : std::optional(rows_);
  }

  // Which of the channel's slots it is, for a caller that keeps something for each.
  std::size_t index() const;

  // Whether it is a subscriber's, whose tensors and spans cannot be written to.
  bool readonly() const noexcept { return is_readonly_; }

  // For a temporary, as in Tensor.
  Tensor tensor() && { return tensor(); }
  Tensor operator[](std::string_view key) && { return (*this)[key]; }
  template <typename T>
  OwningSpan<T> span() && {
    return Tensor(tensor()).span<T>();
  }

 protected:
  enum class State : unsigned char { kFilling, kHeld, kConsumed };
  static constexpr std::int64_t kAllRows = -1;

  SlotView(std::shared_ptr<internal::ChannelImpl>&& channel, std::uint32_t index,
           State state) noexcept;
  SlotView(SlotView&& other) noexcept;
  SlotView& operator=(SlotView&& other) noexcept;
  ~SlotView();

  internal::ChannelImpl& held() const;
  bool has_slot() const noexcept;
  std::size_t find(std::optional<std::string_view> key) const;
  Tensor member(std::string_view key) const;
  std::span<std::byte> only_field(DType dtype, bool for_writing) const;
  std::span<std::byte> bytes(std::size_t field, bool for_writing) const;
  void free_slot(bool gives_back) noexcept;
  void end_loans();
  void let_go(bool gives_back = false) noexcept;

  // With the mutex held.
  internal::Loan* loan_of(std::size_t field) const noexcept;
  internal::Loan& lend(std::size_t field) const;
  const Tensor& lend_tensor(std::size_t field) const;

  std::shared_ptr<internal::ChannelImpl> channel_;  // Null once it has been let go.
  std::shared_ptr<internal::Seat> seat_;            // While a subscriber has it.
  std::uint32_t index_ = 0;
  std::uint32_t generation_ = 0;
  std::int64_t rows_ = kAllRows;  // Not an optional, whose copies slow a round trip down.
  State state_ = State::kConsumed;
  bool is_readonly_ = false;
  mutable std::mutex mutex_;
  mutable std::vector<internal::Loan> loans_;
  mutable std::uint64_t written_ = 0;  // A bit for each field that was written without a loan.

 private:
  friend struct internal::ChannelAccess;
};

// A message in the making. A field that is never asked for is sent as zeros. One that is asked for
// may hold anything at first, so fill all of it. If the slot is destroyed without commit(), or its
// process dies, nothing is sent.
class TENSORD_API Slot : public SlotView {
 public:
  // Unlike a tensor's, these neither convert nor broadcast: another dtype or shape is refused.
  void copy_(const Operand& source) const;
  void copy_(std::string_view key, const Operand& source) const;

  // Sends it, and returns its sequence number.
  std::uint64_t commit();

 private:
  friend class Channel;
  using SlotView::SlotView;
  void copy_into(std::size_t field, const Operand& source) const;
  void mend_fields() const;
  std::uint64_t commit(internal::Envelope& envelope);
};

// A received message. Releasing or destroying it consumes it. If its process dies first, or an
// Interrupter's exception destroys it, it goes to another receiver, as it was sent: a receiver's
// changes are its own. A subscriber's message goes back to that subscription alone.
class TENSORD_API Message : public SlotView {
 public:
  Message(Message&& other) noexcept = default;
  Message& operator=(Message&& other) noexcept = default;
  ~Message();

  // From 0, in the order of the commits.
  std::uint64_t sequence() const noexcept { return sequence_; }

  // Whether an earlier receiver died with it, or gave it back.
  bool redelivered() const noexcept { return deliveries_ > 1; }

  // How many receivers have had it, this one included. It stops at 65,536.
  std::uint32_t deliveries() const noexcept { return deliveries_; }

  // For a subscriber: how many messages were dropped between its last one and this.
  std::uint64_t missed() const noexcept { return missed_; }

  // What Channel::put() was given. Each call reads the whole header, and throws InvalidArgument if
  // that is damaged.
  std::vector<std::pair<std::string, Tensor>> tensors() const;
  Metadata metadata() const;

  void release() noexcept { let_go(); }

  // Gives it back, for the next receiver.
  void requeue() noexcept { let_go(true); }

 private:
  friend class Channel;
  friend class Subscription;
  enum class Arrival { kNow, kNotYet, kNever };

  [[gnu::visibility("hidden")]] explicit Message(const internal::Inbox& inbox) noexcept;
  [[gnu::visibility("hidden")]] Arrival take(const internal::Inbox& inbox, const Timeout* timeout);
  static Message receive(const internal::Inbox& inbox, Timeout timeout);
  static std::optional<Message> next(const internal::Inbox& inbox, Timeout timeout);
  static std::optional<Message> try_receive(const internal::Inbox& inbox);

  std::uint64_t sequence_ = 0;
  std::uint64_t missed_ = 0;
  std::uint32_t deliveries_ = 1;
  int interruptions_ = 0;  // As a Guard's.
};

}  // namespace tensord
