// What the calls on a tensor's values share: its mappings, its locks, and its version.
#pragma once

#include <tensord/interrupt.h>

#include "ops/ops.h"
#include "server/values/call.h"
#include "server/values/held_locks.h"

namespace tensord::server {

// While one exists, the thread's waits on shared memory end with the call.
class DataCall : Interrupter {
  // It is destroyed last, since other calls may be waiting until the memory has gone.
  struct Keeping {
    ~Keeping() { running.keep_nothing(); }
    RunningCall& running;
  };
  const Keeping keeping_;

 public:
  explicit DataCall(const CallContext& call) : DataCall(call, call.store.liveness()) {}
  DataCall(const CallContext& call, std::shared_ptr<shm::Liveness> session)
      : keeping_{call.running},
        attachments(call.store, call.members, std::move(session)),
        call_(call) {}

  Attachments attachments;

  // Makes `attachments` find what the token has locked, if there is a token. Call it first.
  void use_names_of(const std::string& token);

  // Uninitialised host memory, aligned for any dtype: the daemon's own for up to 4 MiB if it has
  // that to spare, and otherwise the store's. A call has one at most.
  std::span<std::byte> buffer(std::uint64_t bytes);

  // The same for memory that the call cannot do without, so it may wait for stalled calls to be cut
  // off. Up to 4 MiB need no room in the store.
  std::span<std::byte> await_buffer(std::uint64_t bytes);

  // Takes the locks, or uses those of the token, which must cover the first request. Call it once.
  // The requests' targets are not needed afterwards.
  void lock(std::vector<shm::LockRequest> requests, const std::string& token);
  void unlock() noexcept;

  // The rest need the locks.

  // Whether someone waits for them.
  bool is_in_the_way() const;

  std::uint64_t version(const Target& target) const;

  // Runs `body` on the target if that is at the version, and returns the new one.
  std::uint64_t change(const Target& target, std::optional<std::uint64_t> if_version,
                       const std::function<void(const ops::Destination&)>& body);

 private:
  bool should_stop() noexcept override;

  const CallContext& call_;
  std::vector<std::byte> own_buffer_;
  std::shared_ptr<HeldLock> held_;
  HeldLock::Turn turn_;
  shm::LockSet locks_;
};

// Refuses bytes that are not elements of the dtype.
void check_values(DType dtype, std::span<const std::byte> bytes);

// The same, unless they are exactly the layout's elements.
void check_data(const Layout& layout, std::span<const std::byte> bytes);

}  // namespace tensord::server
