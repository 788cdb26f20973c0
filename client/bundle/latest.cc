// Following a bundle on a thread, which builds an object for each version.
#include <sys/stat.h>
#include <tensord/interrupt.h>
#include <tensord/store.h>

#include <cstdio>
#include <thread>
#include <tuple>

#include "core/fail.h"
#include "os/fork.h"
#include "os/futex.h"
#include "os/thread.h"

namespace tensord::internal {
namespace {

constexpr std::chrono::seconds kLongestWait{1};  // Before a look at which store this is.

// What the thread and the handles share.
struct Following {
  struct Ready {
    std::shared_ptr<const void> object;
    std::uint64_t version = 0;
    std::uint64_t store_id = 0;  // Of the store that has numbered it.
  };

  const Store store;
  const std::string name;
  const AnyLatest::Make make;
  const AnyLatest::Warn warn;
  std::atomic<bool> is_closed{false};
  std::atomic<std::uint32_t> signal{0};  // For those who wait for the first object.

  // Under fork_mutex(), so that a child finds them whole.
  Ready ready{};
  std::string failure{};  // The latest, until a version is tried again.
};

// The thread's own state.
class Builder {
 public:
  explicit Builder(Following& following) : following_(following) {
    const std::lock_guard lock(fork_mutex());
    tried_ = following.ready.version;
    store_id_ = following.ready.store_id;
  }

  void run() {
    while (!following_.is_closed) {
      try {
        if (const std::optional<Bundle> bundle = await_version()) catch_up(*bundle);
      } catch (const std::exception& error) {
        if (!following_.is_closed) report(str_cat("the store failed: ", error.what()));
        std::this_thread::sleep_for(kInterruptInterval);
      }
    }
  }

 private:
  // Nothing if none has come for a while.
  std::optional<Bundle> await_version() {
    struct UntilClosed : Interrupter {
      explicit UntilClosed(const Following& following) : is_closed(following.is_closed) {}
      bool should_stop() noexcept override { return is_closed; }
      const std::atomic<bool>& is_closed;
    };
    const UntilClosed interrupter(following_);
    notice_another_store();
    try {
      return following_.store.bundle(following_.name,
                                     {.newer_than = tried_, .timeout = kLongestWait});
    } catch (const Error& error) {
      if (error.code() != ErrorCode::kTimeout) throw;
      if (tried_ == 0) set_failure({});  // The store works again, and a version may yet come.
      return std::nullopt;
    }
  }

  // Versions start again in a store that has lost its memory. Its daemon has a new socket.
  void notice_another_store() {
    struct stat file {};
    if (stat(following_.store.socket().c_str(), &file) != 0) return;
    const std::tuple socket(file.st_ino, file.st_ctim.tv_sec, file.st_ctim.tv_nsec);
    if (socket == socket_) return;
    const std::uint64_t id = following_.store.status().store_id;
    if (std::exchange(store_id_, id) != id) tried_ = 0;
    socket_ = socket;
  }

  // A worker that starts during a bad version has no last good one, but the store may.
  void catch_up(const Bundle& bundle) {
    const std::uint64_t tried_before = std::exchange(tried_, bundle.version());
    set_failure({});
    const std::optional<std::string> failure = try_to_adopt(bundle);
    if (!failure) return;
    warn(*failure);
    if (!has_ready()) {
      const std::vector<std::uint64_t> kept = following_.store.versions(following_.name);
      for (auto version = kept.rbegin(); version != kept.rend() && !has_ready(); ++version) {
        if (*version <= tried_before || *version >= tried_ || following_.is_closed) continue;
        if (const auto why =
                try_to_adopt(following_.store.bundle(following_.name, {.version = *version})))
          warn(*why);
      }
    }
    set_failure(*failure);
  }

  // Returns why not.
  std::optional<std::string> try_to_adopt(const Bundle& bundle) {
    const std::string failed = str_cat("make failed for version ", bundle.version(), ": ");
    Following::Ready made{nullptr, bundle.version(), store_id_};
    try {
      made.object = following_.make(bundle);
    } catch (const std::exception& error) {
      return failed + error.what();
    }
    if (!made.object) return failed + "it returned null";
    {
      const std::lock_guard lock(fork_mutex());
      if (!following_.is_closed) std::swap(following_.ready, made);
    }
    notify(following_.signal);
    return std::nullopt;
  }

  bool has_ready() const {
    const std::lock_guard lock(fork_mutex());
    return following_.ready.object != nullptr;
  }

  // Returns whether it is another than the last.
  bool set_failure(const std::string& failure) {
    const std::lock_guard lock(fork_mutex());
    notify(following_.signal);
    return std::exchange(following_.failure, failure) != failure;
  }

  void report(const std::string& failure) {
    if (set_failure(failure)) warn(failure);
  }

  void warn(const std::string& failure) const {
    const std::string text = str_cat("latest ", quote(following_.name), ": ", failure);
    if (following_.warn) return following_.warn(text);
    std::fprintf(stderr, "tensord: %s\n", text.c_str());
  }

  Following& following_;
  std::uint64_t tried_ = 0;  // The newest version that `make` has been given.
  std::uint64_t store_id_ = 0;
  std::tuple<ino_t, time_t, long> socket_{};
};

}  // namespace

// Owns the thread, of which each process has its own.
class Follower {
 public:
  Follower(const Store& store, std::string_view name, AnyLatest::Make make, AnyLatest::Warn warn)
      : following_(new Following{store, std::string(name), std::move(make), std::move(warn)}) {}
  Follower(const Follower&) = delete;
  Follower& operator=(const Follower&) = delete;
  ~Follower() { close(); }

  // Starts the thread if this process has none yet.
  Following& following() {
    if (generation_.load() == fork_generation()) [[likely]]
      return *following_;
    const auto main = [](void* argument) -> void* {
      const std::unique_ptr<std::shared_ptr<Following>> own(
          static_cast<std::shared_ptr<Following>*>(argument));
      Builder(**own).run();
      return nullptr;
    };
    auto argument = std::make_unique<std::shared_ptr<Following>>(following_);
    const std::lock_guard lock(fork_mutex());
    if (generation_.load() == fork_generation() || following_->is_closed) return *following_;
    thread_ = start_joinable_thread(main, argument.get());
    if (!thread_) fail(ErrorCode::kOutOfMemory, "cannot start a thread; raise ulimit -u");
    std::ignore = argument.release();
    generation_ = fork_generation();
    return *following_;
  }

  void close() noexcept {
    Following::Ready dropped;
    std::optional<pthread_t> thread;
    {
      const std::lock_guard lock(fork_mutex());
      following_->is_closed = true;
      std::swap(following_->ready, dropped);
      if (generation_.load() == fork_generation()) std::swap(thread_, thread);
    }
    notify(following_->signal);
    if (!thread) return;
    // `make` itself may be closing it.
    pthread_equal(*thread, pthread_self()) != 0 ? pthread_detach(*thread)
                                                : pthread_join(*thread, nullptr);
  }

 private:
  const std::shared_ptr<Following> following_;
  std::atomic<std::uint32_t> generation_{0};  // Of the process that has the thread.
  std::optional<pthread_t> thread_;           // Under fork_mutex().
};

AnyLatest::AnyLatest(const Store& store, std::string_view name, Make make, Warn on_warning)
    : follower_(std::make_shared<Follower>(store, name, std::move(make), std::move(on_warning))) {
  try {
    store.versions(name);  // It refuses a bad name, and one that is not a bundle's.
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kNotFound) throw;
  }
  follower_->following();
}

std::shared_ptr<const void> AnyLatest::get(Timeout timeout) const {
  Following& following = follower_->following();
  const auto refuse = [&](ErrorCode code, const std::string& why) {
    fail(code, "latest ", quote(following.name), ": ", why);
  };
  std::uint32_t armed = 0;
  for (const Deadline deadline(timeout);; armed = arm(following.signal)) {
    std::unique_lock lock(fork_mutex());
    if (following.ready.object) return following.ready.object;
    const std::string failure = following.failure;
    lock.unlock();
    if (following.is_closed) refuse(ErrorCode::kClosed, "it has been closed");
    if (!failure.empty()) refuse(ErrorCode::kUnavailable, "nothing is ready, because " + failure);
    if (deadline.should_give_up())
      refuse(ErrorCode::kTimeout,
             "nothing is ready; has it been published, and has make returned?");
    if (armed != 0) futex_wait(following.signal, armed, deadline.remaining(kInterruptInterval));
  }
}

std::optional<std::uint64_t> AnyLatest::version() const {
  const Following& following = follower_->following();
  const std::lock_guard lock(fork_mutex());
  return following.ready.object ? std::optional(following.ready.version) : std::nullopt;
}

void AnyLatest::close() const noexcept { follower_->close(); }

}  // namespace tensord::internal
