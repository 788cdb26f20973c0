// The one table of in-place ops, for callers that learn only at run time which op they run: the
// daemon's Apply, `tensorctl op` and the Python methods. Each of those converts its own kind of
// argument according to the row's parameters, and knows no op by name.
#pragma once

#include <array>
#include <span>
#include <string_view>

#include "ops/ops.h"

namespace tensord::ops {

inline constexpr std::size_t kMaxOperands = 2;

// What a parameter takes, and its default if it has one.
enum class Takes {
  // These are the op's operands, in order.
  kOperand,          // A number, a tensor or an array.
  kOptionalOperand,  // The same, or nothing by default.
  kIndex,            // Positions along the dimension.
  kSlices,           // One for each position, of the tensor's dtype.
  kReal,             // A real number. The parameter has the default.
  // These are the fields of Options.
  kDim,
  kMultiplier,
  kRounding,
  kSeed,
};

constexpr bool is_operand(Takes takes) { return takes <= Takes::kReal; }

struct Options {
  std::int64_t dim = 0;  // Python and tensorctl insist on it.
  Scalar multiplier = 1;
  Rounding rounding = Rounding::kNone;
  std::optional<std::uint64_t> seed{};  // Random if there is none.
};

struct Parameter {
  std::string_view name;  // PyTorch's. Empty where the op has no more parameters.
  Takes takes = Takes::kOperand;
  double default_real = 0;
};

// Every operand that the op has is set, unless it is a kOptionalOperand.
struct Arguments {
  const std::optional<Operand>& first;
  const std::optional<Operand>& second;
  const Options& options;
};

enum class Effect {
  kUpdate,      // The result depends on the old values.
  kOverwrite,   // It does not, so over a whole storage it mends a torn tensor.
  kAcceptTorn,  // The values stay, and count as whole.
};

// A row of the table. Each text ends in a null.
struct Op {
  std::string_view name;
  std::string_view summary;
  std::array<Parameter, 4> padded_parameters;
  void (*kernel)(const Destination&, const Arguments&);
  Effect effect = Effect::kUpdate;

  std::span<const Parameter> parameters() const {
    std::size_t count = 0;
    while (count < padded_parameters.size() && !padded_parameters[count].name.empty()) ++count;
    return {padded_parameters.data(), count};
  }
};

std::span<const Op> all_ops() noexcept;
const Op* find_op(std::string_view name) noexcept;  // Null if there is none.

}  // namespace tensord::ops
