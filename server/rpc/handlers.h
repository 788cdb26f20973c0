// The calls of tensord.v1.TensorService, from message to message. They throw Error or Interrupted.
#pragma once

#include "core/dtypes.h"
#include "core/fail.h"
#include "proto/convert.h"
#include "server/state.h"
#include "server/values/value_calls.h"
#include "tensord/v1/tensord.pb.h"

namespace tensord::server {

// On names and memory.
void handle(const CallContext& call, const v1::CreateRequest& request,
            v1::CreateResponse& response);
void handle(const CallContext& call, const v1::CreateChannelRequest& request,
            v1::CreateChannelResponse& response);
void handle(const CallContext& call, const v1::CreateTableRequest& request,
            v1::CreateTableResponse& response);
void handle(const CallContext& call, const v1::GrowTableRequest& request,
            v1::GrowTableResponse& response);
void handle(const CallContext& call, const v1::AllocateRequest& request,
            v1::AllocateResponse& response);
void handle(const CallContext& call, const v1::CommitRequest& request,
            v1::CommitResponse& response);
void handle(const CallContext& call, const v1::CommitManyRequest& request,
            v1::CommitManyResponse& response);
void handle(const CallContext& call, const v1::OpenRequest& request, v1::OpenResponse& response);
void handle(const CallContext& call, const v1::OpenManyRequest& request,
            const Send<v1::OpenManyResponse>& send);
void handle(const CallContext& call, const v1::ListRequest& request, v1::ListResponse& response);
void handle(const CallContext& call, const v1::WatchRequest& request,
            const Send<v1::WatchResponse>& send);
void handle(const CallContext& call, const v1::DeleteRequest& request,
            v1::DeleteResponse& response);
void handle(const CallContext& call, const v1::PinRequest& request, v1::PinResponse& response);
void handle(const CallContext& call, const v1::UnpinRequest& request, v1::UnpinResponse& response);
void handle(const CallContext& call, const v1::ListHoldersRequest& request,
            v1::ListHoldersResponse& response);
void handle(const CallContext& call, const v1::StatusRequest& request,
            v1::StatusResponse& response);

// On a bundle's versions.
void handle(const CallContext& call, const v1::VersionsRequest& request,
            v1::VersionsResponse& response);
void handle(const CallContext& call, const v1::RollbackRequest& request,
            v1::RollbackResponse& response);
void handle(const CallContext& call, const v1::FlushRequest& request, v1::FlushResponse& response);

// On values.
void handle(const CallContext& call, const v1::PutRequest& request, v1::PutResponse& response);
void handle(const CallContext& call, const v1::ReadRequest& request,
            const Send<v1::ReadResponse>& send);
void handle(const CallContext& call, const v1::ExportRequest& request,
            const Send<v1::ExportResponse>& send);
void handle(const CallContext& call, v1::WriteRequest& first,
            const Receive<v1::WriteRequest>& receive, v1::WriteResponse& response);
void handle(const CallContext& call, v1::PublishRequest& first,
            const Receive<v1::PublishRequest>& receive, v1::PublishResponse& response);
void handle(const CallContext& call, const v1::ApplyRequest& request, v1::ApplyResponse& response);

// On rows and messages. They take the data out of their requests.
void read_table(const CallContext& call, BindingPtr table, const v1::ReadRequest& request,
                const Send<v1::ReadResponse>& send);
void handle(const CallContext& call, v1::AppendRequest& request, v1::AppendResponse& response);
void handle(const CallContext& call, v1::SendRequest& request, v1::SendResponse& response);
void handle(const CallContext& call, v1::ReceiveRequest& request,
            const Conversation<v1::ReceiveRequest, v1::ReceiveResponse>& client);

// On locks and versions.
void handle(const CallContext& call, const v1::LockRequest& request,
            const Send<v1::LockResponse>& send);
void handle(const CallContext& call, const v1::UnlockRequest& request,
            v1::UnlockResponse& response);
void handle(const CallContext& call, const v1::WaitRequest& request, v1::WaitResponse& response);
void handle(const CallContext& call, const v1::ListLocksRequest& request,
            v1::ListLocksResponse& response);

// The request must outlive it.
template <typename Request>
Selection selection_in(const Request& request) {
  Selection selection{
      request.name(),
      [&request](Layout layout) { return proto::sliced(std::move(layout), request.slice()); },
      request.lock_token()};
  if constexpr (requires { request.rows(); }) {
    const auto& rows = request.rows().values();
    if (request.has_rows()) selection.rows = Dims(rows.data(), rows.size());
  }
  return selection;
}

template <typename Message>
std::optional<DType> dtype_in(const Message& message) {
  if (message.dtype() == v1::D_TYPE_UNSPECIFIED) return std::nullopt;
  return dtype_from_number(message.dtype());
}

template <typename Request>
std::optional<std::uint64_t> if_version(const Request& request) {
  return request.has_if_version() ? std::optional(request.if_version()) : std::nullopt;
}

template <typename Request>
RetentionChange retention_in(const Request& request) {
  RetentionChange change;
  if (request.has_keep()) change.keep = checked_keep(request.keep());
  if (request.has_persist()) change.persist = request.persist();
  if (request.has_evictable()) change.evictable = request.evictable();
  return change;
}

template <typename Request>
MemorySpace space_for(const ServerState& store, const Request& request) {
  if (request.undo_bytes() != 0 && !request.atomic())
    fail_invalid("undo_bytes is only for an atomic tensor");
  if (request.atomic() && !request.device().empty() && request.device() != "cpu")
    fail(ErrorCode::kUnsupported, "only a tensor in host memory can be atomic");
  MemorySpace space = store.gpus().resolve(request.device(), proto::decode(request.cuda_sharing()));
  if (request.atomic())
    space.undo_bytes = request.undo_bytes() != 0 ? request.undo_bytes() : kMaxBytes;
  return space;
}

}  // namespace tensord::server
