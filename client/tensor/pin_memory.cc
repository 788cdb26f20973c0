// pin_memory() of a tensor, a bundle and a channel.
#include "client/bundle/bundle_impl.h"
#include "client/channel/channel_impl.h"
#include "client/channel/pinned_buffers.h"
#include "client/store/pinned_memory.h"

namespace tensord {

Tensor Tensor::pin_memory() const {
  const internal::TensorImpl& impl = internal::impl_of(*this);
  internal::operation("pin_memory", impl, [&] { client::pin(impl.lock->segment, impl.storage); });
  return *this;
}

Bundle Bundle::pin_memory() const {
  internal::operation("pin_memory", name(), [&] { client::pin(impl_->segment); });
  return *this;
}

Channel Channel::pin_memory() const {
  internal::ChannelImpl& channel = *impl_;
  internal::operation("pin_memory", name().empty() ? kUnnamed : Name(name()), [&] {
    client::pin(channel.segment);
    if (channel.is_pinned) return;
    std::vector<std::uint64_t> sizes;
    for (const Tensor& field : channel.fields_of(0)) sizes.push_back(field.nbytes());
    const auto buffers = std::make_shared<internal::PinnedBuffers>(sizes);
    const std::lock_guard lock(fork_mutex());
    if (!channel.is_pinned) channel.pinned_buffers = buffers;
    channel.is_pinned = true;
  });
  return *this;
}

}  // namespace tensord
