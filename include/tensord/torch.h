// Optional: tensors as libtorch's, and libtorch's as operands, without a copy. Only your program
// links libtorch, which may therefore be of any build.
#pragma once

#include <ATen/DLConvertor.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <tensord/dlpack.h>

#include <sstream>
#include <unordered_map>
#include <unordered_set>

namespace tensord {
namespace internal {

inline at::Tensor adopt(DLManagedTensor* lent) {
  // libtorch calls no deleter for a dtype that it refuses.
  std::unique_ptr<DLManagedTensor, void (*)(DLManagedTensor*)> refused(lent, lent->deleter);
  at::toScalarType(lent->dl_tensor.dtype);
  return at::fromDLPack(refused.release());
}

// The parameters and buffers of a torch::nn::Module or a torch::jit::Module. Tied ones come once
// for each key.
template <typename Module>
std::vector<std::pair<std::string, at::Tensor>> tensors_in(const Module& module) {
  std::vector<std::pair<std::string, at::Tensor>> tensors;
  const auto add = [&](const auto& items) {
    for (const auto& item : items) {
      if constexpr (requires { item.key(); }) {
        if (item.value().defined()) tensors.emplace_back(item.key(), item.value());
      } else {
        tensors.emplace_back(item.name, item.value);
      }
    }
  };
  if constexpr (requires { module.named_parameters(); }) {
    add(module.named_parameters());
    add(module.named_buffers());
    return tensors;
  } else {
    return tensors_in(*module);  // A ModuleHolder, or a pointer.
  }
}

}  // namespace internal

// The same memory and strides, on the CPU or a GPU. The result and its views keep that memory. It
// is direct access, as data() is, so take a lock where others write. On the host a write to a
// read-only tensor stays private.
inline at::Tensor to_torch(const Tensor& tensor) { return internal::adopt(to_dlpack(tensor)); }

// The same for every member, by its key, with at most one call to the daemon.
inline std::unordered_map<std::string, at::Tensor> to_torch(const Bundle& bundle) {
  std::unordered_map<std::string, at::Tensor> members;
  to_dlpack(bundle, [&](const std::string& key, DLManagedTensor* member) {
    members.emplace(key, internal::adopt(member));
  });
  return members;
}

// A strided tensor, for an op, put() or publish() to read in place. The result keeps its storage.
// Operands convert by themselves: `t.copy_(x)`.
inline ArrayView from_torch(const at::Tensor& tensor) {
  if (!tensor.defined() || tensor.layout() != at::kStrided || tensor.is_nested() ||
      tensor.is_quantized() || tensor.is_meta()) {
    throw Error(ErrorCode::kUnsupported,
                "from_torch: the tensor is undefined, sparse, nested, quantized or on the meta "
                "device; pass its dense values");
  }
  // DLPack cannot say that the values are still to be conjugated or negated.
  const at::Tensor values = tensor.detach().resolve_conj().resolve_neg();
  if (values.is_cuda() && !values.is_alias_of(tensor)) {
    // That copy is on libtorch's current stream, and under a StreamScope an op waits for no other.
    c10::impl::VirtualGuardImpl(at::kCUDA).getStream(values.device()).synchronize();
  }
  return from_dlpack(at::toDLPack(values));
}

template <>
struct ArrayAdapter<at::Tensor> {
  static ArrayView view(const at::Tensor& tensor) { return from_torch(tensor); }
};

// A module's parameters and buffers, for Store::publish(). They have the keys of Python's
// state_dict(). It takes a torch::nn module or a torch::jit one.
template <typename Module>
std::vector<std::pair<std::string, Operand>> state_of(const Module& module) {
  std::vector<std::pair<std::string, Operand>> state;
  for (const auto& [key, tensor] : internal::tensors_in(module)) state.emplace_back(key, tensor);
  return state;
}

// Makes the module's parameters and buffers views of the bundle's members, as to_torch() does, and
// lets go of what they were. No other thread may use the module meanwhile.
//
// Each needs a member with its dtype and shape, under the prefix and its key, and each member with
// the prefix needs one of them. Otherwise it throws InvalidArgument, and changes nothing. The
// module moves to the bundle's device.
template <typename Module>
void load_into(const Module& module, const Bundle& bundle, const std::string& prefix = {}) {
  const auto refuse = [&](const auto&... parts) {
    std::ostringstream text;
    text << "load_into from \"" << bundle.name() << "\": ";
    (text << ... << parts);
    throw Error(ErrorCode::kInvalidArgument, text.str());
  };
  const auto own = internal::tensors_in(module);
  const std::unordered_map<std::string, at::Tensor> members = to_torch(bundle);
  std::unordered_set<std::string> used;
  std::unordered_map<const void*, const at::Tensor*> sources;  // Tied tensors can have only one.
  for (const auto& [own_key, tensor] : own) {
    const std::string& key = *used.insert(prefix + own_key).first;
    const auto found = members.find(key);
    if (found == members.end()) refuse("there is no member \"", key, "\"; publish the same model");
    const at::Tensor& member = found->second;
    if (member.sizes() != tensor.sizes() || member.dtype() != tensor.dtype()) {
      refuse('"', key, "\" is ", member.dtype(), " ", member.sizes(), " but the module has ",
             tensor.dtype(), " ", tensor.sizes());
    }
    if (!at::_has_compatible_shallow_copy_type(tensor, member))
      refuse("the module's \"", own_key, "\" is not a dense tensor on the CPU or a GPU");
    const at::Tensor& tied = *sources.emplace(tensor.unsafeGetTensorImpl(), &member).first->second;
    if (member.numel() > 0 &&
        (tied.data_ptr() != member.data_ptr() || tied.strides() != member.strides()))
      refuse("the module ties \"", key, "\" to another tensor, but the bundle does not");
  }
  for (const Bundle::Item& item : bundle) {
    if (item.first.starts_with(prefix) && !used.contains(item.first))
      refuse("the module has no place for \"", item.first, "\"; publish the same model");
  }
  for (const auto& [key, tensor] : own) tensor.set_data(members.at(prefix + key));
}

}  // namespace tensord
