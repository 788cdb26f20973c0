// The calls that send values.
#include "core/fail.h"
#include "core/names.h"
#include "proto/checksum.h"
#include "proto/convert.h"
#include "server/rpc/handlers.h"
#include "server/values/value_stream.h"

namespace tensord::server {
namespace {

// Whether the tensor has left that version, or is torn. False once its name has been rebound.
bool await_change(const CallContext& call, const Binding& binding,
                  const v1::ExportRequest& request) {
  DataCall data(call);
  const Target target = data.attachments.tensors(binding, request.name()).front();
  while (!target.storage_lock().wait(request.unless().version(), Deadline(kInterruptInterval))) {
    if (call.cancelled()) throw Interrupted();
    data.attachments.check_intact();
    if (!call.store.registry().is_at(request.name(), binding.record.revision)) return false;
  }
  return true;
}

BindingPtr binding_to_export(const CallContext& call, const v1::ExportRequest& request) {
  Registry& registry = call.store.registry();
  if (!request.has_unless()) return registry.open(request.name());
  const std::uint64_t known =
      request.unless().store_id() == call.store.id() ? request.unless().revision() : 0;
  if (BindingPtr binding = registry.open(request.name(), 0, kForever, call.cancelled);
      binding->record.revision != known ||
      (binding->record.kind == EntryKind::kTensor && await_change(call, *binding, request))) {
    return binding;
  }
  return registry.open(request.name(), known, kForever, call.cancelled);
}

}  // namespace

void handle(const CallContext& call, const v1::ReadRequest& request,
            const Send<v1::ReadResponse>& send) {
  DataCall data(call);
  Target target = data.attachments.tensor(request.name());
  target.layout = proto::sliced(target.layout, request.slice());
  data.lock({{target.lock.get(), shm::Mode::kRead, request.allow_torn()}}, request.lock_token());
  v1::ReadResponse response;
  response.set_dtype(static_cast<v1::DType>(target.layout.dtype));
  response.mutable_shape()->Add(target.layout.shape.begin(), target.layout.shape.end());
  response.set_version(data.version(target));
  stream_values(data, std::array{target.view()}, [&](std::string piece) {
    response.set_data(std::move(piece));
    send(response);
  });
}

void handle(const CallContext& call, const v1::ExportRequest& request,
            const Send<v1::ExportResponse>& send) {
  check_name(request.name());
  BindingPtr binding = binding_to_export(call, request);
  DataCall data(call);
  const std::vector<Target> members = data.attachments.tensors(*binding, request.name());
  v1::Manifest manifest;
  manifest.set_kind(static_cast<v1::Kind>(binding->record.kind));
  manifest.mutable_stamp()->set_store_id(call.store.id());
  manifest.mutable_stamp()->set_revision(binding->record.revision);
  proto::encode(binding->record.contents, *manifest.mutable_contents());
  binding.reset();

  std::map<std::uint32_t, Target> storages;  // By slot, and as bytes.
  std::vector<shm::LockRequest> requests;
  std::vector<ops::View> views;
  for (const Target& member : members) storages.try_emplace(member.storage.lock_index, member);
  for (auto& [slot, storage] : storages) {
    storage.layout =
        contiguous_layout({static_cast<std::int64_t>(storage.storage.byte_size)}, DType::kUInt8);
    requests.push_back({storage.lock.get(), shm::Mode::kRead});
    views.push_back(storage.view());
  }
  data.lock(std::move(requests), "");
  if (manifest.kind() == v1::KIND_TENSOR)
    manifest.mutable_stamp()->set_version(data.version(members.front()));

  proto::Checksum checksum;
  v1::ExportResponse response;
  stream_values(data, views, [&](std::string piece) {
    // Even the manifest must not be sent from the thread that holds the locks.
    if (!response.has_data()) {
      response.set_manifest(manifest.SerializeAsString());
      checksum.add(response.manifest());
      send(response);
    }
    checksum.add(piece);
    response.set_data(std::move(piece));
    send(response);
  });
  response.set_checksum(checksum.value());
  send(response);
}

}  // namespace tensord::server
