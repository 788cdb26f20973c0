#include "tests/support/daemon.h"

#include <fcntl.h>
#include <unistd.h>

#include <csignal>
#include <thread>

namespace tensord::test {

namespace fs = std::filesystem;

Daemon::Daemon(std::vector<std::string> arguments) : arguments_(std::move(arguments)) {
  start();
  state_folder_ = state_folder_of(process().pid());
}

Daemon::~Daemon() {
  kill();
  std::error_code ignored;
  for (const std::string& file : segment_files()) fs::remove(file, ignored);
  fs::remove(state_folder_ + ".liveness", ignored);
  fs::remove_all(state_folder_, ignored);
}

void Daemon::launch(const std::function<void()>& prepare) {
  std::vector<std::string> command = {program("tensord"), "--socket", socket_};
  command.insert(command.end(), arguments_.begin(), arguments_.end());
  const std::string log_path = folder_ / "log";
  process_.reset();
  write_file(log_path, "");
  process_.emplace([&] {
    dup2(creat(log_path.c_str(), 0600), STDERR_FILENO);
    prepare();
    exec(command);
  });
}

void Daemon::await() const {
  for (int attempt = 0;; ++attempt) {
    try {
      tensord::connect(socket_, {.timeout = kNoWait});
      return;
    } catch (const Error&) {
      if (attempt == 30'000 || log().starts_with("tensord: "))
        throw std::runtime_error("the daemon did not start: " + log());
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  }
}

int Daemon::terminate() {
  ::kill(process().pid(), SIGTERM);
  return process().wait();
}

std::vector<std::string> Daemon::segment_files() const {
  std::vector<std::string> files;
  for (const auto& file : fs::directory_iterator("/dev/shm")) {
    if (file.path().string().starts_with(state_folder_ + "-")) files.push_back(file.path());
  }
  return files;
}

std::string program(const std::string& name) {
  return fs::read_symlink("/proc/self/exe").replace_filename(name);
}

std::string state_folder_of(std::int64_t pid) {
  for (const auto& fd : fs::directory_iterator("/proc/" + std::to_string(pid) + "/fd")) {
    std::error_code closed;
    const fs::path target = fs::read_symlink(fd, closed);
    if (target.filename() == "liveness") return target.parent_path();
  }
  throw std::runtime_error("the daemon has no liveness file");
}

std::uint64_t process_status(pid_t pid, const std::string& field) {
  const std::string status = read_file("/proc/" + std::to_string(pid) + "/status");
  return std::stoull(status.substr(status.find("\n" + field + ":") + field.size() + 2));
}

}  // namespace tensord::test
