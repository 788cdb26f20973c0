#include "server/values/value_stream.h"

#include "core/fail.h"
#include "ops/loop/bulk_copy.h"
#include "ops/transfer.h"

namespace tensord::server {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t kPieceBytes = 1 << 20;
// The one that is being gathered, the next to leave, and the last as a message and as its bytes.
constexpr std::size_t kPiecesInMemory = 4;
constexpr Clock::duration kLookInterval = 5ms;
constexpr auto kLongestStall = 5s;  // In a writer's way, with no memory to step aside into.

std::string_view as_text(std::span<const std::byte> bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

}  // namespace

void stream_values(const CallContext& call, const std::function<void(std::string)>& send,
                   const std::function<void(DataCall&, ValueStream&)>& produce) {
  ValueStream stream(call, send);
  produce(*stream.data_, stream);
  stream.finish();
}

void ValueStream::begin(std::uint64_t bytes) {
  left_ = bytes;
  piece_bytes_ = std::clamp<std::uint64_t>(bytes, kSmallMessageBytes, kPieceBytes);
  if (piece_bytes_ > kSmallMessageBytes &&
      !call_.running.try_hold_buffer(kPiecesInMemory * piece_bytes_))
    piece_bytes_ = kSmallMessageBytes;
  next_look_ = Deadline(kLookInterval);
}

void ValueStream::add(const ops::View& view) {
  ops::for_each_chunk(
      view, element_size(view.dtype),
      [&](const ops::View& chunk, Dims /*start*/) { add(ops::HostBytes(chunk).get()); },
      piece_bytes_);
}

void ValueStream::add_rows(const ops::View& view, Dims rows) {
  ops::View row{view.data, view.dtype, view.shape.subspan(1), view.strides.subspan(1),
                view.accelerator};
  const std::size_t bytes = ops::bytes_in(row);
  const bool is_plain =
      view.accelerator == nullptr && bytes <= piece_bytes_ && is_contiguous(row.shape, row.strides);
  const auto step = view.strides[0] * static_cast<std::int64_t>(element_size(view.dtype));
  const auto address = [&](std::int64_t index) {
    return view.data + (index < 0 ? index + view.shape[0] : index) * step;
  };
  for (std::size_t i = 0; i < rows.size(); ++i) {
    if (is_plain && i + ops::kRowsAhead < rows.size())
      ops::prefetch_row(address(rows[i + ops::kRowsAhead]), bytes);
    row.data = address(rows[i]);
    is_plain ? add(std::span<const std::byte>(row.data, bytes)) : add(row);
  }
}

void ValueStream::finish() {
  data_->unlock();
  for (std::size_t done = 0; done < aside_.size(); done += piece_bytes_) {
    hand_over(false);
    piece_ = as_text(aside_).substr(done, piece_bytes_);
  }
  data_->attachments.check_intact();
  data_.reset();
  if (sending_.valid()) sending_.get();
  send_(std::move(piece_));
}

// At most a piece.
void ValueStream::add(std::span<const std::byte> bytes) {
  if (aside_.empty() && piece_.size() + bytes.size() > piece_bytes_) hand_over(true);
  if (aside_.empty()) {
    if (piece_.empty()) piece_.reserve(std::min<std::uint64_t>(piece_bytes_, left_));
    piece_ += as_text(bytes);
  } else {
    std::copy(bytes.begin(), bytes.end(), aside_.last(left_).begin());
  }
  left_ -= bytes.size();
}

// Starts sending the piece once the last has left, unless we step aside first.
void ValueStream::hand_over(bool holds_locks) {
  data_->attachments.check_intact();
  Clock::duration interval = kLookInterval;
  do {
    if (!next_look_.expired()) continue;
    const Clock::time_point start = Clock::now();
    // The end of a token no longer concerns a call that has its copy.
    if (holds_locks ? is_interrupted() : call_.cancelled()) throw Interrupted();
    if (holds_locks && data_->is_in_the_way() && step_aside()) return;
    // Looking must stay cheap with thousands of stalled calls, and with millions of locks.
    interval = std::clamp<Clock::duration>(
        std::max(call_.running.stalled_for() / 10, 10 * (Clock::now() - start)), kLookInterval,
        kInterruptInterval);
    next_look_ = Deadline(interval);
  } while (sending_.valid() && sending_.wait_for(interval) != std::future_status::ready);
  if (sending_.valid()) sending_.get();
  sending_ = std::async(std::launch::async, std::cref(send_), std::exchange(piece_, {}));
}

bool ValueStream::step_aside() {
  try {
    if (!std::exchange(has_tried_, true)) aside_ = data_->buffer(left_);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kOutOfMemory) throw;
  }
  if (aside_.empty() && call_.running.stalled_for() >= kLongestStall) {
    constexpr std::string_view kReason =
        "the client stopped reading while a writer waited, and the store has no room for a copy";
    call_.running.log_cut_off(kReason);
    fail(ErrorCode::kConflict, kReason, "; call again");
  }
  return !aside_.empty();
}

}  // namespace tensord::server
