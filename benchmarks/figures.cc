// The figures that have no peer: what recovery, contention and scale cost.
#include <algorithm>
#include <csignal>
#include <cstdio>
#include <numeric>
#include <thread>

#include "benchmarks/suite.h"
#include "tests/support/daemon.h"

namespace tensord::bench {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;
using test::Child;

double milliseconds_since(Clock::time_point start) {
  return std::chrono::duration<double, std::milli>(Clock::now() - start).count();
}

void print(const char* title, double value, const char* unit, double most = 0) {
  std::printf("| %s | %.1f %s | ", title, value, unit);
  most > 0 ? std::printf("%g: %s |\n", most, value <= most ? "met" : "MISSED") : std::printf("|\n");
  std::fflush(stdout);
}

Child holder(const Tensor& tensor, bool writes, const test::Signal& held) {
  return Child([&] {
    const Guard guard = writes ? tensor.write() : tensor.read();
    held.post();
    test::sleep_forever();
  });
}

// From the kill until a process that was already waiting has the lock.
void recovery(const Store& store) {
  const Tensor tensor = store.create(kUnnamed, {1});
  const test::Signal held;
  std::vector<double> times;
  for (int round = 0; round < 200; ++round) {
    const Child victim = holder(tensor, round % 2 == 0, held);
    held.await();
    Clock::time_point killed;
    std::jthread killer([&] {
      std::this_thread::sleep_for(10ms + round * 13us);
      killed = Clock::now();
      kill(victim.pid(), SIGKILL);
    });
    const Guard guard = tensor.write({.repair = true});
    const Clock::time_point locked = Clock::now();
    killer.join();
    times.push_back(std::chrono::duration<double, std::milli>(locked - killed).count());
  }
  std::sort(times.begin(), times.end());
  print("a waiter gets a killed holder's lock, median of 200", times[100], "ms", 10);
  print("the same, the worst", times.back(), "ms", 10);
}

// Each takes the lock again at once, and holds it for about 10 us.
void contention(const Store& store) {
  constexpr int kProcesses = 64;
  const Tensor tensor = store.create(kUnnamed, {1});
  const Tensor results = store.create(kUnnamed, {2, kProcesses}, DType::kFloat64);
  const std::span<double> worst = results[0].span<double>();
  const std::span<double> turns = results[1].span<double>();
  const Clock::time_point begin = Clock::now() + 500ms;
  std::vector<Child> children;
  children.reserve(kProcesses);
  for (int i = 0; i < kProcesses; ++i) {
    children.emplace_back([&] {
      std::this_thread::sleep_until(begin);
      for (Clock::time_point asked; (asked = Clock::now()) < begin + 5s; ++turns[i]) {
        const Guard guard = i < kProcesses / 2 ? tensor.write() : tensor.read();
        worst[i] = std::max(worst[i], milliseconds_since(asked));
        for (const auto until = Clock::now() + 10us; Clock::now() < until;) {
        }
      }
    });
  }
  for (Child& child : children) test::require(child.wait() == 0);
  const auto middle = worst.begin() + kProcesses / 2;
  print("32 writers and 32 readers on one lock for 5 s: a writer's worst wait",
        *std::max_element(worst.begin(), middle), "ms");
  print("the same, a reader's", *std::max_element(middle, worst.end()), "ms");
  print("the same, the unluckiest process's turns",
        *std::min_element(turns.begin(), turns.end()) / 5, "a second");
  print("the same, all their turns", std::reduce(turns.begin(), turns.end()) / 5, "a second");
}

void many_readers(const Store& store) {
  constexpr int kReaders = 500;
  store.create("shared", {1});
  const test::Signal held;
  std::vector<Child> readers;
  readers.reserve(kReaders);
  const Clock::time_point start = Clock::now();
  for (int i = 0; i < kReaders; ++i) {
    readers.emplace_back([&] {
      const Store own = connect(store.socket());
      const Guard guard = own.open("shared").read();
      held.post();
      test::sleep_forever();
    });
  }
  for (int i = 0; i < kReaders; ++i) held.await();
  print("500 clients start, connect, and all hold one read lock", milliseconds_since(start), "ms");
  readers.clear();
  const Clock::time_point killed = Clock::now();
  store.open("shared").zero_();
  print("a writer gets it once they are killed", milliseconds_since(killed), "ms");
}

void scale() {
  test::Daemon daemon;
  const Store store = daemon.connect();
  const auto resident_kib = [&] {
    return static_cast<double>(test::process_status(daemon.process().pid(), "VmRSS"));
  };
  const auto restart = [&] {
    daemon.kill();
    const Clock::time_point start = Clock::now();
    daemon.start();
    store.open("layers.0.weight");
    return milliseconds_since(start);
  };
  const auto create = [&](int first, int end, const Shape& shape) {
    for (int i = first; i < end; ++i)
      store.create("layers." + std::to_string(i) + ".weight", shape);
  };
  const double empty = resident_kib();
  create(0, 9000, {4, 4});
  create(9000, 10'000, {260, 260});
  print("a restart with 10,000 tensors, 1,000 of them in segments of their own", restart(), "ms",
        1000);
  create(10'000, 100'000, {4, 4});
  print("the daemon's memory for each of 100,000 tensors",
        (resident_kib() - empty) * 1024 / 100'000, "B", 1024);
  print("a restart with them", restart(), "ms");
  print("the memory for each after it", (resident_kib() - empty) * 1024 / 100'000, "B", 1024);
}

// Summed over the threads that are alive.
double wakeups(pid_t pid) {
  std::uint64_t count = 0;
  for (const auto& task :
       std::filesystem::directory_iterator("/proc/" + std::to_string(pid) + "/task"))
    count += test::process_status(std::stoi(task.path().filename()), "voluntary_ctxt_switches");
  return static_cast<double>(count);
}

double processor_milliseconds(pid_t pid) {
  return std::stod(test::read_file("/proc/" + std::to_string(pid) + "/schedstat")) / 1e6;
}

void idling() {
  constexpr int kSeconds = 10;
  const Store store = temporary();
  const Channel channel = store.channel("idle", {1}, DType::kInt8);
  const Child receiver([&] { channel.receive().release(); });
  const auto daemon = static_cast<pid_t>(store.status().pid);
  std::this_thread::sleep_for(1s);
  const double woken = wakeups(daemon);
  const double used = processor_milliseconds(receiver.pid());
  std::this_thread::sleep_for(std::chrono::seconds(kSeconds));
  print("an idle daemon's resident memory",
        static_cast<double>(test::process_status(daemon, "VmRSS")) / 1024, "MiB", 30);
  print("its wake-ups, for gRPC's timers and a look at its files",
        (wakeups(daemon) - woken) / kSeconds, "a second");
  print("an idle receiver's processor time",
        (processor_milliseconds(receiver.pid()) - used) / kSeconds, "ms a second");
}

}  // namespace

void report_figures() {
  std::printf("\n| Figure | Value | Target |\n|---|---|---|\n");
  for (const auto measure : {recovery, contention, many_readers}) measure(temporary());
  scale();
  idling();
}

}  // namespace tensord::bench
