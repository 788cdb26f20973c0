// What the Python package needs of channels beyond their public interface.
#pragma once

#include <tensord/channel.h>

#include "core/contents.h"

namespace tensord::internal {

struct TENSORD_API ChannelAccess {
  // A field's position in Channel::fields().
  static std::size_t field_index(const SlotView& view, std::optional<std::string_view> key);

  // Its memory, without the cost of a Tensor. A free-form message is field 0.
  static std::shared_ptr<std::byte> field_memory(const SlotView& view, std::size_t field);

  // Consumes a message, but leaves it readable.
  static void consume_and_keep(SlotView& message);

  // Of a free-form message: what it holds, its bytes until it is let go, and those as a tensor.
  static Contents contents(const SlotView& message);
  static std::span<const std::byte> envelope(const SlotView& message);
  static Tensor envelope_tensor(const SlotView& message);

  // For an event loop, which polls: as Channel::fileno() for senders, and what a wait would throw.
  static int senders_fileno(const Channel& channel);
  [[noreturn]] static void time_out(const Channel& channel, bool is_sending, Timeout waited);

  // Whether a purge has closed it, which is no proper end of a loop.
  static bool is_purged(const Channel& channel) noexcept;
};

}  // namespace tensord::internal
