#include "formats/hdf5/library.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cstdio>

#include "core/fail.h"

namespace tensord::formats::hdf5 {
namespace {

constexpr std::size_t kChunkCacheBytes = 16 << 20;

struct OpenFile {
  Id id;
  pid_t pid;  // Of the process that opened it.
};

// The identifiers of all Files. A forked child finds here those of its parent's threads, to close
// them. It is never destroyed, so that it works while the process exits.
auto& open_files = *new std::map<hid_t, OpenFile>;

std::vector<hsize_t> sizes_of(Dims dims) { return {dims.begin(), dims.end()}; }

void split_batch(Shape& start, Shape& shape, const std::function<void(Dims, Dims)>& visit) {
  if (numel(shape) <= 4096) return visit(start, shape);
  std::size_t d = 0;
  while (shape[d] == 1) ++d;
  const std::int64_t size = std::exchange(shape[d], shape[d] / 2);
  split_batch(start, shape, visit);
  start[d] += size / 2;
  shape[d] = size - size / 2;
  split_batch(start, shape, visit);
  start[d] -= size / 2;
  shape[d] = size;
}

}  // namespace

File::File(const std::string& path, Mode mode, std::size_t user_block_bytes) {
  H5dont_atexit();  // Its clean-up at exit crashes on a file that it failed to close.
  H5Eset_auto2(H5E_DEFAULT, nullptr, nullptr);  // It would print its errors.
  // libhdf5 would serve a file that is open already from its cache, which may be stale by now.
  std::erase_if(open_files, [](const auto& file) { return file.second.pid != getpid(); });

  const Id access(H5Pcreate(H5P_FILE_ACCESS));
  checked(H5Pset_cache(access, 0, 10007, kChunkCacheBytes, 1));
  if (mode == Mode::kRead) {
    checked(H5Pset_fapl_sec2(access));
  } else {
    // The default driver insists on resolving the path, which fails for a file without a name.
    checked(H5Pset_fapl_stdio(access));
    // Before the format of 1.8, attributes had no index, and no more than 64 KiB.
    checked(H5Pset_libver_bounds(access, H5F_LIBVER_V18, H5F_LIBVER_V18));
  }
  const Id creation = ordered(H5P_FILE_CREATE);
  checked(H5Pset_userblock(creation, user_block_bytes));
  Id file(mode == Mode::kRead ? H5Fopen(path.c_str(), H5F_ACC_RDONLY, access)
                              : H5Fcreate(path.c_str(), H5F_ACC_TRUNC, creation, access));
  void* handle = nullptr;
  checked(H5Fget_vfd_handle(file, access, &handle));
  id_ = file;
  fd_ = mode == Mode::kRead ? *static_cast<int*>(handle) : fileno(*static_cast<FILE**>(handle));
  fcntl(fd_, F_SETFD, FD_CLOEXEC);
  open_files.emplace(id_, OpenFile{std::move(file), getpid()});
}

File::~File() {
  // Closing would leave the lock to any child that has the descriptor.
  const auto file = open_files.extract(id_);
  if (file && file.mapped().pid == getpid()) flock(fd_, LOCK_UN);
}

Id ordered(hid_t kind) {
  Id creation(H5Pcreate(kind));
  checked(H5Pset_link_creation_order(creation, H5P_CRT_ORDER_TRACKED | H5P_CRT_ORDER_INDEXED));
  return creation;
}

void fail_library() {
  std::string cause;
  const auto innermost = [](unsigned depth, const H5E_error2_t* error, void* text) -> herr_t {
    if (depth == 0 && error->desc != nullptr) *static_cast<std::string*>(text) = error->desc;
    return 0;
  };
  H5Ewalk2(H5E_DEFAULT, H5E_WALK_UPWARD, innermost, &cause);
  std::erase(cause, '\n');
  if (cause.find("version") != std::string::npos) {
    fail(ErrorCode::kUnsupported, "libhdf5 ", H5_VERS_MAJOR, ".", H5_VERS_MINOR, ".",
         H5_VERS_RELEASE, " does not know this version of the format (", printable(cause),
         "), so write the file with an earlier libver");
  }
  fail_invalid("HDF5 failed: ", cause.empty() ? "the file is damaged" : printable(cause));
}

std::optional<Shape> shape_of(hid_t space) {
  if (H5Sget_simple_extent_type(space) == H5S_NULL) return std::nullopt;
  std::vector<hsize_t> shape(static_cast<std::size_t>(checked(H5Sget_simple_extent_ndims(space))));
  checked(H5Sget_simple_extent_dims(space, shape.data(), nullptr));
  return Shape(shape.begin(), shape.end());
}

void for_each_batch(Dims shape, const std::function<void(Dims, Dims)>& visit) {
  Shape start(shape.size());
  Shape box(shape.begin(), shape.end());
  if (numel(shape) > 0) split_batch(start, box, visit);
}

Id space_of(Dims shape) {
  return Id(H5Screate_simple(static_cast<int>(shape.size()), sizes_of(shape).data(), nullptr));
}

Id part_of(hid_t dataset, Dims start, Dims shape) {
  Id space(H5Dget_space(dataset));
  if (!shape.empty()) {
    checked(H5Sselect_hyperslab(space, H5S_SELECT_SET, sizes_of(start).data(), nullptr,
                                sizes_of(shape).data(), nullptr));
  }
  return space;
}

}  // namespace tensord::formats::hdf5

extern "C" {
TENSORD_API extern const tensord::formats::hdf5::Module tensord_hdf5_module;
const tensord::formats::hdf5::Module tensord_hdf5_module{tensord::formats::hdf5::open,
                                                         tensord::formats::hdf5::lay_out};
}
