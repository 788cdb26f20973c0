#include "server/names/pins.h"

#include "core/fail.h"
#include "server/host/log.h"

namespace tensord::server {

Pins::Pins(Catalog& catalog, const std::vector<PinRecord>& adopted, SegmentTable& table)
    : catalog_(catalog), table_(table) {
  for (const PinRecord& record : adopted) {
    if (table.data_bytes(record.segment) == 0) {
      catalog.remove_pin(record.id);
    } else {
      insert(record, table.keep(record.segment, nullptr));
    }
  }
  thread_ = alarm_.start([this] { expire(); });
}

void Pins::add(std::uint64_t id, shm::SegmentId segment, const shm::Ticket& ticket,
               std::uint64_t lifetime_micros) {
  constexpr std::uint64_t kYearMicros = std::chrono::microseconds(std::chrono::years(1)).count();
  const std::chrono::microseconds lifetime(std::min(lifetime_micros, kYearMicros));
  const MutexLock lock(mutex_);
  if (pins_.contains(id)) return;
  if (pins_.size() >= kMost) {
    fail(ErrorCode::kOutOfMemory, "the limit of ", kMost,
         " unclaimed references is reached; claim them, or shorten their lifetime");
  }
  SegmentTable::Lease lease = table_.keep(segment, &ticket);
  const PinRecord record{id, segment, WallClock::now() + lifetime};
  catalog_.add_pin(record);
  insert(record, std::move(lease));
}

void Pins::remove(std::uint64_t id) {
  const MutexLock lock(mutex_);
  if (pins_.contains(id)) erase(id);
}

void Pins::insert(const PinRecord& record, SegmentTable::Lease lease) {
  pins_.emplace(record.id, Pin{std::move(lease), record.expiry});
  expiries_.emplace(record.expiry, record.id);
  schedule();
}

void Pins::erase(std::uint64_t id) {
  try {
    catalog_.remove_pin(id);
  } catch (const Error& error) {
    // The next daemon lets it expire.
    log_line(LogLevel::kWarning, "while removing a pin: ", error.what());
  }
  expiries_.erase({pins_.at(id).expiry, id});
  pins_.erase(id);
}

void Pins::schedule() {
  if (!expiries_.empty())
    alarm_.ring_by(Clock::now() + (expiries_.begin()->first - WallClock::now()));
}

void Pins::expire() {
  const MutexLock lock(mutex_);
  while (!expiries_.empty() && expiries_.begin()->first <= WallClock::now())
    erase(expiries_.begin()->second);
  schedule();
}

}  // namespace tensord::server
