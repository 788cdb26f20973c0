// Real processes for tests and benchmarks. None outlives its owner.
#pragma once

#include <sys/types.h>

#include <array>
#include <filesystem>
#include <functional>
#include <string>
#include <vector>

namespace tensord::test {

// Runs a function in a forked child, which exits with 0 unless that throws. It is killed when this
// object is destroyed, or this process dies.
class Child {
 public:
  explicit Child(const std::function<void()>& body);
  Child(Child&& other) noexcept;
  Child& operator=(Child&&) = delete;
  ~Child();

  pid_t pid() const { return pid_; }

  // The exit status, or minus the signal.
  int wait();
  bool has_ended() const;  // Whether wait() would return at once.
  void kill();
  void stop();  // Returns once it has stopped.
  void resume() const;

  // Whether it is blocked in the kernel.
  bool is_asleep() const;

 private:
  pid_t pid_;
};

// For a child: fails it unless the condition holds.
void require(bool condition, const char* what = "a condition in a child process failed");

[[noreturn]] void sleep_forever();
[[noreturn]] void exec(const std::vector<std::string>& command);

// A counting semaphore that works across fork().
class Signal {
 public:
  Signal();
  Signal(const Signal&) = delete;
  Signal& operator=(const Signal&) = delete;
  ~Signal();

  void post() const;
  void await() const;

 private:
  int fd_;
};

struct Output {
  int status = 0;
  std::string out;
  std::string err;
};

Output run(const std::vector<std::string>& command);

// A new folder, removed with all its contents.
class TemporaryFolder {
 public:
  TemporaryFolder();
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder();

  const std::filesystem::path& path() const { return path_; }
  std::string operator/(const std::string& name) const { return path_ / name; }

 private:
  std::filesystem::path path_;
};

std::string read_file(const std::string& path);
void write_file(const std::string& path, const std::string& bytes);

}  // namespace tensord::test
