// Calls to the daemon. The argument is how many tensors it holds.

#include <map>

#include "benchmarks/suite.h"

namespace tensord::bench {
namespace {

// We hold every tensor, so every slab stays mapped.
struct Populated {
  explicit Populated(std::int64_t count) {
    for (std::int64_t i = 0; i < count; ++i) held.push_back(store.create(std::to_string(i), {16}));
  }

  Store store = temporary();
  std::vector<Tensor> held;
};

const Store& store_with(std::int64_t count) {
  static std::map<std::int64_t, Populated> stores;
  return stores.try_emplace(count, count).first->second.store;
}

void empty_rpc(benchmark::State& state) {
  const Store& store = store_with(state.range(0));
  for ([[maybe_unused]] auto _ : state) store.ping();
}

void open_small(benchmark::State& state) {
  const Store& store = store_with(state.range(0));
  std::int64_t i = 0;
  for ([[maybe_unused]] auto _ : state) store.open(std::to_string(++i * 7919 % state.range(0)));
}

void create_small(benchmark::State& state) {
  const Store& store = store_with(state.range(0));
  std::vector<Tensor> made = {store.create("new", {16})};
  for ([[maybe_unused]] auto _ : state)
    made.push_back(store.create(std::to_string(made.size() * 7919 % 1000) + "+", {16}));
  for (const Tensor& tensor : made) store.remove(tensor.name());
}

void sizes(benchmark::internal::Benchmark* benchmark) {
  benchmark->Arg(1000)->Arg(100'000)->Iterations(900)->UseRealTime();
}

BENCHMARK(empty_rpc)->Apply(sizes);
BENCHMARK(open_small)->Apply(sizes);
BENCHMARK(create_small)->Apply(sizes);

const bool kCompared = compare({
    {"small `create` among 1,000 tensors / an empty RPC", "create_small/1000", "empty_rpc/1000", 2},
    {"the same among 100,000", "create_small/100000", "empty_rpc/100000", 2},
    {"small `open` among 1,000 tensors / an empty RPC", "open_small/1000", "empty_rpc/1000", 2},
    {"the same among 100,000", "open_small/100000", "empty_rpc/100000", 2},
});

}  // namespace
}  // namespace tensord::bench
