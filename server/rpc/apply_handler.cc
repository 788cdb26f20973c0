// The in-place ops, for clients that have no library to run them.
#include <algorithm>
#include <deque>

#include "core/dtypes.h"
#include "core/fail.h"
#include "ops/table.h"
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

// A request's operands, as the kernels take them.
class Operands {
 public:
  Operands(const v1::ApplyRequest& request, Attachments& attachments) {
    for (std::size_t i = 0; const v1::Operand& operand : request.operands())
      operands_.at(i++) = decode(operand, attachments);
  }

  const std::deque<Target>& tensors() const noexcept { return tensors_; }
  ops::Arguments with(const ops::Options& options) const {
    return {operands_[0], operands_[1], options};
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
    check_data(layout, bytes);
    // A string's bytes are aligned for any element that fits in them.
    return ops::view_of(const_cast<std::byte*>(bytes.data()), layout);
  }

  std::deque<Target> tensors_;  // The operands point into these two.
  std::deque<Layout> layouts_;
  std::array<std::optional<ops::Operand>, ops::kMaxOperands> operands_;
};

// The protocol's OP_INDEX_ADD is the table's index_add_.
const ops::Op& op_numbered(v1::Op number) {
  std::string name = v1::Op_Name(number);
  name.erase(0, std::string_view("OP_").size());
  for (char& c : name) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  for (const ops::Op* op : {ops::find_op(name + "_"), ops::find_op(name)}) {
    if (op != nullptr) return *op;
  }
  fail_invalid("no op has the number ", static_cast<int>(number));
}

// Refuses a request that lacks one of the op's operands, or has something that the op does not
// take.
void check_arguments(const ops::Op& op, const v1::ApplyRequest& request) {
  using enum ops::Takes;
  const std::string& name = v1::Op_Name(request.op());
  int count = 0;
  for (const ops::Parameter& parameter : op.parameters()) {
    if (!is_operand(parameter.takes) || ++count > request.operands_size()) continue;
    const v1::Operand& given = request.operands(count - 1);
    if (!given.has_scalar() && !given.has_tensor() && !given.has_array() &&
        parameter.takes != kOptionalOperand)
      fail_invalid("operand ", count, " is empty");
  }
  if (request.operands_size() != count)
    fail_invalid(name, " takes ", count, count == 1 ? " operand" : " operands", ", not ",
                 request.operands_size());
  for (const auto& [is_given, takes, field] :
       {std::tuple(request.has_alpha(), kMultiplier, "alpha"),
        {request.rounding() != v1::ROUNDING_UNSPECIFIED, kRounding, "rounding"},
        {request.dim() != 0, kDim, "dim"},
        {request.has_seed(), kSeed, "seed"}}) {
    if (is_given && std::ranges::count(op.parameters(), takes, &ops::Parameter::takes) == 0)
      fail_invalid(name, " takes no ", field);
  }
}

ops::Options options_of(const v1::ApplyRequest& request) {
  if (!v1::Rounding_IsValid(request.rounding()))
    fail_invalid("no rounding has the number ", static_cast<int>(request.rounding()));
  ops::Options options{.dim = request.dim(), .rounding = static_cast<Rounding>(request.rounding())};
  if (request.has_alpha()) options.multiplier = proto::decode(request.alpha());
  if (request.has_seed()) options.seed = request.seed();
  return options;
}

}  // namespace

void handle(const CallContext& call, const v1::ApplyRequest& request, v1::ApplyResponse& response) {
  const ops::Op& op = op_numbered(request.op());
  check_arguments(op, request);
  const ops::Options options = options_of(request);
  DataCall data(call);
  data.use_names_of(request.lock_token());
  const Target target = part_of(request.name(), request.slice(), data.attachments);
  const Operands operands(request, data.attachments);
  const bool only_clears = op.effect == ops::Effect::kAcceptTorn;
  const bool repairs = only_clears || (op.effect == ops::Effect::kOverwrite &&
                                       target.lock->is_covered_by(target.layout));
  std::vector<shm::LockRequest> requests = {{target.lock.get(), shm::Mode::kWrite, repairs}};
  for (const Target& operand : operands.tensors())
    requests.push_back({operand.lock.get(), shm::Mode::kRead});
  data.lock(std::move(requests), request.lock_token());
  response.set_version(data.change(target, if_version(request), [&](const ops::Destination& out) {
    if (!only_clears || target.storage_lock().is_marked_torn())
      op.kernel(out, operands.with(options));
  }));
}

}  // namespace tensord::server
