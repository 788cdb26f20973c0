#include "ops/compare.h"

#include "ops/kernels/comparison.h"
#include "ops/loop/strided_loop.h"

namespace tensord::ops {

void compare(Relation relation, const View& a, const Operand& b, std::byte* out) {
  const auto* const scalar = std::get_if<Scalar>(&b);
  Element number = scalar != nullptr ? to_element(*scalar, a.dtype) : Element();
  View left = a;
  View right = scalar != nullptr ? View{number.bytes.data(), a.dtype, {}, {}} : std::get<View>(b);
  if (relation == Relation::kGreater || relation == Relation::kGreaterOrEqual) {
    relation = relation == Relation::kGreater ? Relation::kLess : Relation::kLessOrEqual;
    std::swap(left, right);
  }
  const Strides strides = contiguous_strides(a.shape);
  Elementwise work;
  work.formula = Formula::kCompare;
  work.dtype = a.dtype == DType::kFloat16 ? DType::kFloat32 : a.dtype;
  work.kernel = find_comparison_kernel(relation, work.dtype);
  work.result = DType::kBool;
  work.out = {out, DType::kBool, a.shape, strides};
  work.add_input({left, a.dtype, work.dtype});
  work.add_input({right, a.dtype, work.dtype});
  const std::optional<Block> block = as_single_block(work);
  block ? work.kernel(*block) : StridedLoop(work).run();
}

}  // namespace tensord::ops
