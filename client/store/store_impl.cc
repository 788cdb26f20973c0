#include "client/store/store_impl.h"

#include <fcntl.h>

#include <algorithm>
#include <numeric>
#include <thread>

#include "client/store/attach.h"
#include "client/tensor/gpu_data.h"
#include "core/dtypes.h"
#include "core/fail.h"
#include "core/names.h"
#include "os/crash_point.h"
#include "os/file_lock.h"
#include "os/random.h"
#include "os/socket.h"
#include "packed_entry.pb.h"
#include "proto/convert.h"
#include "shm/channel/ring_format.h"
#include "shm/table/table_format.h"

namespace tensord::internal {
namespace {

// Far slower than any machine allocates.
Timeout time_to_allocate(double bytes) { return std::chrono::duration<double>(bytes / 50e6); }

// Likewise for a bundle that is only on disk.
Timeout time_to_read(std::uint64_t bytes) {
  return std::chrono::duration<double>(static_cast<double>(bytes) / 5e6);
}

// Likewise for a bundle's members.
Timeout time_to_describe(std::size_t members) {
  return std::chrono::duration<double>(static_cast<double>(members) / 20e3);
}

template <typename Request>
void set_place(Request& request, const Place& place) {
  const cuda::Gpu* const gpu = place.device.is_cuda() ? &cuda::gpu_at(place.device) : nullptr;
  if (gpu != nullptr) gpu->collect();
  request.set_device(gpu != nullptr ? gpu->properties().uuid : "cpu");
  request.set_cuda_sharing(static_cast<v1::CudaSharing>(place.sharing));
  request.set_atomic(place.atomic);
  request.set_undo_bytes(place.undo_bytes.value_or(0));
}

// An older daemon passes over the fields that it does not know.
void check_atomic(const shm::Segment& segment, bool is_wanted) {
  if (is_wanted && !segment.is_atomic())
    fail(ErrorCode::kUnsupported, "the daemon is too old for atomic tensors; restart it");
}

void read_contents(const v1::Entry& entry, Attached& attached) {
  attached.contents = proto::decode(entry.contents());
}

void read_contents(wire::PackedEntry& entry, Attached& attached) {
  if (attached.kind == EntryKind::kBundle) {
    attached.packed = std::move(*entry.mutable_contents());
    return;
  }
  v1::Contents contents;
  if (!contents.ParseFromString(entry.contents()))
    fail(ErrorCode::kUnavailable, "the daemon's reply is unreadable");
  attached.contents = proto::decode(contents);
}

void encode_commit(std::string_view name, EntryKind kind, const Allocated& allocated,
                   const Contents& contents, bool overwrite, v1::CommitRequest& request) {
  client::finish_writes(*allocated.segment);
  request.set_name(std::string(name));
  request.set_kind(static_cast<v1::Kind>(kind));
  client::encode(*allocated.segment, *request.mutable_segment());
  proto::encode(contents, *request.mutable_contents());
  request.set_overwrite(overwrite);
}

std::uint64_t wait_micros(Timeout timeout, const Deadline& deadline) {
  if (timeout.duration().count() == 0) return 0;
  return static_cast<std::uint64_t>(deadline.remaining().count()) / 1000 + 1;
}

}  // namespace

template <typename Message>
std::optional<Attached> StoreImpl::attach_entry(Message& entry, MapMode access) {
  if (!v1::Kind_IsValid(entry.kind())) {
    fail(ErrorCode::kUnsupported, "it is of a kind that this library does not know; upgrade it");
  }
  auto segment = client::attach(link_, entry.segment(), access);
  if (!segment) return std::nullopt;
  recent_.note_use(segment);
  Attached attached{static_cast<EntryKind>(entry.kind()), entry.revision(), std::move(segment), {}};
  read_contents(entry, attached);
  attached.check();
  attached.segment = client::hold(link_, attached.segment, attached.contents);
  return attached.segment ? std::optional(std::move(attached)) : std::nullopt;
}

template <typename Response, typename Request>
Attached StoreImpl::create_or_open(const char* method, Request& request, double bytes) {
  for (Response response;;) {
    request.set_request_id(random_u64());
    link_.call(method, request, response, {time_to_allocate(bytes)});
    if (auto attached = attach_entry(response.entry(), MapMode::kReadWrite))
      return std::move(*attached);
  }
}

void Attached::check() const {
  if (kind == EntryKind::kTable) {
    shm::check_table(contents.table.value_or(TableSpec()), segment->header());
  } else if (kind == EntryKind::kChannel) {
    shm::check_channel(contents, segment->header());
  } else {
    check_placement(contents, segment->lock_count(), segment->data().size());
  }
}

void StoreImpl::ping(bool patient) {
  v1::PingResponse response;
  link_.call("Ping", v1::PingRequest(), response, {.patient = patient});
}

Attached StoreImpl::create(std::string_view name, const Layout& layout,
                           const CreateOptions& options) {
  v1::CreateRequest request;
  request.set_name(std::string(name));
  request.set_dtype(static_cast<v1::DType>(layout.dtype));
  request.mutable_shape()->Add(layout.shape.begin(), layout.shape.end());
  set_place(request, place_for(options.device, options));
  proto::encode(options.fill, *request.mutable_fill());
  request.set_exist_ok(options.exist_ok);
  request.set_omit_shm_name(true);
  request.set_tracks_holds(true);
  request.set_request_id(random_u64());
  v1::CreateResponse response;
  link_.call("Create", request, response, {time_to_allocate(static_cast<double>(nbytes(layout)))});
  try {
    if (auto attached = attach_entry(response.entry(), MapMode::kReadWrite)) {
      check_atomic(*attached->segment, options.atomic);
      return std::move(*attached);
    }
  } catch (const Error& error) {
    // We are out of descriptors or mappings, or cannot use what was made, and a create that fails
    // must leave no name behind. With exist_ok, others may be using it already.
    const bool is_of_no_use = error.code() == ErrorCode::kOutOfMemory ||
                              error.code() == ErrorCode::kUnsupported || options.device.is_cuda();
    if (is_of_no_use && !options.exist_ok) remove(name, response.entry().revision());
    throw;
  }
  fail(ErrorCode::kNotFound, "it was created, but deleted or replaced before it could be attached");
}

Attached StoreImpl::create_channel(Name name, const Contents& one_slot,
                                   const ChannelOptions& options) {
  v1::CreateChannelRequest request;
  request.set_name(std::string(name.value_or("")));
  for (const Member& field : one_slot.members) proto::encode(field, *request.add_fields());
  if (options.slots) request.mutable_queue()->set_slots(static_cast<std::uint32_t>(*options.slots));
  if (options.overflow)
    request.mutable_queue()->set_overflow(static_cast<v1::Overflow>(*options.overflow));
  if (options.broadcast) request.mutable_queue()->set_broadcast(*options.broadcast);
  const double bytes =
      static_cast<double>(storage_bytes(one_slot)) * static_cast<double>(options.slots.value_or(8));
  Attached attached = create_or_open<v1::CreateChannelResponse>("CreateChannel", request, bytes);
  if (options.broadcast == true && !attached.contents.queue->is_broadcast)
    fail(ErrorCode::kUnsupported,
         "the daemon is too old for broadcasts; restart it, and delete this name");
  return attached;
}

Attached StoreImpl::create_table(Name name, const TableSpec& spec) {
  const shm::TableLayout layout(spec);
  v1::CreateTableRequest request;
  request.set_name(std::string(name.value_or("")));
  proto::encode(spec, *request.mutable_table());
  return create_or_open<v1::CreateTableResponse>("CreateTable", request,
                                                 static_cast<double>(layout.data_bytes()));
}

std::vector<std::uint64_t> StoreImpl::grow_table(const shm::Segment& segment,
                                                 std::span<const std::uint64_t> needed) {
  v1::GrowTableRequest request;
  client::encode(segment, *request.mutable_segment());
  request.mutable_needed_bytes()->Add(needed.begin(), needed.end());
  v1::GrowTableResponse response;
  link_.call("GrowTable", request, response,
             {time_to_allocate(std::accumulate(needed.begin(), needed.end(), 0.0))});
  std::vector<std::uint64_t> present(response.present_bytes().begin(),
                                     response.present_bytes().end());
  if (!std::ranges::equal(present, needed, std::greater_equal()))
    fail(ErrorCode::kUnavailable, "the daemon's reply is unreadable");
  crash_point("a client has grown a table");
  return present;
}

Allocated StoreImpl::allocate(std::optional<EntryKind> kind, std::span<const std::uint64_t> sizes,
                              const Place& place, Initial initial) {
  if (kind || place != Place() || initial != Initial::kAnything)
    return allocate_anew(kind, sizes, place, initial).allocated;
  if (auto reused = dropped_->take(link_, sizes[0]))
    return {std::move(reused->segment), {reused->storage}, true};
  Granted granted = allocate_anew(kind, sizes, place, initial);
  granted.allocated.segment = dropped_->keep_once_dropped(
      granted.mapped, std::move(granted.allocated.segment), granted.allocated.storages.at(0));
  return std::move(granted.allocated);
}

StoreImpl::Granted StoreImpl::allocate_anew(std::optional<EntryKind> kind,
                                            std::span<const std::uint64_t> sizes,
                                            const Place& place, Initial initial) {
  // The daemon refuses a way of sharing for the host.
  if (kind == EntryKind::kBundle || place.device.is_cuda() || place.atomic ||
      place.sharing != CudaSharing::kDefault || sizes[0] > client::Extras::kLargestBytes)
    return request_memory(kind, sizes, place, initial, {});
  const client::Extras::Class size_class(kind.has_value(), sizes[0]);
  if (auto extra = extras_.take(size_class, sizes[0])) {
    if (auto held = client::hold(link_, extra->slab, extra->storage.lock_index))
      return {{std::move(held), {extra->storage}}, std::move(extra->slab), {}};
    extras_.forget(size_class);
  }
  const std::vector<std::uint64_t> wanted = extras_.sizes_to_ask_for(size_class, sizes[0]);
  Granted granted = request_memory(kind, sizes, place, initial, wanted);
  extras_.replace(size_class, granted.mapped, std::exchange(granted.extras, {}));
  return granted;
}

std::vector<Allocated> StoreImpl::allocate_tensors(std::span<const std::uint64_t> sizes,
                                                   const Place& place) {
  constexpr std::size_t kMostInOneCall = 1024;
  std::vector<Allocated> all;
  while (all.size() < sizes.size()) {
    const auto next =
        sizes.subspan(all.size(), std::min(sizes.size() - all.size(), kMostInOneCall));
    Granted granted = request_memory(EntryKind::kTensor, next.first(1), place, Initial::kAnything,
                                     next.subspan(1));
    all.push_back(std::move(granted.allocated));
    for (const Storage& extra : granted.extras) {
      auto held = client::hold(link_, granted.mapped, extra.lock_index);
      if (!held) break;
      all.push_back({std::move(held), {extra}});
    }
  }
  return all;
}

StoreImpl::Granted StoreImpl::request_memory(std::optional<EntryKind> kind,
                                             std::span<const std::uint64_t> sizes,
                                             const Place& place, Initial initial,
                                             std::span<const std::uint64_t> extra_sizes) {
  // An op is about to fill it, and the op's own wait for earlier work cannot be interrupted.
  if (initial == Initial::kAnything && place.device.is_cuda())
    cuda::gpu_at(place.device).wait(Deadline(kForever));
  const std::string where =
      kind ? "named" : str_cat(to_string(place.device), " ", static_cast<int>(place.sharing));
  // Held until the reply has been attached, so the daemon cannot free it meanwhile.
  const std::shared_ptr<const shm::Segment> slab = current_slab(where);
  v1::AllocateRequest request;
  if (kind) request.set_kind(static_cast<v1::Kind>(*kind));
  request.mutable_byte_sizes()->Add(sizes.begin(), sizes.end());
  set_place(request, place);
  request.set_uninitialized(initial == Initial::kAnything);
  request.set_slab_id(slab ? slab->id() : 0);
  request.set_tracks_holds(true);
  request.mutable_extra_byte_sizes()->Add(extra_sizes.begin(), extra_sizes.end());
  const double bytes = std::accumulate(sizes.begin(), sizes.end(), 0.0);

  // The segment is gone only if we were stopped for long, or the daemon restarted, in between.
  v1::AllocateResponse response;
  Granted granted;
  auto& [allocated, mapped, extras] = granted;
  while (!allocated.segment) {
    link_.call("Allocate", request, response, {time_to_allocate(bytes)});
    crash_point("a client has allocated");
    mapped = client::attach(link_, response.segment(), MapMode::kReadWrite);
    allocated.segment = mapped && response.storages_size() == 1
                            ? client::hold(link_, mapped, response.storages(0).lock_slot())
                            : mapped;
  }

  crash_point("a client has attached");
  check_atomic(*mapped, place.atomic);
  for (const v1::Storage& storage : response.storages())
    allocated.storages.push_back(proto::decode(storage));
  for (const v1::Storage& storage : response.extras()) extras.push_back(proto::decode(storage));
  recent_.note_use(mapped);
  if (mapped != slab && (response.is_slab() || mapped->header().is_sparse != 0)) {
    recent_.forget(slab);  // Or a quick writer would keep hundreds that have gone.
    const std::lock_guard lock(fork_mutex());
    slabs_[where] = mapped;
  }
  return granted;
}

Fd StoreImpl::open_data(const shm::Segment& segment, std::uint64_t /*offset*/,
                        std::uint64_t /*size*/) {
  return std::move(
      link_.fetch_descriptors({.segment = segment.id(), .ticket = segment.key().ticket})[0]);
}

std::shared_ptr<const shm::Segment> StoreImpl::current_slab(const std::string& place) {
  const std::lock_guard lock(fork_mutex());
  if (std::exchange(slab_generation_, fork_generation()) != fork_generation()) slabs_.clear();
  return slabs_[place].lock();
}

std::uint64_t StoreImpl::commit(std::string_view name, EntryKind kind, const Allocated& allocated,
                                const Contents& contents, bool overwrite,
                                std::optional<std::uint64_t> if_revision,
                                const RetentionChange& retention) {
  v1::CommitRequest request;
  encode_commit(name, kind, allocated, contents, overwrite, request);
  if (if_revision) request.set_if_revision(*if_revision);
  if (retention.keep) request.set_keep(*retention.keep);
  if (retention.persist) request.set_persist(*retention.persist);
  if (retention.evictable) request.set_evictable(*retention.evictable);
  request.set_request_id(random_u64());
  v1::CommitResponse response;
  crash_point("a client has filled");
  link_.call("Commit", request, response, {time_to_describe(contents.members.size())});
  crash_point("a client has committed");
  if (retention.applied_to({}).seals() && !allocated.segment->is_sealed()) {
    fail(ErrorCode::kUnsupported,
         "it was published without keep, persist and evictable, for which the daemon is too old; "
         "restart it");
  }
  return response.revision();
}

void StoreImpl::commit_many(std::span<const NewTensor> tensors, bool overwrite) {
  v1::CommitManyRequest request;
  for (const auto& [name, allocated, contents] : tensors)
    encode_commit(name, EntryKind::kTensor, allocated, contents, overwrite, *request.add_commits());
  request.set_request_id(random_u64());
  v1::CommitManyResponse response;
  link_.call("CommitMany", request, response, {time_to_describe(tensors.size())});
}

Attached StoreImpl::open(std::string_view address, MapMode access, std::uint64_t newer_than,
                         Timeout timeout, std::optional<std::uint64_t> version) {
  const Deadline deadline(timeout);
  v1::OpenRequest request;
  request.set_name(std::string(address));
  request.set_newer_than(newer_than);
  if (version) request.set_version(*version);
  request.set_omit_shm_name(true);
  request.set_tracks_holds(true);
  const auto set_wait = [&] { request.set_wait_micros(wait_micros(timeout, deadline)); };
  // While it lives, attach() finds it mapped.
  std::shared_ptr<const shm::Segment> delivered;
  const auto set_mailbox = [&](std::uint64_t token) { request.set_mailbox(token); };
  const auto on_delivery = [&](const shm::SegmentKey& key, Descriptors fds) {
    delivered = client::attach_delivered(key, std::move(fds), access);
  };
  const client::DeliveryOptions delivery{std::cref(set_mailbox), std::cref(on_delivery)};
  for (wire::PackedOpenResponse response;;) {
    request.set_only_if_in_memory(response.bytes_to_read() == 0);
    link_.call("Open", request, response,
               {.allowance = client::sum(timeout, time_to_read(response.bytes_to_read())),
                .before_attempt = std::cref(set_wait),
                .delivery = wants_delivery_ ? &delivery : nullptr});
    if (response.bytes_to_read() != 0) continue;
    if (version && response.entry().revision() != *version)
      fail(ErrorCode::kUnsupported, "the daemon is too old to keep versions; restart it");
    std::optional<Attached> attached = attach_entry(*response.mutable_entry(), access);
    if (!attached) continue;
    delivered.reset();
    if (attached->segment->header().is_sparse == 0)
      wants_delivery_ = attached->segment.use_count() == 1;
    return std::move(*attached);
  }
}

std::vector<Attached> StoreImpl::open_many(std::span<const std::string> addresses, MapMode access,
                                           Timeout timeout) {
  const Deadline deadline(timeout);
  v1::OpenManyRequest request;
  request.mutable_names()->Add(addresses.begin(), addresses.end());
  const auto set_wait = [&] { request.set_wait_micros(wait_micros(timeout, deadline)); };
  v1::OpenManyResponse response;
  std::vector<Attached> all;
  const auto attach_all = [&] {
    if (response.bytes_to_read() != 0) return false;
    if (std::cmp_not_equal(response.entries_size(), addresses.size()))
      fail(ErrorCode::kUnavailable, "the daemon's reply is unreadable");
    all.clear();
    for (const v1::Entry& entry : response.entries()) {
      auto attached = entry.has_segment() ? attach_entry(entry, access)
                                          : Attached{.kind = static_cast<EntryKind>(entry.kind())};
      if (!attached) break;
      all.push_back(std::move(*attached));
    }
    return !request.keep();
  };
  const Timeout allowance = client::sum(timeout, time_to_describe(addresses.size()));
  for (; all.size() < addresses.size(); request.set_keep(true)) {
    request.set_only_if_in_memory(response.bytes_to_read() == 0);
    link_.call("OpenMany", request, response,
               {.allowance = client::sum(allowance, time_to_read(response.bytes_to_read())),
                .before_attempt = std::cref(set_wait),
                .on_response = std::cref(attach_all)});
  }
  return all;
}

bool StoreImpl::contains(std::string_view address) {
  if (!parse_address(address).key) {
    const std::vector<Entry> first = list(address, 1);
    return !first.empty() && first[0].name == address;
  }
  // An open that is never attached keeps nothing.
  v1::OpenRequest request;
  request.set_name(std::string(address));
  request.set_omit_shm_name(true);
  request.set_tracks_holds(true);
  wire::PackedOpenResponse response;
  try {
    do {
      request.set_only_if_in_memory(response.bytes_to_read() == 0);
      link_.call("Open", request, response, {time_to_read(response.bytes_to_read())});
    } while (response.bytes_to_read() != 0);
  } catch (const Error& error) {
    // The second is for a name that is not a bundle's.
    if (error.code() == ErrorCode::kNotFound || error.code() == ErrorCode::kInvalidArgument)
      return false;
    throw;
  }
  return true;
}

void StoreImpl::remove(std::string_view name, std::optional<std::uint64_t> if_revision) {
  v1::DeleteRequest request;
  request.set_name(std::string(name));
  if (if_revision) request.set_if_revision(*if_revision);
  request.set_request_id(random_u64());
  v1::DeleteResponse response;
  link_.call("Delete", request, response);
}

void StoreImpl::watch(std::string_view prefix, const std::function<bool(const Event&)>& on_event,
                      const std::function<void()>& on_ready) {
  v1::WatchRequest request;
  request.set_prefix(std::string(prefix));
  v1::WatchResponse response;
  const auto on_response = [&] {
    if (!request.has_after_revision() && on_ready) on_ready();
    request.set_after_revision(response.revision());  // Where to resume after a restart.
    return std::all_of(
        response.events().begin(), response.events().end(), [&](const v1::Event& event) {
          return on_event({static_cast<EventType>(event.type()), event.name(), event.revision()});
        });
  };
  link_.call("Watch", request, response, {.allowance = kForever, .on_response = on_response});
}

void StoreImpl::shutdown(bool purge) {
  // The daemon holds this file's lock until it has finished, and a purge removes the file.
  const Fd lock(::open(lock_file_path(socket()).c_str(), O_RDONLY | O_CLOEXEC));
  v1::ShutdownRequest request;
  request.set_purge(purge);
  v1::ShutdownResponse response;
  dropped_->clear();
  extras_.clear();
  recent_.clear();
  link_.call("Shutdown", request, response, {.patient = false});
  for (const Deadline deadline(std::chrono::minutes(5)); lock && is_byte_locked(lock.get(), 0);) {
    if (deadline.should_give_up()) fail(ErrorCode::kTimeout, "the daemon has not stopped yet");
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
}

}  // namespace tensord::internal
