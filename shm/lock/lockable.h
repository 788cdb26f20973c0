// What can be locked, and how a lock is asked for.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <utility>

#include "core/text.h"
#include "shm/lock/storage_lock.h"

namespace tensord::shm {

struct GuardState;

// The place of a lock in the one order in which several are taken. It is the same in every process,
// and for every mapping of the segment.
using LockKey = std::pair<SegmentId, std::uint32_t>;

// A storage's lock in one mapping of its segment, and what messages call the storage. Immutable.
struct Lockable : std::enable_shared_from_this<Lockable> {
  Lockable(std::shared_ptr<const Segment> segment, std::uint32_t index, std::string name)
      : segment(std::move(segment)), index(index), name(std::move(name)) {}

  static std::shared_ptr<const Lockable> make(std::shared_ptr<const Segment> segment,
                                              std::uint32_t index, std::string name) {
    return std::make_shared<Lockable>(std::move(segment), index, std::move(name));
  }

  LockKey key() const noexcept { return {segment->id(), index}; }
  StorageLock storage_lock() const noexcept { return {*segment, index}; }
  std::string label() const { return name.empty() ? "an unnamed tensor" : quote(name); }

  const std::shared_ptr<const Segment> segment;
  const std::uint32_t index;
  const std::string name;  // Empty if the storage has none.
};

// What it points to must outlive the call that takes the lock.
struct LockRequest {
  const Lockable* target = nullptr;
  Mode mode = Mode::kRead;
  bool allow_torn = false;  // With kWrite, that is a repair.
  // A guard that the caller counts as inside of, beside those of its context. Either may be null.
  const std::shared_ptr<GuardState>* within = nullptr;
};

}  // namespace tensord::shm
