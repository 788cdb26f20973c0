#pragma once

#include <tensord/tensord.h>

#include <optional>

#include "tests/support/process.h"

namespace tensord::test {

// A real daemon on a private socket. Destroying it removes everything that it made.
class Daemon {
 public:
  explicit Daemon(std::vector<std::string> arguments = {});
  Daemon(const Daemon&) = delete;
  Daemon& operator=(const Daemon&) = delete;
  ~Daemon();

  const std::string& socket() const { return socket_; }
  Store connect() const { return tensord::connect(socket_); }
  Child& process() { return process_.value(); }
  std::string log() const { return read_file(folder_ / "log"); }

  // `prepare` runs in the new process, before the program does.
  void launch(const std::function<void()>& prepare = [] {});
  void await() const;  // Until it serves.
  void start(const std::function<void()>& prepare = [] {}) {
    launch(prepare);
    await();
  }

  void kill() { process_.reset(); }
  int terminate();  // With SIGTERM. Returns the exit status.

  // In /dev/shm.
  const std::string& state_folder() const { return state_folder_; }
  std::vector<std::string> segment_files() const;

 private:
  TemporaryFolder folder_;
  std::string socket_ = folder_ / "tensord.sock";
  std::vector<std::string> arguments_;
  std::optional<Child> process_;
  std::string state_folder_;
};

// The path of one of the project's programs, which are beside this one.
std::string program(const std::string& name);

// The folder in /dev/shm that the daemon with this pid has open.
std::string state_folder_of(std::int64_t pid);

// A figure of /proc/PID/status, such as "VmRSS".
std::uint64_t process_status(pid_t pid, const std::string& field);

}  // namespace tensord::test
