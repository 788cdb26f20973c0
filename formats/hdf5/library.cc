#include "formats/hdf5/library.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <array>

#include "core/dtypes.h"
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

bool has_members(hid_t type, const char* first, const char* second) {
  return H5Tget_nmembers(type) == 2 && H5Tget_member_index(type, first) >= 0 &&
         H5Tget_member_index(type, second) >= 0;
}

}  // namespace

File::File(const std::string& path, Mode mode) {
  H5dont_atexit();  // Its clean-up at exit crashes on a file that it failed to close.
  H5Eset_auto2(H5E_DEFAULT, nullptr, nullptr);  // It would print its errors.
  // libhdf5 would serve a file that is open already from its cache, which may be stale by now.
  std::erase_if(open_files, [](const auto& file) { return file.second.pid != getpid(); });

  const Id access(H5Pcreate(H5P_FILE_ACCESS));
  checked(H5Pset_fapl_sec2(access));
  checked(H5Pset_cache(access, 0, 10007, kChunkCacheBytes, 1));
  Id file(mode == Mode::kRead
              ? H5Fopen(path.c_str(), H5F_ACC_RDONLY, access)
              : H5Fcreate(path.c_str(), H5F_ACC_TRUNC, ordered(H5P_FILE_CREATE), access));
  void* descriptor = nullptr;
  checked(H5Fget_vfd_handle(file, access, &descriptor));
  id_ = file;
  fd_ = *static_cast<const int*>(descriptor);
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
  fail_invalid("HDF5 failed: ", cause.empty() ? "the file is damaged" : cause);
}

Id type_of(DType dtype) {
  const auto copy = [](hid_t type) { return Id(H5Tcopy(type)); };
  switch (dtype) {
    case DType::kUInt8: return copy(H5T_NATIVE_UINT8);
    case DType::kUInt16: return copy(H5T_NATIVE_UINT16);
    case DType::kUInt32: return copy(H5T_NATIVE_UINT32);
    case DType::kUInt64: return copy(H5T_NATIVE_UINT64);
    case DType::kInt8: return copy(H5T_NATIVE_INT8);
    case DType::kInt16: return copy(H5T_NATIVE_INT16);
    case DType::kInt32: return copy(H5T_NATIVE_INT32);
    case DType::kInt64: return copy(H5T_NATIVE_INT64);
    case DType::kFloat32: return copy(H5T_NATIVE_FLOAT);
    case DType::kFloat64: return copy(H5T_NATIVE_DOUBLE);
    case DType::kFloat16: {
      Id half = copy(H5T_NATIVE_FLOAT);
      checked(H5Tset_fields(half, 15, 10, 5, 0, 10));
      checked(H5Tset_size(half, 2));
      checked(H5Tset_ebias(half, 15));
      return half;
    }
    case DType::kBool: {
      Id flag(H5Tenum_create(H5T_NATIVE_INT8));
      for (const std::int8_t value : std::array<std::int8_t, 2>{0, 1})
        checked(H5Tenum_insert(flag, value == 0 ? "FALSE" : "TRUE", &value));
      return flag;
    }
    case DType::kComplex64:
    case DType::kComplex128: {
      const Id part = type_of(dtype == DType::kComplex64 ? DType::kFloat32 : DType::kFloat64);
      Id record(H5Tcreate(H5T_COMPOUND, element_size(dtype)));
      checked(H5Tinsert(record, "r", 0, part));
      checked(H5Tinsert(record, "i", element_size(dtype) / 2, part));
      return record;
    }
    default: fail(ErrorCode::kUnsupported, "HDF5 cannot hold ", dtype, "; use safetensors");
  }
}

std::optional<DType> dtype_of_type(hid_t type) {
  const std::size_t size = H5Tget_size(type);
  switch (H5Tget_class(type)) {
    case H5T_INTEGER:
      return find_dtype(&DTypeInfo::npy,
                        str_cat(H5Tget_sign(type) == H5T_SGN_NONE ? "u" : "i", size));
    case H5T_FLOAT:
      if (size == 2 && H5Tget_ebias(type) == 15) return DType::kFloat16;
      if (size == 2 || size == 4) return DType::kFloat32;  // Which holds a bfloat16 too.
      if (size == 8) return DType::kFloat64;
      break;
    case H5T_ENUM:
      if (has_members(type, "FALSE", "TRUE")) return DType::kBool;
      return dtype_of_type(Id(H5Tget_super(type)));
    case H5T_COMPOUND:
      if (!has_members(type, "r", "i") || H5Tget_member_class(type, 0) != H5T_FLOAT) break;
      if (size == 8 || size == 16) return size == 8 ? DType::kComplex64 : DType::kComplex128;
      break;
    default: break;
  }
  return std::nullopt;
}

Id string_type() {
  Id type(H5Tcopy(H5T_C_S1));
  checked(H5Tset_size(type, H5T_VARIABLE));
  checked(H5Tset_cset(type, H5T_CSET_UTF8));
  return type;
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
