// In-place ops, and the arithmetic that makes new tensors.
#include "python/src/argument.h"

namespace tensord::python {
namespace {

using Self = nb::pointer_and_handle<Tensor>;
using Handle = nb::handle;
using In = const Operand&;

// Runs `op` on the tensor and the operands, and returns the same Python object.
template <typename Op, typename... Handles>
nb::object in_place(Self self, const Op& op, Handles... operands) {
  const Tensor tensor = *self.p;  // Another thread may resize_ the handle while we wait.
  [&](const auto&... arguments) {
    // The operands broadcast to the tensor, so they are no larger.
    call(work_on(tensor), [&] { op(tensor, arguments.get()...); });
  }(Argument(operands, tensor)...);
  return nb::borrow(self.h);
}

template <Tensor (Tensor::*kOp)() const>
nb::object nullary(Self self) {
  return in_place(self, [](const Tensor& t) { (t.*kOp)(); });
}

template <Tensor (Tensor::*kOp)(In) const>
nb::object unary(Self self, Handle other) {
  return in_place(
      self, [](const Tensor& t, In x) { (t.*kOp)(x); }, other);
}

template <Tensor (Tensor::*kOp)(In, In) const>
nb::object binary(Self self, Handle first, Handle second) {
  return in_place(
      self, [](const Tensor& t, In x, In y) { (t.*kOp)(x, y); }, first, second);
}

template <Tensor (Tensor::*kOp)(In, const Scalar&) const>
nb::object scaled(Self self, Handle other, Handle alpha) {
  return in_place(
      self, [scale = to_scalar(alpha, "alpha")](const Tensor& t, In x) { (t.*kOp)(x, scale); },
      other);
}

template <Tensor (Tensor::*kOp)(In, In, const Scalar&) const>
nb::object scaled_pair(Self self, Handle first, Handle second, Handle value) {
  return in_place(
      self,
      [scale = to_scalar(value, "value")](const Tensor& t, In x, In y) { (t.*kOp)(x, y, scale); },
      first, second);
}

template <Tensor (Tensor::*kOp)(double, double, std::optional<std::uint64_t>) const>
nb::object random(Self self, Handle first, Handle second, Handle seed) {
  const double a = to_real(first, "each parameter");
  const double b = to_real(second, "each parameter");
  std::optional<std::uint64_t> chosen;
  if (!seed.is_none()) chosen = static_cast<std::uint64_t>(to_integer(seed, "the seed"));
  return in_place(self, [&](const Tensor& t) { (t.*kOp)(a, b, chosen); });
}

nb::object divide(Self self, Handle other, Handle mode) {
  const std::string name = mode.is_none() ? "" : to_text(mode, "rounding_mode");
  if (!mode.is_none() && name != "trunc" && name != "floor")
    raise("InvalidArgument", R"(rounding_mode must be None, "trunc" or "floor")");
  const Rounding rounding = mode.is_none()    ? Rounding::kNone
                            : name == "trunc" ? Rounding::kTrunc
                                              : Rounding::kFloor;
  return in_place(
      self, [rounding](const Tensor& t, In x) { t.div_(x, rounding); }, other);
}

nb::object clamp(Self self, Handle min, Handle max) {
  if (min.is_none() && max.is_none())
    return in_place(self, [](const Tensor& t) { t.clamp_(std::nullopt); });
  if (max.is_none())
    return in_place(
        self, [](const Tensor& t, In low) { t.clamp_(low); }, min);
  if (min.is_none())
    return in_place(
        self, [](const Tensor& t, In high) { t.clamp_(std::nullopt, high); }, max);
  return in_place(
      self, [](const Tensor& t, In low, In high) { t.clamp_(low, high); }, min, max);
}

// The index is read as integers, and a list given as the source takes the tensor's dtype.
template <typename Op>
nb::object indexed(Self self, Handle dim, Handle index, Handle source, const Op& op) {
  const Tensor tensor = *self.p;
  const std::int64_t along = to_integer(dim, "dim");
  const nb::object describe = package_attribute("tensord._arrays", "describe");
  const Argument positions(describe(index, "int64", true));
  const Argument values(describe(source, to_string(tensor.dtype()).data(), true));
  call(Work::kLong, [&] { op(tensor, along, positions.get(), values.get()); });
  return nb::borrow(self.h);
}

template <Tensor (*kOp)(In, In), bool kReflected>
Tensor arithmetic(const Tensor& self, Handle other) {
  // NOLINTNEXTLINE(performance-unnecessary-copy-initialization): `self` can be resized meanwhile
  const Tensor tensor = self;
  const Argument argument(other, tensor);
  return call(Work::kLong, [&] {
    return kReflected ? kOp(argument.get(), tensor) : kOp(tensor, argument.get());
  });
}

template <Tensor (*kOp)(In, In)>
void bind_arithmetic(TensorClass& tensor, const char* method, const std::string& stem) {
  constexpr const char* kDoc = "The result as a new, unnamed tensor in the same store.";
  tensor.def(method, arithmetic<kOp, false>, any("other"), kDoc)
      .def(("__" + stem + "__").c_str(), arithmetic<kOp, false>, any("other"), kDoc)
      .def(("__r" + stem + "__").c_str(), arithmetic<kOp, true>, any("other"), kDoc);
}

}  // namespace

void bind_ops(nb::module_& module, TensorClass& tensor) {
  const auto other = any("other");
  const nb::kw_only keywords;
  tensor
      .def("fill_", unary<&Tensor::fill_>, any("value"),
           "Sets every element to a value, which must fit the dtype.")
      .def("zero_", nullary<&Tensor::zero_>, "Sets every element to zero.")
      .def("copy_", unary<&Tensor::copy_>, any("src"),
           "Copies from `src`, which broadcasts and is converted.")
      .def("add_", scaled<&Tensor::add_>, other, keywords, any("alpha") = 1,
           "self += alpha * other")
      .def("sub_", scaled<&Tensor::sub_>, other, keywords, any("alpha") = 1,
           "self -= alpha * other")
      .def("mul_", unary<&Tensor::mul_>, other, "self *= other")
      .def("div_", divide, other, keywords, any("rounding_mode") = nb::none(),
           R"(self /= other. Integers need "trunc" or "floor".)")
      .def("pow_", unary<&Tensor::pow_>, any("exponent"), "self **= exponent")
      .def("neg_", nullary<&Tensor::neg_>, "self = -self")
      .def("abs_", nullary<&Tensor::abs_>, "self = abs(self)")
      .def("sqrt_", nullary<&Tensor::sqrt_>, "self = sqrt(self)")
      .def("exp_", nullary<&Tensor::exp_>, "self = exp(self)")
      .def("log_", nullary<&Tensor::log_>, "self = log(self)")
      .def("relu_", nullary<&Tensor::relu_>, "self = max(self, 0)")
      .def("clamp_", clamp, any("min") = nb::none(), any("max") = nb::none(),
           "Limits each element to those bounds.")
      .def("lerp_", binary<&Tensor::lerp_>, any("end"), any("weight"),
           "self += weight * (end - self)")
      .def("addcmul_", scaled_pair<&Tensor::addcmul_>, any("tensor1"), any("tensor2"), keywords,
           any("value") = 1, "self += value * tensor1 * tensor2")
      .def("addcdiv_", scaled_pair<&Tensor::addcdiv_>, any("tensor1"), any("tensor2"), keywords,
           any("value") = 1, "self += value * tensor1 / tensor2")
      .def("masked_fill_", binary<&Tensor::masked_fill_>, any("mask"), any("value"),
           "Sets the elements where the bool mask is True.")
      .def(
          "index_add_",
          [](Self self, Handle dim, Handle index, Handle source, Handle alpha) {
            return indexed(
                self, dim, index, source,
                [scale = to_scalar(alpha, "alpha")](const Tensor& t, std::int64_t d, In i, In s) {
                  t.index_add_(d, i, s, scale);
                });
          },
          any("dim"), any("index"), any("source"), keywords, any("alpha") = 1,
          "Adds alpha times each slice of `source` to the slice that `index` names.")
      .def(
          "index_copy_",
          [](Self self, Handle dim, Handle index, Handle source) {
            return indexed(
                self, dim, index, source,
                [](const Tensor& t, std::int64_t d, In i, In s) { t.index_copy_(d, i, s); });
          },
          any("dim"), any("index"), any("source"),
          "Copies each slice of `source` to the slice that `index` names.")
      .def("uniform_", random<&Tensor::uniform_>, any("from_") = 0.0, any("to") = 1.0, keywords,
           any("seed") = nb::none(), "Draws from [from_, to).")
      .def("normal_", random<&Tensor::normal_>, any("mean") = 0.0, any("std") = 1.0, keywords,
           any("seed") = nb::none(), "Draws from a normal distribution.")
      .def("__iadd__", unary < &Tensor::operator+=>, other)
      .def("__isub__", unary < &Tensor::operator-=>, other)
      .def("__imul__", unary<&Tensor::mul_>, other)
      .def("__itruediv__", unary < &Tensor::operator/=>, other)
      .def("__ipow__", unary<&Tensor::pow_>, other)
      .def(
          "__ifloordiv__",
          [](Self self, Handle divisor) { return divide(self, divisor, nb::str("floor")); }, other);
  bind_arithmetic<add>(tensor, "add", "add");
  bind_arithmetic<sub>(tensor, "sub", "sub");
  bind_arithmetic<mul>(tensor, "mul", "mul");
  bind_arithmetic<div>(tensor, "div", "truediv");

  module.def(
      "cat",
      [](Handle tensors, Handle dim) {
        const std::vector<Tensor> parts = to_tensors(tensors, "tensors");
        return call(Work::kLong, [&, along = to_integer(dim, "dim")] { return cat(parts, along); });
      },
      any("tensors"), any("dim") = 0,
      "Joins tensors into a new, unnamed one in the store of the first.");
}

}  // namespace tensord::python
