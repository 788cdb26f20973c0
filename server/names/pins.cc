#include "server/names/pins.h"

#include <algorithm>
#include <map>

#include "core/fail.h"
#include "server/host/log.h"
#include "shm/segment.h"

namespace tensord::server {
namespace {

// How often to ask whether the senders live, of pins that end with them.
constexpr std::chrono::milliseconds kSenderInterval{500};

// Nothing if the segment takes no room there.
std::uint64_t bytes_on(const cuda::Gpu* gpu, const SegmentRecord& segment) {
  if (gpu == nullptr) return segment.gpu ? 0 : shm::file_bytes(segment.header);
  return segment.gpu && segment.gpu->uuid == gpu->properties().uuid ? segment.gpu->bytes : 0;
}

}  // namespace

Pins::Pins(Catalog& catalog, const std::vector<PinRecord>& adopted, SegmentTable& table,
           const shm::Liveness& liveness)
    : catalog_(catalog), table_(table), liveness_(liveness) {
  for (const PinRecord& record : adopted) {
    if (table.data_bytes(record.segment) == 0 || pins_.contains(record.id)) {
      catalog.remove_pin(record);
    } else {
      insert(record, table.keep(record.segment, nullptr));
    }
  }
  thread_ = alarm_.start([this] { expire(); });
}

void Pins::add(std::uint64_t id, shm::SegmentId segment, const shm::Ticket& ticket,
               std::uint64_t lifetime_micros, Sender sender) {
  const std::chrono::microseconds longest = std::chrono::years(sender.session != 0 ? 100 : 1);
  const std::chrono::microseconds lifetime(
      std::min<std::uint64_t>(lifetime_micros, longest.count()));
  const MutexLock lock(mutex_);
  if (pins_.contains(id)) return;
  SegmentTable::Lease lease = table_.keep(segment, &ticket);
  if (pins_.size() >= kMost) make_room();
  const WallClock::time_point now = WallClock::now();
  PinRecord record{id, segment, now + lifetime, std::move(sender), now};
  catalog_.add_pin(record);
  insert(std::move(record), std::move(lease));
}

void Pins::remove(std::uint64_t id) {
  const MutexLock lock(mutex_);
  if (pins_.contains(id)) erase(id);
}

void Pins::remove_carried_by(std::uint64_t carrier) {
  const MutexLock lock(mutex_);
  for (auto next = pins_.begin(); next != pins_.end();) {
    const PinRecord& record = next++->second.record;
    if (record.sender.carrier == carrier) erase(record.id);
  }
}

void Pins::expire() {
  const MutexLock lock(mutex_);
  while (!expiries_.empty() && expiries_.begin()->first <= WallClock::now())
    erase(expiries_.begin()->second);
  for (auto next = ending_with_sender_.begin(); next != ending_with_sender_.end();) {
    const std::uint64_t id = *next++;
    if (!liveness_.is_alive(pins_.at(id).record.sender.session)) erase(id);
  }
  schedule();
}

bool Pins::give_up_orphans(const cuda::Gpu* gpu, std::uint64_t bytes) {
  const MutexLock lock(mutex_);
  std::unordered_map<shm::SegmentId, std::vector<std::uint64_t>> by_segment;
  std::vector<std::uint64_t> chosen;
  std::uint64_t freed = 0;
  for (const Pin* const pin : orphans()) {
    if (freed >= bytes) break;
    std::vector<std::uint64_t>& ids = by_segment[pin->record.segment];
    ids.push_back(pin->record.id);
    const std::uint64_t size = bytes_on(gpu, pin->lease.record());
    if (size == 0 || !table_.is_kept_only_by(pin->lease, ids.size())) continue;
    chosen.insert(chosen.end(), ids.begin(), ids.end());
    freed += size;
  }
  if (freed < bytes) return false;
  for (const std::uint64_t id : chosen) erase(id);
  if (!chosen.empty()) {
    log_line(LogLevel::kWarning, "to make room, ", format_bytes(freed),
             " were freed whose senders have gone; unclaimed references: ", chosen.size());
  }
  return true;
}

std::vector<Pins::Group> Pins::survey() {
  expire();
  const MutexLock lock(mutex_);
  std::map<std::pair<shm::SessionId, std::string_view>, std::vector<const Pin*>> grouped;
  for (const auto& [id, pin] : pins_)
    grouped[{pin.record.sender.session, pin.record.sender.name}].push_back(&pin);
  std::vector<Group> groups;
  for (const auto& [key, pins] : grouped) {
    Group& group = groups.emplace_back(Group{std::string(key.second), key.first, 0, pins.size()});
    std::set<shm::SegmentId> counted;
    for (const Pin* const pin : pins) {
      if (counted.insert(pin->record.segment).second)
        group.bytes += pin->lease.record().data_bytes();
    }
  }
  std::ranges::stable_sort(groups, std::greater(), &Group::bytes);
  return groups;
}

void Pins::insert(PinRecord record, SegmentTable::Lease lease) {
  const std::uint64_t id = record.id;
  expiries_.emplace(record.expiry, id);
  if (record.sender.is_needed_to_claim) ending_with_sender_.insert(id);
  pins_.emplace(id, Pin{std::move(record), std::move(lease)});
  schedule();
}

void Pins::erase(std::uint64_t id) {
  const PinRecord& record = pins_.at(id).record;
  try {
    catalog_.remove_pin(record);
  } catch (const Error& error) {
    // The next daemon takes it for unclaimed.
    log_line(LogLevel::kWarning, "while removing a pin: ", error.what());
  }
  expiries_.erase({record.expiry, id});
  ending_with_sender_.erase(id);
  pins_.erase(id);
}

void Pins::schedule() {
  if (!expiries_.empty())
    alarm_.ring_by(Clock::now() + (expiries_.begin()->first - WallClock::now()));
  if (!ending_with_sender_.empty()) alarm_.ring_by(Clock::now() + kSenderInterval);
}

// For many, since finding them takes a look at every pin.
void Pins::make_room() {
  std::vector<const Pin*> oldest = orphans();
  if (oldest.empty()) {
    fail(ErrorCode::kOutOfMemory, "the limit of ", kMost,
         " unclaimed references is reached; tensorctl holders says whose they are");
  }
  oldest.resize(std::min(oldest.size(), kMost / 100));
  for (const Pin* const pin : oldest) erase(pin->record.id);
}

std::vector<const Pins::Pin*> Pins::orphans() const {
  std::unordered_map<shm::SessionId, bool> has_gone = {{0, false}};
  std::vector<const Pin*> found;
  for (const auto& [id, pin] : pins_) {
    const auto [sender, is_new] = has_gone.try_emplace(pin.record.sender.session);
    if (is_new) sender->second = !liveness_.is_alive(sender->first);
    if (sender->second) found.push_back(&pin);
  }
  std::ranges::sort(found, {}, [](const Pin* pin) { return pin->record.since; });
  return found;
}

}  // namespace tensord::server
