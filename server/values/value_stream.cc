#include "server/values/value_stream.h"

#include <future>

#include "core/fail.h"
#include "ops/transfer.h"

namespace tensord::server {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t kPieceBytes = 1 << 20;
constexpr auto kLookInterval = 5ms;
constexpr auto kLongestStall = 5s;  // In a writer's way, with no memory to step aside into.

std::string_view as_text(std::span<const std::byte> bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

class Streamer {
 public:
  Streamer(DataCall& data, std::uint64_t bytes, const std::function<void(std::string)>& send)
      : data_(data), send_(send), left_(bytes) {}
  Streamer(const Streamer&) = delete;
  Streamer& operator=(const Streamer&) = delete;
  ~Streamer() { data_.unlock(); }  // Before sending_ waits for the client.

  // At most kPieceBytes.
  void add(std::span<const std::byte> bytes) {
    if (aside_.empty() && piece_.size() + bytes.size() > kPieceBytes) hand_over();
    if (aside_.empty()) {
      piece_ += as_text(bytes);
    } else {
      std::copy(bytes.begin(), bytes.end(), aside_.last(left_).begin());
    }
    left_ -= bytes.size();
  }

  void finish() {
    data_.unlock();
    data_.attachments.check_intact();
    if (sending_.valid()) sending_.get();
    send_(std::move(piece_));
    for (std::size_t done = 0; done < aside_.size(); done += kPieceBytes) {
      std::string piece(as_text(aside_).substr(done, kPieceBytes));
      data_.attachments.check_intact();
      send_(std::move(piece));
    }
  }

 private:
  // Starts sending the piece once the last has left, unless we step aside first.
  void hand_over() {
    data_.attachments.check_intact();
    for (const Deadline stall(kLongestStall);;) {
      if (next_look_.expired()) {
        next_look_ = Deadline(kLookInterval);
        if (is_interrupted()) throw Interrupted();
        if (data_.is_in_the_way() && step_aside(stall)) return;
      }
      if (!sending_.valid() || sending_.wait_for(kLookInterval) == std::future_status::ready) break;
    }
    if (sending_.valid()) sending_.get();
    sending_ = std::async(std::launch::async, std::cref(send_), std::exchange(piece_, {}));
  }

  bool step_aside(const Deadline& stall) {
    try {
      if (!std::exchange(has_tried_, true)) aside_ = data_.attachments.buffer(left_);
    } catch (const Error& error) {
      if (error.code() != ErrorCode::kOutOfMemory) throw;
    }
    if (aside_.empty() && stall.expired())
      fail(ErrorCode::kConflict,
           "the client stopped reading while a writer waited, and the store has no room for a "
           "copy; call again");
    return !aside_.empty();
  }

  DataCall& data_;
  const std::function<void(std::string)>& send_;
  std::uint64_t left_;
  std::string piece_;
  std::span<std::byte> aside_;  // What follows the piece, once we have stepped aside.
  bool has_tried_ = false;
  Deadline next_look_{kLookInterval};
  std::future<void> sending_;
};

}  // namespace

void stream_values(DataCall& data, std::span<const ops::View> views,
                   const std::function<void(std::string)>& send) {
  std::uint64_t bytes = 0;
  for (const ops::View& view : views)
    bytes += static_cast<std::uint64_t>(numel(view.shape)) * element_size(view.dtype);
  Streamer streamer(data, bytes, send);
  for (const ops::View& view : views) {
    ops::for_each_chunk(
        view, element_size(view.dtype),
        [&](const ops::View& chunk, Dims /*start*/) { streamer.add(ops::HostBytes(chunk).get()); },
        kPieceBytes);
  }
  streamer.finish();
}

}  // namespace tensord::server
