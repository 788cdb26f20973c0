// Sparse slabs: how the daemon learns which of a slab's small tensors are still held, so that it
// can free the pages of the others. The kernel's count of references says that only of a whole
// file.
//
// A sparse slab is a segment with holes, followed by a HoldTable. Each mapping has a *row* there,
// with a bit for each lock cell. The row counts while its byte of the file is locked, so a death
// needs no clean-up. A description that locks kHoldsAllByte holds every tensor, and each is handed
// out so: a client that knows nothing of this table is therefore safe.
//
// A client sets its bit, and then looks at `freed`. The daemon sets `freed`, and then looks at the
// rows. So one of them sees the other.
//
// A mapping that holds nothing must not stand in the daemon's way. So the client also looks at the
// header's `epoch`, and maps the slab anew if the daemon has raised that since it mapped it.
#pragma once

#include <array>
#include <optional>

#include "shm/segment.h"

namespace tensord::shm {

inline constexpr std::uint32_t kSparseLocks = 4096;
inline constexpr std::uint32_t kHoldRows = 1024;
inline constexpr std::uint64_t kRowBytes = std::uint64_t{3} << 32;  // For numbered_byte().

using HoldBits = std::array<std::uint64_t, kSparseLocks / 64>;

struct HoldMarks {
  // Counts the times that a process has moved its bits to another row, as it does after a fork. The
  // daemon could miss both rows, so it discards what it has read meanwhile.
  std::uint64_t moves = 0;
  HoldBits freed{};    // The daemon's: no new holder may come.
  HoldBits exposed{};  // The daemon's: handed to a client that sets no bits, so never freed.
  HoldBits taken{};    // The clients': someone has held it, so its creator is not awaited.
};

struct HoldRow {
  std::uint64_t pid = 0;  // For people.
  HoldBits held{};
};

// At file_bytes(). The daemon allocates its first page, and a client that of its row.
struct HoldTable {
  HoldMarks marks;
  std::array<HoldRow, kHoldRows> rows;
};

constexpr std::uint64_t row_offset(std::uint32_t row) noexcept {
  return offsetof(HoldTable, rows) + row * sizeof(HoldRow);
}

inline std::uint64_t file_length(const Header& header) noexcept {
  return file_bytes(header) + (header.is_sparse != 0 ? sizeof(HoldTable) : 0);
}

// A sparse slab's ticket ends in 16 zeros. A reference has 1 + the index of its tensor's lock
// there, so that a pin keeps that tensor alone, and the ticket stops working once it is freed.
inline constexpr std::uint64_t kTicketIndexMask = 0xFFFF;

constexpr Ticket slab_ticket(const Ticket& ticket) noexcept {
  return {ticket[0], ticket[1] & ~kTicketIndexMask};
}
constexpr Ticket tensor_ticket(const Ticket& slab, std::uint32_t lock_index) noexcept {
  return {slab[0], slab[1] | (lock_index + 1)};
}
constexpr std::optional<std::uint32_t> lock_index_in(const Ticket& ticket) noexcept {
  const auto number = static_cast<std::uint32_t>(ticket[1] & kTicketIndexMask);
  return number != 0 ? std::optional(number - 1) : std::nullopt;
}

}  // namespace tensord::shm
