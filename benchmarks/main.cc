// Runs the benchmarks in shuffled rounds, so that a noisy moment hits both sides of a pair alike,
// and prints the ratios of their medians.
#include <cstdio>
#include <map>
#include <thread>
#include <vector>

#include "benchmarks/suite.h"

namespace tensord::bench {
namespace {

std::vector<Comparison>& all_comparisons() {
  static std::vector<Comparison> comparisons;
  return comparisons;
}

std::string format_time(double seconds) {
  const char* const unit = seconds < 1e-6 ? "ns" : seconds < 1e-3 ? "us" : "ms";
  std::array<char, 32> text{};
  std::snprintf(text.data(), text.size(), "%.1f %s",
                seconds * (seconds < 1e-6   ? 1e9
                           : seconds < 1e-3 ? 1e6
                                            : 1e3),
                unit);
  return text.data();
}

class RatioReporter : public benchmark::BenchmarkReporter {
 public:
  bool ReportContext(const Context& context) override {
    PrintBasicContext(&GetErrorStream(), context);
    return true;
  }

  void ReportRuns(const std::vector<Run>& runs) override {
    for (const Run& run : runs) {
      if (run.aggregate_name != "median") continue;
      const std::string& argument = run.run_name.args;
      medians_[run.run_name.function_name + (argument.empty() ? "" : "/" + argument)] =
          run.GetAdjustedRealTime() / benchmark::GetTimeUnitMultiplier(run.time_unit);
    }
  }

  void Finalize() override {
    std::printf("| Case | tensord | Baseline | Ratio | Target |\n|---|---|---|---|---|\n");
    for (const Comparison& row : all_comparisons()) {
      if (!medians_.contains(row.subject) || !medians_.contains(row.baseline)) continue;
      const double ratio = medians_[row.subject] / medians_[row.baseline];
      std::printf("| %s | %s | %s | %.2f | ", row.title.c_str(),
                  format_time(medians_[row.subject]).c_str(),
                  format_time(medians_[row.baseline]).c_str(), ratio);
      row.target > 0
          ? std::printf("%.2f: %s |\n", row.target, ratio <= row.target ? "met" : "MISSED")
          : std::printf("|\n");
    }
  }

 private:
  std::map<std::string, double> medians_;
};

}  // namespace

bool compare(std::initializer_list<Comparison> comparisons) {
  all_comparisons().insert(all_comparisons().end(), comparisons);
  return true;
}

const Store& shared_store() {
  static const Store store = temporary();
  return store;
}

}  // namespace tensord::bench

int main(int argc, char** argv) {
  // Defaults, which the command line overrides.
  std::vector<std::string> words = {argv[0], "--benchmark_repetitions=11",
                                    "--benchmark_min_time=0.1",
                                    "--benchmark_enable_random_interleaving=true"};
  words.insert(words.end(), argv + 1, argv + argc);
  std::vector<char*> pointers;
  pointers.reserve(words.size());
  for (std::string& word : words) pointers.push_back(word.data());
  int count = static_cast<int>(pointers.size());
  benchmark::Initialize(&count, pointers.data());
  if (benchmark::ReportUnrecognizedArguments(count, pointers.data())) return 2;

  // Once a process has had a thread, reference counts are atomic. Most real programs have had one.
  std::thread([] {}).join();
  tensord::bench::RatioReporter reporter;
  benchmark::RunSpecifiedBenchmarks(&reporter);
  if (benchmark::GetBenchmarkFilter().size() <= 1) tensord::bench::report_idle_daemon();
}
