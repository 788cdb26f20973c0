// What the processes of the chaos test do. Each throws when it sees an invariant broken.
#pragma once

#include <tensord/tensord.h>

#include "tests/chaos/model.h"

namespace tensord::chaos {

void set_up(const Store& store, Model& model);

// Plays the role at that place in kRoles until it is killed, or SIGINT or SIGTERM stops it.
void work(const Store& store, Model& model, std::size_t place, Life life, std::uint64_t seed);

// Once every worker is dead: all that was acknowledged must be there.
void check_outcome(const Store& store, Model& model);

// Makes megabytes of small unnamed tensors, as a worker does, and drops all but this one.
Tensor last_of_a_hoard(const Store& store, Model& model);

}  // namespace tensord::chaos
