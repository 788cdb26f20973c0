// The calls that say where the memory is.
#include <unistd.h>

#include "server/rpc/handlers.h"

namespace tensord::server {
namespace {

void encode_holders(const std::vector<Holder>& holders,
                    google::protobuf::RepeatedPtrField<v1::Holder>& messages) {
  for (const Holder& holder : holders) {
    v1::Holder& out = *messages.Add();
    out.set_name(holder.name);
    out.set_state(static_cast<v1::Held>(holder.state));
    out.set_byte_size(holder.nbytes);
    out.set_pin_count(holder.reference_count);
    out.set_pid(holder.pid);
    out.set_process(holder.process);
    out.set_has_gone(holder.has_gone);
  }
}

}  // namespace

void handle(const CallContext& call, const v1::ListHoldersRequest& /*request*/,
            v1::ListHoldersResponse& response) {
  encode_holders(call.store.holders(true, 1000), *response.mutable_holders());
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
  response.set_table_count(counts.tables);
  response.set_segment_count(usage.segment_count);
  response.set_deleted_bytes(usage.deleted_bytes);
  response.set_store_id(call.store.id());
  response.set_pinned_bytes(usage.pinned_bytes);
  response.set_description_bytes(usage.description_bytes);
  response.set_daemon_bytes(usage.daemon_bytes);
  response.set_catalog_bytes(usage.catalog_bytes);
  response.set_shm_free_bytes(usage.shm_free_bytes);
  response.set_shm_others_bytes(usage.shm_others_bytes);
  response.set_earlier_bytes(usage.earlier_bytes);
  if (!call.is_remote) response.set_data_dir(call.store.disk().folder().path());
  response.set_disk_bytes(call.store.disk().figures().bytes);
  encode_holders(call.store.holders(false, 10), *response.mutable_holders());
  for (const GpuUsage& gpu : call.store.gpus().usage()) {
    v1::GpuStatus& out = *response.add_gpus();
    out.set_uuid(gpu.properties.uuid);
    out.set_name(gpu.properties.name);
    out.set_limit_bytes(gpu.limit_bytes);
    out.set_used_bytes(gpu.used_bytes);
  }
}

}  // namespace tensord::server
