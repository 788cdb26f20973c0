// The part of Registry that moves names between memory and disk, and evicts them.
#include <algorithm>
#include <array>

#include "core/names.h"
#include "os/crash_point.h"
#include "server/host/log.h"
#include "server/names/registry.h"

namespace tensord::server {
namespace {

// Within the time that the libraries give an allocation of that size.
Timeout time_to_wait_for_disk(std::uint64_t bytes) {
  return std::chrono::duration<double>(8 + static_cast<double>(bytes) / 60e6);
}

}  // namespace

std::uint64_t Registry::flush(const std::string& name, Timeout timeout,
                              const Cancelled& cancelled) {
  check_name(name);
  MutexLock lock(mutex_);
  const Standing standing = standing_of_bundle(name);
  lock.unlock();
  if (!standing.retention.persist) fail_invalid("it does not go to disk; publish it with persist");
  return disk_.flush(name, standing.revision, Deadline(timeout), cancelled);
}

void Registry::await_file_removal(MutexLock& lock, std::string_view name) {
  while (losing_file_.contains(name)) waiters_.pause(lock, {name}, Deadline(kForever), {});
}

// The file goes first if the name is to have none. After a crash in between, the name still has
// `persist` and is written again, whereas a file that was left would bring a deleted name back.
std::uint64_t Registry::rebind_with_file(MutexLock& lock, const Update& update, RequestId request) {
  const std::string& name = update.name;
  const std::optional<Standing> old = standing_of(name);
  if (!old || !old->retention.persist ||
      (update.binding && update.binding->record.retention.persist))
    return rebind({&update, 1}, request);
  {
    const Reservation reservation(losing_file_, name, waiters_, lock);
    disk_.remove(name);
  }
  try {
    return rebind({&update, 1}, request);
  } catch (const Error&) {
    if (const BindingPtr binding = find(name)) disk_.submit(name, binding);
    throw;
  }
}

// For a stored name. Null if the caller must look again, since the name may have changed.
BindingPtr Registry::read_back(MutexLock& lock, const std::string& name, const Cancelled& cancelled,
                               FromDisk from_disk) {
  const Stored stored = stored_.at(name);
  if (from_disk == FromDisk::kRefuse) throw OnlyOnDisk(stored.file_bytes());
  if (filling_.contains(name) || losing_file_.contains(name)) {
    waiters_.pause(lock, {name}, Deadline(kForever), cancelled);
    return nullptr;
  }
  const auto is_still_stored = [&]() TENSORD_REQUIRES(mutex_) {
    await_file_removal(lock, name);
    return stored_.contains(name) && stored_.at(name).version == stored.version;
  };
  std::shared_ptr<Binding> binding;
  try {
    // It goes on if the caller gives up, so that one with a short deadline gets there by retrying.
    const Reservation reservation(filling_, name, waiters_, lock);
    binding = std::make_shared<Binding>(disk_.read(name, allocator_));
    binding->record.revision = stored.version;
    prepare(name, *binding);
    crash_point("a bundle is read back");
  } catch (const Disk::Lost&) {
    if (!is_still_stored()) return nullptr;
    rebind_with_file(lock, {name, nullptr}, 0);
    throw;
  } catch (const Error& error) {
    if (!is_still_stored()) return nullptr;
    fail(error.code(), "cannot read it back from disk: ", error.what());
  }
  if (!is_still_stored()) return nullptr;
  rebind(std::array{Update{name, binding, Update::kFromDisk}}, 0);
  return binding;
}

std::map<std::string, std::uint64_t> Registry::evictable() {
  std::map<std::string, std::uint64_t> sizes;
  const MutexLock lock(mutex_);
  for (const std::string& name : histories_.evictable())
    sizes[name] = shm::file_bytes(find(name)->lease.record().header);
  return sizes;
}

bool Registry::make_room(const cuda::Gpu* gpu, std::uint64_t bytes) {
  const Deadline deadline(time_to_wait_for_disk(bytes));
  NameSet confirmed;
  std::uint64_t awaited = 0;  // What only the disk's writer kept, when we last looked.
  while (true) {
    const auto kept = gpu == nullptr ? disk_.kept_by_writer() : std::nullopt;
    if (awaited != 0 && !kept) return true;
    awaited = kept ? kept->second : 0;

    MutexLock lock(mutex_);
    Victims victims = choose_victims(gpu, bytes);
    if (victims.bytes < bytes) {
      lock.unlock();
      if (victims.bytes + victims.unwritten_bytes + awaited < bytes || deadline.expired())
        return false;
      disk_.await_writer(deadline);
      continue;
    }
    // Memory may be the only copy that is left, if someone has removed the file.
    std::vector<std::string> doubtful;
    for (const std::string& name : victims.names) {
      if (find(name)->record.retention.persist && confirmed.insert(name).second)
        doubtful.push_back(name);
    }
    if (doubtful.empty()) {
      evict(victims.names);
      return true;
    }
    lock.unlock();
    for (const std::string& name : doubtful) disk_.confirm(name);
  }
}

Registry::Victims Registry::choose_victims(const cuda::Gpu* gpu, std::uint64_t bytes) {
  Victims victims;
  for (const std::string& name : histories_.evictable()) {
    if (victims.bytes >= bytes) break;
    if (losing_file_.contains(name)) continue;
    const Binding& binding = *bindings_.at(name);
    if (binding.record.retention.persist) {
      // In this order, since a write may end in between.
      const bool is_on_its_way = disk_.is_on_its_way(name);
      if (is_on_its_way && !files_.is_in_use(binding.record.segment)) {
        const SegmentRecord& segment = binding.lease.record();
        victims.unwritten_bytes += bytes_on(gpu, segment, shm::file_bytes(segment.header)) *
                                   (1 + histories_.earlier(name).size());
      }
      if (is_on_its_way || disk_.version_of(name) != binding.record.revision) continue;
    }
    if (const std::uint64_t freed = freed_by_evicting(name, gpu)) {
      victims.names.push_back(name);
      victims.bytes += freed;
    }
  }
  return victims;
}

// 0 if any of its versions is mapped, pinned or in a call, or may be mapped by its name.
std::uint64_t Registry::freed_by_evicting(const std::string& name, const cuda::Gpu* gpu) {
  std::map<shm::SegmentId, std::vector<const Binding*>> by_segment;
  std::uint64_t freed = 0;
  const auto add = [&](const BindingPtr& binding) {
    by_segment[binding->record.segment].push_back(binding.get());
    freed += gpu == nullptr ? binding->charge.bytes() : 0;
    return binding.use_count() == 1;
  };
  if (!add(bindings_.at(name)) || !std::ranges::all_of(histories_.earlier(name), add)) return 0;
  for (const auto& [id, versions] : by_segment) {
    const SegmentTable::Lease& lease = versions[0]->lease;
    const std::optional<std::uint64_t> on_host = table_.freed_by(lease, versions.size());
    if (!on_host || table_.is_revealed(lease)) return 0;
    if (bytes_on(gpu, lease.record(), *on_host) == 0) return 0;
    freed += bytes_on(gpu, lease.record(), *on_host);
  }
  return freed;
}

void Registry::evict(const std::vector<std::string>& names) {
  for (const std::string& name : names) {
    const bool stays = find(name)->record.retention.persist;
    rebind(std::array{Update{name, nullptr, stays ? Update::kToDisk : Update::kRequest}}, 0);
    ++counts_.evictions;
    log_line(LogLevel::kInfo, "evicted ", quote(name), stays ? ", which stays on disk" : "");
  }
}

}  // namespace tensord::server
