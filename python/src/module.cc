// tensord._native: the library's bindings. The Python files beside it complete them.
#include <nanobind/stl/string_view.h>

#include <algorithm>

#include "python/src/exports.h"

NB_MODULE(_native, module) {  // NOLINT(performance-unnecessary-value-param): nanobind's signature
  using namespace tensord;
  using namespace tensord::python;
  nb::set_leak_warnings(false);  // Tensors may well be alive at exit.
  register_error_translator();
  create_context_variable();

  TensorClass tensor(
      module, "Tensor", nb::type_slots(tensor_buffer_slots()), nb::is_weak_referenceable(),
      nb::is_final(),
      "A dtype, shape and strides over shared storage, which has one lock and one version.\n\n"
      "A Store makes them. Methods mean what they do in PyTorch. Each in-place op takes the\n"
      "locks that it needs, and changes nothing if it raises.");
  bind_description(tensor);
  bind_views(tensor);
  bind_indexing(tensor);
  bind_ops(module, tensor);
  bind_locks(module, tensor);
  bind_exports(module, tensor);
  bind_store(module, tensor);

  module.attr("version") = version();
  module.def("canonical_dtype",
             [](nb::handle name) { return to_string(parse_dtype(to_text(name, "the dtype"))); });
  module.def("get_num_threads", get_num_threads, "How many threads a large op uses.");
  module.def(
      "set_num_threads",
      [](nb::handle count) {
        set_num_threads(static_cast<int>(
            std::clamp<std::int64_t>(to_integer(count, "count"), INT_MIN, INT_MAX)));
      },
      any("count"), "Sets how many threads a large op uses.");
}
