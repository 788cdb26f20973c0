// The calls on names and memory.
#include <algorithm>
#include <thread>

#include "core/fail.h"
#include "core/names.h"
#include "proto/convert.h"
#include "server/catalog/entry_checks.h"
#include "server/rpc/contents_pages.h"
#include "server/rpc/handlers.h"
#include "server/values/member_index.h"
#include "shm/channel/ring_format.h"

namespace tensord::server {
namespace {

// The longest name and shape take under 700 bytes, so a page stays below gRPC's default of 4 MiB.
constexpr std::uint32_t kLargestPage = 2000;

constexpr std::uint64_t kEntryBytes = 1 << 10;  // About, for a tensor's message and its bytes.

constexpr std::size_t kLongestLabel = 2048;  // More than any NAME:KEY.

EntryKind decode(v1::Kind kind) {
  if (kind != v1::KIND_TENSOR && kind != v1::KIND_BUNDLE)
    fail_invalid("the kind must be a tensor or a bundle, not number ", static_cast<int>(kind));
  return static_cast<EntryKind>(kind);
}

void encode(const ServerState& store, const SegmentTable::Lease& lease, v1::Segment& out) {
  out.set_id(lease.record().header.id);
  out.set_ticket(proto::encode_ticket(lease.record().ticket));
  out.set_store_id(store.id());
  store.gpus().check_not_lost(lease.record());
  if (lease.record().gpu) proto::encode(*lease.record().gpu, *out.mutable_gpu());
}

// The rest of an entry, whose contents are there already. This alone decides what a caller learns
// of the memory behind a name.
void complete(const CallContext& call, const Binding& binding, bool omit_shm_name, v1::Entry& out) {
  out.set_kind(static_cast<v1::Kind>(binding.record.kind));
  out.set_revision(binding.record.revision);
  out.set_atomic(binding.lease.record().header.undo_bytes != 0);
  out.set_sealed(binding.record.retention.seals());
  if (call.is_remote) return;
  encode(call.store, binding.lease, *out.mutable_segment());
  const std::optional<std::string> shm_name =
      omit_shm_name ? std::nullopt : call.store.reveal_shm_name(binding);
  if (!shm_name) return;
  out.mutable_segment()->set_shm_name(*shm_name);
  const SegmentRecord& segment = binding.lease.record();
  for (v1::Member& member : *out.mutable_contents()->mutable_members())
    member.set_shm_offset(segment.header.data_offset + member.storage().byte_offset() +
                          member.byte_offset());
}

// Only a client that can map a channel or a table could use one without a name.
void check_named_if_remote(const CallContext& call, const std::string& name) {
  if (name.empty() && call.is_remote) {
    fail(ErrorCode::kPermissionDenied,
         "one without a name is only for clients of the daemon's Unix socket");
  }
}

void create_or_open(const CallContext& call, const std::string& name, const Blueprint& blueprint,
                    RequestId request, v1::Entry& out) {
  const BindingPtr binding = call.running.with_room([&] {
    return name.empty() ? call.store.create_unnamed(blueprint)
                        : call.store.registry().create(name, blueprint, request, call.cancelled);
  });
  proto::encode(binding->record.contents, *out.mutable_contents());
  complete(call, *binding, true, out);
}

template <typename Request>
std::optional<std::uint64_t> if_revision(const Request& request) {
  return request.has_if_revision() ? std::optional(request.if_revision()) : std::nullopt;
}

Registry::Commit decode(ServerState& store, const v1::CommitRequest& request) {
  const auto staged = [&store, &request] {
    const shm::Ticket ticket = proto::decode_ticket(request.segment().ticket());
    return stage(store.segments(),
                 {request.kind() == v1::KIND_TABLE ? EntryKind::kTable : decode(request.kind()), 0,
                  request.segment().id(), proto::decode(request.contents())},
                 &ticket);
  };
  return {request.name(),
          staged,
          {request.overwrite(), if_revision(request), request.request_id(), retention_in(request)}};
}

template <typename Request>
FromDisk from_disk(const Request& request) {
  return request.only_if_in_memory() ? FromDisk::kRefuse : FromDisk::kRead;
}

BindingPtr look_up(const CallContext& call, const v1::OpenRequest& request, std::string_view name) {
  Registry& registry = call.store.registry();
  if (request.has_version()) {
    if (request.newer_than() != 0 || request.wait_micros() != 0)
      fail_invalid("a kept version is opened without a wait, and without newer_than");
    return registry.open_version(name, request.version(), call.cancelled, from_disk(request));
  }
  if (!request.page_token().empty()) return registry.open(name);
  const std::chrono::duration<std::uint64_t, std::micro> wait(request.wait_micros());
  return registry.open(name, request.newer_than(), wait, call.cancelled, from_disk(request));
}

void encode(const Retention& retention, v1::Listing& out) {
  out.set_keep(retention.keep);
  out.set_persist(retention.persist);
  out.set_evictable(retention.evictable);
}

void encode(ServerState& /*store*/, const Registry::Stored& stored, v1::Listing& out) {
  out.set_kind(v1::KIND_BUNDLE);
  out.set_revision(stored.version);
  out.set_byte_size(stored.data_bytes);
  out.set_member_count(stored.member_count);
  out.set_device("cpu");
  encode(stored.retention(), out);
  out.set_only_on_disk(true);
}

// Only a table's file says how far it has grown.
void encode_table(ServerState& store, const Binding& binding, const TableSpec& spec,
                  v1::Listing& out) {
  out.set_member_count(spec.fields.size());
  out.set_byte_size(store.segments().holding_of(binding.lease).bytes);
  try {
    out.set_row_count(count_rows(store.files().open_existing(binding.record.segment).get(),
                                 binding.lease.record().header, spec));
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kUnavailable) throw;  // Whoever opens a damaged one is told.
  }
}

void encode(ServerState& store, const BindingPtr& binding, v1::Listing& out) {
  const EntryRecord& record = binding->record;
  out.set_kind(static_cast<v1::Kind>(record.kind));
  out.set_revision(record.revision);
  out.set_byte_size(binding->bytes);
  out.set_member_count(record.contents.members.size());
  const SegmentRecord& segment = binding->lease.record();
  out.set_device(segment.gpu ? segment.gpu->uuid : "cpu");
  out.set_lost(store.gpus().is_lost(segment));
  out.set_atomic(segment.header.undo_bytes != 0);
  out.set_undo_bytes(segment.header.undo_bytes);
  if (record.kind == EntryKind::kBundle) encode(record.retention, out);
  if (record.contents.table) encode_table(store, *binding, *record.contents.table, out);
  if (record.kind != EntryKind::kTensor) return;
  const Layout& layout = record.contents.members[0].layout;
  out.set_dtype(static_cast<v1::DType>(layout.dtype));
  out.mutable_shape()->Add(layout.shape.begin(), layout.shape.end());
}

}  // namespace

void handle(const CallContext& call, const v1::CreateRequest& request,
            v1::CreateResponse& response) {
  const DType dtype = dtype_in(request).value_or(DType::kFloat32);
  Blueprint blueprint = tensor_blueprint(
      contiguous_layout({request.shape().begin(), request.shape().end()}, dtype),
      proto::decode(request.fill()), space_for(call.store, request), request.exist_ok());
  blueprint.tracks_holds = request.tracks_holds() || call.is_remote;  // That one maps nothing.
  const BindingPtr binding = call.running.with_room([&] {
    return call.store.registry().create(request.name(), blueprint, request.request_id(),
                                        call.cancelled);
  });
  proto::encode(binding->record.contents, *response.mutable_entry()->mutable_contents());
  if (!request.tracks_holds() && !call.is_remote) call.store.segments().expose(binding->lease);
  complete(call, *binding, request.omit_shm_name(), *response.mutable_entry());
}

void handle(const CallContext& call, const v1::CreateChannelRequest& request,
            v1::CreateChannelResponse& response) {
  check_named_if_remote(call, request.name());
  const v1::Queue& queue = request.queue();
  if (!v1::Overflow_IsValid(queue.overflow()))
    fail_invalid("no overflow has the number ", static_cast<int>(queue.overflow()));
  std::vector<Member> fields;
  for (const v1::Member& field : request.fields()) fields.push_back(proto::decode(field));
  if (request.capacity() != 0) {
    if (!fields.empty()) fail_invalid("give fields or a capacity, not both");
    fields.push_back(shm::free_form_field(request.capacity()));
  }
  const Blueprint blueprint = channel_blueprint(
      std::move(fields), queue.slots() != 0 ? std::optional(queue.slots()) : std::nullopt,
      queue.overflow() != v1::OVERFLOW_UNSPECIFIED
          ? std::optional(queue.overflow() == v1::OVERFLOW_DROP_OLDEST)
          : std::nullopt,
      queue.has_broadcast() ? std::optional(queue.broadcast()) : std::nullopt);
  create_or_open(call, request.name(), blueprint, request.request_id(), *response.mutable_entry());
}

void handle(const CallContext& call, const v1::CreateTableRequest& request,
            v1::CreateTableResponse& response) {
  check_named_if_remote(call, request.name());
  TableSpec spec = proto::decode(request.table());
  spec.room_bytes = spec.capacity == 0 ? call.store.allocator().limit_bytes() : 0;
  create_or_open(call, request.name(), table_blueprint(std::move(spec)), request.request_id(),
                 *response.mutable_entry());
}

void handle(const CallContext& call, const v1::GrowTableRequest& request,
            v1::GrowTableResponse& response) {
  const shm::Ticket ticket = proto::decode_ticket(request.segment().ticket());
  const SegmentTable::Lease lease = call.store.segments().keep(request.segment().id(), &ticket);
  const std::vector<std::uint64_t> needed(request.needed_bytes().begin(),
                                          request.needed_bytes().end());
  const std::vector<std::uint64_t> present =
      call.running.with_room([&] { return call.store.allocator().grow_table(lease, needed); });
  response.mutable_present_bytes()->Add(present.begin(), present.end());
}

void handle(const CallContext& call, const v1::AllocateRequest& request,
            v1::AllocateResponse& response) {
  const Allocation allocation = call.running.with_room([&] {
    return call.store.allocate_for_client(
        request.kind() != v1::KIND_UNSPECIFIED ? std::optional(decode(request.kind()))
                                               : std::nullopt,
        space_for(call.store, request),
        std::span(request.byte_sizes().data(), static_cast<std::size_t>(request.byte_sizes_size())),
        request.uninitialized() ? Filling::any() : Filling::zeros(), request.slab_id(),
        request.tracks_holds());
  });
  encode(call.store, allocation.lease, *response.mutable_segment());
  for (const Storage& storage : allocation.storages)
    proto::encode(storage, *response.add_storages());
  response.set_is_slab(allocation.lease.record().kind == SegmentKind::kUnnamedSlab);
  const auto& sizes = request.extra_byte_sizes();
  for (const Storage& extra : call.store.allocator().allocate_extras(
           allocation, std::span(sizes.data(), static_cast<std::size_t>(sizes.size()))))
    proto::encode(extra, *response.add_extras());
}

void handle(const CallContext& call, const v1::CommitRequest& request,
            v1::CommitResponse& response) {
  const Registry::Commit commit = decode(call.store, request);
  response.set_revision(call.running.with_room(
      [&] { return call.store.registry().commit(commit.name, commit.staged, commit.conditions); }));
}

void handle(const CallContext& call, const v1::CommitManyRequest& request,
            v1::CommitManyResponse& response) {
  check_name_count(static_cast<std::size_t>(request.commits_size()));
  std::vector<Registry::Commit> commits;
  for (const v1::CommitRequest& commit : request.commits()) {
    if (commit.kind() != v1::KIND_TENSOR) fail_invalid(quote(commit.name()), " is not a tensor");
    commits.push_back(decode(call.store, commit));
  }
  response.set_revision(call.running.with_room(
      [&] { return call.store.registry().commit_many(commits, request.request_id()); }));
}

void handle(const CallContext& call, const v1::OpenRequest& request, v1::OpenResponse& response) {
  const Address address = parse_address(request.name());
  const bool is_first = request.page_token().empty();
  if (address.key && !is_first) fail_invalid("one member has only one page, and takes no token");
  BindingPtr binding;
  try {
    binding = look_up(call, request, address.name);
  } catch (const OnlyOnDisk& file) {
    return response.set_bytes_to_read(file.bytes);
  }
  // First, so that the client can map it while the reply is on its way.
  if (request.mailbox() != 0 && !call.is_remote) {
    call.store.handover().deliver(request.mailbox(), binding->lease, call.store.id(),
                                  call.store.liveness_fd());
  }
  v1::Entry& entry = *response.mutable_entry();
  v1::Contents& contents = *entry.mutable_contents();
  if (address.key) {
    proto::encode(call.members.find(binding->record, *address.key), *contents.add_members());
  } else if (request.paged() || !is_first) {
    ContentsPages pages(binding->record, request.page_token());
    pages.next(contents);
    response.set_next_page_token(pages.token());
  } else {
    call.running.hold_memory(2 * description_bytes(binding->record.contents));  // With its bytes.
    proto::encode(binding->record.contents, contents);
  }
  if (!request.tracks_holds() && !call.is_remote) call.store.segments().expose(binding->lease);
  complete(call, *binding, request.omit_shm_name(), entry);
  if (address.key) entry.set_kind(v1::KIND_TENSOR);
}

void handle(const CallContext& call, const v1::OpenManyRequest& request,
            const Send<v1::OpenManyResponse>& send) {
  check_name_count(static_cast<std::size_t>(request.names_size()));
  std::vector<Address> addresses;
  std::vector<std::string_view> names;
  for (const std::string& address : request.names())
    names.push_back(addresses.emplace_back(parse_address(address)).name);
  const std::chrono::duration<std::uint64_t, std::micro> wait(request.wait_micros());
  std::vector<BindingPtr> bindings;
  v1::OpenManyResponse response;
  try {
    bindings = call.store.registry().open_many(names, wait, call.cancelled, from_disk(request));
  } catch (const OnlyOnDisk& files) {
    response.set_bytes_to_read(files.bytes);
    return send(response);
  }
  call.running.hold_memory(call.running.held_memory() + kEntryBytes * names.size());
  for (std::size_t i = 0; i < names.size(); ++i) {
    const EntryRecord& record = bindings[i]->record;
    const auto& key = addresses[i].key;
    v1::Entry& entry = *response.add_entries();
    entry.set_kind(static_cast<v1::Kind>(record.kind));
    if (!key && record.kind != EntryKind::kTensor) continue;
    with_context([&] { return quote(request.names(static_cast<int>(i))); },
                 [&] {
                   proto::encode(key ? call.members.find(record, *key) : record.contents.members[0],
                                 *entry.mutable_contents()->add_members());
                   complete(call, *bindings[i], true, entry);
                 });
    entry.set_kind(v1::KIND_TENSOR);
  }
  if (!request.keep()) bindings.clear();
  send(response);
  for (const Deadline attached(kAttachTime); request.keep() && !attached.expired();) {
    if (call.cancelled()) return;
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
}

void handle(const CallContext& call, const v1::ListRequest& request, v1::ListResponse& response) {
  const std::size_t limit =
      request.page_size() == 0 ? kLargestPage : std::min(request.page_size(), kLargestPage);
  auto page =
      call.store.registry().list_with_stored(request.prefix(), request.page_token(), limit + 1);
  if (page.size() > limit) {
    page.pop_back();
    response.set_next_page_token(page.back().first);
  }
  for (const auto& [name, listed] : page) {
    v1::Listing& listing = *response.add_listings();
    listing.set_name(name);
    std::visit([&](const auto& what) { encode(call.store, what, listing); }, listed);
    if (listing.persist()) listing.set_disk_version(call.store.disk().version_of(name));
  }
}

void handle(const CallContext& call, const v1::DeleteRequest& request,
            v1::DeleteResponse& /*response*/) {
  call.store.registry().remove(request.name(), if_revision(request), request.request_id());
}

void handle(const CallContext& call, const v1::PinRequest& request, v1::PinResponse& /*response*/) {
  const v1::Sender& sender = request.sender();
  if (sender.name().size() > kLongestLabel) fail_invalid("the sender's name is too long");
  if (request.has_sender() && sender.session() == 0) fail_invalid("the sender has no session");
  call.store.pins().add(
      request.pin_id(), request.segment().id(), proto::decode_ticket(request.segment().ticket()),
      request.lifetime_micros(),
      {sender.session(), sender.carrier(), sender.is_needed_to_claim(), sender.name()});
}

void handle(const CallContext& call, const v1::UnpinRequest& request,
            v1::UnpinResponse& /*response*/) {
  if (request.carrier() != 0) return call.store.pins().remove_carried_by(request.carrier());
  call.store.pins().remove(request.pin_id());
}

void handle(const CallContext& call, const v1::WatchRequest& request,
            const Send<v1::WatchResponse>& send) {
  Registry& registry = call.store.registry();
  v1::WatchResponse response;
  response.set_revision(request.has_after_revision() ? request.after_revision()
                                                     : registry.revision());
  while (true) {
    send(response);
    response.clear_events();
    std::size_t bytes = 0;
    for (const Event& event :
         registry.events_after(response.revision(), request.prefix(), call.cancelled)) {
      if (bytes > kSmallMessageBytes / 2) break;  // The rest come with the next.
      response.set_revision(event.revision);
      if (event.name.empty() || !event.name.starts_with(request.prefix())) continue;
      v1::Event& out = *response.add_events();
      out.set_type(event.deleted                      ? v1::EVENT_TYPE_DELETED
                   : event.kind == EntryKind::kBundle ? v1::EVENT_TYPE_PUBLISHED
                                                      : v1::EVENT_TYPE_CREATED);
      out.set_name(event.name);
      out.set_revision(event.revision);
      bytes += out.ByteSizeLong();
    }
  }
}

}  // namespace tensord::server
