#include "server/memory/warm_pool.h"

#include <algorithm>
#include <utility>

namespace tensord::server {
namespace {

std::uint64_t size_difference(const WarmPool::File& file, std::uint64_t bytes) {
  return std::max(file.bytes, bytes) - std::min(file.bytes, bytes);
}

bool is_about(const WarmPool::File& file, std::uint64_t bytes) {
  return size_difference(file, bytes) <= bytes / 8;
}

}  // namespace

void WarmPool::add(const File& file, Clock::time_point now) {
  const MutexLock lock(mutex_);
  brief_.push_back({file, now + kBriefTime});
}

void WarmPool::allow_spare(const std::string& name, std::uint64_t bytes, Clock::time_point now) {
  const MutexLock lock(mutex_);
  Allowance& allowance = allowances_[name];
  if (allowance.spare && !is_about(*allowance.spare, bytes)) expire_spare(allowance);
  allowance.bytes = bytes;
  allowance.expiry = now + kSpareTime;
}

bool WarmPool::disallow_spare(const std::string& name) {
  const MutexLock lock(mutex_);
  auto removed = allowances_.extract(name);
  return removed && expire_spare(removed.mapped());
}

std::optional<WarmPool::File> WarmPool::take_fitting(std::uint64_t bytes) {
  const MutexLock lock(mutex_);
  std::optional<File> best;
  const auto consider = [&](const File& file) {
    if (is_about(file, bytes) &&
        (!best || size_difference(file, bytes) < size_difference(*best, bytes)))
      best = file;
  };
  for (const Brief& brief : brief_) consider(brief.file);
  for (const auto& [name, allowance] : allowances_) {
    if (allowance.spare) consider(*allowance.spare);
  }
  if (!best) return std::nullopt;
  brief_.remove_if([id = best->id](const Brief& brief) { return brief.file.id == id; });
  for (auto& [name, allowance] : allowances_) {
    if (allowance.spare && allowance.spare->id == best->id) allowance.spare.reset();
  }
  return best;
}

std::optional<WarmPool::File> WarmPool::take_expired(Clock::time_point now) {
  const MutexLock lock(mutex_);
  for (auto& [name, allowance] : allowances_) {
    if (allowance.expiry <= now) expire_spare(allowance);
  }
  std::erase_if(allowances_, [&](const auto& named) { return named.second.expiry <= now; });
  while (!brief_.empty() && brief_.front().expiry <= now) {
    const File file = brief_.front().file;
    brief_.pop_front();
    const auto taker = std::ranges::find_if(allowances_, [&](const auto& named) {
      return !named.second.spare && is_about(file, named.second.bytes);
    });
    if (taker == allowances_.end()) return file;
    taker->second.spare = file;
  }
  return std::nullopt;
}

std::optional<WarmPool::File> WarmPool::take_least_wanted() {
  const MutexLock lock(mutex_);
  if (!brief_.empty()) {
    const File file = brief_.front().file;
    brief_.pop_front();
    return file;
  }
  const auto idlest = std::ranges::min_element(allowances_, {}, [](const auto& named) {
    return named.second.spare ? named.second.expiry : Clock::time_point::max();
  });
  return idlest != allowances_.end() ? std::exchange(idlest->second.spare, {}) : std::nullopt;
}

Clock::time_point WarmPool::next_expiry() {
  const MutexLock lock(mutex_);
  Clock::time_point next = brief_.empty() ? Clock::time_point::max() : brief_.front().expiry;
  for (const auto& [name, allowance] : allowances_) next = std::min(next, allowance.expiry);
  return next;
}

std::uint64_t WarmPool::bytes() {
  const MutexLock lock(mutex_);
  std::uint64_t sum = 0;
  for (const Brief& brief : brief_) sum += brief.file.bytes;
  for (const auto& [name, allowance] : allowances_)
    sum += allowance.spare ? allowance.spare->bytes : 0;
  return sum;
}

bool WarmPool::has_spares() {
  const MutexLock lock(mutex_);
  return std::ranges::any_of(allowances_,
                             [](const auto& named) { return named.second.spare.has_value(); });
}

bool WarmPool::expire_spare(Allowance& allowance) {
  const std::optional<File> spare = std::exchange(allowance.spare, {});
  if (spare) brief_.push_front({*spare, {}});
  return spare.has_value();
}

}  // namespace tensord::server
