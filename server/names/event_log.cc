#include "server/names/event_log.h"

#include <algorithm>

#include "core/fail.h"

namespace tensord::server {

void EventLog::add(Event event) {
  revision_ = event.revision;
  if (events_.size() == kCapacity) events_.pop_front();
  events_.push_back(std::move(event));
}

std::vector<Event> EventLog::after(std::uint64_t revision) const {
  constexpr std::ptrdiff_t kBatch = 1000;
  if (revision > revision_ || revision_ - revision > events_.size()) {
    fail(ErrorCode::kConflict, "the changes after revision ", revision,
         " are no longer known; list the names, and watch again");
  }
  const auto newer = static_cast<std::ptrdiff_t>(revision_ - revision);
  return {events_.end() - newer, events_.end() - newer + std::min(newer, kBatch)};
}

}  // namespace tensord::server
