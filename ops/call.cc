#include "ops/call.h"

#include <algorithm>
#include <new>

#include "core/fail.h"

namespace tensord::ops {
namespace {

void check_broadcasts(const View& out, const View& operand) {
  bool broadcasts = operand.shape.size() <= out.shape.size();
  for (std::size_t back = 1; broadcasts && back <= operand.shape.size(); ++back) {
    const std::int64_t size = operand.shape[operand.shape.size() - back];
    broadcasts = size == 1 || size == out.shape[out.shape.size() - back];
  }
  if (!broadcasts) {
    fail_invalid("the tensor has shape ", out.shape, " but the operand has shape ", operand.shape,
                 "; the operand must broadcast to the tensor");
  }
}

}  // namespace

PrivateCopy::PrivateCopy(const View& source, DType dtype)
    : layout_(contiguous_layout({source.shape.begin(), source.shape.end()}, dtype)),
      bytes_(new (std::nothrow) std::byte[nbytes(layout_)]) {
  if (!bytes_) {
    fail(ErrorCode::kOutOfMemory, "cannot allocate ", format_bytes(nbytes(layout_)),
         " for a copy of an operand");
  }
  copy({view()}, source);
}

DType compute_dtype(DType dtype) { return is_half(dtype) ? DType::kFloat32 : dtype; }

Kernel kernel_for(Formula formula, DType dtype) {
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
  work_.result = compute_dtype(dtype);
}

Call& Call::precise_input(const Operand& operand) {
  const auto* const view = std::get_if<View>(&operand);
  const bool single = view == nullptr || numel(view->shape) == 1;
  return input(operand, single ? work_.result : dtype_, work_.result);
}

Call& Call::input(const Operand& operand, DType rounded_to, DType given_as) {
  const std::size_t index = work_.input_count;
  View view;
  if (const auto* scalar = std::get_if<Scalar>(&operand)) {
    scalars_[index] = to_element(*scalar, rounded_to);
    view = {scalars_[index].bytes.data(), rounded_to, {}, {}};
  } else {
    view = std::get<View>(operand);
    check_broadcasts(out_.view, view);
    // In the same view, each element is read before it is written, and by the same thread.
    if (!same_elements(out_.view, view) && may_overlap(out_.view, view)) {
      copies_[index] = std::make_unique<PrivateCopy>(view, view.dtype);
      view = copies_[index]->view();
    }
  }
  work_.add_input({view, rounded_to, given_as});
  return *this;
}

Call& Call::parameter(const Scalar& value, DType rounded_to) {
  check_fits(value, rounded_to);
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
  const Kernel general = kernel_for(formula, dtype_);
  if (!is_half(dtype_)) return run(general);
  const std::span inputs(work_.inputs.data(), work_.input_count);
  const Kernel fused = find_half_kernel(formula, dtype_, inputs.back().rounded_to != dtype_);
  if (fused == nullptr) return run(general);
  work_.result = dtype_;
  for (Input& input : inputs) input.given_as = input.rounded_to;
  run(fused);
}

void Call::run(Kernel kernel) {
  work_.kernel = kernel;
  const std::optional<Block> block = as_single_block(work_);
  std::optional<Driver> driver;
  if (!block) driver.emplace(work_);
  if (out_.before_writing) out_.before_writing();
  block ? kernel(*block) : driver->run();
}

}  // namespace tensord::ops
