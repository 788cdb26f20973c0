// Saving what one op or guard may overwrite: in the undo log, and in the savepoints that it is
// inside of.
#pragma once

#include <atomic>

#include "ops/journal.h"
#include "shm/undo/savepoint.h"
#include "shm/undo/undo_log.h"

namespace tensord::shm {

// Its calls throw OutOfMemory, after which the transaction can go on.
class Saver final : public ops::Journal {
 public:
  // The footprints must be in this mapping of the segment, and the transaction must have begun.
  Saver(const Segment& segment, Savepoint::List savepoints) noexcept
      : log_(segment), savepoints_(std::move(savepoints)) {}

  void save(std::span<const ops::Footprint> footprints) { fill(reserve(footprints)); }

  void save(const ops::Footprint& footprint) override { save({&footprint, 1}); }
  void save_gradually(const ops::View& view) override;
  void reach(std::span<const std::byte> bytes) noexcept override;

 private:
  enum class Progress : std::uint8_t { kEmpty, kFilling, kFull };

  std::vector<UndoLog::Piece> reserve(std::span<const ops::Footprint> footprints) const;
  void fill(std::span<const UndoLog::Piece> pieces) const noexcept;

  UndoLog log_;
  Savepoint::List savepoints_;

  // What is left to reach(), in the order of the addresses.
  std::vector<UndoLog::Piece> left_;
  std::vector<std::atomic<Progress>> progress_;
  ops::Stores stores_ = ops::Stores::kCached;
};

}  // namespace tensord::shm
