// The chaos test: workers of every kind run against a model, while they and the daemon are killed,
// told to stop, frozen and resumed. The seed fixes every choice, though not the timing.
//
//   chaos [--seed N] [--kills N] [--seconds N] [--hang-seconds N] [--python PROGRAM]
//
// It ends at whichever limit comes first. With a Python that can import tensord, workers.py joins
// in.
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstddef>
#include <fstream>
#include <iostream>
#include <map>
#include <numeric>
#include <random>
#include <sstream>
#include <thread>

#include "shm/format.h"
#include "tests/chaos/workers.h"
#include "tests/support/daemon.h"

namespace tensord::chaos {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;
using test::Child;
using test::require;

// More than all the small tensors that have names need.
constexpr std::int64_t kMostBytesInSlabs = 512 << 10;

// The descriptor is inherited, for the Python workers.
int new_model_file() {
  const int file = memfd_create("model", 0);
  require(file >= 0 && ftruncate(file, sizeof(Model)) == 0, "cannot create the model");
  return file;
}

Model& map_model(int file) {
  void* const memory = mmap(nullptr, sizeof(Model), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  require(memory != MAP_FAILED, "cannot map the model");
  return *static_cast<Model*>(memory);
}

// The least memory that the file has under tensors, if it is a sparse slab.
std::int64_t bytes_in_slab(const std::string& path) {
  shm::Header header{};
  struct stat file {};
  if (!std::ifstream(path).read(reinterpret_cast<char*>(&header), sizeof header) ||
      header.is_sparse == 0 || stat(path.c_str(), &file) != 0)
    return 0;
  const std::int64_t tables = file.st_size - static_cast<std::int64_t>(header.data_bytes);
  return std::max<std::int64_t>(0, file.st_blocks * 512 - tables);
}

// It keeps no tensor or connection itself, since the workers would inherit them.
class Supervisor {
 public:
  Supervisor(std::uint64_t seed, std::chrono::seconds hang_time, std::string python)
      : random_(seed),
        hang_time_(hang_time),
        python_(std::move(python)),
        places_(python_.empty() ? kFirstPython : kRoles.size()) {
    prctl(PR_SET_CHILD_SUBREAPER, 1);  // For the children of killed workers.
    baseline_descriptors_ = descriptors();
    run_to_end([this](const Store& store) { set_up(store, model_); });
    for (std::size_t place = 0; place < places_; ++place) start(place);
  }

  // After a failure, the workers would otherwise complain of each other's deaths, and bury it.
  ~Supervisor() {
    for (const Life life : lives_) model_.doomed.at(life) = true;
  }

  std::uint64_t kills() const { return client_kills_ + daemon_kills_; }

  bool has_hit_every_role() const {
    return model_.repairs > 0 && model_.redeliveries > 0 && model_.undone_transfers > 0 &&
           model_.broadcasts > 0;
  }

  // A few faults, which may overlap, and then a calm in which everybody must get on.
  void round(bool spare_daemon) {
    for (int fault = 0; fault < 20; ++fault) {
      std::this_thread::sleep_for(pick(4000) * 1us);
      const std::size_t place = pick(places_);
      const std::size_t choice = pick(spare_daemon ? 88 : 100);
      if (choice < 70) {
        end_life(place);
      } else if (choice < 88) {
        ::kill(workers_[place]->pid(), choice < 79 ? SIGSTOP : SIGCONT);
      } else if (!daemon_is_up_) {
        start_daemon();
      } else if (choice < 93) {
        ::kill(daemon_.process().pid(), choice < 90 ? SIGSTOP : SIGCONT);
      } else {
        stop_daemon(choice < 99 ? SIGKILL : SIGTERM);
      }
      freezes_ += (choice >= 70 && choice < 79) ? 1 : 0;
    }
    calm();
  }

  void finish() {
    for (std::size_t place = 0; place < places_; ++place) kill_worker(place);
    for (std::optional<Child>& worker : workers_) worker.reset();
    await("a forked client hangs", [this] { return reap_orphans() == 0; });
    run_to_end([this](const Store& store) { check_outcome(store, model_); });
    check_slabs();
    run_to_end([](const Store& store) {
      for (const Entry& entry : store.list()) store.remove(entry.name);
    });
    await("memory is leaked", [this] { return daemon_.connect().status().used_bytes == 0; });
    await("files are leaked", [this] { return daemon_.segment_files().empty(); });
    await("descriptors are leaked", [this] { return descriptors() <= baseline_descriptors_; });
    require(has_hit_every_role(), "no kill hit a writer, a receiver or a transfer: run for longer");
    std::cout << client_kills_ << " kills of clients, " << daemon_kills_ << " of the daemon, "
              << gentle_stops_ << " gentle stops, " << freezes_ << " freezes of clients; "
              << std::accumulate(model_.steps.begin(), model_.steps.end(), std::uint64_t{0})
              << " steps, " << model_.repairs << " torn tensors repaired, " << model_.redeliveries
              << " messages redelivered, " << model_.broadcasts << " broadcast, " << model_.batches
              << " batches, " << model_.appends << " appends, " << model_.undone_transfers
              << " transfers undone. Nothing was broken or leaked.\n";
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
    model_.next_life[place] = lives_[place];
    workers_[place].emplace([&] {
      for (const int signal : {SIGINT, SIGTERM}) std::signal(signal, SIG_DFL);
      if (kRoles[place] == Role::kPython) run_python(place, seed);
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

  [[noreturn]] void run_python(std::size_t place, std::uint64_t seed) const {
    std::vector<std::string> command = {python_, TENSORD_CHAOS_WORKERS, daemon_.socket()};
    for (const auto& [name, value] :
         std::map<std::string, std::uint64_t>{{"file", model_file_},
                                              {"role", place - kFirstPython},
                                              {"place", place},
                                              {"places", kRoles.size()},
                                              {"seed", seed},
                                              {"counters", offsetof(Model, counters)},
                                              {"counter_bytes", sizeof(Model::Counter)},
                                              {"steps", offsetof(Model, steps)},
                                              {"next_life", offsetof(Model, next_life)},
                                              {"life", offsetof(Model, life)},
                                              {"doomed", offsetof(Model, doomed)},
                                              {"history", offsetof(Model, history)}})
      command.push_back(name + "=" + std::to_string(value));
    test::exec(command);
  }

  void end_life(std::size_t place) {
    const bool is_python = kRoles[place] == Role::kPython;
    if (is_python ? pick(40) == 0 : pick(3) != 0) {
      kill_worker(place);
      return start(place);
    }
    if (is_python && model_.life[place] != lives_[place]) return;
    const int signal = pick(2) == 0 ? SIGINT : SIGTERM;
    model_.doomed.at(lives_[place]) = true;
    if (is_python) model_.next_life[place] = lives_[place] = ++model_.lives;
    ::kill(workers_[place]->pid(), signal);
    workers_[place]->resume();
    ++gentle_stops_;
    if (is_python) return;
    // It may not have come as far as catching the signal.
    Child stopping = std::move(*workers_[place]);
    workers_[place].reset();
    await("a worker does not stop", [&] { return stopping.has_ended(); });
    const int status = stopping.wait();
    require(status == 0 || status == -signal, "a worker failed");
    start(place);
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
    for (std::size_t place = 0; place < places_; ++place) {
      workers_[place]->resume();
      before[place] = model_.steps[place];
    }
    for (std::size_t place = 0; place < places_; ++place)
      await("worker " + std::to_string(place) + " hangs",
            [&] { return model_.steps[place] > before[place]; });
    reap_orphans();
  }

  void await(const std::string& complaint, const std::function<bool()>& condition) {
    for (const auto limit = Clock::now() + hang_time_; !condition();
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

  // A slab goes whole with its last tensor, which would hide what has leaked inside it. So this
  // looks while the names are there, and while a client keeps one unnamed tensor of many.
  void check_slabs() {
    const test::Signal is_hoarded;
    const Child keeper([&] {
      const Tensor last = last_of_a_hoard(connect(), model_);
      is_hoarded.post();
      pause();
    });
    is_hoarded.await();
    await("small tensors are leaked", [this] {
      std::int64_t bytes = 0;
      for (const std::string& path : daemon_.segment_files()) bytes += bytes_in_slab(path);
      return bytes <= kMostBytesInSlabs;
    });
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
  std::chrono::seconds hang_time_;  // Only a hang takes this long.
  std::string python_;
  std::size_t places_;
  int model_file_ = new_model_file();
  Model& model_ = map_model(model_file_);
  test::Daemon daemon_{{"--memory-limit", "8GiB"}};
  bool daemon_is_up_ = true;
  std::ptrdiff_t baseline_descriptors_ = 0;
  std::array<std::optional<Child>, kRoles.size()> workers_;
  std::array<Life, kRoles.size()> lives_{};
  std::uint64_t client_kills_ = 0;
  std::uint64_t daemon_kills_ = 0;
  std::uint64_t gentle_stops_ = 0;
  std::uint64_t freezes_ = 0;
};

}  // namespace
}  // namespace tensord::chaos

int main(int argc, char** argv) {
  using namespace tensord::chaos;
  std::map<std::string, std::string> flags = {{"--seed", std::to_string(std::random_device()())},
                                              {"--kills", "10000"},
                                              {"--seconds", "3600"},
                                              {"--hang-seconds", "60"},
                                              {"--python", ""}};
  for (int i = 1; i < argc; i += 2) {
    if (i + 1 == argc || !flags.contains(argv[i])) {
      std::cerr << "usage: chaos [--seed N] [--kills N] [--seconds N] [--hang-seconds N] "
                   "[--python PROGRAM]\n";
      return 2;
    }
    flags[argv[i]] = argv[i + 1];
  }
  std::cout << "seed " << flags["--seed"] << std::endl;
  try {
    Supervisor supervisor(std::stoull(flags["--seed"]),
                          std::chrono::seconds(std::stoull(flags["--hang-seconds"])),
                          flags["--python"]);
    const std::uint64_t kills = std::stoull(flags["--kills"]);
    const auto end = Clock::now() + std::chrono::seconds(std::stoull(flags["--seconds"]));
    while (supervisor.kills() < kills && Clock::now() < end) supervisor.round(false);
    // A restart would hide what the daemon leaks. On a busy machine few kills hit a receiver.
    for (int round = 0; round < (supervisor.has_hit_every_role() ? 20 : 200); ++round)
      supervisor.round(true);
    supervisor.finish();
  } catch (const std::exception& error) {
    std::cerr << "chaos: " << error.what() << '\n';
    return 1;
  }
}
