#pragma once

#include "ops/footprint.h"

namespace tensord::ops {

// Saves what one op is about to overwrite. The op calls save() or save_gradually() once, as the
// last of its checks: either may refuse it.
class Journal {
 public:
  virtual ~Journal() = default;

  virtual void save(const Footprint& footprint) = 0;

  // The same, but it may leave parts to reach(), so that the op finds them in the cache. The op
  // must then reach all of the view.
  virtual void save_gradually(const View& view) = 0;

  // Call before writing to any of these bytes. Thread-safe.
  virtual void reach(std::span<const std::byte> bytes) noexcept = 0;
};

}  // namespace tensord::ops
