#include "server/values/fault_guard.h"

#include <sys/mman.h>

#include <atomic>
#include <csignal>
#include <mutex>

#include "os/mapping.h"

namespace tensord::server {

// Reused and never freed, so that the handler can walk them without a lock.
struct FaultGuard::Record {
  std::atomic<std::uint64_t> changes{0};  // Odd while the range is guarded.
  std::atomic<std::byte*> begin{nullptr};
  std::atomic<std::byte*> end{nullptr};
  std::atomic<bool> faulted{false};
  Record* next = nullptr;
  Record* next_spare = nullptr;
};

namespace {

using Record = FaultGuard::Record;

constinit std::mutex records_mutex;
constinit std::atomic<Record*> all_records{nullptr};
constinit Record* spare_records = nullptr;
struct sigaction earlier_action {};

bool patch(std::byte* address) noexcept {
  for (Record* record = all_records; record != nullptr; record = record->next) {
    const std::uint64_t changes = record->changes;
    std::byte* const end = record->end;
    if (changes % 2 == 0 || address < record->begin || address >= end || record->changes != changes)
      continue;
    record->faulted = true;
    std::byte* const page = address - reinterpret_cast<std::uintptr_t>(address) % page_bytes();
    return mmap(page, static_cast<std::size_t>(end - page), PROT_READ | PROT_WRITE,
                MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED | MAP_NORESERVE, -1, 0) != MAP_FAILED;
  }
  return false;
}

void on_bus_error(int number, siginfo_t* info, void* /*context*/) {
  const int saved_errno = errno;
  if (info->si_code != BUS_ADRERR || !patch(static_cast<std::byte*>(info->si_addr))) {
    sigaction(number, &earlier_action, nullptr);
    raise(number);
  }
  errno = saved_errno;
}

Record* take_record() {
  const std::lock_guard lock(records_mutex);
  if (spare_records != nullptr) return std::exchange(spare_records, spare_records->next_spare);
  auto* const record = new Record{.next = all_records};
  if (all_records.exchange(record) == nullptr) {
    struct sigaction action {};
    action.sa_sigaction = on_bus_error;
    action.sa_flags = SA_SIGINFO;
    sigaction(SIGBUS, &action, &earlier_action);
  }
  return record;
}

}  // namespace

FaultGuard::FaultGuard(std::span<std::byte> mapped) : record_(take_record()) {
  record_->begin = mapped.data();
  record_->end = mapped.data() + mapped.size();
  record_->faulted = false;
  ++record_->changes;
}

FaultGuard::~FaultGuard() {
  ++record_->changes;
  const std::lock_guard lock(records_mutex);
  record_->next_spare = std::exchange(spare_records, record_);
}

bool FaultGuard::has_faulted() const noexcept { return record_->faulted; }

}  // namespace tensord::server
