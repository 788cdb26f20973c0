// What the registry keeps for a sealed bundle in memory, besides its present version: the earlier
// ones, and when it was last used.
#pragma once

#include <deque>
#include <list>
#include <map>

#include "server/names/binding.h"

namespace tensord::server {

// Not thread-safe.
class Histories {
 public:
  using Versions = std::deque<BindingPtr>;  // Oldest first.

  // What becomes of a name's versions when `old` gives way to `next`. Either may be null.
  struct Step {
    bool keeps_old = false;
    std::vector<std::uint64_t> dropped;  // Of the earlier ones.
  };
  Step plan(std::string_view name, const Binding* old, const Binding* next) const;

  // Takes that step, and returns the bindings that are no longer kept.
  std::vector<BindingPtr> advance(const std::string& name, BindingPtr old, const Binding* next);

  // For a starting daemon, oldest first, once advance() has had the present version.
  void adopt(std::string_view name, BindingPtr earlier);

  const Versions& earlier(std::string_view name) const;

  void note_use(std::string_view name);

  // The evictable names, least recently used first.
  const std::list<std::string>& evictable() const noexcept { return evictable_; }

  // The size of the segments that only earlier versions keep.
  std::uint64_t earlier_bytes() const;

 private:
  struct History {
    shm::SegmentId present = 0;
    Versions earlier;
    std::optional<std::list<std::string>::iterator> position;  // In evictable_.
  };

  std::map<std::string, History, std::less<>> histories_;
  std::list<std::string> evictable_;
};

}  // namespace tensord::server
