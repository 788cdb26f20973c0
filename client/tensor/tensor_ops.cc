// In-place ops: the kernels, under the right locks.
#include "client/tensor/tensor_ops.h"

#include <tensord/settings.h>

#include "client/tensor/operands.h"
#include "ops/loop/thread_pool.h"
#include "os/random.h"
#include "shm/lock/write_scope.h"

namespace tensord {

using internal::Operands;
using internal::TensorImpl;
using ops::Effect;

namespace {

// The ways in which an argument becomes a kernel's.
struct Array {
  const Operand& operand;
  std::string_view role;
};

ops::Operand prepare(Operands& operands, const Operand& operand) { return operands.add(operand); }

ops::View prepare(Operands& operands, const Array& array) {
  return operands.add_array(array.operand, array.role);
}

std::optional<ops::Operand> prepare(Operands& operands, const std::optional<Operand>& operand) {
  return operand ? std::optional(operands.add(*operand)) : std::nullopt;
}

std::optional<ops::Operand> prepare(Operands& operands, const Operand* operand) {
  if (operand == nullptr) return std::nullopt;
  return operands.add(*operand);
}

template <typename Plain>
const Plain& prepare(Operands& /*operands*/, const Plain& value) {
  return value;
}

// The write lock stays pending until the kernel's checks have passed, so an op that fails makes no
// new version, and a death during the checks tears nothing.
template <Effect kEffect = Effect::kUpdate, typename Kernel, typename... Arguments>
Tensor locked(const Tensor& tensor, std::string_view verb, Kernel kernel,
              const Arguments&... arguments) {
  const TensorImpl& impl = internal::impl_of(tensor);
  internal::operation(verb, impl, [&] {
    const bool repairs = kEffect == Effect::kOverwrite && impl.lock->is_covered_by(impl.layout);
    Operands operands(tensor, repairs);
    [&](const auto&... prepared) {
      shm::LockSet locks = operands.lock();
      shm::WriteScope(locks).run(*impl.lock, [&](const auto& begin, ops::Journal* journal) {
        kernel({impl.view(), begin, journal}, prepared...);
      });
    }(prepare(operands, arguments)...);
  });
  return tensor;
}

std::uint64_t or_random(std::optional<std::uint64_t> seed) { return seed ? *seed : random_seed(); }

}  // namespace

std::span<const ops::Op> internal::all_ops() noexcept { return ops::all_ops(); }
const ops::Op* internal::find_op(std::string_view name) noexcept { return ops::find_op(name); }

void internal::apply_op(const Tensor& tensor, const OpCall& call) {
  const ops::Op& op = call.op;
  const auto kernel = [&](const ops::Destination& out, const auto& a, const auto& b) {
    op.kernel(out, {a, b, call.options});
  };
  switch (op.effect) {
    case Effect::kUpdate: locked(tensor, op.name, kernel, call.first, call.second); break;
    case Effect::kOverwrite:
      locked<Effect::kOverwrite>(tensor, op.name, kernel, call.first, call.second);
      break;
    case Effect::kAcceptTorn: tensor.clear_torn(); break;
  }
}

internal::StorageId internal::storage_id(const Tensor& tensor) {
  return impl_of(tensor).storage_id();
}

Tensor Tensor::fill_(const Operand& value) const {
  return locked<Effect::kOverwrite>(*this, "fill_", ops::fill, value);
}

Tensor Tensor::zero_() const {
  return locked<Effect::kOverwrite>(*this, "zero_", ops::fill, Scalar(0));
}

Tensor Tensor::copy_(const Operand& source) const {
  return locked<Effect::kOverwrite>(*this, "copy_", ops::copy, source);
}

Tensor Tensor::add_(const Operand& other, const Scalar& alpha) const {
  return locked(*this, "add_", ops::add, other, alpha);
}

Tensor Tensor::sub_(const Operand& other, const Scalar& alpha) const {
  return locked(*this, "sub_", ops::sub, other, alpha);
}

Tensor Tensor::mul_(const Operand& other) const { return locked(*this, "mul_", ops::mul, other); }

Tensor Tensor::div_(const Operand& other, Rounding rounding) const {
  return locked(*this, "div_", ops::div, other, rounding);
}

Tensor Tensor::neg_() const { return locked(*this, "neg_", ops::neg); }
Tensor Tensor::abs_() const { return locked(*this, "abs_", ops::abs); }
Tensor Tensor::sqrt_() const { return locked(*this, "sqrt_", ops::sqrt); }
Tensor Tensor::exp_() const { return locked(*this, "exp_", ops::exp); }
Tensor Tensor::log_() const { return locked(*this, "log_", ops::log); }
Tensor Tensor::relu_() const { return locked(*this, "relu_", ops::relu); }

Tensor Tensor::pow_(const Operand& exponent) const {
  return locked(*this, "pow_", ops::pow, exponent);
}

Tensor Tensor::clamp_(const std::optional<Operand>& min, const std::optional<Operand>& max) const {
  return locked(*this, "clamp_", ops::clamp, min, max);
}

Tensor Tensor::lerp_(const Operand& end, const Operand& weight) const {
  return locked(*this, "lerp_", ops::lerp, end, weight);
}

Tensor Tensor::addcmul_(const Operand& a, const Operand& b, const Scalar& value) const {
  return locked(*this, "addcmul_", ops::addcmul, a, b, value);
}

Tensor Tensor::addcdiv_(const Operand& a, const Operand& b, const Scalar& value) const {
  return locked(*this, "addcdiv_", ops::addcdiv, a, b, value);
}

Tensor Tensor::masked_fill_(const Operand& mask, const Operand& value) const {
  return locked(*this, "masked_fill_", ops::masked_fill, Array{mask, "mask"}, value);
}

Tensor Tensor::index_add_(std::int64_t dim, const Operand& index, const Operand& source,
                          const Scalar& alpha) const {
  return locked(*this, "index_add_", ops::index_add, dim, Array{index, "index"},
                Array{source, "source"}, alpha);
}

Tensor Tensor::index_copy_(std::int64_t dim, const Operand& index, const Operand& source) const {
  return locked(*this, "index_copy_", ops::index_copy, dim, Array{index, "index"},
                Array{source, "source"});
}

Tensor Tensor::uniform_(double from, double to, std::optional<std::uint64_t> seed) const {
  return locked(*this, "uniform_", ops::uniform, from, to, or_random(seed));
}

Tensor Tensor::normal_(double mean, double std, std::optional<std::uint64_t> seed) const {
  return locked(*this, "normal_", ops::normal, mean, std, or_random(seed));
}

int get_num_threads() noexcept { return ops::num_threads(); }
void set_num_threads(int count) { ops::set_num_threads(count); }

}  // namespace tensord
