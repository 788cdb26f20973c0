// A slab that has memory only where it has tensors. Its addresses are handed out once, in order. A
// page is allocated for the first tensor on it, and punched out after the last.
//
// A *piece* is one tensor's storage and lock cell. One without a lease is *loose*, and is freed
// once no client holds it: see shm/holds.h.
#pragma once

#include <map>

#include "server/memory/segment_files.h"
#include "server/memory/slab.h"
#include "server/memory/slab_holds.h"

namespace tensord::server {

// Who keeps a segment or a piece inside the daemon. Names and pins are among the leases.
struct Keepers {
  std::uint32_t leases = 0;
  std::uint32_t names = 0;
  std::uint32_t pins = 0;
  std::string name{};  // The last that it had.
};

// Not thread-safe.
class SparseSlab {
 public:
  using Bits = SlabBits;

  struct Piece {
    std::uint32_t offset = 0;
    std::uint32_t bytes = 0;
    Clock::time_point awaited_until{};  // For the client that it was made for.
    Keepers keepers{};
  };

  // An adopted slab takes no more pieces. Those that it has are known only once they are learnt,
  // and no data is punched while an unknown one is held.
  SparseSlab(const SegmentFiles& files, const SegmentRecord& record, bool is_adopted);

  // What a new one takes.
  static std::uint64_t empty_bytes();

  std::uint64_t resident_bytes() const noexcept { return resident_bytes_; }

  // What pieces that nobody wants take, as of the last trim.
  std::uint64_t stranded_bytes() const noexcept { return stranded_bytes_; }

  // What carve() would allocate. Nothing if there is no room, or too much is stranded here.
  std::optional<std::uint64_t> cost_of(std::uint64_t bytes) const;

  // A new loose piece of zeros, if cost_of() allows it.
  Storage carve(std::uint64_t bytes);

  // The same for as many of the first sizes as fit, within `most_bytes` of new pages. These pieces
  // are *extra*: their client may never take them, so they are awaited only briefly.
  std::vector<Storage> carve_extras(std::span<const std::uint64_t> sizes, std::uint64_t most_bytes);
  void give_up_extras();

  // Gives every piece its pages again, after the file was replaced by a copy.
  void reallocate();

  // Whether enough has been carved for a trim to pay.
  bool wants_trim() const noexcept;

  bool has_loose() const noexcept { return loose_.any(); }
  bool has_unknown() const noexcept { return unknown_.any(); }
  bool has(std::uint32_t index) const;

  // Null if it is freed or unknown.
  Piece* find(std::uint32_t index);

  // The same, but it learns an unknown piece. Null too if the storage is not in the piece.
  Piece* learn(const Storage& storage);

  const std::map<std::uint32_t, Piece>& pieces() const noexcept { return pieces_; }

  void set_loose(std::uint32_t index, bool is_loose) { loose_[index] = is_loose; }

  // Keeps the piece for as long as the slab.
  void expose(std::uint32_t index);
  bool is_stranded(std::uint32_t index) const { return stranded_[index]; }

  // Frees the loose pieces that nobody holds, unless the slab `is_leased_whole`.
  void trim(bool is_leased_whole);

  // For a slab without a lease, whose clients may keep it mapped with nothing in it. If they hold
  // no piece and none is awaited, it makes sure that they never will, and returns true.
  bool try_close();

  // For an adopted slab whose file is about to be removed, which frees nothing while it is mapped.
  void purge();

 private:
  // Where the next piece goes. Tiny ones have a region to themselves, so that they share pages with
  // each other.
  struct Cursor {
    Storage advance(std::uint64_t bytes);

    std::uint32_t lock = 0;
    std::uint64_t tiny = 0;
    std::uint64_t other = 0;
  };

  // Pieces that could be carved, and the pages that they lack.
  struct Plan {
    std::vector<Storage> storages;
    std::vector<std::uint64_t> pages;
  };

  Plan plan(std::span<const std::uint64_t> sizes, std::uint64_t most_bytes) const;
  void carry_out(Plan& plan);
  void add_piece(const Storage& storage);
  void remove_piece(std::uint32_t index);
  Bits awaited(const SlabHolds& holds) const;

  // Calls `visit` with the number of each page of the file that the storage and its cell are on.
  template <typename Visit>
  void for_pages(const Storage& storage, const Visit& visit) const;

  Bits with_lost_names(int fd, Bits candidates) const;
  Bits mark_freed(int fd, Bits unwanted);
  void punch(int fd);
  void write_marks(int fd, std::size_t offset, const Bits& bits) const;

  const SegmentFiles& files_;
  const shm::Header header_;
  const bool is_for_names_;
  std::map<std::uint32_t, Piece> pieces_;  // By the lock's index.
  Bits unknown_;
  Bits loose_;
  Bits extra_;
  Bits freed_;
  Bits exposed_;
  Bits stranded_;  // Loose, and kept only because someone may hold it.
  // By page: whether it has memory, as all of an adopted slab's are taken to, and how many pieces
  // are on it. So the cost of a trim does not grow with the pieces that stay.
  std::vector<std::uint8_t> resident_;
  std::vector<std::uint16_t> users_;

  Cursor next_;
  std::uint64_t piece_bytes_ = 0;
  std::uint64_t carved_since_trim_ = 0;
  std::uint64_t resident_bytes_ = 0;
  std::uint64_t stranded_bytes_ = 0;
  std::uint64_t unfreeable_bytes_ = 0;  // Of the pieces in stranded_.
};

}  // namespace tensord::server
