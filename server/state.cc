#include "server/state.h"

#include <fcntl.h>
#include <unistd.h>

#include <filesystem>

#include "core/fail.h"
#include "server/memory/reuse_marks.h"
#include "server/names/holders.h"

namespace tensord::server {
namespace {

// With a second liveness file, new clients would take the living holders of locks for dead.
Fd open_liveness(const Instance& instance, const SegmentFiles& files) {
  const std::string path = instance.liveness_path();
  if (access(path.c_str(), F_OK) != 0) {
    for (const shm::SegmentId id : files.list()) {
      if (!files.is_in_use(id)) continue;
      const Fd file = files.open_existing(id);
      const shm::Header header = shm::read_header(file.get(), id);
      if (void_idle_mappings(file.get(), header) || free_if_idle(file.get(), header)) continue;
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
                         const GpuOptions& gpu_options, const Limits& limits,
                         const DataFolderOptions& data)
    : ServerState(instance, recover(instance), limit_bytes, gpu_options, limits, data) {}

ServerState::ServerState(const Instance& instance, Recovery recovery, std::uint64_t limit_bytes,
                         const GpuOptions& gpu_options, const Limits& limits,
                         const DataFolderOptions& data)
    : state_folder_(std::filesystem::path(recovery.catalog_path).parent_path()),
      catalog_(recovery.catalog_path, recovery.snapshot),
      files_(instance, catalog_.store_id()),
      liveness_file_(open_liveness(instance, files_)),
      liveness_(new_session({static_cast<std::uint32_t>(getpid()), geteuid(), "tensord", ""})),
      gpus_(gpu_options),
      budget_(limit_bytes),
      segments_(recovery.snapshot.segments, files_, budget_),
      handover_(segments_, files_, gpus_),
      reclaimer_(
          catalog_, recovery.snapshot, segments_, handover_, files_, gpus_, budget_,
          [this](const cuda::Gpu* gpu, std::uint64_t bytes) {
            return registry_.make_room(gpu, bytes) || pins_.give_up_orphans(gpu, bytes);
          },
          [this](bool is_of_tmpfs) { return explain(is_of_tmpfs); }),
      allocator_(catalog_, segments_, reclaimer_, budget_, files_, gpus_),
      disk_(data, files_, id()),
      registry_(catalog_, recovery.snapshot, segments_, allocator_, files_, gpus_, disk_, limits),
      pins_(catalog_, recovery.snapshot.pins, segments_, reclaimer_, *liveness_),
      restorer_(segments_, files_, budget_, reclaimer_),
      janitor_(reclaimer_.start_janitor()) {}

Usage ServerState::usage() {
  pins_.expire();
  Usage usage = reclaimer_.usage();
  usage.earlier_bytes = registry_.earlier_bytes();
  measure_machine(state_folder_, usage);
  return usage;
}

std::vector<Holder> ServerState::holders(bool with_named, std::size_t most) {
  const auto written = disk_.kept_by_writer();
  return survey_holders(segments_, pins_, written ? written->first : "", with_named, most);
}

std::string ServerState::explain(bool is_of_tmpfs) {
  const Usage now = usage();
  const std::map<std::string, std::uint64_t> sizes = registry_.evictable();
  Evictable evictable;
  for (const auto& [name, bytes] : sizes) evictable.bytes += bytes;
  if (!sizes.empty()) evictable.holders = holders(true, SIZE_MAX);
  std::erase_if(evictable.holders, [&](const Holder& holder) {
    return holder.state != Held::kNamed || !sizes.contains(holder.name);
  });
  return explain_shortage(now, holders(false, 4), evictable, is_of_tmpfs);
}

Allocation ServerState::allocate_for_client(std::optional<EntryKind> kind, const MemorySpace& space,
                                            std::span<const std::uint64_t> sizes,
                                            const Filling& filling, shm::SegmentId slab,
                                            bool tracks_holds) {
  // Refuse now, and not once the client has filled it, what Commit is sure to have no room for.
  DescriptionCharge least;
  if (kind == EntryKind::kBundle && sizes.size() <= kMaxMembers)
    charge_description(reclaimer_, least, *kind, least_description_cost(sizes.size()));
  Allocation allocation = allocator_.allocate(kind, space, sizes, filling, slab, tracks_holds);
  const SegmentRecord& segment = allocation.lease.record();
  if (!kind && may_be_reused(segment)) allow_reuse(files_.open_existing(segment.header.id).get());
  segments_.await_client(allocation.lease, segment.header.id == slab);
  return allocation;
}

BindingPtr ServerState::create_unnamed(const Blueprint& blueprint) {
  auto binding = std::make_shared<Binding>(stage(allocator_, blueprint));
  segments_.await_client(binding->lease);
  return binding;
}

std::optional<std::string> ServerState::reveal_shm_name(const Binding& binding) {
  const SegmentRecord& segment = binding.lease.record();
  if (segment.gpu || segment.header.undo_bytes != 0 || binding.record.kind == EntryKind::kChannel ||
      segment.is_table())
    return std::nullopt;
  segments_.expose(binding.lease);
  segments_.note_revealed(binding.lease);
  // Anyone could make a file under the name of one that was removed.
  if (!files_.is_in_place(binding.record.segment)) return std::nullopt;
  return "/" + files_.name_of(binding.record.segment);
}

std::shared_ptr<shm::Liveness> ServerState::new_session(shm::Principal principal) const {
  Fd copy(fcntl(liveness_fd(), F_DUPFD_CLOEXEC, 0));
  if (!copy) fail_os("cannot begin a session");
  return std::make_shared<shm::Liveness>(std::move(copy), std::move(principal));
}

}  // namespace tensord::server
