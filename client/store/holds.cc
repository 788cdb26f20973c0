#include "client/store/holds.h"

#include <fcntl.h>
#include <unistd.h>

#include <unordered_map>

#include "client/store/attach.h"
#include "client/store/fork_count.h"
#include "client/store/pinned_memory.h"
#include "core/fail.h"
#include "os/file_lock.h"
#include "shm/holds.h"

namespace tensord::client {
namespace {

constexpr std::uint64_t bit_of(std::uint32_t index) { return std::uint64_t{1} << index % 64; }

std::atomic_ref<std::uint64_t> word_of(shm::HoldBits& bits, std::uint32_t index) {
  return std::atomic_ref(bits[index / 64]);
}

// A row of a slab's table, which is ours while we or a forked child map it. If none is to be had,
// it stands for the whole slab instead.
class RowClaim {
 public:
  // `fd` holds the whole slab. Afterwards it no longer does, unless this needs it to.
  RowClaim(int fd, const shm::Header& header) {
    {
      const std::lock_guard lock(fork_mutex());
      forks_ = fork_count();
    }
    // A description of its own, since the data's mapping would prolong the lock.
    const Fd own(open(path_to(fd).c_str(), O_RDWR | O_CLOEXEC));
    const std::optional<std::uint32_t> row = own ? lock_row(own.get(), header) : std::nullopt;
    mapping_ = Mapping(row ? own.get() : fd, shm::file_bytes(header), sizeof(shm::HoldTable),
                       MapMode::kReadWrite);
    if (!row) return;
    row_ = &table().rows[*row];
    row_->pid = static_cast<std::uint64_t>(getpid());
    for (std::uint64_t& word : row_->held)
      std::atomic_ref(word).store(0, std::memory_order_relaxed);
    unlock_byte(fd, shm::kHoldsAllByte);
  }

  shm::HoldMarks& marks() const noexcept { return table().marks; }

  bool has_row() const noexcept { return row_ != nullptr; }

  // Whether another process may rely on the bits, which must then stay as they are.
  bool is_shared() const noexcept { return row_ != nullptr && forks_ != fork_count(); }

  void set(std::uint32_t index) const noexcept {
    if (row_ != nullptr) word_of(row_->held, index) |= bit_of(index);
  }
  void clear(std::uint32_t index) const noexcept {
    if (row_ != nullptr) word_of(row_->held, index) &= ~bit_of(index);
  }

 private:
  static std::optional<std::uint32_t> lock_row(int fd, const shm::Header& header) {
    // The first rows have memory already. Past those, a crowd must not all try the same ones.
    constexpr std::uint32_t kFirstRows = 4;
    const auto start = static_cast<std::uint32_t>(getpid());
    std::uint32_t row = 0;
    for (std::uint32_t tried = 1;
         !try_lock_byte(fd, shm::numbered_byte(shm::kRowBytes, row), Sharing::kExclusive);
         ++tried) {
      if (tried == shm::kHoldRows) return std::nullopt;
      row =
          tried < kFirstRows ? tried : kFirstRows + (start + tried) % (shm::kHoldRows - kFirstRows);
    }
    const bool has_memory =
        shm::row_offset(row + 1) <= page_bytes() ||
        posix_fallocate(fd, static_cast<off_t>(shm::file_bytes(header) + shm::row_offset(row)),
                        sizeof(shm::HoldRow)) == 0;
    return has_memory ? std::optional(row) : std::nullopt;
  }

  shm::HoldTable& table() const noexcept {
    return *reinterpret_cast<shm::HoldTable*>(mapping_.data());
  }

  Mapping mapping_;
  shm::HoldRow* row_ = nullptr;
  std::uint64_t forks_ = 0;
};

class TrackedSlab;

// Slabs whose shared rows have bits that this process no longer needs. Under fork_mutex().
std::vector<std::weak_ptr<const TrackedSlab>>& outdated_slabs() {
  static constinit std::vector<std::weak_ptr<const TrackedSlab>>* slabs = nullptr;
  if (slabs == nullptr) slabs = new std::vector<std::weak_ptr<const TrackedSlab>>;
  return *slabs;
}

// A fork leaves two processes on one row. Each then moves to a new one before it changes a bit, and
// the old row lasts until both have left it.
class TrackedSlab : public shm::Segment, public std::enable_shared_from_this<TrackedSlab> {
 public:
  TrackedSlab(shm::Segment segment, int fd)
      : Segment(std::move(segment)),
        claim_(std::make_unique<RowClaim>(fd, header())),
        is_held_whole_(!claim_->has_row()) {}

  // By its mapping, for as long as that lasts.
  bool is_held_whole() const noexcept { return is_held_whole_; }

  // False if the tensor has been freed, or this mapping is void.
  bool add(DaemonLink& link, std::uint32_t index) const {
    do {
      const std::lock_guard lock(fork_mutex());
      if (const auto held = counts_.find(index); held != counts_.end()) {
        ++held->second;
        return true;
      }
      if (!claim_ || claim_->is_shared()) continue;
      claim_->set(index);
      if ((word_of(claim_->marks().freed, index) & bit_of(index)) != 0 || is_void()) {
        claim_->clear(index);
        return false;
      }
      word_of(claim_->marks().taken, index) |= bit_of(index);
      counts_[index] = 1;
      return true;
    } while (move(link));
    return false;
  }

  // It must not wait for the daemon, so a move is left to the next hold().
  void remove(std::uint32_t index) const {
    std::unique_lock lock(fork_mutex());
    if (counts_[index] == 1) {
      if (std::optional<PinnedRange> pinned = take_pinned(*this, index)) {
        lock.unlock();
        // The GPU's queued work has the last hold.
        const auto let_go = [slab = shared_from_this(), index](void*) { slab->remove(index); };
        return std::move(*pinned).discard({nullptr, let_go});
      }
    }
    if (--counts_[index] != 0) return;
    counts_.erase(index);
    if (counts_.empty() && (claim_->is_shared() || !claim_->has_row())) {
      claim_.reset();  // The slab may stay mapped for long.
    } else if (!claim_->is_shared()) {
      claim_->clear(index);
    } else if (!std::exchange(is_outdated_, true)) {
      outdated_slabs().push_back(weak_from_this());
    }
  }

  // False if the slab has been freed.
  bool move(DaemonLink& link) const {
    Descriptors fds;
    try {
      fds = link.fetch_descriptors({.segment = id(), .ticket = key().ticket});
    } catch (const Error& error) {
      if (error.code() == ErrorCode::kNotFound) return false;
      throw;
    }
    auto claim = std::make_unique<RowClaim>(fds[0].get(), header());
    const std::lock_guard lock(fork_mutex());
    if (claim->is_shared()) return true;
    for (const auto& [index, count] : counts_) claim->set(index);
    ++std::atomic_ref(claim->marks().moves);
    claim_.swap(claim);
    is_outdated_ = false;
    return true;
  }

 private:
  // Under fork_mutex().
  mutable std::unique_ptr<RowClaim> claim_;  // It may be null while nothing is held.
  mutable std::unordered_map<std::uint32_t, std::uint64_t> counts_;  // By the lock's index.
  mutable bool is_outdated_ = false;

  const bool is_held_whole_;
};

void move_outdated_slabs(DaemonLink& link, std::uint64_t store_id) {
  std::vector<std::weak_ptr<const TrackedSlab>> slabs;
  {
    const std::lock_guard lock(fork_mutex());
    slabs.swap(outdated_slabs());
  }
  for (const std::weak_ptr<const TrackedSlab>& each : slabs) {
    const std::shared_ptr<const TrackedSlab> slab = each.lock();
    if (!slab) continue;
    if (slab->key().store_id != store_id) {
      const std::lock_guard lock(fork_mutex());
      outdated_slabs().push_back(each);
      continue;
    }
    try {
      slab->move(link);
    } catch (const Error&) {  // It then keeps more than it needs.
    }
  }
}

}  // namespace

std::shared_ptr<const shm::Segment> track_holds(shm::Segment segment, int fd) {
  if (segment.header().is_sparse == 0) return make_pinnable(std::move(segment));
  return std::make_shared<TrackedSlab>(std::move(segment), fd);
}

bool keeps_only_what_is_held(const shm::Segment& segment) {
  return segment.header().is_sparse != 0 &&
         !static_cast<const TrackedSlab&>(segment).is_held_whole();
}

std::shared_ptr<const shm::Segment> hold(DaemonLink& link,
                                         const std::shared_ptr<const shm::Segment>& segment,
                                         std::uint32_t lock_index) {
  if (segment->header().is_sparse == 0) return segment;
  if (lock_index >= shm::kSparseLocks) fail_invalid("the slab has no lock ", lock_index);
  move_outdated_slabs(link, segment->key().store_id);
  auto slab = std::static_pointer_cast<const TrackedSlab>(segment);
  while (!slab->add(link, lock_index)) {
    if (!slab->is_void()) return nullptr;
    slab = std::static_pointer_cast<const TrackedSlab>(attach_again(link, *slab));
    if (!slab) return nullptr;
  }
  // A deleter outlives the weak pointers, so it lets go of the mapping by itself.
  return {slab.get(), [slab, lock_index](const shm::Segment*) mutable {
            std::exchange(slab, nullptr)->remove(lock_index);
          }};
}

std::shared_ptr<const shm::Segment> hold(DaemonLink& link,
                                         const std::shared_ptr<const shm::Segment>& segment,
                                         const Contents& contents) {
  if (segment->header().is_sparse == 0) return segment;
  if (contents.members.size() != 1) fail_invalid("a slab has only single tensors");
  return hold(link, segment, contents.members[0].storage.lock_index);
}

}  // namespace tensord::client
