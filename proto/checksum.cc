#include "proto/checksum.h"

#include <xxhash.h>

#include <new>

namespace tensord::proto {

void add_with_avx2(void* state, const char* bytes, std::size_t size) noexcept;

Checksum::Checksum() : state_(XXH3_createState(), XXH3_freeState) {
  if (!state_) throw std::bad_alloc();
  XXH3_64bits_reset(state_.get());
}

void Checksum::add(std::string_view bytes) noexcept {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2"))
    return add_with_avx2(state_.get(), bytes.data(), bytes.size());
#endif
  XXH3_64bits_update(state_.get(), bytes.data(), bytes.size());
}

std::uint64_t Checksum::of(std::string_view bytes) noexcept {
  return XXH3_64bits(bytes.data(), bytes.size());
}

std::uint64_t Checksum::value() const noexcept { return XXH3_64bits_digest(state_.get()); }

}  // namespace tensord::proto
