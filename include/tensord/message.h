// The slots of a channel, as a sender and as a receiver has them.
#pragma once

#include <tensord/tensor.h>

#include <memory>
#include <mutex>
#include <optional>
#include <string_view>

namespace tensord {
class SlotView;

namespace internal {
struct ChannelImpl;
struct Loan;

// For the Python package: a field's position in Channel::fields(), its memory without the cost of a
// Tensor, and a way to consume a message that leaves it readable.
TENSORD_API std::size_t field_index(const SlotView& view, std::optional<std::string_view> key);
TENSORD_API std::shared_ptr<std::byte> field_memory(const SlotView& view, std::size_t field);
TENSORD_API void consume_and_keep(SlotView& message);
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
  Tensor tensor() const;
  Tensor operator[](std::string_view key) const;  // Throws NotFound.

  // The same elements, valid only until the slot is let go. It is the quickest way to them, for a
  // receiver if T is const. Such a span need not show that receiver's own later changes.
  template <typename T>
  std::span<T> span() const {
    const std::span<std::byte> all = bytes(dtype_of<T>(), !std::is_const_v<T>);
    return {reinterpret_cast<T*>(all.data()), all.size() / sizeof(T)};
  }

  // How much of each field's first dimension the message uses, if the sender said.
  std::optional<std::int64_t> rows() const noexcept {
    return rows_ == kAllRows ? std::nullopt : std::optional(rows_);
  }

  // Which of the channel's slots it is, for a caller that keeps something for each.
  std::size_t index() const;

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
  std::span<std::byte> bytes(DType dtype, bool for_writing) const;
  void end_loans();
  void let_go(bool gives_back = false) noexcept;

  // With the mutex held.
  internal::Loan* loan_of(std::size_t field) const noexcept;
  internal::Loan& lend(std::size_t field) const;
  const Tensor& lend_tensor(std::size_t field) const;

  std::shared_ptr<internal::ChannelImpl> channel_;  // Null once it has been let go.
  std::uint32_t index_ = 0;
  std::uint32_t generation_ = 0;
  std::int64_t rows_ = kAllRows;  // Not an optional, whose copies slow a round trip down.
  State state_ = State::kConsumed;
  mutable std::mutex mutex_;
  mutable std::vector<internal::Loan> loans_;
  mutable std::uint64_t written_ = 0;  // A bit for each field that was written without a loan.

 private:
  friend std::size_t internal::field_index(const SlotView&, std::optional<std::string_view>);
  friend std::shared_ptr<std::byte> internal::field_memory(const SlotView&, std::size_t);
  friend void internal::consume_and_keep(SlotView&);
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
};

// A received message. Releasing or destroying it consumes it. If its process dies first, or an
// Interrupter's exception destroys it, it goes to another receiver, as it was sent: a receiver's
// changes are its own.
class TENSORD_API Message : public SlotView {
 public:
  Message(Message&& other) noexcept = default;
  Message& operator=(Message&& other) noexcept = default;
  ~Message();

  // From 0, in the order of the commits.
  std::uint64_t sequence() const noexcept { return sequence_; }

  // Whether an earlier receiver died with it, or gave it back.
  bool redelivered() const noexcept { return redelivered_; }

  void release() noexcept { let_go(); }

  // Gives it back, for the next receiver.
  void requeue() noexcept { let_go(true); }

 private:
  friend class Channel;
  using SlotView::SlotView;

  std::uint64_t sequence_ = 0;
  bool redelivered_ = false;
  int interruptions_ = 0;  // As a Guard's.
};

}  // namespace tensord
