// Benchmarks come in pairs: tensord, and a baseline measured in the same run.
#pragma once

#include <benchmark/benchmark.h>
#include <tensord/tensord.h>

#include <string>

namespace tensord::bench {

inline constexpr std::int64_t kLargeSide = 8192;  // A float32 square of 256 MiB.

// A row of the final table: the median time of one benchmark over that of another.
struct Comparison {
  std::string title;
  std::string subject;
  std::string baseline;
  double target = 0;    // The largest ratio that meets the target, or 0 if there is none.
  std::string label{};  // If set, the row is in the chart under this.
};

// For a namespace-scope initialiser.
bool compare(std::initializer_list<Comparison> comparisons);

// A private daemon for the whole run.
const Store& shared_store();

// Measures and prints what has no peer.
void report_figures();

}  // namespace tensord::bench
