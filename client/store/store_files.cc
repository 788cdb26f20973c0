// Loading and saving files. The daemon never sees a path.
#include <iostream>

#include "client/bundle/bundle_impl.h"
#include "core/names.h"
#include "formats/files.h"

namespace tensord {

using formats::Source;
using formats::StoredTensor;
using internal::impl_of;

namespace {

// Reads tensors, and keeps the caller informed.
class Reader {
 public:
  Reader(Source& source, const LoadOptions& options) : source_(source), options_(options) {
    for (const StoredTensor& tensor : source.tensors)
      total_ += tensor.tied_to ? 0 : nbytes(tensor.layout);
  }

  void read(std::size_t index, const ops::View& into) {
    source_.read(index, into, [&](std::int64_t elements) {
      done_ +=
          static_cast<std::uint64_t>(elements) * element_size(source_.tensors[index].layout.dtype);
      if (options_.on_progress) options_.on_progress(done_, total_);
      if (is_interrupted()) fail(ErrorCode::kTimeout, "it was interrupted");
    });
  }

 private:
  Source& source_;
  const LoadOptions& options_;
  std::uint64_t done_ = 0;
  std::uint64_t total_ = 0;
};

std::uint64_t load_tensor(const std::shared_ptr<internal::StoreImpl>& store, std::string_view name,
                          Source& source, const LoadOptions& options) {
  const Layout& stored = source.tensors.front().layout;
  const Layout layout = contiguous_layout(stored.shape, options.dtype.value_or(stored.dtype));
  const std::uint64_t bytes = nbytes(layout);
  const internal::Allocated allocated =
      store->allocate(EntryKind::kTensor, std::span(&bytes, 1),
                      {options.device, options.cuda_sharing}, internal::Initial::kAnything);
  const Member member{"", allocated.storages.at(0), layout};
  Reader(source, options).read(0, internal::view_in(*allocated.segment, member.storage, layout));
  return store->commit(name, EntryKind::kTensor, allocated, {{member}, {}}, true, std::nullopt);
}

std::uint64_t load_bundle(const std::shared_ptr<internal::StoreImpl>& store, std::string_view name,
                          Source& source, const LoadOptions& options) {
  std::vector<std::uint64_t> sizes;
  std::vector<PlacedMember> members;
  for (const StoredTensor& stored : source.tensors) {
    const Layout layout = contiguous_layout(
        stored.layout.shape, internal::converted_dtype(stored.layout.dtype, options.dtype));
    members.push_back({stored.key,
                       stored.tied_to ? members[*stored.tied_to].storage : sizes.size(),
                       {layout.dtype, layout.shape, layout.strides}});
    if (!stored.tied_to) sizes.push_back(nbytes(layout));
  }
  StagedBundle staged =
      make_staged(store, name, sizes, members,
                  {options.device, source.metadata, std::nullopt, options.cuda_sharing},
                  internal::Initial::kAnything);
  Reader reader(source, options);
  for (std::size_t i = 0; i < members.size(); ++i) {
    if (!source.tensors[i].tied_to) reader.read(i, impl_of(staged[members[i].key]).view());
  }
  return staged.commit();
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

bool needs_python_to_load(const std::string& path) {
  return with_context([&] { return "load " + quote(path); },
                      [&] { return formats::locate(path).format == formats::Format::kPyTorch; });
}

bool needs_python_to_save(const std::string& path) {
  return formats::format_to_write(path) == formats::Format::kPyTorch;
}

std::uint64_t Store::load(std::string_view name, const std::string& path,
                          const LoadOptions& options) const {
  return internal::operation("load", name, [&] {
    check_name(name);
    return with_context(quote(path), [&] {
      const formats::Located file = formats::locate(path);
      const std::unique_ptr<Source> source = formats::open_source(file);
      for (const std::string& entry : source->skipped) {
        const std::string warning = str_cat("skipped in ", quote(path), ": ", entry);
        options.on_warning ? options.on_warning(warning)
                           : void(std::cerr << "tensord: " + warning + "\n");
      }
      return (file.format == formats::Format::kNpy ? load_tensor : load_bundle)(impl_, name,
                                                                                *source, options);
    });
  });
}

void Store::save(std::string_view name, const std::string& path) const {
  internal::operation("save", name, [&] {
    const Address address = parse_address(name);
    internal::Attached attached = impl_->open(name, MapMode::kReadOnly, 0, kNoWait);
    if (attached.kind == EntryKind::kChannel)
      fail_invalid("it is a channel, which cannot be saved");
    if (attached.kind == EntryKind::kTensor) {
      attached.contents.members.at(0).key = address.key.value_or(address.name);
    } else if (formats::format_to_write(path) == formats::Format::kNpy) {
      fail_invalid("a .npy file holds one tensor; save a member as NAME:KEY, or use .npz");
    }
    const Bundle bundle = make_bundle(impl_, address.name, std::move(attached));
    with_context(quote(path), [&] {
      Guard guard = bundle.read();
      const auto file = formats::write_file(path, views_of(bundle), bundle.metadata());
      guard.release();  // Writers need not wait for the disk.
      file->commit();
    });
  });
}

}  // namespace tensord
