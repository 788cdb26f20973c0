// Faults for the chaos test to find, which show that it can. This library is preloaded, and makes
// the kernel seem to lie in the way that TENSORD_TEST_PLANT names.
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/prctl.h>

#include <array>
#include <cstdarg>
#include <cstdlib>
#include <string_view>

namespace {

bool is_planted(std::string_view fault) {
  const char* const planted = secure_getenv("TENSORD_TEST_PLANT");
  return planted != nullptr && planted == fault;
}

bool is_hoarder() {
  std::array<char, 16> name{};
  return prctl(PR_GET_NAME, name.data()) == 0 && std::string_view(name.data()) == "hoarder";
}

}  // namespace

// NOLINTNEXTLINE(cert-dcl50-cpp): the C library's signature
extern "C" [[gnu::visibility("default")]] int fcntl(int fd, int cmd, ...) {
  static const auto real = reinterpret_cast<int (*)(int, int, ...)>(dlsym(RTLD_NEXT, "fcntl"));
  va_list arguments;
  va_start(arguments, cmd);
  auto* const range = va_arg(arguments, struct flock*);
  va_end(arguments);
  // A lock on byte 0 says that a segment is mapped, and one far out that a session lives.
  const auto is_hidden = [](off_t byte) {
    return byte == 0 ? is_planted("MappedMemoryLooksUnused")
                     : byte >= off_t{1} << 40 && is_planted("TheLivingLookDead");
  };
  if (cmd != F_OFD_GETLK || range->l_len != 1 || !is_hidden(range->l_start))
    return real(fd, cmd, range);
  range->l_type = F_UNLCK;
  return 0;
}

extern "C" [[gnu::visibility("default")]] int fallocate(int fd, int mode, off_t offset, off_t len) {
  static const auto real = reinterpret_cast<decltype(&fallocate)>(dlsym(RTLD_NEXT, "fallocate"));
  if ((mode & FALLOC_FL_PUNCH_HOLE) != 0 && is_planted("AHoleFreesNothing")) return 0;
  return real(fd, mode, offset, len);
}

extern "C" [[gnu::visibility("default")]] void* mmap(void* addr, size_t len, int prot, int flags,
                                                     int fd, off_t offset) noexcept {
  static const auto real = reinterpret_cast<decltype(&mmap)>(dlsym(RTLD_NEXT, "mmap"));
  void* const mapped = real(addr, len, prot, flags, fd, offset);
  constexpr off_t kPage = 4096;
  constexpr off_t kMiB = 1 << 20;
  if (mapped == MAP_FAILED || fd < 0 || len < 32 * kMiB || !is_planted("TwoAddressesShowOnePage") ||
      !is_hoarder())
    return mapped;
  // Here and there among a slab's tensors, a page shows the one before it.
  for (off_t at = 4 * kMiB; at < 6 * kMiB; at += 16 * kPage)
    real(static_cast<char*>(mapped) + at, kPage, prot, flags | MAP_FIXED, fd, offset + at - kPage);
  return mapped;
}
