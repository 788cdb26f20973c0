// In-place ops, and the arithmetic that makes new tensors.
#include "client/tensor/tensor_ops.h"
#include "python/src/argument.h"
#include "python/src/autograd.h"
#include "python/src/comparison.h"

namespace tensord::python {
namespace {

using Self = nb::pointer_and_handle<Tensor>;
using Handle = nb::handle;
using In = const Operand&;

using enum ops::Takes;
using Use = Argument::Use;

Rounding to_rounding(Handle mode) {
  if (mode.is_none()) return Rounding::kNone;
  const std::string name = to_text(mode, "rounding_mode");
  if (name != "trunc" && name != "floor")
    raise("InvalidArgument", R"(rounding_mode must be None, "trunc" or "floor")");
  return name == "trunc" ? Rounding::kTrunc : Rounding::kFloor;
}

// The object that Python passes for a multiplier that is left out.
Handle default_multiplier() {
  static const Handle one = nb::int_(1).release();
  return one;
}

// Runs `op` with a value for each of its first parameters, and returns the same Python object. The
// options that follow keep their defaults.
nb::object in_place(const ops::Op& op, Self self, std::initializer_list<Handle> values) {
  const Tensor tensor = *self.p;  // Another thread may resize_ the handle while we wait.
  Work work = work_on(tensor);    // Operands that broadcast to the tensor are no larger.
  const Use use = op.effect == ops::Effect::kOverwrite ? Use::kStored : Use::kInPlace;
  std::optional<Argument> first;
  std::optional<Argument> second;
  std::optional<Argument>* next = &first;
  ops::Options options;
  const ops::Parameter* parameter = op.padded_parameters.data();
  for (const Handle value : values) {
    const char* const name = parameter->name.data();
    const ops::Takes takes = parameter++->takes;
    switch (takes) {
      case kOperand: next->emplace(value, tensor, use); break;
      case kOptionalOperand:
        if (!value.is_none()) next->emplace(value, tensor, use);
        break;
      case kIndex:
      case kSlices:
        next->emplace(value, tensor, takes == kIndex ? Use::kIndex : Use::kSlices);
        work = Work::kLong;
        break;
      case kReal: next->emplace(nb::float_(to_real(value, name)), tensor, use); break;
      case kDim: options.dim = to_integer(value, name); break;
      case kMultiplier:
        if (!value.is(default_multiplier())) options.multiplier = to_scalar(value, name);
        break;
      case kRounding: options.rounding = to_rounding(value); break;
      case kSeed:
        if (!value.is_none()) options.seed = to_integer(value, name);
        break;
    }
    if (is_operand(takes)) next = &second;
  }
  call(work, [&] {
    internal::apply_op(
        tensor, {op, first ? &first->get() : nullptr, second ? &second->get() : nullptr, options});
  });
  tell_autograd(tensor);
  return nb::borrow(self.h);
}

// A parameter's name and default, as nanobind takes them.
auto annotation(const ops::Parameter& parameter) {
  nb::object value;  // Null if there is no default.
  switch (parameter.takes) {
    case kOperand:
    case kIndex:
    case kSlices:
    case kDim: break;
    case kReal: value = nb::float_(parameter.default_real); break;
    case kMultiplier: value = nb::borrow(default_multiplier()); break;
    case kOptionalOperand:
    case kRounding:
    case kSeed: value = nb::none(); break;
  }
  const auto name = any(parameter.name == "from" ? "from_" : parameter.name.data());
  return decltype(name = 0)(name, std::move(value));
}

template <std::size_t>
using HandleAt = Handle;

// For an op with those positional parameters, and perhaps one more that goes only by keyword.
template <std::size_t... kAt>
void bind_op(TensorClass& tensor, const ops::Op& op, std::index_sequence<kAt...> /*positions*/) {
  const std::span parameters = op.parameters();
  if (parameters.size() == sizeof...(kAt)) {
    tensor.def(
        op.name.data(),
        [&op](Self self, HandleAt<kAt>... values) { return in_place(op, self, {values...}); },
        annotation(parameters[kAt])..., op.summary.data());
  } else if constexpr (sizeof...(kAt) > 0) {
    tensor.def(
        op.name.data(),
        [&op](Self self, HandleAt<kAt>... values, Handle option) {
          return in_place(op, self, {values..., option});
        },
        annotation(parameters[kAt])..., nb::kw_only(), annotation(parameters[sizeof...(kAt)]),
        op.summary.data());
  }
}

// As in PyTorch, an option that ends the parameters goes only by keyword.
void bind_op(TensorClass& tensor, const ops::Op& op) {
  const std::span parameters = op.parameters();
  const bool ends_in_option = !parameters.empty() && !is_operand(parameters.back().takes);
  switch (parameters.size() - (ends_in_option ? 1 : 0)) {
    case 0: return bind_op(tensor, op, std::make_index_sequence<0>());
    case 1: return bind_op(tensor, op, std::make_index_sequence<1>());
    case 2: return bind_op(tensor, op, std::make_index_sequence<2>());
    default: return bind_op(tensor, op, std::make_index_sequence<3>());
  }
}

bool needs_gradient(Handle operand) {
  return !nb::isinstance<Tensor>(operand) && !try_scalar(operand) &&
         to_flag(package_attribute("tensord._arrays", "needs_gradient")(operand));
}

// PyTorch's function of the same name computes what autograd must follow.
template <Tensor (*kOp)(In, In), bool kReflected>
nb::object arithmetic(Self self, Handle other, const char* method) {
  if (needs_gradient(other)) {
    const nb::object in_pytorch = package_attribute("torch", method);
    return kReflected ? in_pytorch(other, self.h) : in_pytorch(self.h, other);
  }
  const Tensor tensor = *self.p;  // It can be resized meanwhile.
  const Argument argument(other, tensor, Use::kInNewTensor);
  return new_instance<Tensor>(call(Work::kLong, [&] {
    return kReflected ? kOp(argument.get(), tensor) : kOp(tensor, argument.get());
  }));
}

template <Tensor (*kOp)(In, In)>
void bind_arithmetic(TensorClass& tensor, const char* method, const std::string& stem) {
  constexpr const char* kDoc =
      "The result as a new, unnamed tensor in the same store, or as a torch tensor if it needs a "
      "gradient.";
  const auto forward = [method](Self self, Handle other) {
    return arithmetic<kOp, false>(self, other, method);
  };
  const auto reflected = [method](Self self, Handle other) {
    return arithmetic<kOp, true>(self, other, method);
  };
  tensor.def(method, forward, any("other"), kDoc)
      .def(("__" + stem + "__").c_str(), forward, any("other"), kDoc)
      .def(("__r" + stem + "__").c_str(), reflected, any("other"), kDoc);
}

}  // namespace

void bind_ops(nb::module_& module, TensorClass& tensor) {
  bind_autograd(module);
  bind_comparison(tensor);
  for (const ops::Op& op : internal::all_ops()) {
    if (op.effect != ops::Effect::kAcceptTorn) bind_op(tensor, op);  // That one is with the locks.
  }
  for (const auto& [method, name] : {std::pair("__iadd__", "add_"),
                                     {"__isub__", "sub_"},
                                     {"__imul__", "mul_"},
                                     {"__itruediv__", "div_"},
                                     {"__ipow__", "pow_"}}) {
    tensor.def(
        method,
        [op = internal::find_op(name)](Self self, Handle other) {
          return in_place(*op, self, {other});
        },
        any("other"));
  }
  tensor.def(
      "__ifloordiv__",
      [op = internal::find_op("div_")](Self self, Handle other) {
        return in_place(*op, self, {other, nb::str("floor")});
      },
      any("other"));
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
