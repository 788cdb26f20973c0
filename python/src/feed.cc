// What is behind Store.watch() and Store.follow(), and the connection's pull.
#include <nanobind/stl/string.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <atomic>
#include <deque>
#include <mutex>

#include "client/store/pull_check.h"
#include "python/src/argument.h"

namespace tensord::python {
namespace {

using Handle = nb::handle;

// From (token_file, tls_ca_file, device, cuda_sharing, on_progress, on_warning), which must outlive
// the result.
PullOptions to_pull_options(const nb::tuple& fields) {
  PullOptions options{to_bytes(nb::cast<nb::bytes>(fields[0])),
                      to_bytes(nb::cast<nb::bytes>(fields[1])), to_text(fields[2], "the device"),
                      to_sharing(fields[3])};
  if (const Handle on_progress = fields[4]; !on_progress.is_none()) {
    options.on_progress = [on_progress](std::uint64_t done, std::uint64_t total) {
      call_back(on_progress, done, total);
    };
  }
  if (const Handle on_warning = fields[5]; !on_warning.is_none())
    options.on_warning = [on_warning](const std::string& text) { call_back(on_warning, text); };
  return options;
}

// A pull that never has to wait would not ask its Interrupter, so this asks after each piece.
void make_interruptible(PullOptions& options, Interrupter& interrupter) {
  options.on_progress = [&interrupter, report = std::move(options.on_progress)](
                            std::uint64_t done, std::uint64_t total) {
    if (report) report(done, total);
    if (interrupter.should_stop()) throw Error(ErrorCode::kTimeout, "it was interrupted");
  };
}

std::uint64_t pull(const Store& store, Handle name, Handle source, const nb::tuple& fields) {
  PullOptions options = to_pull_options(fields);
  const std::string text = to_text(name, "the name");
  const std::string from = to_text(source, "the source");
  LockContext context = current_context();
  Call running(context);
  make_interruptible(options, running);
  running.release_gil();
  try {
    const std::uint64_t version = store.pull(text, from, options);
    running.finish();
    return version;
  } catch (const Error&) {
    running.finish();
    throw;
  }
}

void check_pull(const Store& store, Handle name, Handle source, const nb::tuple& fields) {
  const PullOptions options = to_pull_options(fields);
  call(Work::kLong, [&, text = to_text(name, "the name"), from = to_text(source, "the source")] {
    internal::check_pull(store, text, from, options);
  });
}

// The queue between a thread that runs one of the library's endless calls and those who read what
// it reports. That thread needs no GIL, so busy Python code cannot make it fall behind. The
// descriptor is readable while there is something to take, and from the end on.
class Feed {
 public:
  Feed() {
    if (signal_ < 0) raise("OutOfMemory", "this process has no descriptor left; raise ulimit -n");
  }
  Feed(const Feed&) = delete;
  Feed& operator=(const Feed&) = delete;
  ~Feed() { close(signal_); }

  int descriptor() const noexcept { return signal_; }

  // These two return or throw soon after stop().
  void watch(const Store& store, Handle prefix, Handle on_ready) {
    constexpr std::size_t kMostUnread = 65536;
    const auto on_event = [this](const Event& event) {
      const std::lock_guard lock(mutex_);
      if (unread_.size() == kMostUnread) {
        throw Error(ErrorCode::kConflict,
                    "more than 65,536 changes were left unread; list the names, and watch again");
      }
      add(event);
      return !is_stopped_;
    };
    call(Work::kLong, [&, text = to_text(prefix, "the prefix")] {
      const Stopper stopper(is_stopped_);
      store.ping();  // The watch itself would wait for a daemon without limit.
      store.watch(text, on_event, [&] { call_back(on_ready); });
    });
  }

  // Only the newest version is kept, as an event's revision.
  void follow(const Store& store, Handle name, Handle source, const nb::tuple& fields) {
    const auto on_version = [this](std::uint64_t version) {
      const std::lock_guard lock(mutex_);
      unread_.clear();
      add({EventType::kPublished, "", version});
      return !is_stopped_;
    };
    PullOptions options = to_pull_options(fields);
    call(Work::kLong, [&, text = to_text(name, "the name"), from = to_text(source, "the source")] {
      Stopper stopper(is_stopped_);
      make_interruptible(options, stopper);
      store.follow(text, from, on_version, options);
    });
  }

  void stop() noexcept { is_stopped_ = true; }

  // Wakes every reader, for good.
  void end() {
    const std::lock_guard lock(mutex_);
    has_ended_ = true;
    eventfd_write(signal_, 1);
  }

  // The oldest as (type, name, revision), or None.
  nb::object take() {
    std::unique_lock lock(mutex_);
    if (unread_.empty()) return nb::none();
    const Event event = std::move(unread_.front());
    unread_.pop_front();
    if (eventfd_t count = 0; unread_.empty() && !has_ended_) eventfd_read(signal_, &count);
    lock.unlock();
    return nb::make_tuple(static_cast<int>(event.type), event.name, event.revision);
  }

  // Until the descriptor is readable.
  void wait() const {
    LockContext context;
    Call running(context);
    pollfd signal{signal_, POLLIN, 0};
    while (!running.should_stop() && poll(&signal, 1, 50) <= 0) {
    }
    running.finish();
  }

 private:
  class Stopper final : public Interrupter {
   public:
    explicit Stopper(const std::atomic<bool>& is_stopped) : is_stopped_(is_stopped) {}
    bool should_stop() noexcept override { return is_stopped_; }

   private:
    const std::atomic<bool>& is_stopped_;
  };

  // With the mutex held.
  void add(Event event) {
    if (unread_.empty()) eventfd_write(signal_, 1);
    unread_.push_back(std::move(event));
  }

  const int signal_ = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
  std::atomic<bool> is_stopped_{false};
  std::mutex mutex_;  // Nobody asks for the GIL under it.
  std::deque<Event> unread_;
  bool has_ended_ = false;
};

}  // namespace

void bind_feeds(nb::module_& module, nb::class_<Store>& connection) {
  const auto value = nb::arg().none();
  connection.def("pull", pull, value, value, nb::arg())
      .def("check_pull", check_pull, value, value, nb::arg());
  nb::class_<Feed>(module, "Feed")
      .def(nb::init<>())
      .def_prop_ro("descriptor", &Feed::descriptor)
      .def("watch", &Feed::watch, nb::arg(), value, nb::arg())
      .def("follow", &Feed::follow, nb::arg(), value, value, nb::arg())
      .def("stop", &Feed::stop)
      .def("end", &Feed::end)
      .def("take", &Feed::take)
      .def("wait", &Feed::wait);
}

}  // namespace tensord::python
