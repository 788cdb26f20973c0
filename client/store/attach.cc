#include "client/store/attach.h"

#include <unistd.h>

#include <map>

#include "client/tensor/gpu_data.h"
#include "core/fail.h"
#include "os/file_lock.h"
#include "proto/convert.h"
#include "shm/holds.h"

namespace tensord::client {
namespace {

// Shares objects among those who use them at the same time. Thread-safe and fork-safe, and never
// destroyed, so that it works while the process exits.
template <typename Key, typename Value>
class WeakCache {
 public:
  std::shared_ptr<Value> find(const Key& key) {
    const std::lock_guard lock(fork_mutex());
    if (entries_ == nullptr) return nullptr;
    const auto found = entries_->find(key);
    return found != entries_->end() ? found->second.lock() : nullptr;
  }

  void forget(const Key& key) {
    const std::lock_guard lock(fork_mutex());
    if (entries_ != nullptr) entries_->erase(key);
  }

  // Returns `value`, or the one that another thread has added meanwhile.
  std::shared_ptr<Value> add(const Key& key, const std::shared_ptr<Value>& value) {
    const std::lock_guard lock(fork_mutex());
    if (entries_ == nullptr) entries_ = new std::map<Key, std::weak_ptr<Value>>;
    if (entries_->size() >= sweep_size_) {
      std::erase_if(*entries_, [](const auto& entry) { return entry.second.expired(); });
      sweep_size_ = 2 * entries_->size() + 16;
    }
    std::weak_ptr<Value>& entry = (*entries_)[key];
    if (std::shared_ptr<Value> earlier = entry.lock()) return earlier;
    entry = value;
    return value;
  }

 private:
  std::map<Key, std::weak_ptr<Value>>* entries_ = nullptr;
  std::size_t sweep_size_ = 0;
};

constinit WeakCache<std::pair<shm::SegmentId, MapMode>, const shm::Segment> segments;
// By store and inode. A store gets a new file when its daemon restarts after the old was removed.
constinit WeakCache<std::pair<std::uint64_t, ino_t>, shm::Liveness> liveness_files;
constinit WeakCache<std::pair<shm::SegmentId, cuda::Use>, const GpuData> gpu_data;

std::shared_ptr<const GpuData> import(const cuda::Gpu& gpu, const v1::Segment& segment,
                                      MapMode access, int segment_fd, Fd descriptor) {
  const GpuBuffer buffer = proto::decode(segment.gpu());
  // A classic handle has one address in a process, which is writable.
  const cuda::Use use = access == MapMode::kReadOnly && buffer.sharing == CudaSharing::kVmm
                            ? cuda::Use::kRead
                            : cuda::Use::kWrite;
  if (auto imported = gpu_data.find({segment.id(), use})) return imported;
  return gpu_data.add({segment.id(), use},
                      std::make_shared<const GpuData>(
                          gpu, gpu.import(buffer, std::move(descriptor), use), segment_fd));
}

// Puts our pid on the segment's description.
void sign(const Descriptors& fds) {
  if (!fds[0] || !fds[1]) fail(ErrorCode::kUnavailable, "the daemon sent no descriptor");
  try_lock_byte(fds[0].get(), shm::numbered_byte(shm::kOwnPidBytes, getpid()), Sharing::kShared);
}

std::shared_ptr<const shm::Segment> map_segment(const shm::SegmentKey& key, Descriptors fds,
                                                MapMode access,
                                                std::shared_ptr<const GpuData> external) {
  const ino_t inode = stat_file(fds[1].get()).st_ino;
  std::shared_ptr<shm::Liveness> liveness =
      liveness_files.add({key.store_id, inode}, std::make_shared<shm::Liveness>(std::move(fds[1])));
  shm::Segment mapped(fds[0].get(), key, access, std::move(liveness), std::move(external));
  return segments.add({key.id, access}, track_holds(std::move(mapped), fds[0].get()));
}

}  // namespace

void encode(const shm::Segment& segment, v1::Segment& out,
            std::optional<std::uint32_t> lock_index) {
  const shm::SegmentKey& key = segment.key();
  out.set_id(key.id);
  const bool is_limited = lock_index && segment.header().is_sparse != 0;
  out.set_ticket(
      proto::encode_ticket(is_limited ? shm::tensor_ticket(key.ticket, *lock_index) : key.ticket));
  out.set_store_id(key.store_id);
  if (const GpuData* const data = gpu_data_of(segment))
    proto::encode(data->buffer(), *out.mutable_gpu());
}

std::shared_ptr<const shm::Segment> attach(DaemonLink& link, const v1::Segment& segment,
                                           MapMode access) {
  const cuda::Gpu* const gpu =
      segment.has_gpu() ? &cuda::gpu_with(segment.gpu().device_uuid(), "this process") : nullptr;
  if (auto mapped = segments.find({segment.id(), access})) {
    if (!mapped->is_void()) return mapped;
    segments.forget({segment.id(), access});
  }
  if (gpu != nullptr) gpu->collect();
  const shm::SegmentKey key{segment.id(), proto::decode_ticket(segment.ticket()),
                            segment.store_id()};
  // The daemon cannot tell for us: it may have another /tmp, or be in another container.
  const bool is_under_mps = gpu != nullptr && gpu->properties().uses_mps;
  Descriptors fds;
  try {
    fds = link.fetch_descriptors({.want_liveness = is_under_mps ? shm::kLivenessUnderMps : 1U,
                                  .segment = key.id,
                                  .ticket = key.ticket});
  } catch (const Error& error) {
    if (error.code() == ErrorCode::kNotFound) return nullptr;
    throw;
  }
  sign(fds);
  const auto external =
      gpu != nullptr ? import(*gpu, segment, access, fds[0].get(), std::move(fds[2])) : nullptr;
  return map_segment(key, std::move(fds), access, external);
}

std::shared_ptr<const shm::Segment> attach_delivered(const shm::SegmentKey& key, Descriptors fds,
                                                     MapMode access) {
  if (auto mapped = segments.find({key.id, access})) return mapped;
  sign(fds);
  return map_segment(key, std::move(fds), access, nullptr);
}

std::shared_ptr<const shm::Segment> attach_again(DaemonLink& link, const shm::Segment& segment) {
  v1::Segment described;
  encode(segment, described);
  return attach(link, described, segment.access());
}

std::byte* address_in(const shm::Segment& segment, std::byte* address) {
  const std::shared_ptr<const GpuData> readonly = gpu_data.find({segment.id(), cuda::Use::kRead});
  if (!readonly) return address;
  const std::uintptr_t offset = reinterpret_cast<std::uintptr_t>(address) -
                                reinterpret_cast<std::uintptr_t>(readonly->bytes.data());
  return offset < readonly->bytes.size() ? segment.data().data() + offset : address;
}

}  // namespace tensord::client
