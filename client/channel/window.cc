#include "client/channel/window.h"

#include <pthread.h>

#include <set>
#include <thread>

#include "os/thread.h"

namespace tensord::internal {
namespace {

using namespace std::chrono_literals;

// How long a view may keep a sender waiting: briefly, unless receivers have other messages to take.
// Then the channel is merely full, and the view is likely to go with the next of them.
constexpr auto kGrace = 5ms;
constexpr auto kGraceWhenBusy = 1s;

}  // namespace

// This process's windows that still follow a slot and do not write to it. Under fork_mutex().
struct Window::Registry {
  // Never destroyed, since views may outlive the statics.
  static Registry& get() {
    static constinit Registry* registry = nullptr;
    if (registry == nullptr) registry = new Registry;
    return *registry;
  }

  template <typename Predicate>
  static std::vector<std::shared_ptr<Window>> find(const Predicate& predicate) {
    std::vector<std::shared_ptr<Window>> chosen;  // Copied, and destroyed, outside the mutex.
    const std::lock_guard lock(fork_mutex());
    chosen.reserve(get().windows.size());
    for (Window* const window : get().windows) {
      if (window->generation_ != fork_generation() || !predicate(*window)) continue;
      if (auto alive = window->weak_from_this().lock()) chosen.push_back(std::move(alive));
    }
    return chosen;
  }

  template <typename Predicate>
  static void detach_if(const Predicate& predicate) {
    for (const std::shared_ptr<Window>& window : find(predicate)) window->detach();
  }

  // A child has no pins, so its views must follow no slot. This runs before the handler that takes
  // fork_mutex(), having been registered after it.
  static void register_fork_handler() {
    pthread_atfork([] { detach_if([](const Window&) { return true; }); }, nullptr, nullptr);
  }

  std::set<Window*> windows;
  std::uint32_t tended_in = 0;  // The fork generation in which a thread runs tend(), or 0.
  Clock::time_point last_kept;
};

Window::Window(std::shared_ptr<ChannelImpl> channel, std::uint32_t slot, std::size_t field,
               MapMode mode)
    : channel_(std::move(channel)), slot_(slot), field_(field), mode_(mode) {}

std::shared_ptr<Window> Window::open(std::shared_ptr<ChannelImpl> channel, std::uint32_t slot,
                                     std::size_t field, std::uint64_t size, MapMode mode) {
  std::shared_ptr<Window> window(new Window(std::move(channel), slot, field, mode));
  const shm::Segment& segment = *window->channel_->segment;
  const Storage storage = shm::field_storage(window->channel_->contents, slot, field);
  // Only whole huge pages are mapped as such, so it takes in some of the neighbours.
  const std::uint64_t unit = storage.byte_size >= kHugePageBytes ? kHugePageBytes : page_bytes();
  const std::uint64_t start = segment.data_offset() + storage.byte_offset;
  const std::uint64_t end = std::min(round_up(start + storage.byte_size, unit),
                                     segment.data_offset() + segment.data().size());
  window->file_offset_ = start / unit * unit;

  Mapping mapping;
  {
    const std::lock_guard lock(fork_mutex());
    mapping = std::move(window->spare());
  }
  if (mapping.data() == nullptr ||
      (mode == MapMode::kCopyOnWrite && mapping.has_copies(start - window->file_offset_, size))) {
    mapping =
        Mapping(window->channel_->file.get(), window->file_offset_, end - window->file_offset_,
                mode == MapMode::kReadWrite ? mode : MapMode::kCopyOnWrite);
    if (mode == MapMode::kReadOnly && !mapping.allow_writes(false)) fail_os("cannot map a message");
    if (mode == MapMode::kReadWrite) mapping.prefault();
  }
  window->bytes_ = {mapping.data() + (start - window->file_offset_), size};
  window->mapping_ = std::move(mapping);
  if (mode != MapMode::kReadWrite) window->enlist();
  return window;
}

std::shared_ptr<Window> Window::reopen_copy_on_write(const std::byte* data) {
  const auto found = Registry::find([data](const Window& window) { return window.data() == data; });
  if (found.empty()) return nullptr;
  const Window& first = *found[0];
  std::shared_ptr<Window> second =
      open(first.channel_, first.slot_, first.field_, first.bytes_.size(), MapMode::kCopyOnWrite);
  second->keep();
  // Until it is detached, the first keeps its message in the slot.
  const std::lock_guard lock(fork_mutex());
  return first.is_detached_ ? nullptr : second;
}

Window::~Window() {
  unpin();
  if (mapping_.data() == nullptr) return;
  const std::lock_guard lock(fork_mutex());
  if (!is_detached_ && generation_ == fork_generation()) std::swap(spare(), mapping_);
}

Mapping& Window::spare() const noexcept {
  ChannelImpl::Spares& spares =
      channel_->spares[slot_ * channel_->contents.members.size() + field_];
  if (mode_ == MapMode::kReadOnly) return spares.read_only;
  return mode_ == MapMode::kReadWrite ? spares.shared : spares.copy_on_write;
}

void Window::enlist() {
  static constinit pthread_once_t once = PTHREAD_ONCE_INIT;  // Unlike a static's guard, fork-safe.
  pthread_once(&once, Registry::register_fork_handler);
  const std::lock_guard lock(fork_mutex());
  Registry::get().windows.insert(this);
}

void Window::keep() {
  if (mode_ == MapMode::kReadWrite) {
    mapping_.make_copy_on_write(channel_->file.get(), file_offset_);
    mode_ = MapMode::kCopyOnWrite;
    enlist();
  }
  {
    const std::lock_guard lock(fork_mutex());
    if (is_detached_ || pin_) return;
    Registry& registry = Registry::get();
    if (registry.tended_in != fork_generation() && start_background_thread(tend, nullptr))
      registry.tended_in = fork_generation();
    if (registry.tended_in == fork_generation()) pin_ = channel_->ring.pin(slot_);
    if (pin_) {
      ++channel_->kept_windows;
      registry.last_kept = kept_at_ = Clock::now();
      return;
    }
  }
  detach();
}

void Window::detach() noexcept {
  if (mode_ == MapMode::kReadOnly && !mapping_.allow_writes(true)) return;
  copy_pages(bytes_);
  {
    const std::lock_guard lock(fork_mutex());
    is_detached_ = true;
  }
  unpin();
}

void Window::unpin() noexcept {
  const std::lock_guard lock(fork_mutex());
  Registry::get().windows.erase(this);
  if (!pin_) return;
  if (generation_ == fork_generation()) channel_->ring.unpin(*pin_);
  pin_.reset();
  --channel_->kept_windows;
}

void Window::detach_needed(const ChannelImpl& channel, bool is_sending) {
  if (!is_sending && channel.ring.is_busy()) return;
  Registry::detach_if([&](const Window& window) {
    return window.pin_ && window.channel_->segment == channel.segment &&
           channel.ring.is_needed(window.slot_);
  });
}

bool Window::is_overdue() const noexcept {
  const shm::Ring& ring = channel_->ring;
  return pin_ && ring.is_needed(slot_) &&
         Clock::now() - kept_at_ >= (ring.is_busy() ? kGraceWhenBusy : kGrace);
}

// The thread that detaches windows while their owner is busy elsewhere. It looks ever more seldom,
// and ends some time after the last pin.
void* Window::tend(void* /*unused*/) {
  pthread_setname_np(pthread_self(), "tensord-views");
  for (Clock::duration idle{};;) {
    std::this_thread::sleep_for(std::clamp<Clock::duration>(idle / 4, kGrace, kInterruptInterval));
    Registry::detach_if([](const Window& window) { return window.is_overdue(); });
    const std::lock_guard lock(fork_mutex());
    Registry& registry = Registry::get();
    idle = Clock::now() - registry.last_kept;
    if (idle > kGraceWhenBusy &&
        std::ranges::none_of(registry.windows, [](Window* one) { return one->pin_.has_value(); })) {
      registry.tended_in = 0;
      return nullptr;
    }
  }
}

}  // namespace tensord::internal
