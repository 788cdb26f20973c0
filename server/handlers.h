// The calls of tensord.v1.TensorService, from message to message. They throw Error or Interrupted.
#pragma once

#include "server/store.h"
#include "tensord/v1/tensord.pb.h"

namespace tensord::server {

struct CallContext {
  Store& store;
  Cancelled cancelled;
};

void handle(const CallContext& call, const v1::CreateRequest& request,
            v1::CreateResponse& response);
void handle(const CallContext& call, const v1::CreateChannelRequest& request,
            v1::CreateChannelResponse& response);
void handle(const CallContext& call, const v1::AllocateRequest& request,
            v1::AllocateResponse& response);
void handle(const CallContext& call, const v1::CommitRequest& request,
            v1::CommitResponse& response);
void handle(const CallContext& call, const v1::OpenRequest& request, v1::OpenResponse& response);
void handle(const CallContext& call, const v1::ListRequest& request, v1::ListResponse& response);
void handle(const CallContext& call, const v1::DeleteRequest& request,
            v1::DeleteResponse& response);
void handle(const CallContext& call, const v1::PinRequest& request, v1::PinResponse& response);
void handle(const CallContext& call, const v1::UnpinRequest& request, v1::UnpinResponse& response);
void handle(const CallContext& call, const v1::StatusRequest& request,
            v1::StatusResponse& response);

// Runs until `send` returns false.
void watch(const CallContext& call, const v1::WatchRequest& request,
           const std::function<bool(const v1::WatchResponse&)>& send);

}  // namespace tensord::server
