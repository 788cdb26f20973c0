#pragma once

#include "server/catalog/recovery.h"
#include "server/memory/restorer.h"
#include "server/names/pins.h"
#include "server/names/registry.h"
#include "shm/liveness.h"

namespace tensord::server {

// Everything that the daemon serves, as the last daemon of this instance left it.
class ServerState {
 public:
  ServerState(const Instance& instance, std::uint64_t limit_bytes, const GpuOptions& gpu_options,
              const Limits& limits, const DataFolderOptions& data = {});

  std::uint64_t id() const noexcept { return catalog_.store_id(); }
  SegmentTable& segments() noexcept { return segments_; }
  const SegmentFiles& files() const noexcept { return files_; }
  const GpuMemory& gpus() const noexcept { return gpus_; }
  Handover& handover() noexcept { return handover_; }
  Allocator& allocator() noexcept { return allocator_; }
  Pins& pins() noexcept { return pins_; }
  Disk& disk() noexcept { return disk_; }
  Registry& registry() noexcept { return registry_; }
  Restorer& restorer() noexcept { return restorer_; }

  Usage usage();

  // As survey_holders().
  std::vector<Holder> holders(bool with_named, std::size_t most);

  // For a client that is going to attach: the memory is kept for it meanwhile.
  Allocation allocate_for_client(std::optional<EntryKind> kind, const MemorySpace& space,
                                 std::span<const std::uint64_t> sizes, const Filling& filling,
                                 shm::SegmentId slab, bool tracks_holds = false);
  BindingPtr create_unnamed(const Blueprint& blueprint);

  // For shm_open(), unless it is a channel or a table, is on a GPU, or its file is yet to be put
  // back. The memory is then never reused or punched.
  std::optional<std::string> reveal_shm_name(const Binding& binding);

  // It holds no lock, so all clients can share its description.
  int liveness_fd() const noexcept { return liveness_file_.get(); }

  // The daemon's own session, for the locks of single calls.
  const std::shared_ptr<shm::Liveness>& liveness() const noexcept { return liveness_; }

  std::shared_ptr<shm::Liveness> new_session(shm::Principal principal) const;

 private:
  ServerState(const Instance& instance, Recovery recovery, std::uint64_t limit_bytes,
              const GpuOptions& gpu_options, const Limits& limits, const DataFolderOptions& data);

  std::string explain(bool is_of_tmpfs);  // As Reclaimer::Explain.

  const std::string state_folder_;
  Catalog catalog_;
  SegmentFiles files_;
  Fd liveness_file_;
  std::shared_ptr<shm::Liveness> liveness_;
  GpuMemory gpus_;
  Budget budget_;
  SegmentTable segments_;
  Handover handover_;
  Reclaimer reclaimer_;
  Allocator allocator_;
  Disk disk_;
  Registry registry_;
  Pins pins_;
  Restorer restorer_;
  std::jthread janitor_;  // Last, so that it stops before the names let go of their segments.
};

}  // namespace tensord::server
