// Windows: mappings of one field of one slot, through which its views see it without a copy.
//
// A window can outlast its message's time in the slot. It goes through up to three stages:
//
//   open      The process has the slot. A sender's window writes to it. A receiver's is
//             copy-on-write, so that a redelivered message is always the one that was sent. A
//             subscriber's is read-only, which saves asking the kernel whether it has been written.
//   kept      The slot has been committed or released, but a view is still referenced. The window
//             is copy-on-write, and a pin keeps senders from the slot. In a plain loop the view
//             goes a moment later, and the pin with it.
//   detached  Its pages have been copied, at the same address, and the pin is gone. That happens
//             when a sender needs the slot, and before a fork.
#pragma once

#include <atomic>
#include <chrono>
#include <memory>

#include "client/channel/channel_impl.h"

namespace tensord::internal {

// Thread-safe. Whatever shows its bytes owns it.
class Window : public std::enable_shared_from_this<Window> {
 public:
  // On the first `size` bytes of a field, in a slot that the caller has.
  static std::shared_ptr<Window> open(std::shared_ptr<ChannelImpl> channel, std::uint32_t slot,
                                      std::size_t field, std::uint64_t size, MapMode mode);
  Window(const Window&) = delete;
  Window& operator=(const Window&) = delete;
  ~Window();

  // A writable view of a subscriber's bytes: another window if they still show a slot, or null.
  static std::shared_ptr<Window> reopen_copy_on_write(const std::byte* data);

  std::byte* data() const noexcept { return bytes_.data(); }

  // Call it before the slot is given up. If it throws, the window still writes to the slot.
  void keep();

  // For a process that is about to wait: detaches those of its windows that are in the way.
  static void make_room(const ChannelImpl& channel, bool is_sending) {
    if (channel.kept_windows.load(std::memory_order_relaxed) != 0) [[unlikely]]
      detach_needed(channel, is_sending);
  }

 private:
  using Clock = std::chrono::steady_clock;
  struct Registry;

  Window(std::shared_ptr<ChannelImpl> channel, std::uint32_t slot, std::size_t field, MapMode mode);

  static void detach_needed(const ChannelImpl& channel, bool is_sending);
  static void* tend(void* unused);
  bool is_overdue() const noexcept;
  Mapping& spare() const noexcept;
  void enlist();
  void detach() noexcept;
  void unpin() noexcept;

  std::shared_ptr<ChannelImpl> channel_;
  std::uint32_t slot_;
  std::size_t field_;
  MapMode mode_;
  std::uint32_t generation_ = fork_generation();
  std::uint64_t file_offset_ = 0;  // Of the mapping.
  Mapping mapping_;
  std::span<std::byte> bytes_;

  // Under fork_mutex().
  std::optional<shm::RecordIndex> pin_;
  Clock::time_point kept_at_;
  bool is_detached_ = false;
};

}  // namespace tensord::internal
