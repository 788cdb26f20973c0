// What is behind tensord.Bundle, and the connection's calls for bundles and files.
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <unordered_map>

#include "client/bundle/keys.h"
#include "client/bundle/private_copies.h"
#include "client/bundle/uncleared.h"
#include "client/store/format_to_save.h"
#include "python/src/argument.h"
#include "python/src/exports.h"
#include "python/src/new_array.h"

namespace tensord::python {
namespace {

using Handle = nb::handle;

std::uint64_t to_version(Handle value, const char* what) {
  const std::int64_t version = to_integer(value, what);
  if (version < 0) raise("InvalidArgument", std::string(what) + " is negative");
  return static_cast<std::uint64_t>(version);
}

StageOptions to_options(const nb::dict& metadata, Handle if_version) {
  StageOptions options{.metadata = to_metadata(metadata)};
  if (!if_version.is_none()) options.if_version = to_version(if_version, "if_version");
  return options;
}

// From (keep, persist, evictable).
template <typename Options>
void set_retention(Options& options, const nb::tuple& retention) {
  if (nb::isinstance<nb::bool_>(retention[0]))
    raise_wrong_type("keep", "a number of versions", retention[0]);
  if (!retention[0].is_none()) options.keep = to_integer(retention[0], "keep");
  if (!retention[1].is_none()) options.persist = to_flag(retention[1]);
  if (!retention[2].is_none()) options.evictable = to_flag(retention[2]);
}

std::optional<std::uint64_t> to_optional_version(Handle value) {
  return value.is_none() ? std::nullopt : std::optional(to_version(value, "the version"));
}

std::uint64_t publish(const Store& store, Handle name, const nb::dict& tensors,
                      const nb::dict& metadata, Handle if_version, Handle dtype, Handle device,
                      Handle sharing, Handle atomic, Handle undo_bytes,
                      const nb::tuple& retention) {
  const StageOptions staging = to_options(metadata, if_version);
  PublishOptions options{
      to_optional_device(device), staging.metadata, staging.if_version,       std::nullopt,
      to_sharing(sharing),        to_flag(atomic),  to_undo_bytes(undo_bytes)};
  if (!dtype.is_none()) options.dtype = to_dtype(dtype);
  set_retention(options, retention);
  const NamedArguments members(tensors);
  return call(Work::kLong, [&, text = to_text(name, "the name")] {
    return store.publish(text, members.get(), options);
  });
}

StagedBundle stage(const Store& store, Handle name, const nb::dict& layout,
                   const nb::dict& metadata, Handle if_version, Handle device, Handle sharing,
                   Handle atomic, Handle undo_bytes, const nb::tuple& retention, bool is_cleared) {
  StageOptions options = to_options(metadata, if_version);
  options.device = to_text(device, "the device");
  options.cuda_sharing = to_sharing(sharing);
  options.atomic = to_flag(atomic);
  options.undo_bytes = to_undo_bytes(undo_bytes);
  set_retention(options, retention);
  const std::vector<MemberSpec> members = to_specs(layout);
  return call(Work::kLong, [&, text = to_text(name, "the name")] {
    return is_cleared ? store.stage(text, members, options)
                      : internal::stage_uncleared(store, text, members, options);
  });
}

Bundle open_bundle(const Store& store, Handle name, Handle newer_than, Handle timeout,
                   Handle readonly, Handle version) {
  const BundleOptions options{newer_than.is_none() ? 0 : to_version(newer_than, "newer_than"),
                              to_timeout(timeout), to_flag(readonly), to_optional_version(version)};
  return call(Work::kLong,
              [&, text = to_text(name, "the name")] { return store.bundle(text, options); });
}

std::vector<std::uint64_t> versions(const Store& store, Handle name) {
  return call(Work::kLong, [&, text = to_text(name, "the name")] { return store.versions(text); });
}

std::uint64_t rollback(const Store& store, Handle name, Handle version) {
  return call(Work::kLong,
              [&, text = to_text(name, "the name"), to = to_optional_version(version)] {
                return store.rollback(text, to);
              });
}

std::uint64_t flush(const Store& store, Handle name, Handle timeout) {
  return call(Work::kLong, [&, text = to_text(name, "the name"), limit = to_timeout(timeout)] {
    return store.flush(text, limit);
  });
}

nb::dict metadata_of(const Bundle& bundle, std::string_view prefix) {
  nb::dict metadata;
  for (const auto& [key, text] : internal::metadata_views(bundle, prefix))
    metadata[nb::cast(key)] = nb::cast(text);
  return metadata;
}

// For each member, a copy of its storage as an array of `byte`. Tied members get the same array.
nb::list private_copies(const Bundle& bundle, Handle byte) {
  const auto starts = call(Work::kLong, [&] { return internal::private_copies(bundle); });
  std::unordered_map<const void*, nb::object> made;
  nb::list arrays;
  for (auto start = starts.begin(); const auto& [key, member] : bundle) {
    nb::object& array = made[start->get()];
    if (!array.is_valid()) array = new_array(*start, member.storage().shape(), byte);
    arrays.append(array);
    ++start;
  }
  return arrays;
}

Bundle get_or_publish(const Store& store, Handle name, const nb::callable& publish,
                      Handle timeout) {
  return call(Work::kLong, [&, text = to_text(name, "the name"), limit = to_timeout(timeout)] {
    return store.get_or_publish(
        text, [&] { call_back(publish); }, limit);
  });
}

// Returns the version and the warnings. A PyTorch checkpoint is left to the caller, who gets a list
// of its files, each as (path, keys). So is a table's file, for which it returns None.
nb::object load(const Store& store, Handle name, const nb::bytes& path, Handle device, Handle dtype,
                Handle sharing, const nb::list& skip, Handle atomic, Handle undo_bytes,
                const nb::tuple& retention) {
  std::vector<std::string> warnings;
  std::optional<std::vector<Shard>> pickles;
  LoadOptions options{.device = to_text(device, "the device"),
                      .on_warning = [&](const std::string& text) { warnings.push_back(text); },
                      .cuda_sharing = to_sharing(sharing),
                      .atomic = to_flag(atomic),
                      .undo_bytes = to_undo_bytes(undo_bytes)};
  set_retention(options, retention);
  for (const Handle key : skip) options.skip.push_back(to_text(key, "each key to skip"));
  options.load_pytorch = [&](const std::vector<Shard>& files) {
    pickles = files;
    return std::uint64_t{0};
  };
  bool is_table = false;
  options.load_table = [&] {
    is_table = true;
    return std::uint64_t{0};
  };
  if (!dtype.is_none()) options.dtype = to_dtype(dtype);
  const std::uint64_t version =
      call(Work::kLong, [&, text = to_text(name, "the name"), file = to_bytes(path)] {
        return store.load(text, file, options);
      });
  if (is_table) return nb::none();
  if (!pickles) return nb::make_tuple(version, warnings);
  nb::list files;
  for (const Shard& file : *pickles) files.append(nb::make_tuple(from_bytes(file.path), file.keys));
  return files;
}

}  // namespace

void bind_bundles(nb::module_& module, nb::class_<Store>& connection) {
  const auto value = nb::arg().none();
  nb::class_<Bundle>(module, "Members")
      .def_prop_ro("name", [](const Bundle& self) { return self.name(); })
      .def_prop_ro("version", &Bundle::version)
      .def_prop_ro("stale", &Bundle::stale)
      .def_prop_ro("atomic", &Bundle::atomic)
      .def_prop_ro("torn", &Bundle::torn)
      .def("clear_torn", [](const Bundle& self) { call(Work::kShort, [&] { self.clear_torn(); }); })
      .def("pin", [](const Bundle& self) { call(Work::kLong, [&] { self.pin_memory(); }); })
      .def_prop_ro("metadata", [](const Bundle& self) { return metadata_of(self, ""); })
      .def("notes", [](const Bundle& self) { return metadata_of(self, "tensord."); })
      .def_prop_ro("connection", &Bundle::store)
      .def("size", &Bundle::size)
      .def("key_at", internal::key_at)
      .def(
          "find",
          [](const Bundle& self, Handle key) {
            std::string_view text;
            const bool is_member = nb::try_cast(key, text) && self.contains(text);
            return is_member ? nb::cast(self[text]) : nb::none();
          },
          value)
      .def("tensors",
           [](const Bundle& self) {
             nb::dict tensors;
             for (const auto& [key, tensor] : self) tensors[nb::cast(key)] = nb::cast(tensor);
             return tensors;
           })
      .def("private_copies", private_copies)
      .def("writable_exports", [](const Bundle& self) { return Export::of(self); });
  nb::class_<StagedBundle>(module, "Staging")
      .def_prop_ro("members", [](const StagedBundle& self) { return self.members(); })
      .def("commit",
           [](StagedBundle& self) { return call(Work::kLong, [&] { return self.commit(); }); });

  connection
      .def("publish", publish, value, nb::arg(), nb::arg(), value, value, value, value, value,
           value, nb::arg())
      .def("stage", stage, value, nb::arg(), nb::arg(), value, value, value, value, value,
           nb::arg(), nb::arg())
      .def("bundle", open_bundle, value, value, value, value, value)
      .def("versions", versions, value)
      .def("rollback", rollback, value, value)
      .def("flush", flush, value, value)
      .def("get_or_publish", get_or_publish, value, nb::arg(), value)
      .def("claim_bundle",
           [](const Store& self, const nb::bytes& reference) {
             return call(Work::kLong,
                         [&, bytes = to_bytes(reference)] { return self.claim_bundle(bytes); });
           })
      .def("load", load, value, nb::arg(), value, value, value, nb::arg(), value, value, nb::arg())
      .def(
          "save",
          [](const Store& self, Handle name, const nb::bytes& path, Handle format) {
            const SaveOptions options{to_text(format, "the format")};
            call(Work::kLong, [&, text = to_text(name, "the name"), file = to_bytes(path)] {
              self.save(text, file, options);
            });
          },
          value, nb::arg(), value);
  module.def("replace_file", [](const nb::bytes& path, const nb::callable& write) {
    call(Work::kLong,
         [&, file = to_bytes(path)] { replace_file(file, [&](int fd) { call_back(write, fd); }); });
  });
  module.def("format_to_save", [](const nb::bytes& path, Handle format) {
    return internal::format_to_save(to_bytes(path), to_text(format, "the format"));
  });
}

}  // namespace tensord::python
