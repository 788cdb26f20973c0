// The format of a free-form message. It is part of the segment's format, and a test pins it.
//
//   EnvelopeHead | description | padding | storages
//
// The description is a tensord.v1.Contents, as for a bundle. Its offsets count from the first
// storage, which starts at a multiple of kStorageAlignment. The message's rows are its size.
#pragma once

#include <span>

#include "client/bundle/plan.h"
#include "core/contents.h"

namespace tensord::internal {

struct EnvelopeHead {
  std::uint64_t description_bytes = 0;
  std::uint64_t checksum = 0;  // XXH3 of the description.
};

// A message that is ready to be copied into a slot. The operands must outlive it.
class Envelope {
 public:
  // Refuses what publish() would.
  Envelope(const std::vector<std::pair<std::string, Operand>>& tensors, const Metadata& metadata);

  std::uint64_t bytes() const noexcept { return bytes_; }

  // What must fit the capacity: its values and text, or all but the allowance if that is more.
  std::uint64_t counted_bytes() const noexcept;

  void write(std::span<std::byte> slot);

 private:
  Sources sources_;
  Plan plan_;
  std::vector<std::uint64_t> offsets_;  // Of the plan's storages.
  std::string description_;
  std::uint64_t value_bytes_ = 0;
  std::uint64_t bytes_ = 0;
};

// What a message holds, with offsets that count from its start. Throws if it is damaged.
Contents open_envelope(std::span<const std::byte> message);

}  // namespace tensord::internal
