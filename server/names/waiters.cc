#include "server/names/waiters.h"

#include "core/fail.h"

namespace tensord::server {

void Waiters::pause(std::unique_lock<std::mutex>& lock, Topic topic, const Deadline& deadline,
                    const Cancelled& cancelled) {
  constexpr std::chrono::milliseconds kCancellationInterval{250};
  if (interrupted_) throw Interrupted();
  if (waiters_.size() >= limit_)
    fail(ErrorCode::kOutOfMemory, "the limit of ", limit_,
         " waiting calls and watches is reached; raise --max-waiting-calls");
  const auto ours = waiters_.emplace(waiters_.end());
  ours->topic = topic;
  ours->changed.wait_for(lock, deadline.remaining(kCancellationInterval));
  waiters_.erase(ours);
  if (cancelled && cancelled()) throw Interrupted();
}

void Waiters::wake(std::string_view name) {
  for (auto& [topic, changed] : waiters_) {
    if (topic.is_prefix ? name.starts_with(topic.text) : name == topic.text) changed.notify_one();
  }
}

void Waiters::interrupt() {
  interrupted_ = true;
  for (Waiter& waiter : waiters_) waiter.changed.notify_one();
}

}  // namespace tensord::server
