// An uncontended lock and unlock, beside Boost's process-shared reader-writer mutex.
#include <sys/mman.h>

#include <boost/interprocess/anonymous_shared_memory.hpp>
#include <boost/interprocess/sync/interprocess_sharable_mutex.hpp>

#include "benchmarks/suite.h"
#include "shm/lock/storage_lock.h"

namespace tensord::bench {
namespace {

namespace ipc = boost::interprocess;

void write_lock(benchmark::State& state) {
  const Tensor tensor = shared_store().create(kUnnamed, {1});
  for ([[maybe_unused]] auto _ : state) const Guard guard = tensor.write();
}

void read_lock(benchmark::State& state) {
  const Tensor tensor = shared_store().create(kUnnamed, {1});
  for ([[maybe_unused]] auto _ : state) const Guard guard = tensor.read();
}

// Only what a crash-safe lock does in shared memory, with no Guard: it says who holds it and since
// when, and looks for the other side and for damage.
template <shm::Mode kMode>
void bare_lock(benchmark::State& state) {
  const auto liveness = std::make_shared<shm::Liveness>(Fd(memfd_create("liveness", MFD_CLOEXEC)));
  const shm::Segment segment(shm::Home::kStore, {}, nullptr, liveness);
  const shm::StorageLock lock(segment, 0);
  for ([[maybe_unused]] auto _ : state) {
    if constexpr (kMode == shm::Mode::kWrite) {
      benchmark::DoNotOptimize(lock.try_write(liveness->self()) && !lock.is_marked_torn());
      lock.begin_writing();
      lock.unlock_write();
    } else {
      const shm::RecordIndex record = shm::claim_record(segment, liveness->self(), 0, 1);
      benchmark::DoNotOptimize(lock.confirm_read(record) && !lock.is_marked_torn());
      shm::release_record(segment, record);
      lock.notify_writers();
    }
  }
}

template <bool kExclusive>
void boost_lock(benchmark::State& state) {
  const ipc::mapped_region region = ipc::anonymous_shared_memory(4096);
  auto& mutex = *new (region.get_address()) ipc::interprocess_sharable_mutex;
  for ([[maybe_unused]] auto _ : state) {
    kExclusive ? mutex.lock() : mutex.lock_sharable();
    kExclusive ? mutex.unlock() : mutex.unlock_sharable();
  }
}

BENCHMARK(write_lock);
BENCHMARK(read_lock);
BENCHMARK(bare_lock<shm::Mode::kWrite>);
BENCHMARK(bare_lock<shm::Mode::kRead>);
BENCHMARK(boost_lock<true>);
BENCHMARK(boost_lock<false>);

const bool kCompared = compare({
    {"write lock + unlock / Boost's `interprocess_sharable_mutex`", "write_lock",
     "boost_lock<true>", 1, "write lock in C++ / Boost"},
    {"read lock + unlock / the same, shared", "read_lock", "boost_lock<false>", 1},
    {"floor: write lock + unlock / Boost's", "write_lock", "boost_lock<true>"},
    {"floor: write lock + unlock / only its steps in shared memory", "write_lock",
     "bare_lock<shm::Mode::kWrite>"},
    {"floor: read lock + unlock / Boost's", "read_lock", "boost_lock<false>"},
    {"floor: read lock + unlock / only its steps in shared memory", "read_lock",
     "bare_lock<shm::Mode::kRead>"},
});

}  // namespace
}  // namespace tensord::bench
