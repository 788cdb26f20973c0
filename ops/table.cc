#include "ops/table.h"

#include "core/cast.h"
#include "core/fail.h"
#include "os/random.h"

namespace tensord::ops {
namespace {

const View& array(const std::optional<Operand>& operand, std::string_view role) {
  if (const auto* const view = std::get_if<View>(&*operand)) return *view;
  fail_invalid("the ", role, " must be a tensor or an array, not a number");
}

double real(const std::optional<Operand>& operand) {
  const auto* const scalar = std::get_if<Scalar>(&*operand);
  if (scalar == nullptr || cast<std::complex<double>>(*scalar).imag() != 0)
    fail_invalid("each parameter of the distribution must be a real scalar");
  return cast<double>(*scalar);
}

using enum Takes;
using Out = const Destination&;
using In = const Arguments&;

std::uint64_t seed(In in) { return in.options.seed ? *in.options.seed : random_seed(); }

// clang-format off
constexpr auto kOps = std::to_array<Op>({
    {"fill_", "Sets every element to a value, which must fit the dtype.", {{{"value"}}},
     [](Out out, In in) { fill(out, *in.first); }, Effect::kOverwrite},
    {"zero_", "Sets every element to zero.", {},
     [](Out out, In) { fill(out, Scalar(0)); }, Effect::kOverwrite},
    {"copy_", "Copies from `src`, which broadcasts and is converted.", {{{"src"}}},
     [](Out out, In in) { copy(out, *in.first); }, Effect::kOverwrite},
    {"add_", "self += alpha * other", {{{"other"}, {"alpha", kMultiplier}}},
     [](Out out, In in) { add(out, *in.first, in.options.multiplier); }},
    {"sub_", "self -= alpha * other", {{{"other"}, {"alpha", kMultiplier}}},
     [](Out out, In in) { sub(out, *in.first, in.options.multiplier); }},
    {"mul_", "self *= other", {{{"other"}}},
     [](Out out, In in) { mul(out, *in.first); }},
    {"div_", R"(self /= other. Integers need "trunc" or "floor".)",
     {{{"other"}, {"rounding_mode", kRounding}}},
     [](Out out, In in) { div(out, *in.first, in.options.rounding); }},
    {"pow_", "self **= exponent", {{{"exponent"}}},
     [](Out out, In in) { pow(out, *in.first); }},
    {"neg_", "self = -self", {}, [](Out out, In) { neg(out); }},
    {"abs_", "self = abs(self)", {}, [](Out out, In) { abs(out); }},
    {"sqrt_", "self = sqrt(self)", {}, [](Out out, In) { sqrt(out); }},
    {"exp_", "self = exp(self)", {}, [](Out out, In) { exp(out); }},
    {"log_", "self = log(self)", {}, [](Out out, In) { log(out); }},
    {"relu_", "self = max(self, 0)", {}, [](Out out, In) { relu(out); }},
    {"clamp_", "Limits each element to those bounds.",
     {{{"min", kOptionalOperand}, {"max", kOptionalOperand}}},
     [](Out out, In in) { clamp(out, in.first, in.second); }},
    {"lerp_", "self += weight * (end - self)", {{{"end"}, {"weight"}}},
     [](Out out, In in) { lerp(out, *in.first, *in.second); }},
    {"addcmul_", "self += value * tensor1 * tensor2",
     {{{"tensor1"}, {"tensor2"}, {"value", kMultiplier}}},
     [](Out out, In in) { addcmul(out, *in.first, *in.second, in.options.multiplier); }},
    {"addcdiv_", "self += value * tensor1 / tensor2",
     {{{"tensor1"}, {"tensor2"}, {"value", kMultiplier}}},
     [](Out out, In in) { addcdiv(out, *in.first, *in.second, in.options.multiplier); }},
    {"masked_fill_", "Sets the elements where the bool mask is True.", {{{"mask"}, {"value"}}},
     [](Out out, In in) { masked_fill(out, array(in.first, "mask"), *in.second); }},
    {"index_add_", "Adds alpha times each slice of `source` to the slice that `index` names.",
     {{{"dim", kDim}, {"index", kIndex}, {"source", kSlices}, {"alpha", kMultiplier}}},
     [](Out out, In in) {
       index_add(out, in.options.dim, array(in.first, "index"), array(in.second, "source"),
                 in.options.multiplier);
     }},
    {"index_copy_", "Copies each slice of `source` to the slice that `index` names.",
     {{{"dim", kDim}, {"index", kIndex}, {"source", kSlices}}},
     [](Out out, In in) {
       index_copy(out, in.options.dim, array(in.first, "index"), array(in.second, "source"));
     }},
    {"uniform_", "Draws uniformly, from the first bound to just below the second.",
     {{{"from", kReal, 0}, {"to", kReal, 1}, {"seed", kSeed}}},
     [](Out out, In in) { uniform(out, real(in.first), real(in.second), seed(in)); }},
    {"normal_", "Draws from a normal distribution.",
     {{{"mean", kReal, 0}, {"std", kReal, 1}, {"seed", kSeed}}},
     [](Out out, In in) { normal(out, real(in.first), real(in.second), seed(in)); }},
    {"clear_torn", "Accepts a torn tensor as it is.", {},
     [](Out out, In) { out.before_writing(); }, Effect::kAcceptTorn},
});
// clang-format on

}  // namespace

std::span<const Op> all_ops() noexcept { return kOps; }

const Op* find_op(std::string_view name) noexcept {
  for (const Op& op : kOps) {
    if (op.name == name) return &op;
  }
  return nullptr;
}

}  // namespace tensord::ops
