// The connection behind tensord.Store, which documents it and converts dtypes and arrays.
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <deque>

#include "client/bundle/uncleared.h"
#include "client/store/private_store.h"
#include "client/store/references.h"
#include "python/src/argument.h"

namespace tensord::python {
namespace {

using Handle = nb::handle;

// From (dtype, shape, strides, offset).
Placement to_placement(Handle fields) {
  return {to_dtype(fields[0]), to_integers(Handle(fields[1]), "each size"),
          to_integers(Handle(fields[2]), "each stride"), to_integer(fields[3], "the offset")};
}

Tensor create(const Store& store, Handle name, Handle shape, Handle dtype, Handle device,
              Handle fill, Handle exist_ok, Handle sharing, Handle atomic, Handle undo_bytes) {
  const CreateOptions options{
      to_text(device, "the device"), to_scalar(fill, "fill"), to_flag(exist_ok),
      to_sharing(sharing),           to_flag(atomic),         to_undo_bytes(undo_bytes)};
  return call(Work::kLong,
              [&, text = to_name(name), sizes = to_integers(shape, "the shape"),
               type = to_dtype(dtype)] { return store.create(text, sizes, type, options); });
}

Tensor put(const Store& store, Handle name, Handle value, Handle device, Handle dtype,
           Handle placement, Handle overwrite, Handle sharing, Handle atomic, Handle undo_bytes) {
  const Argument source(value, "describe", dtype);
  PutOptions options{.device = to_optional_device(device),
                     .overwrite = to_flag(overwrite),
                     .cuda_sharing = to_sharing(sharing),
                     .atomic = to_flag(atomic),
                     .undo_bytes = to_undo_bytes(undo_bytes)};
  if (!dtype.is_none()) options.dtype = to_dtype(dtype);
  if (!placement.is_none()) options.placement = to_placement(placement);
  return call(Work::kLong,
              [&, text = to_name(name)] { return store.put(text, source.get(), options); });
}

nb::list to_list(std::vector<Tensor> tensors) {
  nb::list list;
  for (Tensor& tensor : tensors) list.append(new_instance<Tensor>(std::move(tensor)));
  return list;
}

// From (name, array).
nb::list put_many(const Store& store, const nb::list& items, Handle device, Handle overwrite,
                  Handle sharing) {
  const PutOptions options{.device = to_optional_device(device),
                           .overwrite = to_flag(overwrite),
                           .cuda_sharing = to_sharing(sharing)};
  std::deque<Argument> kept;
  std::vector<std::pair<std::string, Operand>> sources;
  for (const Handle item : items) {
    std::string name = to_text(item[0], "each name");
    const Argument& source = kept.emplace_back(item[1], "describe_one_of_many", item[0]);
    sources.emplace_back(std::move(name), source.get());
  }
  return to_list(call(Work::kLong, [&] { return store.put_many(sources, options); }));
}

nb::list open_many(const Store& store, const nb::list& names, Handle readonly, Handle timeout) {
  const OpenOptions options{to_flag(readonly), to_timeout(timeout)};
  std::vector<std::string> texts;
  for (const Handle name : names) texts.push_back(to_text(name, "each name"));
  return to_list(call(Work::kLong, [&] { return store.open_many(texts, options); }));
}

// From (key, storage, placement).
std::vector<PlacedMember> to_placed(const nb::list& members) {
  std::vector<PlacedMember> placed;
  for (const Handle member : members) {
    placed.push_back({to_text(member[0], "each key"), nb::cast<std::size_t>(member[1]),
                      to_placement(member[2])});
  }
  return placed;
}

StagedBundle stage_placed(const Store& store, const std::string& name,
                          const std::vector<std::uint64_t>& sizes, const nb::list& members,
                          const Metadata& metadata, const std::string& device) {
  return call(Work::kLong, [&, placed = to_placed(members)] {
    return store.stage_placed(name, sizes, placed, {device, metadata});
  });
}

// Makes a new bundle from copies of storages, given as arrays of bytes. Returns the members.
nb::list put_bundle(const Store& store, Handle name, const nb::list& storages,
                    const nb::list& members, const std::string& device) {
  std::vector<Argument> sources;
  std::vector<std::uint64_t> sizes;
  for (const Handle description : storages) {
    sources.emplace_back(description);
    sizes.push_back(nb::cast<std::uint64_t>(description[3][0]));
  }
  const std::vector<PlacedMember> placed = to_placed(members);
  const Bundle bundle = call(Work::kLong, [&, text = to_text(name, "the name")] {
    StagedBundle staged =
        store.stage_placed(text, sizes, placed, {.device = device, .if_version = 0});
    std::vector<bool> filled(sizes.size());
    for (const PlacedMember& member : placed) {
      if (!filled[member.storage])
        staged[member.key].storage().copy_(sources[member.storage].get());
      filled[member.storage] = true;
    }
    staged.commit();
    return staged.members();
  });
  nb::list tensors;
  for (const Bundle::Item& item : bundle) tensors.append(item.second);
  return tensors;
}

internal::Bytes span_of(const nb::bytes& bytes) {
  return std::as_bytes(std::span(bytes.c_str(), bytes.size()));
}

Tensor private_tensor(const nb::bytes& storage, Handle placement) {
  return call(Work::kLong, [bytes = span_of(storage), placed = to_placement(placement)] {
    return internal::private_tensor(bytes, placed);
  });
}

Bundle private_bundle(const std::string& name, std::uint64_t version,
                      const std::vector<nb::bytes>& storages, const nb::list& members,
                      const Metadata& metadata) {
  std::vector<internal::Bytes> spans;
  spans.reserve(storages.size());
  for (const nb::bytes& storage : storages) spans.push_back(span_of(storage));
  return call(Work::kLong, [&, placed = to_placed(members)] {
    return internal::private_bundle(name, version, spans, placed, metadata);
  });
}

template <typename Target>
nb::bytes make_reference(const Target& target, Handle lifetime, std::uint64_t carrier,
                         bool ends_with_sender) {
  const internal::Route route{to_timeout(lifetime), carrier, ends_with_sender};
  return from_bytes(
      call(Work::kLong, [&, held = target] { return internal::make_reference(held, route); }));
}

}  // namespace

void bind_store(nb::module_& module, TensorClass& tensor) {
  const auto value = nb::arg().none();
  nb::class_<Store> connection(module, "Connection");
  bind_bundles(module, connection);
  bind_channels(module, connection);
  bind_tables(module, connection);
  bind_feeds(module, connection);
  bind_reports(connection);
  connection.def_prop_ro("socket", [](const Store& self) { return from_bytes(self.socket()); })
      .def("create", create, value, value, value, value, value, value, value, value, value)
      .def("allocate",
           [](const Store& self, std::int64_t size) {
             return call(Work::kLong, [&] { return internal::uncleared_bytes(self, size); });
           })
      .def("put", put, value, value, value, value, value, value, value, any("atomic") = false,
           any("undo_bytes") = nb::none())
      .def("put_many", put_many, nb::arg(), value, value, value)
      .def("open_many", open_many, nb::arg(), value, value)
      .def("stage_placed", stage_placed)
      .def("put_bundle", put_bundle, value, nb::arg(), nb::arg(), nb::arg())
      .def(
          "open",
          [](const Store& self, Handle name, Handle readonly, Handle timeout) {
            const OpenOptions options{to_flag(readonly), to_timeout(timeout)};
            return call(Work::kLong,
                        [&, text = to_text(name, "the name")] { return self.open(text, options); });
          },
          value, value, value)
      .def("claim",
           [](const Store& self, const nb::bytes& reference) {
             return call(Work::kLong,
                         [&, bytes = to_bytes(reference)] { return self.claim(bytes); });
           })
      .def(
          "delete",
          [](const Store& self, Handle name) {
            call(Work::kLong, [&, text = to_text(name, "the name")] { self.remove(text); });
          },
          value)
      .def("drop_references",
           [](const Store& self, std::uint64_t carrier) {
             call(Work::kLong, [&] { internal::drop_references(self, carrier); });
           })
      .def(
          "shutdown",
          [](const Store& self, Handle purge) {
            call(Work::kLong, [&, all = to_flag(purge)] { self.shutdown(all); });
          },
          value)
      .def("close", [](const Store& self) { call(Work::kLong, [&] { self.close(); }); });

  module.def(
      "connect",
      [](const nb::bytes& socket, Handle timeout) {
        return call(Work::kLong, [path = to_bytes(socket), limit = to_timeout(timeout)] {
          return connect(path, {.timeout = limit});
        });
      },
      nb::arg(), value);
  module.def("temporary", [](Handle limit) {
    return call(Work::kLong, [text = to_text(limit, "memory_limit")] { return temporary({text}); });
  });
  module.def("make_reference", make_reference<Tensor>, nb::arg(), value, nb::arg(), nb::arg())
      .def("make_reference", make_reference<Bundle>, nb::arg(), value, nb::arg(), nb::arg())
      .def("private_tensor", private_tensor)
      .def("private_bundle", private_bundle);
  tensor.def_prop_ro("_connection", &Tensor::store).def("_storage", [](const Tensor& self) {
    return self.storage();
  });
  tensor.def("_pin",
             [](const Tensor& self) { call(Work::kLong, [held = self] { held.pin_memory(); }); });
}

}  // namespace tensord::python
