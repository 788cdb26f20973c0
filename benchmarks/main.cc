// Runs the benchmarks in shuffled rounds, so that a noisy moment hits both sides of a pair alike,
// and prints their medians for benchmarks/run.py.
//
//   tensord_benchmarks --rows=WORDS_OF_A_TITLE | --figures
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

class RowReporter : public benchmark::BenchmarkReporter {
 public:
  explicit RowReporter(std::vector<Comparison> rows) : rows_(std::move(rows)) {}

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
    for (const Comparison& row : rows_) {
      if (!medians_.contains(row.subject) || !medians_.contains(row.baseline)) {
        GetErrorStream() << "skipped: " << row.title << '\n';
        continue;
      }
      std::printf("%s\t%g\t%g\t%g\t%s\n", row.title.c_str(), medians_[row.subject],
                  medians_[row.baseline], row.target > 0 ? 1 / row.target : 0, row.label.c_str());
    }
  }

 private:
  std::vector<Comparison> rows_;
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
  using namespace tensord::bench;
  constexpr std::string_view kRows = "--rows=";
  const std::string request = argc == 2 ? argv[1] : "";
  if (request == "--figures") return report_figures(), 0;
  if (!request.starts_with(kRows)) return std::fputs("use scripts/benchmark\n", stderr), 2;

  std::vector<Comparison> rows;
  std::string names;
  for (const Comparison& row : all_comparisons()) {
    if (("C++: " + row.title).find(request.substr(kRows.size())) == std::string::npos) continue;
    rows.push_back(row);
    names += (names.empty() ? "" : "|") + row.subject + "|" + row.baseline;
  }
  if (rows.empty()) return 0;
  std::vector<std::string> words = {
      argv[0], "--benchmark_repetitions=11", "--benchmark_min_time=0.1",
      "--benchmark_enable_random_interleaving=true", "--benchmark_filter=^(" + names + ")(/|$)"};
  std::vector<char*> pointers;
  pointers.reserve(words.size());
  for (std::string& word : words) pointers.push_back(word.data());
  int count = static_cast<int>(pointers.size());
  benchmark::Initialize(&count, pointers.data());

  // Once a process has had a thread, reference counts are atomic. Most real programs have had one.
  std::thread([] {}).join();
  RowReporter reporter(rows);
  benchmark::RunSpecifiedBenchmarks(&reporter);
}
