// In-place ops on 256 MiB. The argument is the number of threads.
#include "benchmarks/plain_loop.h"
#include "benchmarks/suite.h"

namespace tensord::bench {
namespace {

const Tensor& large(std::size_t which) {
  const auto make = [] {
    return shared_store().create(kUnnamed, {kLargeSide, kLargeSide}).fill_(1);
  };
  static const std::array tensors = {make(), make()};
  return tensors.at(which);
}

void add_plain(benchmark::State& state) {
  const std::span<float> a = large(0).span<float>();
  for ([[maybe_unused]] auto _ : state) plain_add(a.data(), large(1).data<float>(), a.size());
}

void run_add(benchmark::State& state, const Tensor& a, const Tensor& b) {
  set_num_threads(static_cast<int>(state.range(0)));
  for ([[maybe_unused]] auto _ : state) a.add_(b);
}

void add(benchmark::State& state) { run_add(state, large(0), large(1)); }

void add_transposed(benchmark::State& state) { run_add(state, large(0), large(1).t()); }

void add_bfloat16(benchmark::State& state) {
  const auto make = [] {
    return shared_store().create(kUnnamed, {2 * kLargeSide, kLargeSide}, DType::kBFloat16).fill_(1);
  };
  static const std::array tensors = {make(), make()};
  run_add(state, tensors[0], tensors[1]);
}

BENCHMARK(add_plain)->UseRealTime();
BENCHMARK(add)->Arg(1)->Arg(2)->UseRealTime();
BENCHMARK(add_transposed)->Arg(1)->Arg(2)->UseRealTime();
BENCHMARK(add_bfloat16)->Arg(1)->UseRealTime();

const bool kCompared = compare({
    {"float32 `add_`, 256 MiB, 1 thread / a plain vectorised loop", "add/1", "add_plain", 1 / 0.9},
    {"the same, 2 threads / that loop", "add/2", "add_plain", 1},
    {"bfloat16 `add_`, 256 MiB, 1 thread / float32", "add_bfloat16/1", "add/1"},
    {"`add_`, 8192 x 8192 transposed, 1 thread / contiguous", "add_transposed/1", "add/1", 4},
    {"the same, 2 threads on both sides", "add_transposed/2", "add/2", 4},
});

}  // namespace
}  // namespace tensord::bench
