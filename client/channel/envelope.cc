#include "client/channel/envelope.h"

#include <algorithm>

namespace tensord::internal {
namespace {

std::vector<DType> dtypes_of(const std::vector<ops::View>& views) {
  std::vector<DType> dtypes(views.size());
  std::ranges::transform(views, dtypes.begin(), &ops::View::dtype);
  return dtypes;
}

std::vector<Member> members_of(const Plan& plan,
                               const std::vector<std::pair<std::string, Operand>>& tensors) {
  std::vector<Member> members;
  members.reserve(tensors.size());
  for (std::size_t i = 0; const PlacedMember& member : plan.members) {
    members.push_back({tensors[i++].first,
                       {static_cast<std::uint32_t>(member.storage)},
                       layout_of(member.placement)});
  }
  return members;
}

}  // namespace

Envelope::Envelope(const std::vector<std::pair<std::string, Operand>>& tensors,
                   const Metadata& metadata)
    : sources_(tensors),
      plan_(sources_.views, dtypes_of(sources_.views)),
      layout_({members_of(plan_, tensors), metadata}, plan_.sizes) {
  // Only to refuse a torn source now: to hold its lock while we wait for a slot would stall
  // writers.
  if (!sources_.requests.empty()) lock_for_op(sources_.requests);
}

void Envelope::write(std::span<std::byte> slot) {
  layout_.write_head(slot);
  const shm::LockSet locks = lock_for_op(sources_.requests);
  plan_.fill([&](std::size_t storage, const Layout& layout) {
    return ops::view_of(slot.data() + layout_.offset_of(storage), layout);
  });
}

}  // namespace tensord::internal
