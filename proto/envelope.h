// The format of a free-form message. It is part of the segment's format, and a test pins it.
//
//   EnvelopeHead | description | padding | storages
//
// The description is a tensord.v1.Contents, as for a bundle. Its offsets count from the first
// storage, which starts at a multiple of kStorageAlignment. The message's rows are its size.
#pragma once

#include <functional>
#include <span>

#include "core/contents.h"

namespace tensord::proto {

struct EnvelopeHead {
  std::uint64_t description_bytes = 0;
  std::uint64_t checksum = 0;  // XXH3 of the description.
};

// Where everything goes in a message.
class EnvelopeLayout {
 public:
  // The storages have these sizes, and a member names its own by the lock index alone. Refuses what
  // a bundle could not have.
  EnvelopeLayout(Contents contents, std::span<const std::uint64_t> sizes);

  std::uint64_t bytes() const noexcept { return bytes_; }

  // Refuses a message that is too large for the channel of that label, whose slots have `allowance`
  // bytes more than its capacity.
  void check_fits(std::uint64_t capacity, std::uint64_t allowance,
                  const std::function<std::string()>& label) const;

  // Writes all but the storages.
  void write_head(std::span<std::byte> slot) const;

  // From the start of the message.
  std::uint64_t offset_of(std::size_t storage) const noexcept;

 private:
  std::vector<std::uint64_t> offsets_;
  std::string description_;
  std::uint64_t value_bytes_ = 0;
  std::uint64_t bytes_ = 0;
};

// What a message holds, with offsets that count from its start. Throws if it is damaged.
Contents open_envelope(std::span<const std::byte> message);

}  // namespace tensord::proto
