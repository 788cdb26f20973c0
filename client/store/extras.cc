#include "client/store/extras.h"

#include <algorithm>
#include <bit>

#include "core/layout.h"

namespace tensord::client {
namespace {

constexpr std::chrono::seconds kUsableFor{1};  // The daemon keeps them twice as long.
constexpr std::size_t kMostExtras = 511;

}  // namespace

Extras::Class::Class(bool for_a_name, std::uint64_t tensor_bytes)
    : is_named(for_a_name),
      most_bytes(round_up(tensor_bytes, std::max<std::uint64_t>(std::bit_floor(tensor_bytes) / 8,
                                                                kStorageAlignment))) {}

std::optional<Extras::Extra> Extras::take(const Class& size_class, std::uint64_t bytes) {
  const std::lock_guard lock(fork_mutex());
  Batch& batch = batches_[size_class];
  if (batch.taken == batch.storages.size() || !batch.is_fresh() ||
      batch.storages[batch.taken].byte_size < bytes)
    return std::nullopt;
  std::shared_ptr<const shm::Segment> slab = batch.slab.lock();
  if (!slab) return std::nullopt;
  const Storage& next = batch.storages[batch.taken++];
  return Extra{std::move(slab), {next.lock_index, next.byte_offset, bytes}};
}

// Twice as many as were used up in time, so at most half of all extras are wasted.
std::vector<std::uint64_t> Extras::sizes_to_ask_for(const Class& size_class, std::uint64_t bytes) {
  const std::lock_guard lock(fork_mutex());
  Batch& batch = batches_[size_class];
  const bool was_used_up = batch.is_fresh() && batch.taken == batch.storages.size();
  batch.count = was_used_up ? std::min(2 * batch.count + 1, kMostExtras) : 0;
  batch.bytes = batch.is_fresh() ? std::max(batch.bytes, bytes) : bytes;
  return std::vector(batch.count, batch.bytes);
}

void Extras::replace(const Class& size_class, const std::shared_ptr<const shm::Segment>& slab,
                     std::vector<Storage> storages) {
  const std::lock_guard lock(fork_mutex());
  Batch& batch = batches_[size_class];
  batch = {slab,
           std::move(storages),
           0,
           batch.count,
           batch.bytes,
           Clock::now() + kUsableFor,
           fork_generation()};
}

void Extras::forget(const Class& size_class) {
  const std::lock_guard lock(fork_mutex());
  batches_.erase(size_class);
}

void Extras::clear() {
  const std::lock_guard lock(fork_mutex());
  batches_.clear();
}

}  // namespace tensord::client
