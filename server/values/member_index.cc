#include "server/values/member_index.h"

#include <algorithm>

#include "core/fail.h"
#include "server/catalog/entry_checks.h"

namespace tensord::server {
namespace {

constexpr std::size_t kFewestMembers = 8192;  // A pass over fewer takes less time than the call.
constexpr std::size_t kMostMembers = 2 * kMaxMembers;  // In all the indexes.

std::uint32_t hash_of(std::string_view key) {
  return static_cast<std::uint32_t>(std::hash<std::string_view>()(key));
}

}  // namespace

const Member& MemberIndex::find(const EntryRecord& record, std::string_view key) {
  const std::vector<Member>& members = record.contents.members;
  if (const auto index = members.size() >= kFewestMembers ? index_for(record) : nullptr) {
    auto& positions = index->positions;
    std::call_once(index->is_built, [&] {
      positions.reserve(members.size());
      for (const Member& member : members)
        positions.emplace_back(hash_of(member.key), positions.size());
      std::sort(positions.begin(), positions.end());
    });
    const std::uint32_t hash = hash_of(key);
    for (auto found = std::lower_bound(positions.begin(), positions.end(), std::pair(hash, 0U));
         found != positions.end() && found->first == hash; ++found) {
      if (members[found->second].key == key) return members[found->second];
    }
    fail(ErrorCode::kNotFound, "the bundle has no member ", quote(key));
  }
  return member_of(record, key);
}

std::shared_ptr<MemberIndex::Index> MemberIndex::index_for(const EntryRecord& record) {
  const MutexLock lock(mutex_);
  const auto known = std::find_if(indexes_.begin(), indexes_.end(), [&](const auto& index) {
    return index->revision == record.revision;
  });
  if (known != indexes_.end()) {
    indexes_.splice(indexes_.begin(), indexes_, known);
    return indexes_.front();
  }
  Index& added = *indexes_.emplace_front(std::make_shared<Index>());
  added.revision = record.revision;
  added.member_count = record.contents.members.size();
  std::size_t total = 0;
  indexes_.remove_if(
      [&](const auto& index) { return (total += index->member_count) > kMostMembers; });
  return nullptr;
}

}  // namespace tensord::server
