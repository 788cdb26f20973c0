// The undo log of an atomic segment: the old bytes of all that the present writer may have changed.
//
// A *transaction* is one hold of the segment's write lock. Its writer reserves records for the
// blocks that it will change, fills them, and only then writes. It commits with the one store that
// raises the version. Whoever finds it dead before that takes its lock over and copies the blocks
// back. That only reads the log, so the next process can start again if this one dies too.
//
// tests/shm/models/undo.pml is a model of this file and of its use in shm/lock/storage_lock.h.
#pragma once

#include <vector>

#include "ops/footprint.h"
#include "ops/loop/summed_copy.h"
#include "shm/segment.h"
#include "shm/undo/log_format.h"

namespace tensord::shm {

// A reference to the log of a segment that outlives it. It is for the owner of the writer word, and
// one thread at a time. Whatever the log's bytes are, it stays within the segment.
class UndoLog {
 public:
  // A record that has been reserved.
  struct Piece {
    std::uint64_t first;  // These three count blocks.
    std::uint64_t count;
    std::uint64_t position;  // Among the saved ones.
    std::uint64_t record;
    // The number of the run that it was reserved for, as ops::for_each_run() has them.
    std::size_t run;
  };

  // For a piece that was reserved with all the rest of the data.
  static constexpr std::size_t kNoRun = SIZE_MAX;

  explicit UndoLog(const Segment& segment) noexcept
      : layout_(segment.header()),
        data_(segment.log().data() - segment.data().size()),
        head_(*reinterpret_cast<LogHead*>(segment.log().data())),
        marks_(reinterpret_cast<PageMarks*>(segment.log().data() + sizeof(LogHead))),
        records_(reinterpret_cast<LogRecord*>(segment.log().data() + layout_.records_offset())),
        saved_(segment.log().data() + layout_.blocks_offset()) {}

  // Empties it for a new transaction. Call it while the writer is still pending.
  void begin(SessionId self) const noexcept;

  // Reserves records for the blocks that have none yet. Each must be filled before its blocks
  // change, and before the next call. Throws OutOfMemory, and has then reserved nothing.
  std::vector<Piece> reserve(std::span<const ops::Footprint> footprints) const;

  // A shortcut for a tiny op: reserves and fills at once, if the bytes are the first of the
  // transaction, lie in one page, and fit. Returns whether it has.
  bool try_save_first(std::span<const std::byte> bytes) const noexcept;

  // Any threads may fill different pieces.
  void fill(const Piece& piece, ops::Stores stores) const noexcept;

  std::span<std::byte> data_of(const Piece& piece) const noexcept {
    return {data_ + piece.first * kBlockBytes, piece.count * kBlockBytes};
  }

  // Call just before the version becomes this one.
  void prepare_commit(std::uint64_t version) const noexcept;
  bool is_committed(std::uint64_t version) const noexcept;

  // Returns false if the log is damaged. The data is then undone only in part.
  bool roll_back() const noexcept;

 private:
  void mark(std::uint64_t first, std::uint64_t end, std::size_t run,
            std::vector<Piece>& pieces) const;
  std::uint64_t block_at(const std::byte* address) const noexcept {
    return static_cast<std::uint64_t>(address - data_) / kBlockBytes;
  }
  void unmark(std::span<const Piece> pieces) const noexcept;
  void append(std::span<const Piece> pieces) const noexcept;
  void publish(std::span<Piece> pieces) const;

  LogLayout layout_;
  std::byte* data_;
  LogHead& head_;
  PageMarks* marks_;
  LogRecord* records_;
  std::byte* saved_;
};

}  // namespace tensord::shm
