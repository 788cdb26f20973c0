#include "ops/call.h"

#include <algorithm>
#include <cstring>

#include "core/fail.h"
#include "ops/accelerator.h"
#include "ops/fit.h"

namespace tensord::ops {
namespace {

void check_broadcasts(const View& out, const View& operand) {
  if (!broadcasts_to(operand.shape, out.shape)) {
    fail_invalid("the tensor has shape ", out.shape, " but the operand has shape ", operand.shape,
                 "; the operand must broadcast to the tensor");
  }
}

// Whether each of these inputs has one value along the output's rows, which are long enough.
bool are_singles(const Elementwise& work, std::size_t first) {
  const auto all = [&](const auto& test) {
    for (std::size_t i = first; i < work.input_count; ++i) {
      if (!test(i)) return false;
    }
    return true;
  };
  const auto size_of = [&](std::size_t i) { return numel(work.inputs[i].view.shape); };
  if (all([&](std::size_t i) { return size_of(i) == 1; })) return true;
  // The usual case, ahead of the slower question.
  if (!all([&](std::size_t i) { return size_of(i) < numel(work.out.shape); })) return false;
  const Loop row = LoopNest(work).loops[0];
  return row.size * static_cast<std::int64_t>(element_size(work.dtype)) >= vector_bytes() &&
         all([&](std::size_t i) { return row.strides[1 + i] == 0; });
}

}  // namespace

DType compute_dtype(DType dtype) { return is_half(dtype) ? DType::kFloat32 : dtype; }

Kernel kernel_for(Formula formula, DType dtype) {
  if (formula == Formula::kCopy) return nullptr;
  if (formula == Formula::kFill) return find_fill_kernel(element_size(dtype));
  if (formula == Formula::kMaskedFill) return find_masked_fill_kernel(element_size(dtype));
  if (is_opaque(dtype)) refuse_opaque(dtype);
  if (is_float8(dtype)) {
    fail(ErrorCode::kUnsupported, dtype, " has no arithmetic; convert it with to() first");
  }
  const Kind kind = kind_of(dtype);
  const Kernel kernel = kind == Kind::kReal      ? find_float_kernel(formula, compute_dtype(dtype))
                        : kind == Kind::kComplex ? find_complex_kernel(formula, dtype)
                                                 : find_integer_kernel(formula, dtype);
  if (kernel == nullptr) fail_invalid("the operation is not defined for ", dtype);
  return kernel;
}

void specialize_kernel(Elementwise& work) {
  if (work.input_count == 0 || work.kernel == nullptr) return;
  std::size_t arrays = work.input_count - single_count(work.formula);
  Kernel kernel = nullptr;
  if (arrays > 0 && are_singles(work, arrays)) {
    kernel = kind_of(work.dtype) == Kind::kReal
                 ? find_float_singles_kernel(work.formula, work.dtype)
                 : find_integer_singles_kernel(work.formula, work.dtype);
  }
  if (kernel == nullptr) {
    arrays = work.input_count;
    if (work.result == work.dtype || work.inputs[arrays - 1].rounded_to != work.dtype) return;
    kernel = find_half_kernel(work.formula, work.dtype);
    if (kernel == nullptr) return;
  }
  work.kernel = kernel;
  work.result = work.dtype;
  for (std::size_t i = 0; i < work.input_count; ++i) {
    work.inputs[i].single = i >= arrays;
    if (i < arrays) work.inputs[i].given_as = work.dtype;
  }
}

void check_no_repeats(const View& out) {
  if (repeats_elements(out)) {
    fail_invalid("the tensor repeats elements (shape ", out.shape, ", strides ", out.strides,
                 "), as one from expand() does; clone it first");
  }
}

void check_multiplier(const Scalar& value, DType dtype) {
  if (kind_of(value) > std::max(kind_of(dtype), Kind::kInteger)) {
    fail_invalid("the multiplier ", value, " is of a higher kind than the result, ", dtype);
  }
}

Call::Call(const Destination& out, DType dtype) : out_(out), dtype_(dtype) {
  work_.out = out.view;
  work_.dtype = dtype;
  work_.result = compute_dtype(dtype);
}

Call& Call::precise_input(const Operand& operand) {
  const auto* const view = std::get_if<View>(&operand);
  const bool single = view == nullptr || numel(view->shape) == 1;
  return input(operand, single ? work_.result : dtype_, work_.result);
}

Call& Call::input(const Operand& operand, DType rounded_to, DType given_as) {
  // It is filled where it lies: copying what was just written field by field stalls a tiny op.
  const std::size_t index = work_.input_count++;
  work_.inputs[index].rounded_to = rounded_to;
  work_.inputs[index].given_as = given_as;
  View& view = work_.inputs[index].view;
  if (const auto* scalar = std::get_if<Scalar>(&operand)) {
    if (kind_of(rounded_to) == Kind::kInteger) check_magnitude_fits(*scalar, rounded_to);
    scalars_[index] = to_element(*scalar, rounded_to);
    view = {scalars_[index].bytes.data(), rounded_to, {}, {}};
  } else {
    view = std::get<View>(operand);
    check_broadcasts(out_.view, view);
    const Accelerator* const here = out_.view.accelerator;
    if (here != nullptr && view.accelerator == nullptr && numel(view.shape) == 1) {
      std::memcpy(scalars_[index].bytes.data(), view.data, element_size(view.dtype));
      view = {scalars_[index].bytes.data(), view.dtype, {}, {}};
    } else if (view.accelerator != here ||
               // In the same view, each element is read before it is written, and by the same
               // thread.
               (!same_elements(out_.view, view) && may_overlap(out_.view, view))) {
      copies_[index] = std::make_unique<PrivateCopy>(view, view.dtype, here);
      view = copies_[index]->view();
    }
  }
  return *this;
}

Call& Call::parameter(const Scalar& value, DType rounded_to) {
  check_magnitude_fits(value, rounded_to);
  const Scalar rounded = load_scalar(to_element(value, rounded_to).bytes.data(), rounded_to);
  work_.parameters.values[parameter_count_++] = to_element(rounded, work_.result);
  return *this;
}

Call& Call::seed(std::uint64_t seed) {
  work_.parameters.seed = seed;
  return *this;
}

Call& Call::without_widening() {
  work_.result = dtype_;
  return *this;
}

void Call::run(Formula formula) {
  work_.formula = formula;
  work_.kernel = kernel_for(formula, dtype_);
  const Accelerator* const accelerator = out_.view.accelerator;
  if (accelerator == nullptr) return run_on_cpu();
  accelerator->begin();
  accelerator->run(work_, {}, out_.before_writing);
  accelerator->finish();
}

void Call::run_on_cpu() {
  specialize_kernel(work_);
  const std::optional<Block> block = as_single_block(work_);
  std::optional<StridedLoop> loop;
  if (!block) loop.emplace(work_);
  if (out_.journal != nullptr && block)
    out_.journal->save_run({out_.view.data, bytes_in(out_.view)});
  if (out_.journal != nullptr && loop) loop->save_in(*out_.journal);
  if (out_.before_writing) out_.before_writing();
  block ? work_.kernel(*block) : loop->run();
}

}  // namespace tensord::ops
