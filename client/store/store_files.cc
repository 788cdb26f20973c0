// Loading and saving files. The daemon never sees a path.
#include <iostream>

#include "client/bundle/bundle_impl.h"
#include "client/bundle/conversion.h"
#include "client/store/format_to_save.h"
#include "core/names.h"
#include "formats/files.h"

namespace tensord {

using formats::Source;
using formats::StoredTensor;
using internal::impl_of;

namespace {

// A .npy file's dtype is converted whatever it is, but of a bundle's only the floats are.
std::vector<DType> dtypes_for(const Source& source, EntryKind kind, std::optional<DType> asked) {
  if (kind == EntryKind::kTensor && asked) return std::vector(source.tensors.size(), *asked);
  internal::Conversion conversion(asked);
  for (const StoredTensor& tensor : source.tensors)
    conversion.survey(tensor.key, tensor.layout.dtype);
  std::vector<DType> dtypes;
  dtypes.reserve(source.tensors.size());
  for (const StoredTensor& tensor : source.tensors)
    dtypes.push_back(conversion.of(tensor.key, tensor.layout.dtype));
  return dtypes;
}

void warn(const LoadOptions& options, const std::string& warning) {
  if (options.on_warning) {
    options.on_warning(warning);
  } else {
    std::cerr << "tensord: " + warning + "\n";
  }
}

std::vector<formats::SavedMember> members_of(const Bundle& bundle) {
  std::vector<formats::SavedMember> members;
  members.reserve(bundle.size());
  for (const auto& [key, tensor] : bundle) {
    const internal::TensorImpl& impl = impl_of(tensor);
    members.push_back({key, impl.view(), impl.storage.lock_index, impl.layout.offset});
  }
  return members;
}

}  // namespace

bool needs_python_to_save(const std::string& path, const std::string& format) {
  const formats::Format chosen = formats::format_to_write(path, format);
  return chosen == formats::Format::kPyTorch || formats::holds_a_table(chosen);
}

std::string_view internal::format_to_save(const std::string& path, const std::string& format) {
  return formats::name_of(formats::format_to_write(path, format));
}

void replace_file(const std::string& path, const std::function<void(int)>& write) {
  AtomicFile file(path);
  write(file.fd());
  file.commit();
}

std::uint64_t Store::load(std::string_view name, const std::string& path,
                          const LoadOptions& options) const {
  return internal::operation("load", name, [&] {
    check_name(name);
    const internal::Place place = internal::place_for(options.device, options);
    const RetentionChange retention = internal::retention_for(options);
    return with_context(quote(path), [&] {
      const formats::Located located = formats::locate(path);
      if (located.format == formats::Format::kPyTorch && options.load_pytorch)
        return options.load_pytorch(located.files);
      if (formats::holds_a_table(located.format) && options.load_table) return options.load_table();
      const std::unique_ptr<Source> source =
          formats::open_source(located, formats::Skip(options.skip));
      for (const std::string& warning : source->warnings)
        warn(options, str_cat("in ", quote(path), ": ", warning));
      const auto kind =
          located.format == formats::Format::kNpy ? EntryKind::kTensor : EntryKind::kBundle;
      const auto on_progress = [&](std::uint64_t done, std::uint64_t total) {
        if (options.on_progress) options.on_progress(done, total);
        if (is_interrupted()) fail(ErrorCode::kTimeout, "it was interrupted");
      };
      formats::Loader loader(*source, dtypes_for(*source, kind, options.dtype));
      while (true) {
        auto [sizes, members, has_gaps] = loader.arrange();
        internal::Draft draft(impl_, name,
                              {kind, std::move(sizes), std::move(members), source->metadata}, place,
                              has_gaps ? internal::Initial::kZeros : internal::Initial::kAnything);
        if (loader.fill([&](std::size_t member) { return draft.member_view(member); }, on_progress))
          return draft.commit(true, {}, retention);
      }
    });
  });
}

void Store::save(std::string_view name, const std::string& path, const SaveOptions& options) const {
  internal::operation("save", name, [&] {
    const formats::Format format = formats::format_to_write(path, options.format);
    const Address address = parse_address(name);
    internal::Attached attached = impl_->open(name, MapMode::kReadOnly, 0, kNoWait);
    if (attached.kind == EntryKind::kChannel)
      fail_invalid("it is a channel, which cannot be saved");
    if (attached.kind == EntryKind::kTable && !formats::holds_a_table(format))
      fail_invalid("it is a table, which only Arrow and Parquet hold; use .arrow or .parquet");
    if (attached.kind == EntryKind::kTensor) {
      attached.contents.members.at(0).key = address.key.value_or(address.name);
    } else if (format == formats::Format::kNpy) {
      fail_invalid("a .npy file holds one tensor; save a member as NAME:KEY, or use .npz");
    }
    const Bundle bundle = make_bundle(impl_, address.name, std::move(attached));
    with_context(quote(path), [&] {
      Guard guard = bundle.read();
      const auto file = formats::write_file(path, format, members_of(bundle), bundle.metadata());
      guard.release();  // Writers need not wait for the disk.
      file->commit();
    });
  });
}

}  // namespace tensord
