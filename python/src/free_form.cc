// Free-form messages, as far as tensord._envelopes needs the library for them.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include "client/channel/channel_access.h"
#include "core/dtypes.h"
#include "python/src/argument.h"
#include "python/src/new_array.h"
#include "python/src/slots.h"

namespace tensord::python {
namespace {

using internal::ChannelAccess;

std::uint64_t put(const Ring& ring, const nb::dict& tensors, const nb::dict& metadata,
                  nb::handle timeout) {
  const NamedArguments members(tensors);
  return call(work_on(members.numel()),
              [&, text = to_metadata(metadata), limit = to_timeout(timeout)] {
                return ring.channel.put(members.get(), text, limit);
              });
}

std::optional<std::uint64_t> try_put(const Ring& ring, const nb::dict& tensors,
                                     const nb::dict& metadata) {
  const NamedArguments members(tensors);
  return call(work_on(members.numel()), [&, text = to_metadata(metadata)] {
    return ring.channel.try_put(members.get(), text);
  });
}

// For each member, its Place.
nb::dict places(const Receiving& message) {
  nb::dict found;
  for (const auto& [key, storage, layout] : ChannelAccess::contents(message.get()).members) {
    found[nb::cast(key)] =
        nb::make_tuple(to_string(layout.dtype), to_tuple(layout.shape), to_tuple(layout.strides),
                       layout.offset, storage.byte_offset, storage.byte_offset + storage.byte_size);
  }
  return found;
}

bool is_row_major(const Layout& layout) noexcept {
  std::int64_t stride = 1;
  for (std::size_t d = layout.shape.size(); d-- > 0; stride *= layout.shape[d]) {
    if (layout.shape[d] == 0 || layout.strides[d] != stride) return false;
  }
  return true;
}

// Its bytes or a copy of them, each member as an array over those, and the metadata. A member is
// None unless it is row-major and of a dtype that NumPy has.
nb::tuple open(const Receiving& message, bool copy) {
  const SlotView& view = message.get();
  const Contents contents = ChannelAccess::contents(view);
  const std::span<const std::byte> in_slot = ChannelAccess::envelope(view);
  const std::array size = {std::int64_t{std::ssize(in_slot)}};
  const nb::handle byte = numpy_dtype(DType::kUInt8);
  const nb::object bytes =
      copy ? view_array(in_slot.data(), size, byte, message.ring, false).attr("copy")()
           : array_of_field(view, size, byte);
  const std::byte* const start = contiguous_array(bytes, DType::kUInt8).value().bytes.data();
  nb::dict arrays;
  for (const auto& [key, storage, layout] : contents.members) {
    const bool is_plain =
        layout.offset == 0 && !info_of(layout.dtype).buffer.empty() && is_row_major(layout);
    arrays[nb::cast(key)] =
        is_plain ? view_array(start + storage.byte_offset, layout.shape, numpy_dtype(layout.dtype),
                              bytes, copy || !view.readonly())
                 : nb::none();
  }
  nb::dict metadata;
  for (const auto& [key, text] : contents.metadata) metadata[nb::cast(key)] = nb::cast(text);
  return nb::make_tuple(bytes, arrays, metadata);
}

}  // namespace

void bind_free_form(nb::class_<Ring>& ring, nb::class_<Receiving>& message) {
  ring.def("put", put, nb::arg(), nb::arg(), nb::arg().none()).def("try_put", try_put);
  message.def("_open", open).def("_places", places).def("_tensor", [](const Receiving& self) {
    return ChannelAccess::envelope_tensor(self.get());
  });
}

}  // namespace tensord::python
