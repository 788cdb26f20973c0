#include "ops/loop/thread_pool.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <array>
#include <cfenv>
#include <condition_variable>
#include <cstdlib>
#include <string_view>

#include "core/fail.h"
#include "core/parse_number.h"
#include "os/deadline.h"
#include "os/fork.h"
#include "os/thread.h"

namespace tensord::ops {
namespace {

constexpr int kMostThreads = 256;
constexpr int kMostDefaultThreads = 8;

constinit std::atomic<int> thread_limit{0};

int default_threads() noexcept {
  if (const char* const setting = secure_getenv("TENSORD_NUM_THREADS")) {
    const int count = parse_number<int>(setting).value_or(0);
    if (count > 0) return std::min(count, kMostThreads);
  }
  cpu_set_t cpus;
  if (sched_getaffinity(0, sizeof cpus, &cpus) != 0) return kMostDefaultThreads;
  return std::clamp(CPU_COUNT(&cpus), 1, kMostDefaultThreads);
}

struct Job {
  void run(std::size_t thread) const {
    Tasks tasks(ranges, thread);
    work(tasks);
  }

  std::span<Tasks::Range> ranges;  // One for each thread.
  const std::function<void(Tasks&)>& work;
  femode_t float_mode{};  // The caller's: how to round, and whether to flush subnormals to zero.
};

// Waking a thread takes about as long as an op on a few MiB, and ops come in runs. So both sides
// watch for that long before they sleep.
template <typename Condition>
void spin_briefly(const Condition& condition) {
  for (const Deadline deadline(std::chrono::microseconds(50)); !condition() && !deadline.expired();)
    cpu_relax();
}

// Never destroyed: its threads sleep until the process exits. A forked child has none of them, and
// may have inherited the mutex locked, so it abandons the pool for a new one.
class Pool {
 public:
  static Pool* of_this_process() noexcept {
    static constinit Pool* current = nullptr;
    const std::lock_guard lock(fork_mutex());
    if (current == nullptr || current->generation_ != fork_generation()) {
      current = new (std::nothrow) Pool;
    }
    return current;
  }

  void run(const Job& job) {
    std::unique_lock lock(mutex_);
    if (busy_) {
      lock.unlock();
      return job.run(0);
    }
    busy_ = true;
    job_ = &job;
    while (started_ + 1 < job.ranges.size() && start_thread()) ++started_;
    ++posts_;
    lock.unlock();
    posted_.notify_all();
    job.run(0);
    spin_briefly([this] { return working_ == 0; });
    lock_briefly_held(lock);
    job_ = nullptr;
    finished_.wait(lock, [this] { return working_ == 0; });
    busy_ = false;
  }

 private:
  // Sleeping on the mutex would undo the spinning.
  static void lock_briefly_held(std::unique_lock<std::mutex>& lock) {
    spin_briefly([&lock] { return lock.try_lock(); });
    if (!lock.owns_lock()) lock.lock();
  }

  bool start_thread() {
    const auto main = [](void* pool) -> void* { static_cast<Pool*>(pool)->serve(); };
    return start_background_thread(main, this);
  }

  [[noreturn]] void serve() {
    pthread_setname_np(pthread_self(), "tensord-ops");
    std::unique_lock lock(mutex_);
    const std::size_t thread = ++numbered_;
    for (std::uint64_t seen = 0;;) {
      posted_.wait(lock, [&] { return posts_ != seen; });
      seen = posts_;
      if (job_ == nullptr || thread >= job_->ranges.size()) continue;
      const Job& job = *job_;
      ++working_;
      lock.unlock();
      fesetmode(&job.float_mode);
      job.run(thread);
      lock_briefly_held(lock);
      if (--working_ == 0) finished_.notify_one();
      lock.unlock();
      spin_briefly([&] { return posts_ != seen; });
      lock_briefly_held(lock);
    }
  }

  const std::uint32_t generation_ = fork_generation();
  std::mutex mutex_;  // Everything below changes under it.
  std::condition_variable posted_;
  std::condition_variable finished_;
  bool busy_ = false;
  const Job* job_ = nullptr;  // While threads may join it.
  std::size_t started_ = 0;
  std::size_t numbered_ = 0;
  std::atomic<std::uint64_t> posts_{0};
  std::atomic<int> working_{0};
};

}  // namespace

int num_threads() noexcept {
  int limit = thread_limit.load(std::memory_order_relaxed);
  if (limit == 0) thread_limit.compare_exchange_strong(limit, default_threads());
  return thread_limit.load(std::memory_order_relaxed);
}

void set_num_threads(int count) {
  if (count < 1 || count > kMostThreads) {
    fail_invalid("the number of threads is ", count, " but must be from 1 to ", kMostThreads);
  }
  thread_limit.store(count);
}

std::optional<std::int64_t> Tasks::next() noexcept {
  for (; exhausted_ < ranges_.size(); ++exhausted_) {
    Range& range = ranges_[(thread_ + exhausted_) % ranges_.size()];
    if (const std::int64_t task = range.next++; task < range.end) return task;
  }
  return std::nullopt;
}

void parallel_for(std::int64_t count, int threads,
                  const std::function<void(Tasks&)>& work) noexcept {
  const auto shares = std::clamp<std::int64_t>(count, 1, std::min(threads, kMostThreads));
  std::array<Tasks::Range, kMostThreads> ranges;
  for (std::int64_t i = 0; i < shares; ++i) {
    ranges[i].next.store(count * i / shares, std::memory_order_relaxed);
    ranges[i].end = count * (i + 1) / shares;
  }
  Job job{std::span(ranges).first(shares), work};
  fegetmode(&job.float_mode);
  Pool* const pool = shares > 1 ? Pool::of_this_process() : nullptr;
  pool != nullptr ? pool->run(job) : job.run(0);
}

}  // namespace tensord::ops
