#include "shm/lock/lockable.h"

#include <linux/membarrier.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "core/fail.h"

namespace tensord::shm {
namespace {

constinit Hazard* first_hazard = nullptr;  // Of a list, under fork_mutex().

// Only in a slab does each storage have a name of its own. A bundle's members are called NAME:KEY.
const std::atomic<std::uint32_t>& retired_word(const Segment& segment, std::uint32_t index,
                                               std::string_view name) {
  const bool is_in_slab =
      segment.lock_count() > 1 && !segment.is_table() && name.find(':') == std::string_view::npos;
  if (is_in_slab) return segment.cell(index).retired;
  return *reinterpret_cast<std::atomic<std::uint32_t>*>(segment.control().data() +
                                                        offsetof(Header, retired));
}

}  // namespace

std::shared_ptr<const Lockable> Lockable::make(std::shared_ptr<const Segment> segment,
                                               const Storage& storage, std::string name) {
  return {new Lockable(std::move(segment), storage, std::move(name)), Hazard::retire};
}

Lockable::Lockable(std::shared_ptr<const Segment> segment, const Storage& storage, std::string name)
    : segment(std::move(segment)),
      index(lock_of(this->segment->header(), storage.lock_index)),
      storage(storage),
      name(std::move(name)),
      retired_(retired_word(*this->segment, index, this->name)) {}

void Lockable::fail_replaced() const {
  fail(ErrorCode::kConflict, label(),
       " has been replaced, so this one can only be read; open the rebound name again");
}

void Lockable::fail_sealed() const {
  fail(ErrorCode::kPermissionDenied, label(),
       " can only be read, since its bundle has keep, persist or evictable; publish a new version");
}

std::string Lockable::label() const { return name.empty() ? "an unnamed tensor" : quote(name); }

Hazard::Hazard() {
  const std::lock_guard lock(fork_mutex());
  next_ = std::exchange(first_hazard, this);
}

Hazard::~Hazard() {
  const std::lock_guard lock(fork_mutex());
  Hazard** link = &first_hazard;
  while (*link != this) link = &(*link)->next_;
  *link = next_;
}

void Hazard::drop_inherited() noexcept {
  std::vector<std::shared_ptr<const Lockable>> inherited;  // Unmapping happens outside the mutex.
  const std::lock_guard lock(fork_mutex());
  inherited.swap(inherited_);
  has_inherited_ = false;
}

void Hazard::retire(const Lockable* target) noexcept {
  if (!target->was_protected_.load(std::memory_order_relaxed)) return delete target;
  const std::shared_ptr<const Lockable> last(target);
  const std::lock_guard lock(fork_mutex());
  for (Hazard* hazard = first_hazard; hazard != nullptr; hazard = hazard->next_) {
    if (hazard->target_.load() != target) continue;
    hazard->has_inherited_ = true;
    // Its guard may be leaving just now. After the barrier, either that sees the flag or we see it
    // gone. If the kernel refuses one, the memory may stay mapped until that thread's next unlock.
    syscall(SYS_membarrier, MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED, 0, 0);
    syscall(SYS_membarrier, MEMBARRIER_CMD_PRIVATE_EXPEDITED, 0, 0);
    if (hazard->target_.load() == target) hazard->inherited_.push_back(last);
  }
}

}  // namespace tensord::shm
