// The calls on values, locks and versions.
#include "core/fail.h"
#include "proto/checksum.h"
#include "proto/convert.h"
#include "server/rpc/contents_pages.h"
#include "server/rpc/handlers.h"
#include "server/values/lock_calls.h"
#include "server/values/lock_survey.h"
#include "server/values/table_calls.h"

namespace tensord::server {
namespace {

// The `data` of the first request, and then of the others.
template <typename Request>
Receive<std::string> data_of(Request& first, const Receive<Request>& receive) {
  return [&first, &receive](std::string& piece) {
    std::string().swap(piece);  // The last must not stay in memory while the client stalls.
    piece.swap(*first.mutable_data());
    if (!piece.empty()) return true;
    Request next;
    if (!receive(next)) return false;
    piece = std::exchange(*next.mutable_data(), {});
    if (next.ByteSizeLong() != 0)
      fail_invalid("only the first request of the stream may have more than data");
    return true;
  };
}

}  // namespace

void handle(const CallContext& call, const v1::ReadRequest& request,
            const Send<v1::ReadResponse>& send) {
  // A token finds what it has locked, even if a table has taken its name.
  if (BindingPtr table = request.lock_token().empty() ? find_table(call, request.name()) : nullptr)
    return read_table(call, std::move(table), request, send);
  v1::ReadResponse response;
  const auto describe = [&](const Layout& layout, std::uint64_t version,
                            std::uint64_t bundle_version) {
    response.set_dtype(static_cast<v1::DType>(layout.dtype));
    response.mutable_shape()->Add(layout.shape.begin(), layout.shape.end());
    response.set_version(version);
    response.set_bundle_version(bundle_version);
  };
  ReadConditions conditions{request.allow_torn()};
  if (request.has_if_bundle_version()) conditions.bundle_version = request.if_bundle_version();
  if (request.has_bundle_version()) conditions.kept_version = request.bundle_version();
  read_values(call, selection_in(request), conditions, describe, [&](std::string piece) {
    response.set_data(std::move(piece));
    send(response);
  });
}

void handle(const CallContext& call, const v1::ExportRequest& request,
            const Send<v1::ExportResponse>& send) {
  constexpr std::size_t kPartBytes = 1 << 20;
  v1::Manifest head;
  std::string manifest;
  std::uint64_t manifest_memory = 0;
  proto::Checksum checksum;
  v1::ExportResponse response;
  const auto describe = [&](const EntryRecord& record) {
    head.set_kind(static_cast<v1::Kind>(record.kind));
    manifest = ContentsPages::serialize(record);
    // Whole, it is in memory as a message and as that one's bytes too.
    return manifest_memory = manifest.size() * (request.split_manifest() ? 1 : 3);
  };
  const auto send_manifest = [&](const Stamp& stamp, std::string bytes) {
    head.mutable_stamp()->set_store_id(stamp.store_id);
    head.mutable_stamp()->set_revision(stamp.revision);
    head.mutable_stamp()->set_version(stamp.version);
    bytes += head.SerializeAsString();
    checksum.add(bytes);
    const std::size_t step = request.split_manifest() ? kPartBytes : bytes.size();
    for (std::size_t done = 0; done < bytes.size(); done += step) {
      response.set_manifest(bytes.substr(done, step));
      send(response);
    }
  };
  const auto send_piece = [&](const Stamp& stamp, std::string piece) {
    // Even the manifest must not be sent from the thread that holds the locks.
    if (!response.has_data()) {
      send_manifest(stamp, std::move(manifest));
      call.running.release_memory(manifest_memory);
    }
    checksum.add(piece);
    response.set_data(std::move(piece));
    send(response);
  };
  const Stamp unless{request.unless().store_id(), request.unless().revision(),
                     request.unless().version()};
  export_values(call, request.name(), request.has_unless() ? std::optional(unless) : std::nullopt,
                describe, send_piece);
  response.set_checksum(checksum.value());
  send(response);
}

void handle(const CallContext& call, v1::WriteRequest& first,
            const Receive<v1::WriteRequest>& receive, v1::WriteResponse& response) {
  response.set_version(write_values(call, selection_in(first), dtype_in(first), if_version(first),
                                    data_of(first, receive)));
}

void handle(const CallContext& call, const v1::PutRequest& request, v1::PutResponse& response) {
  const auto put = [&] {
    const Layout layout = contiguous_layout({request.shape().begin(), request.shape().end()},
                                            dtype_in(request).value_or(DType::kFloat32));
    return put_values(call, request.name(), layout, std::as_bytes(std::span(request.data())),
                      space_for(call.store, request),
                      {.overwrite = request.overwrite(), .request = request.request_id()});
  };
  response.set_revision(with_context([&] { return quote(request.name()); }, put));
}

void handle(const CallContext& call, v1::PublishRequest& first,
            const Receive<v1::PublishRequest>& receive, v1::PublishResponse& response) {
  const auto describe = [&] {
    Contents contents{{}, {first.metadata().begin(), first.metadata().end()}};
    contents.members.reserve(static_cast<std::size_t>(first.members_size()));
    for (const v1::Member& member : first.members())
      contents.members.push_back(proto::decode_spec(member));
    return contents;
  };
  response.set_version(publish_values(
      call, first.name(), describe, space_for(call.store, first),
      {true, if_version(first), first.request_id(), retention_in(first)}, data_of(first, receive)));
}

void handle(const CallContext& call, const v1::LockRequest& request,
            const Send<v1::LockResponse>& send) {
  const std::chrono::duration<std::uint64_t, std::micro> wait(request.wait_micros());
  HeldLock::Request wanted{{request.read().begin(), request.read().end()},
                           {request.write().begin(), request.write().end()},
                           request.allow_torn(),
                           request.repair(),
                           request.has_wait_micros() ? Timeout(wait) : kForever};
  hold_locks(call, std::move(wanted), [&](const std::string& token, const HeldLock& held) {
    v1::LockResponse response;
    response.set_lock_token(token);
    for (const auto& [name, version] : held.versions())
      (*response.mutable_versions())[name] = version;
    for (const auto& [name, binding] : held.bindings())
      (*response.mutable_revisions())[name] = binding->record.revision;
    send(response);
  });
}

void handle(const CallContext& call, const v1::UnlockRequest& request,
            v1::UnlockResponse& response) {
  for (const auto& [name, version] : unlock(call, request.lock_token()))
    (*response.mutable_versions())[name] = version;
}

void handle(const CallContext& call, const v1::WaitRequest& request, v1::WaitResponse& response) {
  const auto newer_than =
      request.has_newer_than() ? std::optional(request.newer_than()) : std::nullopt;
  BindingPtr table = find_table(call, request.name());
  response.set_version(table ? await_rows(call, std::move(table), request.name(), newer_than)
                             : await_version(call, request.name(), newer_than));
}

void handle(const CallContext& call, const v1::ListLocksRequest& request,
            v1::ListLocksResponse& response) {
  constexpr std::size_t kMostListed = 1000;
  const LockSurvey survey = survey_locks(call.store, request.prefix(), kMostListed);
  for (const LockSurvey::Held& held : survey.locks) {
    v1::HeldLock& out = *response.add_locks();
    out.set_name(held.name);
    out.set_key(held.key);
    out.set_storage_count(held.storage_count);
    out.set_write(held.run.is_writer);
    out.set_holder(call.store.liveness()->describe(held.run.session));
    out.set_held_seconds(static_cast<std::uint64_t>(held.run.held_for.count()));
  }
  response.mutable_torn()->Add(survey.torn.begin(), survey.torn.end());
  response.set_truncated(survey.lock_count > survey.locks.size() ||
                         survey.torn_count > survey.torn.size());
}

}  // namespace tensord::server
