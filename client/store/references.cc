// Handing a tensor or a bundle to another process.
#include "client/bundle/bundle_impl.h"
#include "client/channel/channel_impl.h"
#include "client/store/attach.h"
#include "os/random.h"
#include "proto/convert.h"
#include "reference.pb.h"

namespace tensord {

using internal::Attached;
using internal::impl_of;
using internal::StoreImpl;
using internal::TensorImpl;

namespace {

std::string pin(StoreImpl& store, const std::string& name, const Attached& what, Timeout lifetime) {
  client::finish_writes(*what.segment);
  wire::Reference reference;
  client::encode(*what.segment, *reference.mutable_segment());
  proto::encode(what.contents, *reference.mutable_contents());
  reference.set_readonly(what.segment->access() == MapMode::kReadOnly);
  reference.set_pin_id(random_u64());
  reference.set_name(name);
  reference.set_kind(static_cast<v1::Kind>(what.kind));
  reference.set_version(what.revision);

  v1::PinRequest request;
  request.set_pin_id(reference.pin_id());
  *request.mutable_segment() = reference.segment();
  request.set_lifetime_micros(static_cast<std::uint64_t>(lifetime.duration().count()) / 1000);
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
    if (!attached.segment) {
      fail(ErrorCode::kNotFound,
           "it has been freed: its reference expired or was claimed already, and nobody holds it");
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

std::string Tensor::make_reference(Timeout lifetime) const {
  const TensorImpl& impl = impl_of(*this);
  return pin(*impl.store, name(),
             {EntryKind::kTensor, 0, impl.lock->segment, {{{"", impl.storage, impl.layout}}, {}}},
             lifetime);
}

std::string Bundle::make_reference(Timeout lifetime) const {
  Attached whole{EntryKind::kBundle, version(), impl_->segment, {{}, metadata()}};
  for (const auto& [key, tensor] : *this)
    whole.contents.members.push_back({key, impl_of(tensor).storage, impl_of(tensor).layout});
  return pin(*impl_->store, name(), whole, lifetime);
}

std::string Channel::make_reference(Timeout lifetime) const {
  return pin(*impl_->store, name(), {EntryKind::kChannel, 0, impl_->segment, impl_->contents},
             lifetime);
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
