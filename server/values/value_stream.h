// Sending values as they are at one moment, at whatever pace the client takes them.
//
// They go straight from shared memory, under their read locks, while another thread does the
// sending. If a writer comes, the rest is copied aside and the locks are released, so a slow client
// holds nobody up and a fast one costs no memory of the store.
#pragma once

#include <future>

#include "server/values/data_call.h"

namespace tensord::server {

class ValueStream;

// `produce` takes the locks, calls begin() and adds the values. `send` gets them in at least one
// piece, of at most 1 MiB.
void stream_values(const CallContext& call, const std::function<void(std::string)>& send,
                   const std::function<void(DataCall&, ValueStream&)>& produce);

class ValueStream {
 public:
  // With the size of all that will be added.
  void begin(std::uint64_t bytes);

  // Its elements, in row-major order.
  void add(const ops::View& view);

  // The same for those of its rows, whose indices are in range and may count from the end.
  void add_rows(const ops::View& view, Dims rows);

 private:
  friend void stream_values(const CallContext& call, const std::function<void(std::string)>& send,
                            const std::function<void(DataCall&, ValueStream&)>& produce);

  ValueStream(const CallContext& call, const std::function<void(std::string)>& send)
      : call_(call), send_(send), data_(std::make_unique<DataCall>(call)) {}

  void finish();
  void add(std::span<const std::byte> bytes);
  void hand_over(bool holds_locks);
  bool step_aside();

  const CallContext& call_;
  const std::function<void(std::string)>& send_;
  std::size_t piece_bytes_ = 0;
  std::uint64_t left_ = 0;
  std::string piece_;
  std::span<std::byte> aside_;  // What follows the piece, once we have stepped aside.
  bool has_tried_ = false;
  Deadline next_look_{kNoWait};
  std::future<void> sending_;
  // A send can block for as long as its client likes, even in a call that has been cut off. So the
  // locks and the memory go before anything waits for one.
  std::unique_ptr<DataCall> data_;
};

}  // namespace tensord::server
