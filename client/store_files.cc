// Loading and saving files. The daemon never sees a path.
#include <fcntl.h>

#include "client/handles.h"
#include "core/dtypes.h"
#include "core/names.h"
#include "formats/atomic_file.h"
#include "formats/safetensors.h"
#include "formats/tensor_io.h"

namespace tensord {

using internal::impl_of;

namespace {

Fd open_regular_file(const std::string& path) {
  Fd file = open_file(path, O_RDONLY | O_NONBLOCK);  // A pipe without a writer would block.
  if (!S_ISREG(stat_file(file.get()).st_mode)) fail_invalid(quote(path), " is not a regular file");
  return file;
}

}  // namespace

std::uint64_t Store::load(std::string_view name, const std::string& path,
                          const LoadOptions& options) const {
  StagedBundle staged = internal::operation("load", name, [&] {
    check_name(name);
    const Fd file = open_regular_file(path);
    return with_context(quote(path), [&] {
      const formats::FileIndex index = formats::read_safetensors_index(file.get());
      std::vector<MemberSpec> members;
      members.reserve(index.tensors.size());
      for (const formats::StoredTensor& stored : index.tensors) {
        const DType dtype = stored.layout.dtype;
        members.push_back({stored.key, stored.layout.shape,
                           kind_of(dtype) == Kind::kReal ? options.dtype.value_or(dtype) : dtype});
      }
      StagedBundle filling = make_staged(impl_, name, members, {options.device, index.metadata},
                                         internal::Initial::kAnything);
      for (const formats::StoredTensor& stored : index.tensors) {
        formats::read_row_major(file.get(), stored.file_offset, stored.layout.dtype,
                                impl_of(filling[stored.key]).view());
      }
      return filling;
    });
  });
  return staged.commit();
}

void Store::save(std::string_view name, const std::string& path) const {
  internal::operation("save", name, [&] {
    const Address address = parse_address(name);
    internal::Attached attached = impl_->open(name, shm::Access::kReadOnly, 0, kNoWait);
    if (attached.kind == EntryKind::kTensor)
      attached.contents.members.at(0).key = address.key.value_or(address.name);
    const Bundle bundle = make_bundle(impl_, address.name, std::move(attached));
    std::vector<formats::NamedView> views;
    views.reserve(bundle.size());
    for (const auto& [key, tensor] : bundle) views.push_back({key, impl_of(tensor).view()});

    with_context(quote(path), [&] {
      formats::AtomicFile file(path);
      Guard guard = bundle.read();
      formats::write_safetensors(file.fd(), views, bundle.metadata());
      guard.release();  // Writers need not wait for the disk.
      file.commit();
    });
  });
}

}  // namespace tensord
