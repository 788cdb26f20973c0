// The calls that say where the memory is.
#include <unistd.h>

#include "server/rpc/handlers.h"

namespace tensord::server {

void handle(const CallContext& call, const v1::ListPinsRequest& /*request*/,
            v1::ListPinsResponse& response) {
  constexpr int kMostListed = 1000;
  const shm::Liveness& liveness = *call.store.liveness();
  for (const Pins::Group& group : call.store.pins().survey()) {
    if (response.pinned_size() == kMostListed) break;
    v1::Pinned& out = *response.add_pinned();
    out.set_name(group.name);
    out.set_byte_size(group.bytes);
    out.set_pin_count(group.count);
    if (group.session == 0) continue;
    out.set_sender(liveness.describe(group.session));
    out.set_sender_has_gone(!liveness.is_alive(group.session));
  }
}

void handle(const CallContext& call, const v1::StatusRequest& /*request*/,
            v1::StatusResponse& response) {
  const Usage usage = call.store.usage();
  const Registry::Counts counts = call.store.registry().counts();
  response.set_version(TENSORD_VERSION);
  response.set_pid(getpid());
  response.set_limit_bytes(usage.limit_bytes);
  response.set_used_bytes(usage.used_bytes);
  response.set_unnamed_bytes(usage.unnamed_bytes);
  response.set_stranded_bytes(usage.stranded_bytes);
  response.set_pooled_bytes(usage.pooled_bytes);
  response.set_tensor_count(counts.tensors);
  response.set_bundle_count(counts.bundles);
  response.set_channel_count(counts.channels);
  response.set_segment_count(usage.segment_count);
  response.set_deleted_bytes(usage.deleted_bytes);
  response.set_store_id(call.store.id());
  for (const GpuUsage& gpu : call.store.gpus().usage()) {
    v1::GpuStatus& out = *response.add_gpus();
    out.set_uuid(gpu.properties.uuid);
    out.set_name(gpu.properties.name);
    out.set_limit_bytes(gpu.limit_bytes);
    out.set_used_bytes(gpu.used_bytes);
  }
}

}  // namespace tensord::server
