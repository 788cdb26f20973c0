// Making, opening and describing channels.
#include <bit>

#include "client/channel/channel_impl.h"
#include "core/names.h"
#include "shm/channel/senders.h"

namespace tensord {

using internal::ChannelImpl;

namespace {

internal::Readiness readiness_of(shm::Ring& ring, shm::Ring::Side side) {
  return {ring, side, [&ring, side] { return ring.has_news(side, ring.liveness().self()); }};
}

}  // namespace

ChannelImpl::ChannelImpl(std::shared_ptr<StoreImpl> owner, std::string_view given_name,
                         Attached attached)
    : store(std::move(owner)),
      name(given_name),
      segment(std::move(attached.segment)),
      contents(std::move(attached.contents)),
      rows(shm::common_rows(contents)),
      capacity(shm::free_form_capacity(contents)),
      ring(*segment, contents),
      file(store->open_data(*segment, 0, segment->data().size())),
      spares(shm::channel_lock_count(contents)),
      for_senders(readiness_of(ring, shm::Ring::Side::kSenders)),
      for_receivers(readiness_of(ring, shm::Ring::Side::kReceivers)) {
  tensors.reserve(shm::channel_lock_count(contents));
  for (std::uint32_t slot = 0; slot < contents.queue->slots; ++slot) {
    for (std::size_t i = 0; const Member& field : contents.members) {
      tensors.push_back(make_tensor(
          store, segment, field.key.empty() || capacity ? name : str_cat(name, ":", field.key),
          {"", shm::field_storage(contents, slot, i++), field.layout}));
    }
  }
}

std::string ChannelImpl::label() const {
  return name.empty() ? "an unnamed channel" : "the channel " + quote(name);
}

const std::string& Channel::name() const& noexcept { return impl_->name; }
std::size_t Channel::slots() const noexcept { return impl_->contents.queue->slots; }
Store Channel::store() const { return internal::Access::store(impl_->store); }
bool Channel::broadcast() const noexcept { return impl_->contents.queue->is_broadcast; }
std::optional<std::uint64_t> Channel::capacity() const noexcept { return impl_->capacity; }
bool Channel::stale() const noexcept { return impl_->segment->retired() != 0; }
void Channel::close_send() const noexcept { impl_->ring.close(); }

Overflow Channel::overflow() const noexcept {
  return impl_->contents.queue->drops_oldest ? Overflow::kDropOldest : Overflow::kBlock;
}

std::vector<MemberSpec> Channel::fields() const {
  std::vector<MemberSpec> specs;
  if (impl_->capacity) return specs;
  for (const Member& field : impl_->contents.members)
    specs.push_back({field.key, field.layout.shape, field.layout.dtype});
  return specs;
}

ChannelStatus Channel::status() const noexcept {
  const shm::Ring::Census census = impl_->ring.census();
  const shm::RingHeader& header = impl_->ring.header();
  const std::optional<shm::Audience>& audience = impl_->ring.audience();
  return {census.ready,
          census.filling,
          census.held,
          header.next_sequence.load(),
          header.dropped.load(),
          header.closed.load() != 0,
          shm::count_senders(*impl_->segment).living,
          audience ? static_cast<std::uint64_t>(std::popcount(audience->listeners())) : 0};
}

Channel Store::channel(Name name, const Shape& shape, DType dtype,
                       const ChannelOptions& options) const {
  return channel(name, std::vector<MemberSpec>{{"", shape, dtype}}, options);
}

Channel Store::channel(Name name, const std::vector<MemberSpec>& fields,
                       const ChannelOptions& options) const {
  return internal::operation("channel", name, [&] {
    if (name) check_name(*name);
    if (options.slots && (*options.slots < 1 || *options.slots > shm::kMaxChannelSlots))
      fail_invalid("a channel has 1 to ", shm::kMaxChannelSlots, " slots, not ", *options.slots);
    std::vector<Member> members;
    members.reserve(fields.size());
    for (const MemberSpec& field : fields)
      members.push_back({field.key, {}, {field.dtype, field.shape, {}}});
    const Contents one_slot = shm::plan_channel(std::move(members), {.slots = 1});
    return make_channel(impl_, name.value_or(""), impl_->create_channel(name, one_slot, options));
  });
}

Channel Store::channel(Name name, FreeForm messages, const ChannelOptions& options) const {
  const Member field =
      with_context("channel", [&] { return shm::free_form_field(messages.capacity); });
  return channel(name, std::vector<MemberSpec>{{field.key, field.layout.shape, field.layout.dtype}},
                 options);
}

Channel Store::channel(std::string_view name, Timeout timeout) const {
  return internal::operation("channel", name, [&] {
    check_name(name);
    internal::Attached attached = impl_->open(name, MapMode::kReadWrite, 0, timeout);
    internal::check_kind(attached, EntryKind::kChannel, name);
    return make_channel(impl_, name, std::move(attached));
  });
}

}  // namespace tensord
