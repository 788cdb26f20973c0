// The simulated driver's memory, and both ways of sharing it.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cstring>
#include <fstream>
#include <map>
#include <sstream>

#include "tests/cuda/simulated/simulator.h"

namespace tensord::simulated {
namespace {

// A range of addresses. The host reaches what is behind it at `shadow`.
struct Region {
  enum Kind { kReserved, kAllocated, kScratch, kOpened } kind;
  std::size_t size;
  int ordinal = -1;  // Of the GPU that the memory is on.
  std::byte* shadow = nullptr;
  int file = -1;
  std::array<CUmemAccess_flags, 2> granted{};  // By ordinal. Only for kReserved.
};

struct IpcHandle {
  pid_t exporter;
  int file;
  ino_t inode;
  std::size_t size;
};

// Host memory that has been registered.
struct Registered {
  std::size_t size;
  unsigned flags;
  std::string mapping;  // What was behind it then.
};

auto& registered = *new std::map<CUdeviceptr, Registered>;
auto& regions = *new std::map<CUdeviceptr, Region>;
auto& pinned = *new std::map<const std::byte*, std::size_t>;

struct stat status_of(int file) {
  struct stat status {};
  fstat(file, &status);
  return status;
}

std::string name_on(int ordinal) {
  return "simulated-gpu-" + std::to_string(physical_gpu(ordinal));
}

std::string path_of(pid_t process, int file) {
  return "/proc/" + std::to_string(process) + "/fd/" + std::to_string(file);
}

bool is_on(int file, int ordinal) {
  std::string target(100, '\0');
  return readlink(path_of(getpid(), file).c_str(), target.data(), target.size()) > 0 &&
         target.find(name_on(ordinal)) != std::string::npos;
}

std::byte* map_shadow(int file, std::size_t size) {
  void* const address = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (address == MAP_FAILED) violation("the simulation itself is out of memory");
  return static_cast<std::byte*>(address);
}

// -1 if the GPU has no room. Only this process's memory counts.
int make_file(int ordinal, std::size_t size) {
  std::size_t used = 0;
  for (const auto& [address, region] : regions) used += region.ordinal == ordinal ? region.size : 0;
  if (used + size > kDeviceBytes) return -1;
  const int file = memfd_create(name_on(ordinal).c_str(), MFD_CLOEXEC);
  if (file < 0 || ftruncate(file, static_cast<off_t>(size)) != 0)
    violation("the simulation itself is out of files");
  munmap(std::memset(map_shadow(file, size), 0xA5, size), size);
  return file;
}

CUdeviceptr add_region(const Region& region) {
  const auto address = reinterpret_cast<CUdeviceptr>(
      mmap(nullptr, region.size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  regions.emplace(address, region);
  return address;
}

Region& region_at(CUdeviceptr address, Region::Kind kind) {
  const auto found = regions.find(address);
  if (found == regions.end() || found->second.kind != kind)
    violation("the address is not the base of such an allocation");
  return found->second;
}

std::pair<const CUdeviceptr, Region>* region_around(CUdeviceptr address) {
  auto found = regions.upper_bound(address);
  if (found == regions.begin()) return nullptr;
  --found;
  return address - found->first < found->second.size ? &*found : nullptr;
}

void unmap(CUdeviceptr address, Region& region) {
  if (has_pending_work(address, region.size))
    violation("memory was unmapped under work that still uses it");
  munmap(region.shadow, region.size);
  if (region.file >= 0) close(region.file);
  region = {region.kind, region.size};
}

void remove_region(CUdeviceptr address, Region::Kind kind) {
  Region& region = region_at(address, kind);
  if (region.shadow != nullptr) unmap(address, region);
  munmap(reinterpret_cast<void*>(address), region.size);  // NOLINT(performance-no-int-to-ptr)
  regions.erase(address);
}

// The permissions, device and inode of what is mapped there, as in "rw-s 00:1a 7".
std::string mapping_at(CUdeviceptr address) {
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    std::istringstream fields(line);
    CUdeviceptr begin = 0;
    CUdeviceptr end = 0;
    char dash = 0;
    std::array<std::string, 4> words;
    fields >> std::hex >> begin >> dash >> end >> words[0] >> words[1] >> words[2] >> words[3];
    if (begin <= address && address < end) return words[0] + " " + words[2] + " " + words[3];
  }
  return "";
}

// The last that has any of these bytes. As in the real driver, ranges are exact to the byte.
const std::pair<const CUdeviceptr, Registered>* registration_in(CUdeviceptr start,
                                                                std::size_t size) {
  const auto after = registered.lower_bound(start + size);
  if (after == registered.begin()) return nullptr;
  const auto& last = *std::prev(after);
  return last.first + last.second.size > start ? &last : nullptr;
}

CUresult allocate(CUdeviceptr* address, std::size_t size, Region::Kind kind) {
  if (size == 0) return CUDA_ERROR_INVALID_VALUE;
  const int ordinal = current_context().ordinal;
  const int file = make_file(ordinal, size);
  if (file < 0) return CUDA_ERROR_OUT_OF_MEMORY;
  *address = add_region({kind, size, ordinal, map_shadow(file, size), file});
  return CUDA_SUCCESS;
}

}  // namespace

std::byte* resolve(CUdeviceptr address, std::size_t size, CUmemAccess_flags access) {
  const auto* const found = region_around(address);
  if (found == nullptr || found->second.shadow == nullptr ||
      size > found->first + found->second.size - address)
    violation("an access is outside the memory that is mapped");
  const Region& region = found->second;
  const bool is_allowed =
      region.kind == Region::kReserved
          ? (region.granted.at(static_cast<std::size_t>(running_gpu())) & access) == access
          : region.ordinal == running_gpu();
  if (!is_allowed) throw IllegalAddress();
  return region.shadow + (address - found->first);
}

bool is_read_only(CUdeviceptr address) {
  const auto* const found = region_around(address);
  return found != nullptr && found->second.kind == Region::kReserved &&
         found->second.granted.at(static_cast<std::size_t>(current_context().ordinal)) == kRead;
}

bool may_copy(const void* address, std::size_t size, CUmemAccess_flags access) {
  const auto start = reinterpret_cast<CUdeviceptr>(address);
  const auto* const found = registration_in(start, size);
  if (found == nullptr) return true;
  const auto& [base, range] = *found;
  if (mapping_at(base) != range.mapping) violation("registered memory was unmapped");
  return base <= start && start + size <= base + range.size &&
         (access == kRead || (range.flags & CU_MEMHOSTREGISTER_READ_ONLY) == 0);
}

bool is_pinned(const void* address) {
  if (registration_in(reinterpret_cast<CUdeviceptr>(address), 1) != nullptr) return true;
  const auto after = pinned.upper_bound(static_cast<const std::byte*>(address));
  return after != pinned.begin() && address < std::prev(after)->first + std::prev(after)->second;
}

}  // namespace tensord::simulated

using namespace tensord::simulated;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
CUresult cuPointerGetAttribute(void* value, CUpointer_attribute /*the ordinal*/,
                               CUdeviceptr address) {
  const auto* const found = region_around(address);
  if (found == nullptr) return CUDA_ERROR_INVALID_VALUE;
  *static_cast<int*>(value) = found->second.ordinal;
  return CUDA_SUCCESS;
}

CUresult cuMemGetInfo(std::size_t* free, std::size_t* total) {
  *free = *total = kDeviceBytes;
  for (const auto& [address, region] : regions)
    *free -= region.ordinal == current_context().ordinal ? region.size : 0;
  return CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void** address, std::size_t size, unsigned /*flags*/) {
  *address = pinned.size() < 64 ? new std::byte[size] : nullptr;
  if (*address == nullptr) return CUDA_ERROR_OUT_OF_MEMORY;
  pinned[static_cast<std::byte*>(*address)] = size;
  return CUDA_SUCCESS;
}

CUresult cuMemHostRegister(void* address, std::size_t size, unsigned flags) {
  const auto start = reinterpret_cast<CUdeviceptr>(address);
  const bool is_read_only = (flags & CU_MEMHOSTREGISTER_READ_ONLY) != 0;
  if (is_read_only && attribute(CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED) == 0)
    return CUDA_ERROR_NOT_SUPPORTED;
  const std::string mapping = mapping_at(start);
  if (size == 0 || !mapping.starts_with(is_read_only ? "r" : "rw")) return CUDA_ERROR_INVALID_VALUE;
  if (mapping[3] == 'p' && !mapping.ends_with(" 0"))
    violation("a copy-on-write mapping was registered, which copies all of it");
  if (registration_in(start, size) != nullptr) return CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
  current_context();
  registered[start] = {size, flags, mapping};
  return CUDA_SUCCESS;
}

CUresult cuMemHostUnregister(void* address) {
  const auto found = registered.find(reinterpret_cast<CUdeviceptr>(address));
  if (found == registered.end()) return CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED;
  if (mapping_at(found->first) != found->second.mapping)
    violation("registered memory was unmapped");
  if (has_pending_work(found->first, found->second.size))
    violation("memory was unregistered under work that still uses it");
  registered.erase(found);
  return CUDA_SUCCESS;
}

CUresult cuMemHostGetFlags(unsigned* flags, void* address) {
  const auto* const found = registration_in(reinterpret_cast<CUdeviceptr>(address), 1);
  if (found == nullptr) return CUDA_ERROR_INVALID_VALUE;
  *flags = found->second.flags;
  return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr* address, std::size_t size) {
  return allocate(address, size, Region::kAllocated);
}

CUresult cuMemFree(CUdeviceptr address) {
  if (setting("SIMULATED_CUDA_DRIVER", "free_waits") != 0) drain();
  struct flock importers = {
      .l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = 0, .l_len = 1, .l_pid = 0};
  fcntl(region_at(address, Region::kAllocated).file, F_OFD_GETLK, &importers);
  if (importers.l_type != F_UNLCK)
    violation("memory was freed while another process has its handle open");
  remove_region(address, Region::kAllocated);
  return CUDA_SUCCESS;
}

CUresult cuMemAllocAsync(CUdeviceptr* address, std::size_t size, CUstream /*stream*/) {
  if (attribute(CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED) == 0) return CUDA_ERROR_NOT_SUPPORTED;
  return allocate(address, size, Region::kScratch);
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) {
  enqueue(stream, {}, [address] { remove_region(address, Region::kScratch); });
  return CUDA_SUCCESS;
}

CUresult cuIpcGetMemHandle(CUipcMemHandle* handle, CUdeviceptr address) {
  const Region& region = region_at(address, Region::kAllocated);
  if (region.size % kGranule != 0) violation("a handle exposes the allocation's neighbours");
  const IpcHandle described{getpid(), region.file, status_of(region.file).st_ino, region.size};
  std::memcpy(handle, &described, sizeof described);
  return CUDA_SUCCESS;
}

// The lock on the file tells the exporter that the handle is open.
CUresult cuIpcOpenMemHandle(CUdeviceptr* address, CUipcMemHandle handle, unsigned /*flags*/) {
  IpcHandle described{};
  std::memcpy(&described, &handle, sizeof described);
  if (described.exporter == getpid()) return CUDA_ERROR_INVALID_CONTEXT;
  const int ordinal = current_context().ordinal;
  const int file = open(path_of(described.exporter, described.file).c_str(), O_RDWR | O_CLOEXEC);
  const bool valid = file >= 0 && status_of(file).st_ino == described.inode && is_on(file, ordinal);
  if (valid) {
    struct flock in_use = {
        .l_type = F_RDLCK, .l_whence = SEEK_SET, .l_start = 0, .l_len = 1, .l_pid = 0};
    fcntl(file, F_OFD_SETLK, &in_use);
    std::byte* const shadow = map_shadow(file, described.size);
    madvise(shadow, described.size, MADV_DONTFORK);
    *address = add_region({Region::kOpened, described.size, ordinal, shadow});
  }
  if (file >= 0) close(file);
  return valid ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
}

CUresult cuIpcCloseMemHandle(CUdeviceptr address) {
  remove_region(address, Region::kOpened);
  return CUDA_SUCCESS;
}

CUresult cuMemGetAllocationGranularity(std::size_t* granule,
                                       const CUmemAllocationProp* /*properties*/,
                                       CUmemAllocationGranularity_flags /*which*/) {
  *granule = kGranule;
  return CUDA_SUCCESS;
}

// A handle is a descriptor of our own.
CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, std::size_t size,
                     const CUmemAllocationProp* properties, unsigned long long /*flags*/) {
  if (size == 0 || size % kGranule != 0 ||
      properties->requestedHandleTypes != CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR)
    return CUDA_ERROR_INVALID_VALUE;
  const int file = make_file(properties->location.id, size);
  *handle = static_cast<CUmemGenericAllocationHandle>(file);
  return file >= 0 ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  return close(static_cast<int>(handle)) == 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemExportToShareableHandle(void* shared, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType /*type*/,
                                      unsigned long long /*flags*/) {
  *static_cast<int*>(shared) = dup(static_cast<int>(handle));
  return CUDA_SUCCESS;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle* handle, void* shared,
                                        CUmemAllocationHandleType /*type*/) {
  const auto file = static_cast<int>(reinterpret_cast<std::intptr_t>(shared));
  if (!is_on(file, current_context().ordinal)) return CUDA_ERROR_INVALID_VALUE;
  *handle = static_cast<CUmemGenericAllocationHandle>(fcntl(file, F_DUPFD_CLOEXEC, 0));
  return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr* address, std::size_t size, std::size_t /*alignment*/,
                             CUdeviceptr /*hint*/, unsigned long long /*flags*/) {
  if (size == 0 || size % kGranule != 0) return CUDA_ERROR_INVALID_VALUE;
  *address = add_region({Region::kReserved, size});
  return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr address, std::size_t /*size*/) {
  if (region_at(address, Region::kReserved).shadow != nullptr)
    violation("addresses were freed while mapped");
  remove_region(address, Region::kReserved);
  return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr address, std::size_t size, std::size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long /*flags*/) {
  Region& region = region_at(address, Region::kReserved);
  const auto file = static_cast<int>(handle);
  if (offset != 0 || size != region.size || static_cast<off_t>(size) != status_of(file).st_size)
    return CUDA_ERROR_INVALID_VALUE;
  region.shadow = map_shadow(file, size);
  region.ordinal = is_on(file, 0) ? 0 : 1;
  return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr address, std::size_t /*size*/) {
  unmap(address, region_at(address, Region::kReserved));
  return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr address, std::size_t /*size*/, const CUmemAccessDesc* access,
                        std::size_t /*count*/) {
  Region& region = region_at(address, Region::kReserved);
  if (region.shadow == nullptr) return CUDA_ERROR_INVALID_VALUE;
  region.granted.at(static_cast<std::size_t>(access->location.id)) = access->flags;
  return CUDA_SUCCESS;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
