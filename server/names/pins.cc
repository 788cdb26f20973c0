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

// What a pin takes on the heap and in the catalog, apart from its name.
constexpr std::uint64_t kPinBytes = 384;

}  // namespace

Pins::Pins(Catalog& catalog, const std::vector<PinRecord>& adopted, SegmentTable& table,
           Reclaimer& reclaimer, const shm::Liveness& liveness)
    : catalog_(catalog), table_(table), reclaimer_(reclaimer), liveness_(liveness) {
  for (const PinRecord& record : adopted) {
    if (table.data_bytes(record.segment) == 0 || pins_.contains(record.id)) {
      catalog.remove_pin(record);
    } else {
      insert(record, table.pin(record.segment, nullptr, false));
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
  // The release's library names no sender, and may have its ticket from another tensor.
  SegmentTable::Lease lease = table_.pin(segment, &ticket, sender.session != 0);
  table_.check_not_removed(lease);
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
    const std::optional<std::uint64_t> on_host = table_.freed_by(pin->lease, ids.size());
    const std::uint64_t size = on_host ? bytes_on(gpu, pin->lease.record(), *on_host) : 0;
    if (size == 0) continue;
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

std::vector<Holder> Pins::survey() {
  expire();
  const MutexLock lock(mutex_);
  using Key = std::tuple<shm::SessionId, std::string, Held>;
  std::map<Key, Holder> groups;
  std::set<std::pair<const Holder*, std::pair<shm::SegmentId, std::uint32_t>>> counted;
  for (const auto& [id, pin] : pins_) {
    const Sender& sender = pin.record.sender;
    SegmentTable::Holding held = table_.holding_of(pin.lease);
    if (held.name.empty()) held.name = sender.name;
    Holder& group = groups[{sender.session, held.name, held.state}];
    ++group.reference_count;
    if (counted.emplace(&group, held.identity).second) group.nbytes += held.bytes;
  }
  std::vector<Holder> holders;
  for (const auto& [key, group] : groups) {
    Holder& holder = holders.emplace_back(group);
    shm::SessionId session = 0;
    std::tie(session, holder.name, holder.state) = key;
    if (session == 0) continue;
    holder.pid = liveness_.pid_of(session);
    holder.process = liveness_.describe(session);
    holder.has_gone = !liveness_.is_alive(session);
  }
  return holders;
}

void Pins::insert(PinRecord record, SegmentTable::Lease lease) {
  const std::uint64_t id = record.id;
  expiries_.emplace(record.expiry, id);
  if (record.sender.is_needed_to_claim) ending_with_sender_.insert(id);
  Pin& pin = pins_.emplace(id, Pin{std::move(record), std::move(lease)}).first->second;
  // A full store must still let its tensors travel to whoever will free them.
  reclaimer_.raise(pin.charge, kPinBytes + 2 * pin.record.sender.name.size(),
                   Reclaimer::IfFull::kOverdraw);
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
