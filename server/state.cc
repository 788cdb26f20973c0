#include "server/state.h"

#include <fcntl.h>
#include <unistd.h>

#include "core/fail.h"

namespace tensord::server {
namespace {

// With a second liveness file, new clients would take the living holders of locks for dead.
Fd open_liveness(const Instance& instance, const SegmentFiles& files) {
  const std::string path = instance.liveness_path();
  if (access(path.c_str(), F_OK) != 0) {
    for (const shm::SegmentId id : files.list()) {
      if (!files.is_in_use(id)) continue;
      fail(ErrorCode::kUnavailable, path,
           " was removed while clients are attached; stop them, then start again");
    }
  }
  Fd fd = open_file(path, O_RDWR | O_CREAT);
  admit(path, instance.group());
  return fd;
}

}  // namespace

ServerState::ServerState(const Instance& instance, std::uint64_t limit_bytes,
                         const GpuOptions& gpu_options, const Limits& limits)
    : ServerState(instance, recover(instance), limit_bytes, gpu_options, limits) {}

ServerState::ServerState(const Instance& instance, Recovery recovery, std::uint64_t limit_bytes,
                         const GpuOptions& gpu_options, const Limits& limits)
    : catalog_(recovery.catalog_path, recovery.snapshot),
      files_(instance, catalog_.store_id()),
      liveness_file_(open_liveness(instance, files_)),
      liveness_(new_session({static_cast<std::uint32_t>(getpid()), geteuid(), "tensord", ""})),
      gpus_(gpu_options),
      segments_(recovery.snapshot.segments, files_),
      handover_(segments_, files_, gpus_),
      budget_(limit_bytes),
      reclaimer_(catalog_, recovery.snapshot, segments_, handover_, files_, gpus_, budget_,
                 [this](const cuda::Gpu* gpu, std::uint64_t bytes) {
                   return pins_.give_up_orphans(gpu, bytes);
                 }),
      allocator_(catalog_, segments_, reclaimer_, budget_, files_, gpus_),
      registry_(catalog_, recovery.snapshot, segments_, allocator_, files_, gpus_, limits),
      pins_(catalog_, recovery.snapshot.pins, segments_, *liveness_),
      janitor_(reclaimer_.start_janitor()) {}

Usage ServerState::usage() {
  pins_.expire();
  return reclaimer_.usage();
}

Allocation ServerState::allocate_for_client(std::optional<EntryKind> kind, const MemorySpace& space,
                                            std::span<const std::uint64_t> sizes,
                                            const Filling& filling, shm::SegmentId slab) {
  Allocation allocation = allocator_.allocate(kind, space, sizes, filling, slab);
  // A client that named the slab maps it already, and would never come for a descriptor.
  if (allocation.lease.record().header.id != slab) segments_.await_client(allocation.lease);
  return allocation;
}

BindingPtr ServerState::create_unnamed(const Blueprint& blueprint) {
  auto binding = std::make_shared<Binding>(stage(allocator_, blueprint));
  segments_.await_client(binding->lease);
  return binding;
}

std::optional<std::string> ServerState::reveal_shm_name(const Binding& binding) {
  if (binding.lease.record().gpu || binding.record.kind == EntryKind::kChannel) return std::nullopt;
  segments_.bar_from_pool(binding.lease);
  return "/" + files_.name_of(binding.record.segment);
}

std::shared_ptr<shm::Liveness> ServerState::new_session(shm::Principal principal) const {
  Fd copy(fcntl(liveness_fd(), F_DUPFD_CLOEXEC, 0));
  if (!copy) fail_os("cannot begin a session");
  return std::make_shared<shm::Liveness>(std::move(copy), std::move(principal));
}

}  // namespace tensord::server
