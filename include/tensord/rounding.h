#pragma once

namespace tensord {

// PyTorch's `rounding_mode` for division.
enum class Rounding { kNone, kTrunc, kFloor };

}  // namespace tensord
