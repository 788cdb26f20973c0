// Saving what one op or guard may overwrite: in the undo log, and in the savepoints that it is
// inside of.
#pragma once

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
  void save_run(std::span<std::byte> run) override;
  void save_when_reached(const ops::View& view) override;
  void reach(std::span<const std::byte> bytes) noexcept override;
  void save_slices_when_reached(const ops::Footprint& footprint) override;
  void reach_slice(std::size_t i) noexcept override;

 private:
  std::vector<UndoLog::Piece> reserve(std::span<const ops::Footprint> footprints) const;
  void fill(std::span<const UndoLog::Piece> pieces) const noexcept;
  template <typename PartOf>
  void leave_parts(const ops::Footprint& footprint, std::size_t count, const PartOf& part_of);
  void fill_part(std::size_t part) noexcept;

  UndoLog log_;
  Savepoint::List savepoints_;

  // What is left until it is reached, in parts: the pages of a view, or the slices of an index op.
  std::vector<UndoLog::Piece> left_;
  std::vector<std::pair<std::size_t, std::size_t>> parts_;  // Each one's range of `left_`.
  std::uintptr_t first_page_ = 0;
  ops::Stores stores_ = ops::Stores::kCached;
};

}  // namespace tensord::shm
