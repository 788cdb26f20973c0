// Sessions: how a process proves that it lives, and learns that another has died, with no daemon
// and no shared pid namespace.
#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <string>

#include "os/file.h"
#include "os/fork.h"
#include "os/mapping.h"
#include "shm/format.h"

namespace tensord::shm {

// A lock on one byte of the liveness file that ends with this object or this process, and that a
// forked child neither inherits nor prolongs.
class Anchor {
 public:
  // Nothing if the byte is taken. Call it with fork_mutex() held: a child forked halfway would
  // keep the lock after our death.
  static std::unique_ptr<Anchor> try_lock(int liveness_fd, std::uint64_t byte);

  Anchor(const Anchor&) = delete;
  Anchor& operator=(const Anchor&) = delete;
  ~Anchor();

 private:
  explicit Anchor(Mapping mapping) : mapping_(std::move(mapping)) {}

  Mapping mapping_;  // The only reference to the description that holds the byte.
  std::uint32_t generation_ = fork_generation();
};

// Someone else, for whom this process holds locks. Messages name them in its place.
struct Principal {
  std::uint32_t pid = 0;  // 0 if it is unknown.
  std::uint32_t uid = 0;
  std::string program;
  std::string host;  // Empty for this one.
};

// One process's view of a store's liveness file. A session is alive while the byte at its id is
// locked. Thread-safe, and usable after fork(). It must outlive every lock taken in its name.
class Liveness {
 public:
  // `file` must hold no lock of its own: it is the descriptor that probes.
  explicit Liveness(Fd file) noexcept : file_(std::move(file)) {}
  Liveness(Fd file, Principal principal) noexcept
      : file_(std::move(file)), principal_(std::move(principal)) {}
  Liveness(const Liveness&) = delete;
  Liveness& operator=(const Liveness&) = delete;
  ~Liveness() = default;

  // This process's session, which begins on first use, and again in a forked child.
  SessionId self() {
    if (generation_.load(std::memory_order_acquire) != fork_generation()) begin_session();
    return self_;
  }

  // False is proof of death, and final. A stopped process is alive.
  bool is_alive(SessionId session) const noexcept;

  // A mutex among all the store's processes and threads, for each key. Nothing if it is taken.
  std::unique_ptr<Anchor> try_claim(std::uint64_t key) const;

  // For people: "pid 4711 (trainer)". The pid is the one that the process itself sees.
  std::string describe(SessionId session) const;
  std::uint32_t pid_of(SessionId session) const;  // 0 if it is unknown.

  std::size_t count_sessions() const;

  // The store's count of locks and slots that were taken back from the dead. Best effort.
  void count_recovery() const noexcept;
  std::uint64_t recoveries() const;

 private:
  void begin_session();

  Fd file_;
  std::optional<Principal> principal_;
  std::atomic<std::uint32_t> generation_{0};  // The fork generation of the two below.
  SessionId self_ = 0;
  std::unique_ptr<Anchor> anchor_;
};

}  // namespace tensord::shm
