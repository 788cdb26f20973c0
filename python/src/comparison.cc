#include "python/src/comparison.h"

#include <algorithm>
#include <cmath>

#include "client/tensor/comparison.h"
#include "core/cast.h"
#include "ops/call.h"
#include "python/src/new_array.h"

namespace tensord::python {
namespace {

// From its name in Python's module `operator`.
ops::Relation to_relation(nb::handle name) {
  constexpr std::array<std::string_view, 6> kNames = {"eq", "ne", "lt", "le", "gt", "ge"};
  const auto* const found = std::ranges::find(kNames, to_text(name, "the relation"));
  if (found == kNames.end()) raise("InvalidArgument", "there is no such relation");
  return static_cast<ops::Relation>(found - kNames.begin());
}

// Of any other order, NumPy's result would not be row-major.
bool is_plain(const Tensor& tensor) { return tensor.is_contiguous() && !tensor.device().is_cuda(); }

// One of Python's own numbers, if the dtype holds it. A real dtype may round it, as fill_ would.
std::optional<Scalar> number_in(DType dtype, nb::handle value) {
  const bool is_integer = PyLong_CheckExact(value.ptr());
  if (!is_integer && !PyFloat_CheckExact(value.ptr())) return std::nullopt;
  int overflow = 0;
  const std::int64_t integer =
      is_integer ? PyLong_AsLongLongAndOverflow(value.ptr(), &overflow) : 0;
  if (overflow != 0) return std::nullopt;
  return visit_dtype(dtype, [&]<typename T>(T) -> std::optional<Scalar> {
    if constexpr (kKindOf<T> == Kind::kInteger) {
      if (is_integer && std::in_range<T>(integer)) return integer;
    } else if constexpr (kKindOf<T> == Kind::kReal) {
      const double real = to_real(value, "the number");
      if (std::isfinite(cast<double>(cast<T>(real))) == std::isfinite(real)) return real;
    }
    return std::nullopt;
  });
}

// Nothing where NumPy would promote the tensor, give it another shape, or refuse.
std::optional<Operand> operand_like(const Tensor& tensor, nb::handle value) {
  if (!nb::isinstance<Tensor>(value)) return number_in(tensor.dtype(), value);
  const Tensor& other = to_tensor(value, "the operand");
  if (other.dtype() != tensor.dtype() || !is_plain(other) ||
      !ops::broadcasts_to(other.shape(), tensor.shape()))
    return std::nullopt;
  return other;
}

// None if the shortcut does not apply.
nb::object compare_alike(const Tensor& self, nb::handle other, nb::handle name) {
  // NOLINTNEXTLINE(performance-unnecessary-copy-initialization): it can be resized while we wait
  const Tensor tensor = self;
  const ops::Relation relation = to_relation(name);
  if (!ops::is_comparable(tensor.dtype()) || !is_plain(tensor)) return nb::none();
  const std::optional<Operand> operand = operand_like(tensor, other);
  if (!operand) return nb::none();
  auto [result, data] = new_bool_array(tensor.shape());
  call(work_on(tensor), [&, out = data] { internal::compare({tensor, relation, *operand}, out); });
  return tensor.shape().empty() ? result[nb::tuple()] : result;  // NumPy gives a number.
}

}  // namespace

void bind_comparison(TensorClass& tensor) {
  tensor.def("_compare_alike", compare_alike, any("other"), any("relation"));
}

}  // namespace tensord::python
