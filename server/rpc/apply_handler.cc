// The in-place ops, for clients that have no library to run them.
#include <deque>

#include "core/cast.h"
#include "core/dtypes.h"
#include "core/fail.h"
#include "os/random.h"
#include "proto/convert.h"
#include "server/rpc/handlers.h"
#include "server/values/data_call.h"

namespace tensord::server {
namespace {

// An op cannot be cancelled, so its work must be bounded by memory that exists.
Target part_of(const std::string& name, const google::protobuf::RepeatedPtrField<v1::Slice>& slices,
               Attachments& attachments) {
  Target target = attachments.tensor(name);
  target.layout = proto::sliced(target.layout, slices);
  if (nbytes(target.layout) > target.storage.byte_size)
    fail_invalid(
        target.lock->label(),
        " has more elements than its storage, as after expand; take a slice without the repeats");
  return target;
}

// A request's operands and options, as the kernels take them.
class Arguments {
 public:
  Arguments(const v1::ApplyRequest& request, Attachments& attachments) : request_(request) {
    for (const v1::Operand& operand : request.operands())
      operands_.push_back(decode(operand, attachments));
  }

  const std::deque<Target>& tensors() const noexcept { return tensors_; }

  const std::optional<ops::Operand>& optional(std::size_t i) const { return operands_.at(i); }

  const ops::Operand& any(std::size_t i) const {
    if (!optional(i)) fail_invalid("operand ", i + 1, " is empty");
    return *optional(i);
  }

  const ops::View& array(std::size_t i) const {
    if (!std::holds_alternative<ops::View>(any(i)))
      fail_invalid("operand ", i + 1, " must be a tensor or an array");
    return std::get<ops::View>(any(i));
  }

  double real(std::size_t i) const {
    const auto* const scalar = std::get_if<Scalar>(&any(i));
    if (scalar == nullptr || cast<std::complex<double>>(*scalar).imag() != 0)
      fail_invalid("operand ", i + 1, " must be a real scalar");
    return cast<std::complex<double>>(*scalar).real();
  }

  Scalar alpha() const {
    return request_.has_alpha() ? proto::decode(request_.alpha()) : Scalar(1);
  }
  std::int64_t dim() const { return request_.dim(); }
  std::uint64_t seed() const { return request_.has_seed() ? request_.seed() : random_u64(); }

  Rounding rounding() const {
    if (!v1::Rounding_IsValid(request_.rounding()))
      fail_invalid("no rounding has the number ", static_cast<int>(request_.rounding()));
    return static_cast<Rounding>(request_.rounding());
  }

 private:
  std::optional<ops::Operand> decode(const v1::Operand& operand, Attachments& attachments) {
    if (operand.has_scalar()) return proto::decode(operand.scalar());
    if (operand.has_tensor()) {
      return tensors_
          .emplace_back(part_of(operand.tensor().name(), operand.tensor().slice(), attachments))
          .view();
    }
    if (!operand.has_array()) return std::nullopt;
    const v1::Array& array = operand.array();
    const Layout& layout = layouts_.emplace_back(contiguous_layout(
        {array.shape().begin(), array.shape().end()}, dtype_from_number(array.dtype())));
    const auto bytes = std::as_bytes(std::span(array.data()));
    if (bytes.size() != nbytes(layout))
      fail_invalid("an array of ", layout.dtype, " ", layout.shape, " has ", nbytes(layout),
                   " bytes, not ", bytes.size());
    check_values(layout.dtype, bytes);
    // A string's bytes are aligned for any element that fits in them.
    return ops::view_of(const_cast<std::byte*>(bytes.data()), layout);
  }

  const v1::ApplyRequest& request_;
  std::deque<Target> tensors_;  // The operands point into these two.
  std::deque<Layout> layouts_;
  std::vector<std::optional<ops::Operand>> operands_;
};

enum Trait : unsigned {
  kPlain = 0,
  kAlpha = 1,
  kRounding = 2,
  kDim = 4,
  kSeed = 8,
  kOverwrites = 16
};

using Out = const ops::Destination&;
using In = const Arguments&;

struct Signature {
  v1::Op op;
  int operands;
  unsigned traits;
  void (*run)(Out, In);
};

// clang-format off
constexpr std::array<Signature, 24> kSignatures = {{
    {v1::OP_FILL, 1, kOverwrites, [](Out out, In in) { ops::fill(out, in.any(0)); }},
    {v1::OP_ZERO, 0, kOverwrites, [](Out out, In) { ops::fill(out, Scalar(0)); }},
    {v1::OP_COPY, 1, kOverwrites, [](Out out, In in) { ops::copy(out, in.any(0)); }},
    {v1::OP_ADD, 1, kAlpha, [](Out out, In in) { ops::add(out, in.any(0), in.alpha()); }},
    {v1::OP_SUB, 1, kAlpha, [](Out out, In in) { ops::sub(out, in.any(0), in.alpha()); }},
    {v1::OP_MUL, 1, kPlain, [](Out out, In in) { ops::mul(out, in.any(0)); }},
    {v1::OP_DIV, 1, kRounding, [](Out out, In in) { ops::div(out, in.any(0), in.rounding()); }},
    {v1::OP_POW, 1, kPlain, [](Out out, In in) { ops::pow(out, in.any(0)); }},
    {v1::OP_NEG, 0, kPlain, [](Out out, In) { ops::neg(out); }},
    {v1::OP_ABS, 0, kPlain, [](Out out, In) { ops::abs(out); }},
    {v1::OP_SQRT, 0, kPlain, [](Out out, In) { ops::sqrt(out); }},
    {v1::OP_EXP, 0, kPlain, [](Out out, In) { ops::exp(out); }},
    {v1::OP_LOG, 0, kPlain, [](Out out, In) { ops::log(out); }},
    {v1::OP_RELU, 0, kPlain, [](Out out, In) { ops::relu(out); }},
    {v1::OP_CLAMP, 2, kPlain, [](Out out, In in) { ops::clamp(out, in.optional(0), in.optional(1)); }},
    {v1::OP_LERP, 2, kPlain, [](Out out, In in) { ops::lerp(out, in.any(0), in.any(1)); }},
    {v1::OP_ADDCMUL, 2, kAlpha, [](Out out, In in) { ops::addcmul(out, in.any(0), in.any(1), in.alpha()); }},
    {v1::OP_ADDCDIV, 2, kAlpha, [](Out out, In in) { ops::addcdiv(out, in.any(0), in.any(1), in.alpha()); }},
    {v1::OP_MASKED_FILL, 2, kPlain, [](Out out, In in) { ops::masked_fill(out, in.array(0), in.any(1)); }},
    {v1::OP_INDEX_ADD, 2, kDim | kAlpha, [](Out out, In in) { ops::index_add(out, in.dim(), in.array(0), in.array(1), in.alpha()); }},
    {v1::OP_INDEX_COPY, 2, kDim, [](Out out, In in) { ops::index_copy(out, in.dim(), in.array(0), in.array(1)); }},
    {v1::OP_UNIFORM, 2, kSeed, [](Out out, In in) { ops::uniform(out, in.real(0), in.real(1), in.seed()); }},
    {v1::OP_NORMAL, 2, kSeed, [](Out out, In in) { ops::normal(out, in.real(0), in.real(1), in.seed()); }},
    {v1::OP_CLEAR_TORN, 0, kPlain, [](Out out, In) { out.before_writing(); }},
}};
// clang-format on
static_assert(kSignatures.size() == v1::Op_MAX);

const Signature& signature_for(const v1::ApplyRequest& request) {
  const auto* const signature =
      std::find_if(kSignatures.begin(), kSignatures.end(),
                   [&](const Signature& s) { return s.op == request.op(); });
  if (signature == kSignatures.end())
    fail_invalid("no op has the number ", static_cast<int>(request.op()));
  const std::string& name = v1::Op_Name(request.op());
  if (request.operands_size() != signature->operands)
    fail_invalid(name, " takes ", signature->operands,
                 signature->operands == 1 ? " operand" : " operands", ", not ",
                 request.operands_size());
  for (const auto& [is_given, trait, field] :
       {std::tuple(request.has_alpha(), kAlpha, "alpha"),
        {request.rounding() != v1::ROUNDING_UNSPECIFIED, kRounding, "rounding"},
        {request.dim() != 0, kDim, "dim"},
        {request.has_seed(), kSeed, "seed"}}) {
    if (is_given && (signature->traits & trait) == 0) fail_invalid(name, " takes no ", field);
  }
  return *signature;
}

}  // namespace

void handle(const CallContext& call, const v1::ApplyRequest& request, v1::ApplyResponse& response) {
  const Signature& signature = signature_for(request);
  DataCall data(call);
  const Target target = part_of(request.name(), request.slice(), data.attachments);
  const Arguments arguments(request, data.attachments);
  const bool only_clears = request.op() == v1::OP_CLEAR_TORN;
  const bool repairs = only_clears || ((signature.traits & kOverwrites) != 0 &&
                                       covers(target.layout, target.storage));
  std::vector<shm::LockRequest> requests = {{target.lock.get(), shm::Mode::kWrite, repairs}};
  for (const Target& operand : arguments.tensors())
    requests.push_back({operand.lock.get(), shm::Mode::kRead});
  data.lock(std::move(requests), request.lock_token());
  response.set_version(data.change(target, repairs, if_version(request), [&](Out out) {
    if (!only_clears || target.storage_lock().is_marked_torn()) signature.run(out, arguments);
  }));
}

}  // namespace tensord::server
