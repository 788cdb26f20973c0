// Tensors mapped into the daemon, for clients that have no library to do that.
#pragma once

#include <map>
#include <memory>
#include <vector>

#include "core/names.h"
#include "ops/view.h"
#include "server/state.h"
#include "server/values/member_index.h"
#include "shm/lock/lock_set.h"

namespace tensord::server {

// Valid for as long as the Attachments that it came from.
struct Target {
  std::shared_ptr<const shm::Lockable> lock;
  Storage storage;
  Layout layout;
  std::byte* data = nullptr;  // The start of the storage.
  const cuda::Gpu* gpu = nullptr;
  std::uint64_t revision = 0;  // Of its name.

  ops::View view() const { return ops::view_of(data, layout, gpu); }
  shm::StorageLock storage_lock() const noexcept { return {*lock->segment, lock->index}; }
};

using Bindings = std::map<std::string, BindingPtr, std::less<>>;

// Maps each segment once, so that overlap shows in the addresses, and keeps it alive. It also looks
// each name up once, so that a bundle's members are of one version. Not thread-safe.
class Attachments {
 public:
  // Locks on the targets are held in the session of `liveness`.
  Attachments(ServerState& store, MemberIndex& members, std::shared_ptr<shm::Liveness> liveness);
  Attachments(const Attachments&) = delete;
  Attachments& operator=(const Attachments&) = delete;
  ~Attachments();

  Target attach(const SegmentTable::Lease& lease, const Member& member, std::string name = {});

  // A channel's or a table's data area, and its first lock.
  Target whole(const Binding& binding, std::string name);

  // A tensor, or a bundle's member as NAME:KEY.
  Target tensor(const std::string& address);

  // The same, or every member of a bundle.
  std::vector<Target> tensors(const std::string& address);
  std::vector<Target> tensors(const Binding& binding, const Address& address);

  // What the names have stood for so far. Setting them decides what later look-ups find.
  const Bindings& bindings() const noexcept { return bindings_; }
  void set_bindings(Bindings bindings) noexcept { bindings_ = std::move(bindings); }

  // Each storage of a tensor or a bundle once, in the order of their locks.
  void for_each_storage(const Binding& binding, std::string_view name,
                        const std::function<void(const Target&)>& visit);

  // Uninitialised host memory in the store, aligned for any dtype.
  std::span<std::byte> buffer(std::uint64_t bytes);

  // Throws NotFound or Conflict if the target's name has been deleted or rebound.
  void check_current(const Target& target) const;

  // Waits until the target is above that version, or torn. False if the wait is given up first.
  // Throws as the two checks do.
  bool await_version(const Target& target, std::uint64_t newer_than,
                     const Deadline& deadline) const;

  // Throws Unavailable if a segment was truncated under us. What was read or written is then void.
  void check_intact() const;

 private:
  class Mapped;

  std::shared_ptr<const Mapped> map(const SegmentRecord& record, std::span<std::byte> on_gpu) const;
  std::vector<Target> find(const std::string& address, bool may_be_bundle);

  ServerState& store_;
  MemberIndex& members_;
  std::shared_ptr<shm::Liveness> liveness_;
  Bindings bindings_;
  std::vector<SegmentTable::Lease> leases_;
  std::map<shm::SegmentId, std::shared_ptr<const Mapped>> segments_;
};

}  // namespace tensord::server
