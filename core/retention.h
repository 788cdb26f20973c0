// What is kept of a bundle, and where. It stays with the name from one version to the next.
#pragma once

#include <cstdint>
#include <optional>

#include "core/fail.h"

namespace tensord {

inline constexpr std::int64_t kMostKeptVersions = 10'000;

struct Retention {
  std::uint32_t keep = 1;  // Versions in memory, with the present one.
  bool persist = false;
  bool evictable = false;

  // Any but the default *seals* the bundle: nobody can write to it, so a version that is rolled
  // back to, or read from disk, is what was published.
  bool seals() const noexcept { return *this != Retention(); }

  friend bool operator==(const Retention&, const Retention&) = default;
};

// The parts that a call gives.
struct RetentionChange {
  std::optional<std::uint32_t> keep{};
  std::optional<bool> persist{};
  std::optional<bool> evictable{};

  Retention applied_to(const Retention& old) const noexcept {
    return {keep.value_or(old.keep), persist.value_or(old.persist),
            evictable.value_or(old.evictable)};
  }
};

inline std::uint32_t checked_keep(std::int64_t keep) {
  if (keep < 1 || keep > kMostKeptVersions)
    fail_invalid("keep is ", keep, " but must be from 1 to ", kMostKeptVersions);
  return static_cast<std::uint32_t>(keep);
}

}  // namespace tensord
