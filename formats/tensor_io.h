// Moving row-major data between a file and memory, with a few MiB to spare whatever its size.
#pragma once

#include "ops/view.h"

namespace tensord::formats {

// Fills `into`, which is contiguous, from elements of the dtype `stored`.
void read_row_major(int fd, std::uint64_t offset, DType stored, const ops::View& into);

void write_row_major(int fd, std::uint64_t offset, const ops::View& view);

}  // namespace tensord::formats
