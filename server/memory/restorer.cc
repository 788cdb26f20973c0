#include "server/memory/restorer.h"

#include "core/fail.h"
#include "server/host/log.h"

namespace tensord::server {

using namespace std::chrono_literals;

Restorer::Restorer(SegmentTable& table, const SegmentFiles& files, const Budget& budget,
                   Reclaimer& reclaimer)
    : table_(table), files_(files), budget_(budget), reclaimer_(reclaimer) {
  alarm_.ring_by(Clock::now() + 1s);
  thread_ = alarm_.start([this] {
    const Clock::time_point start = Clock::now();
    restore_all();
    const Clock::time_point end = Clock::now();
    alarm_.ring_by(end + std::clamp<Clock::duration>(100 * (end - start), 1s, 30s));
  });
}

void Restorer::finish() {
  thread_ = {};
  restore_all();
  for (const shm::SegmentId id : waiting_) {
    log_line(LogLevel::kError, "could not put back ", files_.path_of(id), ", which held ",
             table_.describe(id), "; only processes that map it still have its values");
  }
}

void Restorer::restore_all() {
  std::vector<shm::SegmentId> waiting;
  std::size_t restored = 0;
  std::string failure;
  for (const shm::SegmentId id : files_.removed()) {
    table_.recent_mappings().forget(id);  // It would count as a use.
    try {
      if (files_.put_back(id, [this](std::uint64_t bytes) { check_room(bytes); })) {
        table_.note_put_back(id);
        ++restored;
        continue;
      }
    } catch (const std::exception& error) {
      failure = str_cat("cannot put back ", files_.path_of(id), ": ", error.what());
    }
    waiting.push_back(id);
  }
  if (restored > 0)
    log_line(LogLevel::kWarning, "put back ", restored, " segments, whose files were removed");
  if (waiting.size() > waiting_.size()) {
    log_line(LogLevel::kWarning, "serves ", waiting.size(),
             " segments whose files were removed; each is put back once no process maps it, and "
             "would not outlast this daemon until then");
  }
  if (!failure.empty() && std::exchange(last_failure_, failure) != failure)
    log_line(LogLevel::kError, failure);
  waiting_ = std::move(waiting);
}

// A copy is not charged, since it replaces its original at once. Meanwhile it may take the store
// past its limit, but not past what the default limit would allow on this machine.
void Restorer::check_room(std::uint64_t bytes) const {
  const std::uint64_t safe = choose_budget(std::nullopt, read_machine_limits());
  while (budget_.missing_for(bytes) > safe - std::min(safe, budget_.limit_bytes()) ||
         bytes > read_tmpfs_usage().free_bytes) {
    if (!reclaimer_.empty_pool())
      fail(ErrorCode::kOutOfMemory, "there is no room for a copy of ", format_bytes(bytes));
  }
}

}  // namespace tensord::server
