// Handing a tensor to another process.
#include "client/attach.h"
#include "client/handles.h"
#include "core/random.h"
#include "proto/convert.h"
#include "reference.pb.h"

namespace tensord {

std::string Tensor::make_reference(Timeout lifetime) const {
  const internal::TensorImpl& impl = internal::impl_of(*this);
  return internal::operation("make_reference", impl, [&] {
    wire::Reference reference;
    client::encode(impl.segment().key(), *reference.mutable_segment());
    proto::encode(Member{name(), impl.storage, impl.layout}, *reference.mutable_member());
    reference.set_readonly(readonly());
    reference.set_pin_id(random_u64());

    v1::PinRequest request;
    request.set_pin_id(reference.pin_id());
    *request.mutable_segment() = reference.segment();
    request.set_lifetime_micros(static_cast<std::uint64_t>(lifetime.duration().count()) / 1000);
    v1::PinResponse response;
    impl.store->link().call("Pin", request, response);
    return reference.SerializeAsString();
  });
}

Tensor Store::claim(const std::string& reference) const {
  return with_context("claim", [&] {
    wire::Reference parsed;
    if (!parsed.ParseFromString(reference) || !parsed.has_member())
      fail_invalid("the bytes are not a reference to a tensor");
    Contents contents{{proto::decode(parsed.member())}, {}};
    auto segment =
        client::attach(impl_->link(), parsed.segment(),
                       parsed.readonly() ? shm::Access::kReadOnly : shm::Access::kReadWrite);
    if (!segment) {
      fail(ErrorCode::kNotFound,
           "the tensor has been freed: its reference expired or was claimed already, and nobody "
           "holds it");
    }
    check_placement(contents, segment->slot_count(), segment->data().size());

    v1::UnpinRequest request;
    request.set_pin_id(parsed.pin_id());
    v1::UnpinResponse response;
    impl_->link().call("Unpin", request, response);
    return make_tensor(impl_, std::move(segment), parsed.member().key(),
                       std::move(contents.members[0]));
  });
}

std::shared_ptr<void> Tensor::map_copy_on_write() const {
  const internal::TensorImpl& impl = internal::impl_of(*this);
  return internal::operation("map_copy_on_write", impl, [&] {
    const shm::Segment& segment = impl.segment();
    const auto fds = impl.store->link().fetch_descriptors(
        {.segment = segment.id(), .ticket = segment.key().ticket});
    // Only this storage's pages, so that a write cannot leave a neighbour's view stale.
    const std::uint64_t start = segment.data_offset() + impl.storage.byte_offset;
    const std::uint64_t lead = start % shm::page_bytes();
    const std::uint64_t size =
        round_up(lead + std::max<std::uint64_t>(impl.storage.byte_size, 1), shm::page_bytes());
    const auto mapping =
        std::make_shared<shm::Mapping>(fds[0].get(), start - lead, size, shm::Access::kCopyOnWrite);
    return std::shared_ptr<void>(mapping, mapping->data() + lead);
  });
}

}  // namespace tensord
