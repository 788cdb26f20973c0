// Loading and saving files. The daemon never sees a path.
#include <iostream>

#include "client/bundle/bundle_impl.h"
#include "client/bundle/conversion.h"
#include "core/names.h"
#include "formats/files.h"

namespace tensord {

using formats::Source;
using formats::StoredTensor;
using internal::impl_of;

namespace {

// A .npy file's dtype is converted whatever it is, but of a bundle's only the floats are.
internal::Outline outline_of(Source& source, EntryKind kind, std::optional<DType> dtype) {
  internal::Outline outline{.kind = kind, .metadata = std::move(source.metadata)};
  internal::Conversion conversion(dtype);
  for (const StoredTensor& tensor : source.tensors)
    conversion.survey(tensor.key, tensor.layout.dtype);
  for (const auto& [key, layout, tied_to] : source.tensors) {
    if (tied_to) {
      outline.add_tied(key, *tied_to);
    } else {
      outline.add(key, layout.shape,
                  kind == EntryKind::kTensor ? dtype.value_or(layout.dtype)
                                             : conversion.of(key, layout.dtype));
    }
  }
  return outline;
}

void fill(const internal::Draft& draft, Source& source, const LoadOptions& options) {
  std::uint64_t done = 0;
  std::uint64_t total = 0;
  for (const StoredTensor& tensor : source.tensors)
    total += tensor.tied_to ? 0 : nbytes(tensor.layout);
  for (std::size_t i = 0; i < source.tensors.size(); ++i) {
    if (source.tensors[i].tied_to) continue;
    source.read(i, draft.member_view(i), [&](std::int64_t elements) {
      done += static_cast<std::uint64_t>(elements) * element_size(source.tensors[i].layout.dtype);
      if (options.on_progress) options.on_progress(done, total);
      if (is_interrupted()) fail(ErrorCode::kTimeout, "it was interrupted");
    });
  }
}

void warn(const LoadOptions& options, const std::string& warning) {
  if (options.on_warning) {
    options.on_warning(warning);
  } else {
    std::cerr << "tensord: " + warning + "\n";
  }
}

std::vector<formats::NamedView> views_of(const Bundle& bundle) {
  std::vector<formats::NamedView> views;
  std::vector<const Layout*> layouts;
  std::map<shm::LockKey, std::vector<std::size_t>> by_storage;
  for (const auto& [key, tensor] : bundle) {
    const internal::TensorImpl& impl = impl_of(tensor);
    std::vector<std::size_t>& neighbours = by_storage[impl.lock->key()];
    const auto same = std::find_if(neighbours.begin(), neighbours.end(),
                                   [&](std::size_t i) { return *layouts[i] == impl.layout; });
    views.push_back(
        {key, impl.view(), same != neighbours.end() ? std::optional(*same) : std::nullopt});
    if (!views.back().tied_to) neighbours.push_back(layouts.size());
    layouts.push_back(&impl.layout);
  }
  return views;
}

}  // namespace

bool needs_python_to_save(const std::string& path, const std::string& format) {
  return formats::format_to_write(path, format) == formats::Format::kPyTorch;
}

void replace_file(const std::string& path, const std::function<void(int)>& write) {
  formats::AtomicFile file(path, formats::AtomicFile::Written::kByDescriptor);
  write(file.fd());
  file.commit();
}

std::uint64_t Store::load(std::string_view name, const std::string& path,
                          const LoadOptions& options) const {
  return internal::operation("load", name, [&] {
    check_name(name);
    return with_context(quote(path), [&] {
      const formats::Located located = formats::locate(path);
      if (located.format == formats::Format::kPyTorch && options.load_pytorch)
        return options.load_pytorch(located.files);
      const std::unique_ptr<Source> source = formats::open_source(located);
      for (const std::string& entry : source->skipped)
        warn(options, str_cat("skipped in ", quote(path), ": ", entry));
      const auto kind =
          located.format == formats::Format::kNpy ? EntryKind::kTensor : EntryKind::kBundle;
      internal::Draft draft(impl_, name, outline_of(*source, kind, options.dtype),
                            {options.device, options.cuda_sharing}, internal::Initial::kAnything);
      fill(draft, *source, options);
      return draft.commit();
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
    if (attached.kind == EntryKind::kTensor) {
      attached.contents.members.at(0).key = address.key.value_or(address.name);
    } else if (format == formats::Format::kNpy) {
      fail_invalid("a .npy file holds one tensor; save a member as NAME:KEY, or use .npz");
    }
    const Bundle bundle = make_bundle(impl_, address.name, std::move(attached));
    with_context(quote(path), [&] {
      Guard guard = bundle.read();
      const auto file = formats::write_file(path, format, views_of(bundle), bundle.metadata());
      guard.release();  // Writers need not wait for the disk.
      file->commit();
    });
  });
}

}  // namespace tensord
