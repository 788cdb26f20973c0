#include "client/channel/envelope.h"

#include <algorithm>
#include <cstring>

#include "proto/checksum.h"
#include "proto/convert.h"
#include "shm/channel/ring_format.h"

namespace tensord::internal {
namespace {

std::vector<DType> dtypes_of(const std::vector<ops::View>& views) {
  std::vector<DType> dtypes(views.size());
  std::ranges::transform(views, dtypes.begin(), &ops::View::dtype);
  return dtypes;
}

std::uint64_t first_storage(std::uint64_t description_bytes) noexcept {
  return round_up(sizeof(EnvelopeHead) + description_bytes, kStorageAlignment);
}

}  // namespace

Envelope::Envelope(const std::vector<std::pair<std::string, Operand>>& tensors,
                   const Metadata& metadata)
    : sources_(tensors), plan_(sources_.views, dtypes_of(sources_.views)) {
  std::uint64_t end = 0;
  for (const std::uint64_t size : plan_.sizes) {
    offsets_.push_back(round_up(end, kStorageAlignment));
    end = offsets_.back() + size;
    value_bytes_ += size;
    if (end > kMaxBytes) fail_invalid("the size overflows: the limit is ", format_bytes(kMaxBytes));
  }
  Contents contents{{}, metadata};
  for (std::size_t i = 0; const PlacedMember& member : plan_.members) {
    const Storage storage{static_cast<std::uint32_t>(member.storage), offsets_[member.storage],
                          plan_.sizes[member.storage]};
    contents.members.push_back({tensors[i++].first, storage, layout_of(member.placement)});
  }
  check_keys(contents);
  for (const auto& [key, text] : metadata)
    value_bytes_ += key.starts_with("tensord.") ? 0 : text.size();
  v1::Contents description;
  proto::encode(contents, description);
  description_ = description.SerializeAsString();
  bytes_ = first_storage(description_.size()) + end;
  // Only to refuse a torn source now: to hold its lock while we wait for a slot would stall
  // writers.
  if (!sources_.requests.empty()) lock_for_op(sources_.requests);
}

std::uint64_t Envelope::counted_bytes() const noexcept {
  return std::max(value_bytes_, bytes_ - std::min(bytes_, shm::kEnvelopeAllowance));
}

void Envelope::write(std::span<std::byte> slot) {
  const EnvelopeHead head{description_.size(), proto::Checksum::of(description_)};
  std::memcpy(slot.data(), &head, sizeof head);
  std::memcpy(slot.data() + sizeof head, description_.data(), description_.size());
  std::byte* const storages = slot.data() + first_storage(description_.size());
  const shm::LockSet locks = lock_for_op(sources_.requests);
  plan_.fill([&](std::size_t storage, const Layout& layout) {
    return ops::view_of(storages + offsets_[storage], layout);
  });
}

Contents open_envelope(std::span<const std::byte> message) {
  EnvelopeHead head;
  if (message.size() >= sizeof head) std::memcpy(&head, message.data(), sizeof head);
  if (head.description_bytes > message.size() ||
      first_storage(head.description_bytes) > message.size())
    fail_invalid("its header does not fit in its ", message.size(), " bytes");
  const std::string text(reinterpret_cast<const char*>(message.data()) + sizeof head,
                         head.description_bytes);
  v1::Contents description;
  if (proto::Checksum::of(text) != head.checksum || !description.ParseFromString(text))
    fail_invalid("its header fails its checksum");
  Contents contents = proto::decode(description);
  const std::uint64_t start = first_storage(head.description_bytes);
  check_keys(contents);
  for (Member& member : contents.members) {
    check_placement(member, UINT32_MAX, message.size() - start);
    member.storage.byte_offset += start;
  }
  return contents;
}

}  // namespace tensord::internal
