// Printing a tensor's elements, and a table's rows.
#pragma once

#include <tensord/tensord.h>

#include <functional>
#include <ostream>

namespace tensord::cli {

enum class Notation {
  kText,     // Nested lists, with the fewest digits that give each element back exactly.
  kSummary,  // The same, but long dimensions of a large tensor lose their middles.
  kJson,     // Complex numbers are pairs, and "NaN", "Infinity" and "-Infinity" are strings.
};

// Copies the elements now, and returns what prints them. So a slow terminal holds no lock.
std::function<void(std::ostream&)> snapshot_values(const Tensor& tensor, Notation notation);

// A line of JSON for each.
void print_table_rows(std::ostream& out, const std::vector<Field>& fields, const Rows& rows);

}  // namespace tensord::cli
