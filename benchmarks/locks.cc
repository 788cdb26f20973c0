// An uncontended lock and unlock, beside Boost's process-shared reader-writer mutex.
#include <boost/interprocess/anonymous_shared_memory.hpp>
#include <boost/interprocess/sync/interprocess_sharable_mutex.hpp>

#include "benchmarks/suite.h"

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
BENCHMARK(boost_lock<true>);
BENCHMARK(boost_lock<false>);

const bool kCompared = compare({
    {"write lock + unlock / Boost's `interprocess_sharable_mutex`", "write_lock",
     "boost_lock<true>", 1, "write lock in C++ / Boost"},
    {"read lock + unlock / the same, shared", "read_lock", "boost_lock<false>", 1},
});

}  // namespace
}  // namespace tensord::bench
