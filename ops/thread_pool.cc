#include "ops/thread_pool.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <charconv>
#include <condition_variable>
#include <csignal>
#include <cstdlib>
#include <string_view>

#include "core/fail.h"
#include "core/fork.h"

namespace tensord::ops {
namespace {

constexpr int kMostThreads = 256;
constexpr int kMostDefaultThreads = 8;

constinit std::atomic<int> thread_limit{0};

int default_threads() noexcept {
  if (const char* const setting = secure_getenv("TENSORD_NUM_THREADS")) {
    const std::string_view text = setting;
    int count = 0;
    std::from_chars(text.begin(), text.end(), count);
    if (count > 0) return std::min(count, kMostThreads);
  }
  cpu_set_t cpus;
  if (sched_getaffinity(0, sizeof cpus, &cpus) != 0) return kMostDefaultThreads;
  return std::clamp(CPU_COUNT(&cpus), 1, kMostDefaultThreads);
}

class Job {
 public:
  Job(std::int64_t count, const std::function<void(std::int64_t)>& task)
      : count_(count), task_(task) {}

  void work() {
    for (std::int64_t i = next_++; i < count_; i = next_++) task_(i);
  }

 private:
  std::int64_t count_;
  const std::function<void(std::int64_t)>& task_;
  std::atomic<std::int64_t> next_{0};
};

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

  void run(Job& job, int helpers) {
    std::unique_lock lock(mutex_);
    const bool ours = job_ == nullptr;
    if (ours) {
      while (threads_ < helpers && start_thread()) ++threads_;
      job_ = &job;
      vacancies_ = helpers;
    }
    lock.unlock();
    if (ours) posted_.notify_all();
    job.work();
    if (!ours) return;
    lock.lock();
    vacancies_ = 0;
    finished_.wait(lock, [this] { return working_ == 0; });
    job_ = nullptr;
  }

 private:
  // The thread blocks every signal but faults, so that the program's handlers run on its own.
  bool start_thread() {
    sigset_t blocked;
    sigset_t before;
    sigfillset(&blocked);
    for (const int fault : {SIGBUS, SIGSEGV, SIGFPE, SIGILL}) sigdelset(&blocked, fault);
    pthread_sigmask(SIG_SETMASK, &blocked, &before);
    pthread_t thread{};
    const auto main = [](void* pool) -> void* { static_cast<Pool*>(pool)->serve(); };
    const bool started = pthread_create(&thread, nullptr, main, this) == 0;
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
    if (started) pthread_detach(thread);
    return started;
  }

  [[noreturn]] void serve() {
    pthread_setname_np(pthread_self(), "tensord-ops");
    std::unique_lock lock(mutex_);
    while (true) {
      posted_.wait(lock, [this] { return vacancies_ > 0; });
      --vacancies_;
      ++working_;
      Job& job = *job_;
      lock.unlock();
      job.work();
      lock.lock();
      if (--working_ == 0) finished_.notify_one();
    }
  }

  const std::uint32_t generation_ = fork_generation();
  std::mutex mutex_;
  std::condition_variable posted_;
  std::condition_variable finished_;
  Job* job_ = nullptr;
  int threads_ = 0;
  int vacancies_ = 0;
  int working_ = 0;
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

void parallel_for(std::int64_t count, const std::function<void(std::int64_t)>& task) noexcept {
  Job job(count, task);
  const auto helpers = static_cast<int>(std::min<std::int64_t>(num_threads(), count) - 1);
  if (Pool* const pool = helpers > 0 ? Pool::of_this_process() : nullptr) {
    pool->run(job, helpers);
  } else {
    job.work();
  }
}

}  // namespace tensord::ops
