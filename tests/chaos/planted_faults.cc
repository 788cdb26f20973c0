// Faults for the chaos test to find, which show that it can. This library is preloaded, and makes
// the kernel seem to lie in the way that TENSORD_TEST_PLANT names.
#include <dlfcn.h>
#include <fcntl.h>

#include <cstdarg>
#include <cstdlib>
#include <string_view>

namespace {

bool is_planted(std::string_view fault) {
  const char* const planted = secure_getenv("TENSORD_TEST_PLANT");
  return planted != nullptr && planted == fault;
}

}  // namespace

// NOLINTNEXTLINE(cert-dcl50-cpp): the C library's signature
extern "C" [[gnu::visibility("default")]] int fcntl(int fd, int cmd, ...) {
  static const auto real = reinterpret_cast<int (*)(int, int, ...)>(dlsym(RTLD_NEXT, "fcntl"));
  va_list arguments;
  va_start(arguments, cmd);
  auto* const range = va_arg(arguments, struct flock*);
  va_end(arguments);
  // A lock on byte 0 says that a segment is mapped, and one on a later byte that a session lives.
  if (cmd != F_OFD_GETLK || range->l_len != 1 ||
      !is_planted(range->l_start == 0 ? "MappedMemoryLooksUnused" : "TheLivingLookDead"))
    return real(fd, cmd, range);
  range->l_type = F_UNLCK;
  return 0;
}
