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
  thread_ = std::jthread([this](const std::stop_token& stop) { expire(stop); });
}

void Pins::add(std::uint64_t id, shm::SegmentId segment, const shm::Ticket& ticket,
               std::chrono::microseconds lifetime) {
  const std::lock_guard lock(mutex_);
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
  const std::lock_guard lock(mutex_);
  if (pins_.contains(id)) erase(id);
}

void Pins::insert(const PinRecord& record, SegmentTable::Lease lease) {
  pins_.emplace(record.id, Pin{std::move(lease), record.expiry});
  expiries_.emplace(record.expiry, record.id);
  if (record.expiry >= due_) return;
  due_ = record.expiry;
  wake_.notify_one();
}

void Pins::erase(std::uint64_t id) {
  try {
    catalog_.remove_pin(id);
  } catch (const Error& error) {
    log_line(LogLevel::kWarning,
             "while removing a pin: ", error.what());  // The next daemon lets it expire.
  }
  expiries_.erase({pins_.at(id).expiry, id});
  pins_.erase(id);
}

void Pins::expire(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  while (!stop.stop_requested()) {
    while (!expiries_.empty() && expiries_.begin()->first <= WallClock::now())
      erase(expiries_.begin()->second);
    const auto due = due_ =
        expiries_.empty() ? WallClock::time_point::max() : expiries_.begin()->first;
    wake_.wait_until(lock, stop, due, [&] { return due_ < due; });
  }
}

}  // namespace tensord::server
