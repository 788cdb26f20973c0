// Running a row of the table of ops on a Tensor. It is exported for tensorctl and the Python
// package, and is no part of the public interface.
#pragma once

#include <tensord/tensor.h>

#include "ops/table.h"

namespace tensord::internal {

// As in ops/table.h, whose own symbols the library hides.
TENSORD_API std::span<const ops::Op> all_ops() noexcept;
TENSORD_API const ops::Op* find_op(std::string_view name) noexcept;

// An op with its arguments. An operand that is not given is null.
struct OpCall {
  const ops::Op& op;
  const Operand* first;
  const Operand* second;
  const ops::Options& options;
};

// Does what the Tensor's method of that name does.
TENSORD_API void apply_op(const Tensor& tensor, const OpCall& call);

// Equal for tensors that share a storage, however each of them maps it.
using StorageId = std::pair<std::uint64_t, std::uint32_t>;
TENSORD_API StorageId storage_id(const Tensor& tensor);

}  // namespace tensord::internal
