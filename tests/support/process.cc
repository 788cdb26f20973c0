#include "tests/support/process.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <fstream>
#include <iostream>
#include <sstream>
#include <utility>

namespace tensord::test {

Child::Child(const std::function<void()>& body) {
  const pid_t parent = getpid();
  pid_ = fork();
  require(pid_ >= 0, "fork failed");
  if (pid_ > 0) return;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != parent && getpid() != 1) _exit(1);
  try {
    body();
  } catch (const std::exception& error) {
    std::cerr << "in a child process: " << error.what() << '\n';
    _exit(1);
  }
  _exit(0);
}

Child::Child(Child&& other) noexcept : pid_(std::exchange(other.pid_, 0)) {}

Child::~Child() { kill(); }

int Child::wait() {
  int status = 0;
  while (waitpid(pid_, &status, 0) < 0 && errno == EINTR) {
  }
  pid_ = 0;
  return WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status);
}

bool Child::has_ended() const {
  siginfo_t info{};
  return waitid(P_PID, static_cast<id_t>(pid_), &info, WEXITED | WNOHANG | WNOWAIT) != 0 ||
         info.si_pid != 0;
}

void Child::kill() {
  if (pid_ == 0) return;
  ::kill(pid_, SIGKILL);
  wait();
}

void Child::stop() {
  ::kill(pid_, SIGSTOP);
  waitpid(pid_, nullptr, WUNTRACED);
}

void Child::resume() const { ::kill(pid_, SIGCONT); }

bool Child::is_asleep() const {
  const std::string status = read_file("/proc/" + std::to_string(pid_) + "/stat");
  return status.at(status.rfind(')') + 2) == 'S';
}

void require(bool condition, const char* what) {
  if (!condition) throw std::runtime_error(what);
}

void sleep_forever() {
  while (true) pause();
}

void exec(const std::vector<std::string>& command) {
  std::vector<char*> argv;
  argv.reserve(command.size() + 1);
  for (const std::string& word : command) argv.push_back(const_cast<char*>(word.c_str()));
  argv.push_back(nullptr);
  execvp(argv[0], argv.data());
  throw std::runtime_error("cannot run " + command[0]);
}

Signal::Signal() : fd_(eventfd(0, EFD_SEMAPHORE | EFD_CLOEXEC)) {}

Signal::~Signal() { close(fd_); }

void Signal::post() const { eventfd_write(fd_, 1); }

void Signal::await() const {
  pollfd watched{fd_, POLLIN, 0};
  eventfd_t count = 0;
  require(poll(&watched, 1, 120'000) == 1 && eventfd_read(fd_, &count) == 0, "no signal came");
}

Output run(const std::vector<std::string>& command) {
  const TemporaryFolder folder;
  const int status = Child([&] {
                       dup2(creat((folder / "out").c_str(), 0600), STDOUT_FILENO);
                       dup2(creat((folder / "err").c_str(), 0600), STDERR_FILENO);
                       exec(command);
                     }).wait();
  return {status, read_file(folder / "out"), read_file(folder / "err")};
}

TemporaryFolder::TemporaryFolder() {
  std::string pattern = "/tmp/tensord-test-XXXXXX";  // Not $TMPDIR: socket paths must be short.
  require(mkdtemp(pattern.data()) != nullptr, "cannot create a folder");
  path_ = pattern;
}

TemporaryFolder::~TemporaryFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

std::string read_file(const std::string& path) {
  std::ostringstream bytes;
  bytes << std::ifstream(path, std::ios::binary).rdbuf();
  return bytes.str();
}

void write_file(const std::string& path, const std::string& bytes) {
  std::ofstream(path, std::ios::binary) << bytes;
}

}  // namespace tensord::test
