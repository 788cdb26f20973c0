// The chaos test's workers on tables.
#pragma once

#include <tensord/tensord.h>

#include <random>

#include "tests/chaos/model.h"

namespace tensord::chaos {

// Appends to a growing table and to a ring, and reads both. Each row says which append it is of,
// which of its rows, and how many those are. All else in it follows from these three.
class Appender {
 public:
  Appender(const Store& store, Model& model, std::uint64_t seed)
      : store_(store), model_(model), random_(seed) {}

  void append(bool goes_row_by_row);
  void check_log();
  void check_ring();

 private:
  std::int64_t pick(std::int64_t count) { return static_cast<std::int64_t>(random_() % count); }
  const Table& log();
  const Table& ring();

  Store store_;
  Model& model_;
  std::mt19937_64 random_;
  std::optional<Table> log_;
  std::optional<Table> ring_;
};

}  // namespace tensord::chaos
