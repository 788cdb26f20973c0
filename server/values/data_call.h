// What the calls on a tensor's values share: its mappings, its locks, and its version.
#pragma once

#include <tensord/interrupt.h>

#include "ops/ops.h"
#include "server/values/call.h"
#include "server/values/held_locks.h"

namespace tensord::server {

// While one exists, the thread's waits on shared memory end with the call.
class DataCall : Interrupter {
 public:
  explicit DataCall(const CallContext& call)
      : attachments(call.store, call.members, call.store.liveness()), call_(call) {}

  Attachments attachments;

  // Makes `attachments` find what the token has locked, if there is a token. Call it first.
  void use_names_of(const std::string& token);

  // Takes the locks, or uses those of the token, which must cover the first request. Call it once.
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
  std::shared_ptr<HeldLock> held_;
  HeldLock::Turn turn_;
  shm::LockSet locks_;
};

// Refuses bytes that are not elements of the dtype.
void check_values(DType dtype, std::span<const std::byte> bytes);

}  // namespace tensord::server
