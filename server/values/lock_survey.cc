#include "server/values/lock_survey.h"

#include <algorithm>
#include <unordered_map>

#include "core/fail.h"
#include "server/catalog/entry_checks.h"

namespace tensord::server {
namespace {

constexpr std::size_t kPageSize = 2000;  // The registry is locked for one page at a time.

shm::Census census_of(ServerState& store, const shm::Header& header) {
  try {
    return shm::take_census(store.files().open_existing(header.id).get(), header,
                            *store.liveness());
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kUnavailable) throw;
    return {};  // Whoever opens a damaged one is told.
  }
}

std::vector<LockSurvey::Held> locks_on(const std::string& name, std::span<const Member> candidates,
                                       const shm::Header& header, const shm::Census& census) {
  std::map<std::uint32_t, const Member*> members;  // By lock index.
  for (const Member& member : candidates)
    members.try_emplace(shm::lock_of(header, member.storage.lock_index), &member);
  std::vector<LockSurvey::Held> locks;
  for (const shm::Census::Run& run : census.runs) {
    const auto first = members.lower_bound(run.first);
    const auto count = static_cast<std::uint64_t>(
        std::distance(first, members.lower_bound(run.first + run.count)));
    if (count == 0) continue;
    // A writer has a run for each stretch of neighbours. Readers may be threads of one session.
    const auto same = std::find_if(locks.begin(), locks.end(), [&](const LockSurvey::Held& held) {
      return held.run.session == run.session && held.run.is_writer && run.is_writer;
    });
    (same != locks.end() ? *same
                         : locks.emplace_back(LockSurvey::Held{name, first->second->key, 0, run}))
        .storage_count += count;
  }
  return locks;
}

}  // namespace

LockSurvey survey_locks(ServerState& store, std::string_view prefix, std::size_t most_listed) {
  const std::size_t colon = prefix.find(':');
  const auto key =
      colon != std::string_view::npos ? std::optional(prefix.substr(colon + 1)) : std::nullopt;
  prefix = prefix.substr(0, colon);
  LockSurvey survey;
  std::unordered_map<shm::SegmentId, shm::Census> censuses;
  for (auto page = store.registry().list(prefix, "", kPageSize); !page.empty();
       page = store.registry().list(prefix, page.back().first, kPageSize)) {
    for (const auto& [name, binding] : page) {
      const EntryRecord& record = binding->record;
      if (record.kind == EntryKind::kChannel || (key && name != prefix)) continue;
      const Member appends{.key = "", .storage = {shm::kAppendLock}, .layout = {}};
      const std::span<const Member> members = key ? std::span(&member_of(record, *key), 1)
                                              : record.contents.table ? std::span(&appends, 1)
                                                                      : record.contents.members;
      const shm::Header& header = binding->lease.record().header;
      const auto [known, is_new] = censuses.try_emplace(record.segment);
      if (is_new) known->second = census_of(store, header);
      const shm::Census& census = known->second;
      if (census.runs.empty() && census.torn.empty()) continue;
      for (LockSurvey::Held& held : locks_on(name, members, header, census)) {
        if (survey.lock_count++ < most_listed) survey.locks.push_back(std::move(held));
      }
      for (const Member& member : members) {
        if (std::ranges::binary_search(census.torn,
                                       shm::lock_of(header, member.storage.lock_index)) &&
            survey.torn_count++ < most_listed)
          survey.torn.push_back(record.kind == EntryKind::kBundle ? name + ":" + member.key : name);
      }
    }
  }
  return survey;
}

}  // namespace tensord::server
