// Channels: a round trip between two processes, and throughput with more processes than cores.
#include <fcntl.h>
#include <unistd.h>

#include <boost/interprocess/anonymous_shared_memory.hpp>
#include <csignal>
#include <thread>

#include "benchmarks/suite.h"
#include "os/deadline.h"
#include "tests/support/daemon.h"

namespace tensord::bench {
namespace {

using test::Child;

// Nothing that hands over a message can be faster than this.
void spin_round_trip(benchmark::State& state) {
  const auto region = boost::interprocess::anonymous_shared_memory(4096);
  auto& word = *new (region.get_address()) std::atomic<std::uint64_t>(0);
  const auto await = [&word](std::uint64_t value) {
    while (word.load(std::memory_order_acquire) != value) cpu_relax();
  };
  const Child echo([&] {
    for (std::uint64_t turn = 1;; turn += 2) {
      await(turn);
      word.store(turn + 1, std::memory_order_release);
    }
  });
  std::uint64_t turn = 0;
  const auto round_trip = [&] {
    word.store(++turn, std::memory_order_release);
    await(++turn);
  };
  round_trip();
  for ([[maybe_unused]] auto _ : state) round_trip();
}

// Only the atomic operations of a channel in each direction, with one slot: a claim that names its
// process, a sequence number, a commit, the receiver's claim, and its release.
void bare_ring_round_trip(benchmark::State& state) {
  struct Bare {
    void send() {
      claim(kFree, kFilling);
      next_sequence.fetch_add(1);
      word.store(kReady, std::memory_order_release);
    }
    void receive() {
      claim(kReady, kHeld);
      word.store(kFree, std::memory_order_release);
    }
    void claim(std::uint64_t from, std::uint64_t to) {
      for (std::uint64_t seen = from;
           word.load() != from || !word.compare_exchange_strong(seen, to); seen = from)
        cpu_relax();
    }

    enum : std::uint64_t { kFree, kFilling, kReady, kHeld };
    alignas(128) std::atomic<std::uint64_t> word{kFree};
    alignas(128) std::atomic<std::uint64_t> next_sequence{0};
  };
  const auto region = boost::interprocess::anonymous_shared_memory(4096);
  auto& rings = *new (region.get_address()) std::array<Bare, 2>;
  const Child echo([&] {
    while (true) {
      rings[0].receive();
      rings[1].send();
    }
  });
  const auto round_trip = [&] {
    rings[0].send();
    rings[1].receive();
  };
  round_trip();
  for ([[maybe_unused]] auto _ : state) round_trip();
}

// The argument is the size of a message, which nobody touches.
void channel_round_trip(benchmark::State& state) {
  const Channel ping = shared_store().channel(kUnnamed, {state.range(0)}, DType::kUInt8);
  const Channel pong = shared_store().channel(kUnnamed, {state.range(0)}, DType::kUInt8);
  const Child echo([&] {
    while (const auto message = ping.next()) pong.send().commit();
  });
  const auto round_trip = [&] {
    ping.send().commit();
    pong.receive().release();
  };
  round_trip();
  for ([[maybe_unused]] auto _ : state) round_trip();
}

// The same calls in one thread, where no cache line changes cores.
void channel_calls(benchmark::State& state) {
  const Channel channel = shared_store().channel(kUnnamed, {1}, DType::kUInt8);
  for ([[maybe_unused]] auto _ : state) {
    for (int way = 0; way < 2; ++way) {
      channel.send().commit();
      channel.receive().release();
    }
  }
}

// Only one of its daemons can run on a machine, and someone else's is left alone.
void iceoryx_round_trip(benchmark::State& state) {
  const test::TemporaryFolder folder;
  Child daemon([&] {
    const int log = creat((folder / "log").c_str(), 0600);
    dup2(log, STDOUT_FILENO);
    dup2(log, STDERR_FILENO);
    test::exec({"iox-roudi"});
  });
  for (int attempt = 0;
       test::read_file(folder / "log").find("ready for clients") == std::string::npos; ++attempt) {
    if (attempt == 1000) return state.SkipWithError("iox-roudi did not start");
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
  for ([[maybe_unused]] auto _ : state) {
    Child echo([] { test::exec({test::program("iceoryx_side"), "echo"}); });
    state.SetIterationTime(std::stod(test::run({test::program("iceoryx_side"), "leader"}).out));
    test::require(echo.wait() == 0);
  }
  kill(daemon.pid(), SIGINT);
  daemon.wait();
}

// The argument is how many senders there are for each core, and receivers; 0 is one of each in all.
// They write and read all 4 KiB of each message.
void channel_throughput(benchmark::State& state) {
  constexpr std::int64_t kMessages = 200'000;
  const std::int64_t pairs =
      std::max<std::int64_t>(1, state.range(0) * std::thread::hardware_concurrency());
  for ([[maybe_unused]] auto _ : state) {
    const Channel channel = shared_store().channel(kUnnamed, {1024}, DType::kInt32);
    const test::Signal go;
    std::vector<Child> senders;
    std::vector<Child> receivers;
    for (std::int64_t i = 0; i < pairs; ++i) {
      senders.emplace_back([&] {
        go.await();
        for (int sent = 0; sent < kMessages / pairs; ++sent) {
          Slot slot = channel.send();
          std::fill_n(slot.span<int>().data(), 1024, sent);
          slot.commit();
        }
      });
      receivers.emplace_back([&] {
        for (std::array<int, 1024> copy{}; const auto message = channel.next();
             benchmark::DoNotOptimize(copy))
          std::copy_n(message->span<const int>().data(), 1024, copy.data());
      });
    }
    const auto start = Clock::now();
    for (std::int64_t i = 0; i < pairs; ++i) go.post();
    for (Child& sender : senders) test::require(sender.wait() == 0);
    state.SetIterationTime(std::chrono::duration<double>(Clock::now() - start).count() / kMessages);
  }
}

BENCHMARK(spin_round_trip)->Iterations(200'000)->UseRealTime();
BENCHMARK(bare_ring_round_trip)->Iterations(200'000)->UseRealTime();
BENCHMARK(channel_calls);
BENCHMARK(iceoryx_round_trip)->Iterations(1)->UseManualTime();
BENCHMARK(channel_round_trip)->Arg(4096)->Arg(16 << 20)->Iterations(200'000)->UseRealTime();
BENCHMARK(channel_throughput)->Arg(0)->Arg(2)->Arg(8)->Iterations(1)->UseManualTime();

const bool kCompared = compare({
    {"round trip, 4 KiB / two processes spinning on one word", "channel_round_trip/4096",
     "spin_round_trip", 3},
    {"round trip, 16 MiB / the same", "channel_round_trip/16777216", "spin_round_trip", 3},
    {"floor: round trip, 16 MiB / two processes spinning on one word",
     "channel_round_trip/16777216", "spin_round_trip"},
    {"floor: round trip, 16 MiB / only a channel's atomic operations",
     "channel_round_trip/16777216", "bare_ring_round_trip"},
    {"floor: round trip, 16 MiB / its calls within one thread", "channel_round_trip/16777216",
     "channel_calls"},
    {"round trip, 4 KiB / iceoryx, polling", "channel_round_trip/4096", "iceoryx_round_trip", 0,
     "round trip in C++ / iceoryx"},
    {"a 4 KiB message, 4 processes a core / 2 processes in all", "channel_throughput/2",
     "channel_throughput/0", 2},
    {"a 4 KiB message, 16 processes a core / the same", "channel_throughput/8",
     "channel_throughput/0", 2},
});

}  // namespace
}  // namespace tensord::bench
