// Packing operands as a free-form message, whose format is in proto/envelope.h.
#pragma once

#include "client/bundle/plan.h"
#include "proto/envelope.h"

namespace tensord::internal {

// A message that is ready to be copied into a slot. The operands must outlive it.
class Envelope {
 public:
  // Refuses what publish() would.
  Envelope(const std::vector<std::pair<std::string, Operand>>& tensors, const Metadata& metadata);

  const proto::EnvelopeLayout& layout() const noexcept { return layout_; }

  void write(std::span<std::byte> slot);

 private:
  Sources sources_;
  Plan plan_;
  proto::EnvelopeLayout layout_;
};

}  // namespace tensord::internal
