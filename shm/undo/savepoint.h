// What undoes a guard that is nested in a transaction, and leaves the rest of that standing.
//
// The undo log has each block only as it was before the transaction. A death undoes all of that, so
// the later states can stay in private memory. They are exact to the byte, since other threads and
// tasks of the transaction may be writing to the neighbours.
#pragma once

#include <array>
#include <memory>
#include <unordered_map>
#include <vector>

#include "ops/footprint.h"

namespace tensord::shm {

// For whoever has the turn to write in the transaction: see LockSet::Run::is_in_op.
class Savepoint {
 public:
  using List = std::vector<std::shared_ptr<Savepoint>>;

  explicit Savepoint(List enclosing) noexcept : enclosing_(std::move(enclosing)) {}

  // Those of the other guards that its own was taken inside of.
  const List& enclosing() const noexcept { return enclosing_; }

  // Copies the bytes that it lacks, unless it is closed. A process maps a segment for writing
  // only once, and the guard keeps that mapping.
  void save(const ops::Footprint& footprint);

  void restore() const noexcept;
  void close() noexcept;

 private:
  static constexpr std::size_t kPageBytes = 4096;
  static constexpr std::size_t kWordBits = 64;

  struct Page {
    Page() noexcept {}  // NOLINT(*-member-init,*-use-equals-default): the bytes are not zeroed

    std::array<std::uint64_t, kPageBytes / kWordBits> is_saved{};  // A bit for each byte.
    std::array<std::byte, kPageBytes> bytes;
  };

  List enclosing_;
  std::unordered_map<std::byte*, Page> pages_;  // By their addresses.
  bool is_closed_ = false;
};

}  // namespace tensord::shm
