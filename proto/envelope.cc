#include "proto/envelope.h"

#include <algorithm>
#include <cstring>

#include "core/fail.h"
#include "proto/checksum.h"
#include "proto/convert.h"

namespace tensord::proto {
namespace {

std::uint64_t first_storage(std::uint64_t description_bytes) noexcept {
  return round_up(sizeof(EnvelopeHead) + description_bytes, kStorageAlignment);
}

}  // namespace

EnvelopeLayout::EnvelopeLayout(Contents contents, std::span<const std::uint64_t> sizes) {
  std::uint64_t end = 0;
  for (const std::uint64_t size : sizes) {
    offsets_.push_back(round_up(end, kStorageAlignment));
    end = offsets_.back() + size;
    value_bytes_ += size;
    if (end > kMaxBytes) fail_invalid("the size overflows: the limit is ", format_bytes(kMaxBytes));
  }
  for (Member& member : contents.members) {
    const std::uint32_t index = member.storage.lock_index;
    member.storage = {index, offsets_[index], sizes[index]};
  }
  check_keys(contents);
  for (const auto& [key, text] : contents.metadata)
    value_bytes_ += key.starts_with("tensord.") ? 0 : text.size();
  v1::Contents description;
  encode(contents, description);
  description_ = description.SerializeAsString();
  bytes_ = first_storage(description_.size()) + end;
}

// What counts is its values and text, or all but the allowance if that is more.
void EnvelopeLayout::check_fits(std::uint64_t capacity, std::uint64_t allowance,
                                const std::function<std::string()>& label) const {
  const std::uint64_t size = std::max(value_bytes_, bytes_ - std::min(bytes_, allowance));
  if (size <= capacity) return;
  fail_invalid("the message has ", size, " bytes (", format_bytes(size), ") but the capacity of ",
               label(), " is ", capacity, " (", format_bytes(capacity),
               "); send less, or create the channel with more");
}

void EnvelopeLayout::write_head(std::span<std::byte> slot) const {
  const EnvelopeHead head{description_.size(), Checksum::of(description_)};
  std::memcpy(slot.data(), &head, sizeof head);
  std::memcpy(slot.data() + sizeof head, description_.data(), description_.size());
}

std::uint64_t EnvelopeLayout::offset_of(std::size_t storage) const noexcept {
  return first_storage(description_.size()) + offsets_[storage];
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
  if (Checksum::of(text) != head.checksum || !description.ParseFromString(text))
    fail_invalid("its header fails its checksum");
  Contents contents = decode(description);
  const std::uint64_t start = first_storage(head.description_bytes);
  check_keys(contents);
  for (Member& member : contents.members) {
    check_placement(member, UINT32_MAX, message.size() - start);
    member.storage.byte_offset += start;
  }
  return contents;
}

}  // namespace tensord::proto
