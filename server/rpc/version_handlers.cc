// The calls on a bundle's earlier versions, and on its copy on disk.
#include "server/rpc/handlers.h"

namespace tensord::server {

void handle(const CallContext& call, const v1::VersionsRequest& request,
            v1::VersionsResponse& response) {
  const std::vector<std::uint64_t> versions = call.store.registry().versions(request.name());
  response.mutable_versions()->Add(versions.begin(), versions.end());
}

void handle(const CallContext& call, const v1::RollbackRequest& request,
            v1::RollbackResponse& response) {
  const auto version = request.has_version() ? std::optional(request.version()) : std::nullopt;
  response.set_version(
      call.store.registry().rollback(request.name(), version, request.request_id()));
}

void handle(const CallContext& call, const v1::FlushRequest& request, v1::FlushResponse& response) {
  const std::chrono::duration<std::uint64_t, std::micro> wait(request.wait_micros());
  const Timeout timeout = request.has_wait_micros() ? Timeout(wait) : kForever;
  response.set_version(call.store.registry().flush(request.name(), timeout, call.cancelled));
}

}  // namespace tensord::server
