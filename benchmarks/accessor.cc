// Loops over 256 x 256 elements, which stay in the cache, so that nothing hides an index's cost.
#include "benchmarks/suite.h"

namespace tensord::bench {
namespace {

// Both sides learn the shape only at run time, and are compiled alike.
template <typename T>
[[gnu::noinline]] void add_by_pointer(const Tensor& out, const Tensor& in) {
  T* const a = out.data<T>();
  const T* const b = in.data<const T>();
  const std::int64_t rows = out.size(0);
  const std::int64_t columns = out.size(1);
  for (std::int64_t i = 0; i < rows; ++i) {
    for (std::int64_t j = 0; j < columns; ++j) a[i * columns + j] += b[i * columns + j];
  }
}

template <typename T>
[[gnu::noinline]] void add_by_accessor(const Tensor& out, const Tensor& in) {
  const auto a = out.accessor<T, 2>();
  const auto b = in.accessor<const T, 2>();
  for (std::int64_t i = 0; i < a.size(0); ++i) {
    for (std::int64_t j = 0; j < a.size(1); ++j) a[i][j] += b[i][j];
  }
}

template <typename T, bool kByAccessor>
void add_loop(benchmark::State& state) {
  const Tensor both = shared_store().create(kUnnamed, {2, 256, 256}, dtype_of<T>());
  const Tensor out = both[0];
  const Tensor in = both[1];
  for ([[maybe_unused]] auto _ : state)
    kByAccessor ? add_by_accessor<T>(out, in) : add_by_pointer<T>(out, in);
}

BENCHMARK(add_loop<float, true>)->Name("float_accessor");
BENCHMARK(add_loop<float, false>)->Name("float_pointer");
// A store of this type could change a stride, as far as the compiler knows of types.
BENCHMARK(add_loop<std::int64_t, true>)->Name("int64_accessor");
BENCHMARK(add_loop<std::int64_t, false>)->Name("int64_pointer");

const bool kCompared = compare({
    {"a float32 loop over an `accessor` / a raw pointer", "float_accessor", "float_pointer", 1.05},
    {"an int64 loop over an `accessor` / a raw pointer", "int64_accessor", "int64_pointer", 1.05},
});

}  // namespace
}  // namespace tensord::bench
