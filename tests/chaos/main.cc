// The chaos test: workers of every kind run against a model, while they and the daemon are killed,
// stopped and resumed. The seed fixes every choice, though not the timing.
//
//   chaos [--seed N] [--kills N] [--seconds N]      It ends at whichever limit comes first.
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <csignal>
#include <iostream>
#include <numeric>
#include <random>
#include <sstream>
#include <thread>

#include "tests/chaos/workers.h"
#include "tests/support/daemon.h"

namespace tensord::chaos {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;
using test::Child;
using test::require;

constexpr auto kPatience = 60s;  // Only a hang takes this long.

Model& new_model() {
  void* const memory = mmap(nullptr, sizeof(Model), PROT_READ | PROT_WRITE,
                            MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  require(memory != MAP_FAILED, "cannot map the model");
  return *static_cast<Model*>(memory);
}

// It keeps no tensor or connection itself, since the workers would inherit them.
class Supervisor {
 public:
  explicit Supervisor(std::uint64_t seed) : random_(seed) {
    prctl(PR_SET_CHILD_SUBREAPER, 1);  // For the children of killed workers.
    baseline_descriptors_ = descriptors();
    run_to_end([this](const Store& store) { set_up(store, model_); });
    for (std::size_t place = 0; place < kRoles.size(); ++place) start(place);
  }

  // After a failure, the workers would otherwise complain of each other's deaths, and bury it.
  ~Supervisor() {
    for (const Life life : lives_) model_.doomed.at(life) = true;
  }

  std::uint64_t kills() const { return client_kills_ + daemon_kills_; }

  // A few faults, which may overlap, and then a calm in which everybody must get on.
  void round(bool spare_daemon) {
    for (int fault = 0; fault < 20; ++fault) {
      std::this_thread::sleep_for(pick(4000) * 1us);
      const std::size_t place = pick(kRoles.size());
      const std::size_t choice = pick(spare_daemon ? 88 : 100);
      if (choice < 70) {
        kill_worker(place);
        start(place);
      } else if (choice < 88) {
        ::kill(workers_[place]->pid(), choice < 79 ? SIGSTOP : SIGCONT);
      } else if (!daemon_is_up_) {
        start_daemon();
      } else if (choice < 93) {
        ::kill(daemon_.process().pid(), choice < 90 ? SIGSTOP : SIGCONT);
      } else {
        stop_daemon(choice < 99 ? SIGKILL : SIGTERM);
      }
      stops_ += (choice >= 70 && choice < 79) ? 1 : 0;
    }
    calm();
  }

  void finish() {
    for (std::size_t place = 0; place < kRoles.size(); ++place) kill_worker(place);
    for (std::optional<Child>& worker : workers_) worker.reset();
    await("a forked client hangs", [this] { return reap_orphans() == 0; });
    run_to_end([this](const Store& store) { check_outcome(store, model_); });
    run_to_end([](const Store& store) {
      for (const Entry& entry : store.list()) store.remove(entry.name);
    });
    await("memory is leaked", [this] { return daemon_.connect().status().used_bytes == 0; });
    await("files are leaked", [this] { return daemon_.segment_files().empty(); });
    await("descriptors are leaked", [this] { return descriptors() <= baseline_descriptors_; });
    require(model_.repairs > 0 && model_.redeliveries > 0,
            "no kill hit a writer or a receiver: run for longer");
    std::cout << client_kills_ << " kills of clients, " << daemon_kills_ << " of the daemon, "
              << stops_ << " stops of clients; "
              << std::accumulate(model_.steps.begin(), model_.steps.end(), std::uint64_t{0})
              << " steps, " << model_.repairs << " torn tensors repaired, " << model_.redeliveries
              << " messages redelivered. Nothing was broken or leaked.\n";
  }

 private:
  std::size_t pick(std::size_t count) { return random_() % count; }
  Store connect() const { return tensord::connect(daemon_.socket(), {.timeout = kForever}); }

  std::ptrdiff_t descriptors() {
    return std::distance(std::filesystem::directory_iterator(
                             "/proc/" + std::to_string(daemon_.process().pid()) + "/fd"),
                         {});
  }

  void start(std::size_t place) {
    const std::uint64_t seed = random_();
    lives_[place] = ++model_.lives;
    workers_[place].emplace([&] {
      std::optional<Store> store;
      while (!store) {
        try {
          store = connect();
        } catch (const Error&) {  // Connecting does not wait for a daemon.
          std::this_thread::sleep_for(1ms);
        }
      }
      work(*store, model_, place, lives_[place], seed);
    });
  }

  void kill_worker(std::size_t place) {
    model_.doomed.at(lives_[place]) = true;
    ::kill(workers_[place]->pid(), SIGKILL);
    require(workers_[place]->wait() == -SIGKILL, "a worker failed");
    ++client_kills_;
  }

  void stop_daemon(int signal) {
    ::kill(daemon_.process().pid(), signal);
    ::kill(daemon_.process().pid(), SIGCONT);
    await("the daemon does not stop", [this] { return daemon_.process().has_ended(); });
    // It may not have come as far as catching SIGTERM.
    const int status = daemon_.process().wait();
    require(status == 0 || status == -signal, ("the daemon failed: " + daemon_.log()).c_str());
    require(daemon_.log().find("error") == std::string::npos, daemon_.log().c_str());
    daemon_is_up_ = false;
    daemon_kills_ += signal == SIGKILL ? 1 : 0;
  }

  // Without waiting, so that it can also be killed as it starts.
  void start_daemon() {
    daemon_.launch();
    daemon_is_up_ = true;
  }

  void calm() {
    if (!daemon_is_up_) start_daemon();
    ::kill(daemon_.process().pid(), SIGCONT);
    std::array<std::uint64_t, kRoles.size()> before{};
    for (std::size_t place = 0; place < kRoles.size(); ++place) {
      workers_[place]->resume();
      before[place] = model_.steps[place];
    }
    for (std::size_t place = 0; place < kRoles.size(); ++place)
      await("worker " + std::to_string(place) + " hangs",
            [&] { return model_.steps[place] > before[place]; });
    reap_orphans();
  }

  void await(const std::string& complaint, const std::function<bool()>& condition) {
    for (const auto limit = Clock::now() + kPatience; !condition();
         std::this_thread::sleep_for(200us)) {
      for (const std::optional<Child>& worker : workers_)
        require(!worker || !worker->has_ended(), "a worker failed");
      require(Clock::now() < limit, (complaint + "\n" + daemon_.log()).c_str());
    }
  }

  void run_to_end(const std::function<void(const Store&)>& body) {
    Child child([&] { body(connect()); });
    await("a check hangs", [&] { return child.has_ended(); });
    require(child.wait() == 0, "a check failed");
  }

  // Returns how many still run.
  int reap_orphans() {
    int running = 0;
    std::istringstream children(test::read_file("/proc/thread-self/children"));
    for (pid_t pid = 0; children >> pid;) {
      const auto is_it = [pid](const std::optional<Child>& worker) {
        return worker && worker->pid() == pid;
      };
      if (pid == daemon_.process().pid() || std::any_of(workers_.begin(), workers_.end(), is_it))
        continue;
      int status = 0;
      running += waitpid(pid, &status, WNOHANG) == 0 ? 1 : 0;
      require(status == 0, "a forked client failed");
    }
    return running;
  }

  std::mt19937_64 random_;
  Model& model_ = new_model();
  test::Daemon daemon_{{"--memory-limit", "8GiB"}};
  bool daemon_is_up_ = true;
  std::ptrdiff_t baseline_descriptors_ = 0;
  std::array<std::optional<Child>, kRoles.size()> workers_;
  std::array<Life, kRoles.size()> lives_{};
  std::uint64_t client_kills_ = 0;
  std::uint64_t daemon_kills_ = 0;
  std::uint64_t stops_ = 0;
};

}  // namespace
}  // namespace tensord::chaos

int main(int argc, char** argv) {
  using namespace tensord::chaos;
  std::uint64_t seed = std::random_device()();
  std::uint64_t kills = 10'000;
  std::uint64_t seconds = 3600;
  for (int i = 1; i < argc; i += 2) {
    const std::string flag = argv[i];
    if (i + 1 == argc || (flag != "--seed" && flag != "--kills" && flag != "--seconds")) {
      std::cerr << "usage: chaos [--seed N] [--kills N] [--seconds N]\n";
      return 2;
    }
    (flag == "--seed" ? seed : flag == "--kills" ? kills : seconds) = std::stoull(argv[i + 1]);
  }
  std::cout << "seed " << seed << std::endl;
  try {
    Supervisor supervisor(seed);
    const auto end = Clock::now() + std::chrono::seconds(seconds);
    while (supervisor.kills() < kills && Clock::now() < end) supervisor.round(false);
    // A restart would hide what the daemon leaks.
    for (int round = 0; round < 20; ++round) supervisor.round(true);
    supervisor.finish();
  } catch (const std::exception& error) {
    std::cerr << "chaos: " << error.what() << '\n';
    return 1;
  }
}
