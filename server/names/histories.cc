#include "server/names/histories.h"

#include <unordered_set>

#include "shm/segment.h"

namespace tensord::server {

Histories::Step Histories::plan(std::string_view name, const Binding* old,
                                const Binding* next) const {
  const std::size_t room = next != nullptr ? next->record.retention.keep - 1 : 0;
  Step step{old != nullptr && room > 0, {}};
  const Versions& versions = earlier(name);
  const std::size_t count = versions.size() + (step.keeps_old ? 1 : 0);
  for (std::size_t i = 0; i + room < count; ++i)
    step.dropped.push_back(versions[i]->record.revision);
  return step;
}

std::vector<BindingPtr> Histories::advance(const std::string& name, BindingPtr old,
                                           const Binding* next) {
  const bool is_sealed = next != nullptr && next->record.retention.seals();
  std::vector<BindingPtr> dropped;
  if (!is_sealed && !histories_.contains(name)) {
    if (old) dropped.push_back(std::move(old));
    return dropped;
  }
  History& history = histories_[name];
  if (old) history.earlier.push_back(std::move(old));
  while (history.earlier.size() > (is_sealed ? next->record.retention.keep - 1 : 0)) {
    dropped.push_back(std::move(history.earlier.front()));
    history.earlier.pop_front();
  }
  if (const auto position = std::exchange(history.position, {})) evictable_.erase(*position);
  if (!is_sealed) {
    histories_.erase(name);
    return dropped;
  }
  history.present = next->record.segment;
  if (next->record.retention.evictable)
    history.position = evictable_.insert(evictable_.end(), name);
  return dropped;
}

void Histories::adopt(std::string_view name, BindingPtr earlier) {
  histories_.at(std::string(name)).earlier.push_back(std::move(earlier));
}

const Histories::Versions& Histories::earlier(std::string_view name) const {
  static const Versions none;
  const auto found = histories_.find(name);
  return found != histories_.end() ? found->second.earlier : none;
}

void Histories::note_use(std::string_view name) {
  const auto found = histories_.find(name);
  if (found == histories_.end()) return;
  if (const auto& position = found->second.position)
    evictable_.splice(evictable_.end(), evictable_, *position);
}

std::uint64_t Histories::earlier_bytes() const {
  std::uint64_t bytes = 0;
  for (const auto& [name, history] : histories_) {
    if (history.earlier.empty()) continue;
    std::unordered_set counted = {history.present};  // After a rollback, two versions share one.
    for (const BindingPtr& binding : history.earlier) {
      if (counted.insert(binding->record.segment).second)
        bytes += shm::file_bytes(binding->lease.record().header);
    }
  }
  return bytes;
}

}  // namespace tensord::server
