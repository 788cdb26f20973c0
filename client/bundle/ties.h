// Which sources of a bundle are tied: those that have a byte in common, directly or through others.
#pragma once

#include <span>
#include <vector>

#include "ops/view.h"

namespace tensord::internal {

using Tie = std::vector<std::size_t>;  // Positions of views, in order.

// Each view is in one of the results, which are in the order of their first views. Two columns of a
// table are not tied, though their addresses interleave. Views with over a million separate pieces
// that interleave in no regular way are taken to be tied, which costs only memory.
std::vector<Tie> find_ties(std::span<const ops::View> views);

// Whether they have no byte between them that belongs to none. In doubt, no.
bool leave_no_gaps(std::span<const ops::View> views, const Tie& tie);

}  // namespace tensord::internal
