#include "formats/hdf5/hdf5.h"

#include <dlfcn.h>

#include <algorithm>
#include <bit>
#include <filesystem>
#include <list>
#include <mutex>

#include "core/fail.h"
#include "formats/hdf5/module.h"
#include "formats/latin1.h"
#include "formats/tensor_io.h"
#include "formats/ties.h"
#include "os/fork_gate.h"

namespace tensord::formats {
namespace {

namespace fs = std::filesystem;

// The note of what a file has before its HDF5 data, such as MATLAB's header. It is those bytes as
// Latin-1, without the zeros at their end.
constexpr const char* kUserBlockKey = "tensord.user_block";
constexpr std::size_t kMaxUserBlockBytes = 1 << 20;

constinit std::mutex module_mutex;  // libhdf5 may be built without locks.

// Every use of the module goes through here, from loading it to closing a file.
template <typename Body>
auto in_module(const Body& body) {
  const std::lock_guard no_fork(kForkGate);
  const std::lock_guard alone(module_mutex);
  return body();
}

const hdf5::Module& load_module() {
  Dl_info library{};
  dladdr(&hdf5::kModuleSymbol, &library);
  std::error_code unresolved;
  const fs::path path =
      fs::canonical(library.dli_fname != nullptr ? library.dli_fname : "", unresolved)
          .parent_path() /
      "libtensord_hdf5.so";
  void* const module = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
  const void* const symbol = module != nullptr ? dlsym(module, hdf5::kModuleSymbol) : nullptr;
  if (symbol == nullptr) {
    // NOLINTNEXTLINE(concurrency-mt-unsafe): glibc's is per thread
    fail(ErrorCode::kUnsupported, "HDF5 is unavailable: ", dlerror(), "; install libhdf5");
  }
  return *static_cast<const hdf5::Module*>(symbol);
}

// Cuts along the file's own chunks, so that none is decompressed twice. A box also has few of them,
// since libhdf5 keeps some KiB for each while it reads.
void for_each_box(const ops::View& view, Shape step,
                  const std::function<void(const ops::View&, Dims)>& visit) {
  if (step.empty() || numel(view.shape) == 0)
    return ops::for_each_chunk(view, sizeof(double), visit);
  const std::size_t rank = view.shape.size();
  for (std::size_t d = 0; d < rank; ++d)
    step[d] = std::clamp<std::int64_t>(step[d], 1, view.shape[d]);
  std::int64_t room = std::clamp<std::int64_t>((1 << 20) / numel(step), 1, 1024);
  for (std::size_t d = rank; d-- > 0;) {
    const std::int64_t factor = std::min(room, (view.shape[d] - 1) / step[d] + 1);
    step[d] *= factor;
    room /= factor;
  }
  for (Shape start(rank), shape(rank);;) {
    ops::View box{view.data, view.dtype, shape, view.strides, view.accelerator};
    for (std::size_t d = 0; d < rank; ++d) {
      shape[d] = std::min(step[d], view.shape[d] - start[d]);
      box.data += start[d] * view.strides[d] * static_cast<std::int64_t>(element_size(view.dtype));
    }
    visit(box, start);
    std::size_t d = rank;
    for (; d > 0 && (start[d - 1] += step[d - 1]) >= view.shape[d - 1]; --d) start[d - 1] = 0;
    if (d == 0) return;
  }
}

class Hdf5 final : public Source {
 public:
  Hdf5(const std::string& path, const Skip& skip)
      : reader_(in_module([&] { return load_module().open(path, skip).release(); })) {
    tensors = std::move(reader_->tensors);
    metadata = std::move(reader_->metadata);
    refused = std::move(reader_->refused);
    note_arrays(std::move(reader_->arrays), metadata);
    if (reader_->user_block_bytes > 0) add_user_block(path, reader_->user_block_bytes);
  }

  void read(std::size_t index, const ops::View& into, const Progress& progress) override {
    const DType stored = tensors[index].layout.dtype;
    hdf5::Reader::Access access = reader_->access(index);
    // libhdf5 puts a box in place, unless we must convert, scatter or upload it.
    const bool in_place = access.reads_in_place && into.dtype == stored &&
                          into.accelerator == nullptr && is_contiguous(into.shape, into.strides);
    std::vector<std::byte> buffer;
    const auto read_box = [&](const ops::View& box, Dims start) {
      const Layout layout = contiguous_layout({box.shape.begin(), box.shape.end()}, stored);
      if (!in_place) buffer.resize(nbytes(layout));
      in_module([&] {
        reader_->read(index, start, box.shape, in_place ? into.data : buffer.data(), in_place);
      });
      if (!in_place) ops::copy({box}, ops::view_of(buffer.data(), layout));
      progress(numel(box.shape));
    };
    with_context([&] { return "dataset " + quote(tensors[index].key); },
                 [&] { for_each_box(into, std::move(access.chunk_shape), read_box); });
  }

 private:
  struct Close {
    void operator()(hdf5::Reader* reader) const {
      in_module([&] { delete reader; });
    }
  };

  void add_user_block(const std::string& path, std::uint64_t size) {
    if (size > kMaxUserBlockBytes)
      return refused.push_back({kUserBlockKey, "it has " + format_bytes(size)});
    std::string block(size, '\0');
    read_at(open_regular_file(path).get(), std::as_writable_bytes(std::span(block)), 0);
    block.resize(block.find_last_not_of('\0') + 1);
    if (!block.empty()) metadata[kUserBlockKey] = utf8_from_latin1(block);
  }

  std::unique_ptr<hdf5::Reader, Close> reader_;
};

// Takes the note out of the metadata, if it would be loaded again as it is. Else the block is
// empty.
std::string take_user_block(Metadata& metadata) {
  const auto note = metadata.find(kUserBlockKey);
  std::string block = note != metadata.end() ? latin1_from_utf8(note->second) : "";
  if (block.empty() || block.back() == '\0' || block.size() > kMaxUserBlockBytes ||
      utf8_from_latin1(block) != note->second)
    return "";
  metadata.erase(note);
  return block;
}

}  // namespace

std::unique_ptr<Source> open_hdf5(const std::string& path, const Skip& skip) {
  return std::make_unique<Hdf5>(path, skip);
}

// We write the elements ourselves, so that neither a fork nor another thread waits for them.
void write_hdf5(const AtomicFile& file, std::span<const NamedView> tensors, Metadata metadata,
                bool has_partial_ties) {
  auto [arrays, tell_all] = find_arrays(tensors, metadata);
  hdf5::FileContents contents{{tensors.begin(), tensors.end()}, std::move(arrays), {}, {}};
  if (tell_all) contents.spare_notes.insert(metadata.extract(kArraysKey));
  if (!has_partial_ties) contents.spare_notes.insert(metadata.extract(kViewsKey));
  const std::string user_block = take_user_block(metadata);
  if (!user_block.empty())
    contents.user_block_bytes = std::bit_ceil(std::max<std::size_t>(user_block.size(), 512));
  contents.metadata = std::move(metadata);

  // Strings may have to go through libhdf5, since only it can give each a length of its own.
  std::list<std::pair<ops::HostBytes, Strides>> strings;
  for (const auto& [index, array] : contents.arrays) {
    if (!array.type.code.starts_with("|S")) continue;
    ops::View& view = contents.tensors[index].view;
    const auto& [bytes, strides] = strings.emplace_back(view, contiguous_strides(view.shape));
    view = {bytes.get().data(), view.dtype, view.shape, strides};
  }
  const hdf5::Offsets offsets =
      in_module([&] { return load_module().lay_out(file.temporary_path(), std::move(contents)); });
  write_at(file.fd(), std::as_bytes(std::span(user_block)), 0);
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    if (const auto offset = offsets[i]) write_row_major(file.fd(), *offset, tensors[i].view);
  }
}

}  // namespace tensord::formats
