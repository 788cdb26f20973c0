#pragma once

#include "ops/footprint.h"

namespace tensord::ops {

// Saves what one op is about to overwrite. The op makes one of the four calls that save, as the
// last of its checks: each may refuse it.
//
// Two of them may leave parts until the op comes to them, which then fetches its memory only once.
// The op must come to them all. It may do so on several threads, each of which ends with
// finish_streaming().
class Journal {
 public:
  // With so much at a time, the processor overlaps the saving with the op.
  static constexpr std::int64_t kStepBytes = 4096;

  virtual ~Journal() = default;

  virtual void save(const Footprint& footprint) = 0;
  virtual void save_run(std::span<std::byte> run) = 0;  // It is not empty.

  // For a view without gaps. Call reach() before writing to any bytes. Where one thread's bytes end
  // and another's begin, the first of the latter must be reached before either starts.
  virtual void save_when_reached(const View& view) = 0;
  virtual void reach(std::span<const std::byte> bytes) noexcept = 0;

  // Call reach_slice() before writing to the slice at positions[i]. By then it must also have
  // returned for every earlier i with that position, or with one next to it.
  virtual void save_slices_when_reached(const Footprint& footprint) = 0;
  virtual void reach_slice(std::size_t i) noexcept = 0;
};

}  // namespace tensord::ops
