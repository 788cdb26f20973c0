// Pulling a bundle of 256 MiB from another daemon, over loopback.
#include "benchmarks/suite.h"
#include "tests/support/daemon.h"

namespace tensord::bench {
namespace {

struct Source {
  Source() {
    std::vector<MemberSpec> members(64);
    for (int i = 0; MemberSpec & member : members)
      member = {std::to_string(i++), {1 << 20}, DType::kFloat32};
    StagedBundle staged = daemon.connect().stage("model", members);
    for (const auto& [key, tensor] : staged.members()) tensor.uniform_();
    staged.commit();
    const std::string log = daemon.log();
    const std::size_t start = log.find("127.0.0.1:");
    address = log.substr(start, log.find(',', start) - start);
  }

  test::TemporaryFolder folder;
  PullOptions options{.token_file =
                          (test::write_file(folder / "token", "benchmark"), folder / "token")};
  test::Daemon daemon{{"--listen", "127.0.0.1:0", "--token-file", options.token_file}};
  std::string address;
};

// The argument is whether its memory has been touched.
void bare_stream(benchmark::State& state) {
  for ([[maybe_unused]] auto _ : state) {
    const test::Output output =
        test::run({test::program("bare_stream"), state.range(0) != 0 ? "touched" : "new"});
    test::require(output.status == 0, "the bare stream failed");
    state.SetIterationTime(std::stod(output.out));
  }
}

// The argument is how many pulls come first. After two, the memory is from the warm pool.
void pull(benchmark::State& state) {
  static const Source source;
  const Store store = temporary();
  for (int i = 0; i < state.range(0); ++i) store.pull("model", source.address, source.options);
  for ([[maybe_unused]] auto _ : state) store.pull("model", source.address, source.options);
}

BENCHMARK(bare_stream)->Arg(0)->Arg(1)->Iterations(1)->UseManualTime();
BENCHMARK(pull)->Arg(0)->Arg(2)->Iterations(1)->UseRealTime();

const bool kCompared = compare({
    {"`pull` of 256 MiB into new memory / a bare gRPC stream into new memory", "pull/0",
     "bare_stream/0", 1 / 0.8, "pull / a bare gRPC stream"},
    {"`pull` again, from the warm pool / that stream into touched memory", "pull/2",
     "bare_stream/1", 1 / 0.8},
});

}  // namespace
}  // namespace tensord::bench
