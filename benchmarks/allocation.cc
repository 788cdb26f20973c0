// Allocating 256 MiB of shared memory and copying into it. Freeing it is not timed.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

#include "benchmarks/suite.h"

namespace tensord::bench {
namespace {

const std::vector<float>& source() {
  static const std::vector<float> values(kLargeSide * kLargeSide, 1);
  return values;
}

void put_plain(benchmark::State& state) {
  const std::span bytes = std::as_bytes(std::span(source()));
  const std::string name = "/tensord-benchmark-" + std::to_string(getpid());
  void* memory = MAP_FAILED;
  int fd = -1;
  for ([[maybe_unused]] auto _ : state) {
    fd = shm_open(name.c_str(), O_RDWR | O_CREAT | O_EXCL, 0600);
    shm_unlink(name.c_str());
    if (ftruncate(fd, std::ssize(bytes)) == 0)
      memory = mmap(nullptr, bytes.size(), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (memory == MAP_FAILED) throw std::runtime_error("cannot map shared memory");
    std::memcpy(memory, bytes.data(), bytes.size());
  }
  munmap(memory, bytes.size());
  close(fd);
}

// A daemon of its own, so that nothing is in the warm pool unless we put it there.
template <bool kWarm>
void put(benchmark::State& state) {
  set_num_threads(static_cast<int>(state.range(0)));
  const Store store = temporary();
  store.put(kUnnamed, kWarm ? Operand(source()) : Operand(source()[0]));
  for ([[maybe_unused]] auto _ : state) store.put("x", source());
}

BENCHMARK(put_plain)->Iterations(1)->UseRealTime();
BENCHMARK(put<false>)->Arg(1)->Arg(2)->Iterations(1)->UseRealTime();
BENCHMARK(put<true>)->Arg(2)->Iterations(1)->UseRealTime();

const bool kCompared = compare({
    {"cold `put` of 256 MiB, 2 threads / `shm_open` + `ftruncate` + `memcpy`", "put<false>/2",
     "put_plain", 0.25},
    {"the same, 1 thread in the client", "put<false>/1", "put_plain"},
    {"the same, 2 threads, from the warm pool", "put<true>/2", "put_plain"},
});

}  // namespace
}  // namespace tensord::bench
