// The daemon's side of a table: the list of its regions, and how far each grows at a time.
#pragma once

#include <span>
#include <vector>

#include "shm/table/table_format.h"

namespace tensord::server {

// As a table's file has them. Clients can write there, so they are checked to be in order and
// within the data area.
class TableRegions {
 public:
  using Sizes = std::vector<std::uint64_t>;  // In bytes, for each region.

  // Those of a new table, with nothing present.
  TableRegions(int fd, const shm::Header& header, const shm::TableLayout& layout);

  // Throws Unavailable if they are damaged.
  TableRegions(int fd, const shm::Header& header);

  // Only before any client has the file.
  void write(std::span<const std::uint64_t> present) const;

  Sizes present() const;

  // What to make present, so that each region has what is `needed`. At a `generosity` of 1 the next
  // eighth or so needs no further call, and at 0 nothing is added.
  Sizes sizes_for(std::span<const std::uint64_t> needed, double generosity) const;

  // How much more memory the file would take with those.
  std::uint64_t cost_of(const Sizes& sizes) const;

  // From what is present on, or else from their starts.
  void allocate(const Sizes& sizes, bool from_starts = false) const;

 private:
  std::uint64_t start_of(std::size_t region) const noexcept;  // In the file.
  std::uint64_t size_of(std::size_t region) const noexcept;

  int fd_;
  shm::Header header_;
  std::vector<shm::Region> regions_;
};

// For people: it may be out of date on return, and is not checked for damage.
std::uint64_t count_rows(int fd, const shm::Header& header, const TableSpec& spec);

}  // namespace tensord::server
