// Handing a tensor, a bundle, a channel or a table to another process.
#include "client/store/references.h"

#include <unistd.h>

#include "client/bundle/bundle_impl.h"
#include "client/channel/channel_impl.h"
#include "client/store/attach.h"
#include "client/table/table_impl.h"
#include "os/random.h"
#include "proto/convert.h"
#include "reference.pb.h"

namespace tensord {

using internal::Attached;
using internal::Route;
using internal::StoreImpl;
using internal::TensorImpl;

namespace {

std::string pin(StoreImpl& store, const std::string& name, const Attached& what, const Route& route,
                bool is_a_copy = false) {
  if (store.is_private()) {
    fail_invalid(
        "it was computed from what pickle loaded, and is in no store, so other processes "
        "cannot share it; copy it into one with store.tensor or store.publish");
  }
  client::DroppedStorages::never_reuse(what.segment);
  client::finish_writes(*what.segment);
  wire::Reference reference;
  client::encode(*what.segment, *reference.mutable_segment(),
                 what.kind == EntryKind::kTensor
                     ? std::optional(what.contents.members[0].storage.lock_index)
                     : std::nullopt);
  proto::encode(what.contents, *reference.mutable_contents());
  reference.set_readonly(is_a_copy || what.segment->access() == MapMode::kReadOnly);
  reference.set_pin_id(random_u64());
  reference.set_name(name);
  reference.set_kind(static_cast<v1::Kind>(what.kind));
  reference.set_version(what.revision);

  v1::PinRequest request;
  request.set_pin_id(reference.pin_id());
  *request.mutable_segment() = reference.segment();
  request.set_lifetime_micros(static_cast<std::uint64_t>(route.lifetime.duration().count()) / 1000);
  v1::Sender& sender = *request.mutable_sender();
  sender.set_session(internal::lasting_session(store, *what.segment));
  sender.set_carrier(route.carrier);
  sender.set_is_needed_to_claim(route.ends_with_sender);
  sender.set_name(name);
  v1::PinResponse response;
  with_context("make_reference", [&] { store.link().call("Pin", request, response); });
  return reference.SerializeAsString();
}

// Returns the name too.
std::pair<std::string, Attached> redeem(StoreImpl& store, const std::string& bytes,
                                        EntryKind kind) {
  return with_context("claim", [&] {
    wire::Reference reference;
    if (!reference.ParseFromString(bytes) || reference.kind() != static_cast<v1::Kind>(kind) ||
        (kind == EntryKind::kTensor && reference.contents().members_size() != 1)) {
      fail_invalid("the bytes are not a reference to a ", to_string(kind));
    }
    const auto access = reference.readonly() ? MapMode::kReadOnly : MapMode::kReadWrite;
    Attached attached{kind, reference.version(),
                      client::attach(store.link(), reference.segment(), access),
                      proto::decode(reference.contents())};
    // A staged bundle's reference may be claimed after the commit.
    if (attached.segment && access == MapMode::kReadWrite && attached.segment->is_sealed())
      attached.segment = client::attach(store.link(), reference.segment(), MapMode::kReadOnly);
    if (attached.segment)
      attached.segment = client::hold(store.link(), attached.segment, attached.contents);
    if (!attached.segment) {
      fail(ErrorCode::kNotFound,
           "it has been freed: nobody holds it, and its reference was claimed already, expired, or "
           "outlived its sender");
    }
    attached.check();

    v1::UnpinRequest request;
    request.set_pin_id(reference.pin_id());
    v1::UnpinResponse response;
    store.link().call("Unpin", request, response);
    return std::pair(reference.name(), std::move(attached));
  });
}

}  // namespace

shm::SessionId internal::lasting_session(const StoreImpl& store, const shm::Segment& segment) {
  static constinit std::map<std::string, std::shared_ptr<shm::Liveness>>* by_socket = nullptr;
  const shm::SessionId session = segment.liveness().self();
  const std::lock_guard lock(fork_mutex());
  if (by_socket == nullptr) by_socket = new std::map<std::string, std::shared_ptr<shm::Liveness>>;
  if (by_socket->insert_or_assign(store.socket(), segment.shared_liveness()).second) {
    std::erase_if(*by_socket, [&](const auto& each) {
      return each.first != store.socket() && access(lock_file_path(each.first).c_str(), F_OK) != 0;
    });
  }
  return session;
}

std::string internal::make_reference(const Tensor& tensor, const Route& route) {
  const shm::Home home = impl_of(tensor).segment().home();
  if (home == shm::Home::kSlot) {
    fail_invalid(
        "make_reference: a sender's view of a slot cannot go to another process; let that "
        "process call send, or pass a clone");
  }
  // A message's slot moves on. Its copy is read-only, or a write to it would be lost silently.
  const Tensor shared = home == shm::Home::kMessage ? tensor.clone() : tensor;
  const TensorImpl& impl = impl_of(shared);
  return pin(*impl.store, shared.name(),
             {EntryKind::kTensor, 0, impl.lock->segment, {{{"", impl.storage, impl.layout}}, {}}},
             route, home == shm::Home::kMessage);
}

std::string internal::make_reference(const Bundle& bundle, const Route& route) {
  const BundleImpl& impl = Access::impl(bundle);
  Attached whole{EntryKind::kBundle, impl.version, impl.segment, {{}, bundle.metadata()}};
  for (const auto& [key, tensor] : bundle)
    whole.contents.members.push_back({key, impl_of(tensor).storage, impl_of(tensor).layout});
  return pin(*impl.store, impl.name, whole, route);
}

std::string internal::make_reference(const Table& table, const Route& route) {
  const TableImpl& impl = Access::impl(table);
  return pin(*impl.store, impl.name,
             {EntryKind::kTable, 0, impl.append_lock->segment, {{}, {}, {}, impl.spec}}, route);
}

void internal::drop_references(const Store& store, std::uint64_t carrier) {
  v1::UnpinRequest request;
  request.set_carrier(carrier);
  v1::UnpinResponse response;
  Access::impl(store).link().call("Unpin", request, response);
}

std::string Tensor::make_reference(Timeout lifetime) const {
  return internal::make_reference(*this, {lifetime});
}

std::string Bundle::make_reference(Timeout lifetime) const {
  return internal::make_reference(*this, {lifetime});
}

std::string Channel::make_reference(Timeout lifetime) const {
  return pin(*impl_->store, name(), {EntryKind::kChannel, 0, impl_->segment, impl_->contents},
             {lifetime});
}

std::string Table::make_reference(Timeout lifetime) const {
  return internal::make_reference(*this, {lifetime});
}

Table Store::claim_table(const std::string& reference) const {
  auto [name, attached] = redeem(*impl_, reference, EntryKind::kTable);
  return make_table(impl_, name, std::move(attached));
}

Channel Store::claim_channel(const std::string& reference) const {
  auto [name, attached] = redeem(*impl_, reference, EntryKind::kChannel);
  return make_channel(impl_, name, std::move(attached));
}

Tensor Store::claim(const std::string& reference) const {
  auto [name, attached] = redeem(*impl_, reference, EntryKind::kTensor);
  return make_tensor(impl_, std::move(attached.segment), std::move(name),
                     std::move(attached.contents.members[0]));
}

Bundle Store::claim_bundle(const std::string& reference) const {
  auto [name, attached] = redeem(*impl_, reference, EntryKind::kBundle);
  return make_bundle(impl_, name, std::move(attached));
}

}  // namespace tensord
