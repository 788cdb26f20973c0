#include "ops/promotion.h"

#include <array>

#include "core/dtypes.h"

namespace tensord::ops {
namespace {

// What a scalar counts as. PyTorch's default dtype is taken to be float32.
DType default_dtype(Kind kind) {
  constexpr std::array kDefaults = {DType::kBool, DType::kInt64, DType::kFloat32,
                                    DType::kComplex64};
  return kDefaults[static_cast<std::size_t>(kind)];
}

DType combine(DType higher_rank, DType lower_rank) {
  if (kind_of(lower_rank) <= kind_of(higher_rank)) return higher_rank;
  if (kind_of(higher_rank) != Kind::kReal) return lower_rank;
  return higher_rank == DType::kFloat64 ? DType::kComplex128 : DType::kComplex64;
}

}  // namespace

DType result_type(std::initializer_list<const Operand*> operands) {
  // bool is neutral, both within a rank and between ranks.
  std::array<DType, 3> ranks = {DType::kBool, DType::kBool, DType::kBool};
  for (const Operand* operand : operands) {
    if (const auto* view = std::get_if<View>(operand)) {
      DType& rank = ranks[view->shape.empty() ? 1 : 0];
      rank = promote_types(rank, view->dtype);
    } else {
      ranks[2] = promote_types(ranks[2], default_dtype(kind_of(std::get<Scalar>(*operand))));
    }
  }
  return combine(ranks[0], combine(ranks[1], ranks[2]));
}

}  // namespace tensord::ops
