#include "python/src/autograd.h"

#include <nanobind/stl/string.h>

#include <map>
#include <set>

#include "client/tensor/tensor_ops.h"

namespace tensord::python {
namespace {

// Attaching a model comes through here for each tensor, so nothing is looked up by its text.
const auto& names() {
  static const struct {
    nb::handle attributes = PyUnicode_InternFromString("__dict__");
    nb::handle counters = PyUnicode_InternFromString("_tensord_counters");
    nb::handle data = PyUnicode_InternFromString("data");
    nb::handle detach = PyUnicode_InternFromString("detach");
    nb::handle set = PyUnicode_InternFromString("set_");
  } all{};
  return all;
}

class Counters;

// The GIL guards it. Never destroyed: torch storages may die after the statics have.
using Index = std::multimap<internal::StorageId, const Counters*>;
Index& by_storage = *new Index;

// The holders of one torch storage. A storage of ours has one of those for each mapping.
class Counters {
 public:
  explicit Counters(const Tensor& tensor)
      : entry_(by_storage.emplace(internal::storage_id(tensor), this)) {}
  Counters(const Counters&) = delete;
  Counters& operator=(const Counters&) = delete;
  ~Counters() { by_storage.erase(entry_); }

  // They hang on the torch storage, and so last as long as any tensor over it.
  static Counters& of(nb::handle torch_storage, const Tensor& tensor) {
    const nb::handle name = names().counters;
    const nb::dict attributes = torch_storage.attr(names().attributes);
    if (!attributes.contains(name)) {
      attributes[name] = nb::capsule(
          new Counters(tensor), [](void* self) noexcept { delete static_cast<Counters*>(self); });
    }
    return *static_cast<Counters*>(nb::borrow<nb::capsule>(attributes[name]).data());
  }

  nb::object of_views;                            // For all that counted_view() has made.
  std::map<std::uintptr_t, nb::object> of_moved;  // For each tensor that came with its own.

 private:
  Index::iterator entry_;
};

// In inference mode and under torch.func, new tensors have no counter to share.
bool tensors_are_counted() {
  static const nb::handle infers =
      package_attribute("torch", "is_inference_mode_enabled").release();
  static const nb::handle transforms =
      package_attribute("torch._C", "_are_functorch_transforms_active").release();
  return !to_flag(infers()) && !to_flag(transforms());
}

nb::object empty_like(const Tensor& tensor) {
  return package_attribute("torch", "empty")(
      0, nb::arg("dtype") = package_attribute("torch", to_string(tensor.dtype()).data()),
      nb::arg("device") = to_string(tensor.device()));
}

// The `data` of a tensor has a new counter, and takes a quarter of the time of torch.empty().
nb::object new_holder(const Tensor& tensor) {
  static auto& blanks = *new std::map<std::tuple<DType, bool, int>, nb::object>;
  nb::object& blank = blanks[{tensor.dtype(), tensor.device().is_cuda(), tensor.device().index()}];
  if (!blank.is_valid()) {
    nb::object made = empty_like(tensor);
    if (!made.type().is(package_attribute("torch", "Tensor"))) return made;  // Of a passing mode.
    blank = std::move(made);
  }
  return blank.attr(names().data);
}

// The tensor's elements as a torch tensor, which counts writes together with the earlier ones.
nb::object counted_view(nb::handle torch_storage, const Tensor& tensor) {
  const auto place = [&](const nb::object& empty) {
    return empty.attr(names().set)(torch_storage, tensor.storage_offset(), to_tuple(tensor.shape()),
                                   to_tuple(tensor.stride()));
  };
  if (!tensors_are_counted()) return place(empty_like(tensor));
  const nb::object fresh = new_holder(tensor);
  nb::object placed = place(fresh.attr(names().detach)());
  nb::object& holder = Counters::of(torch_storage, tensor).of_views;
  if (!holder.is_valid()) {
    holder = fresh;
    return placed;
  }
  nb::object view = holder.attr(names().detach)();
  view.attr(names().data) = placed;  // set_ on the view itself would count as a write.
  return view;
}

void count_writes(const internal::StorageId& first, const internal::StorageId& last) {
  std::vector<nb::object> holders;  // Calling Python may change the index.
  for (auto at = by_storage.lower_bound(first); at != by_storage.end() && at->first <= last; ++at) {
    if (at->second->of_views.is_valid()) holders.push_back(at->second->of_views);
    for (const auto& [key, holder] : at->second->of_moved) holders.push_back(holder);
  }
  for (const nb::object& holder : holders)
    package_attribute("torch.autograd.graph", "increment_version")(holder);
}

}  // namespace

void tell_autograd(const Tensor& written) {
  if (by_storage.empty()) return;
  const internal::StorageId id = internal::storage_id(written);
  count_writes(id, id);
}

void tell_autograd_of_undo(std::span<const Tensor> locked) {
  std::set<std::uint64_t> segments;
  for (const Tensor& tensor : locked) {
    if (tensor.atomic()) segments.insert(internal::storage_id(tensor).first);
  }
  for (const std::uint64_t segment : segments) count_writes({segment, 0}, {segment, UINT32_MAX});
}

void bind_autograd(nb::module_& module) {
  module.def("counted_view", counted_view);
  module.def("hold_counter", [](nb::handle torch_storage, const Tensor& tensor, std::uintptr_t key,
                                nb::object holder) {
    std::swap(Counters::of(torch_storage, tensor).of_moved[key], holder);
  });
}

}  // namespace tensord::python
