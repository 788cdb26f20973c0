// The latest changes to names, for those who watch.
#pragma once

#include <deque>
#include <string>
#include <vector>

#include "server/catalog/records.h"

namespace tensord::server {

struct Event {
  std::string name;  // Empty for a revision that changes nothing for clients.
  EntryKind kind = EntryKind::kTensor;
  std::uint64_t revision = 0;
  bool deleted = false;
};

// Not thread-safe. It is not stored, so after a restart it starts at the catalog's revision.
class EventLog {
 public:
  static constexpr std::size_t kCapacity = 16384;

  explicit EventLog(std::uint64_t revision) : revision_(revision) {}

  std::uint64_t revision() const noexcept { return revision_; }

  // Revisions follow each other without gaps.
  void add(Event event);

  // The first few after `revision`. Throws Conflict if some have been forgotten.
  std::vector<Event> after(std::uint64_t revision) const;

 private:
  std::uint64_t revision_;
  std::deque<Event> events_;
};

}  // namespace tensord::server
