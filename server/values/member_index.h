// Finding NAME:KEY in a large bundle without a pass over its members. A client that reads them one
// by one would otherwise take time for the square of their number.
#pragma once

#include <list>
#include <memory>
#include <mutex>
#include <vector>

#include "server/catalog/records.h"
#include "server/host/mutex.h"

namespace tensord::server {

// Thread-safe. It has an index for each of the bundles that were used last, within 64 MiB.
class MemberIndex {
 public:
  // For a record that has had a name. Throws as member_of() does.
  const Member& find(const EntryRecord& record, std::string_view key);

 private:
  struct Index {
    std::uint64_t revision = 0;
    std::size_t member_count = 0;
    std::once_flag is_built;
    std::vector<std::pair<std::uint32_t, std::uint32_t>> positions;  // Sorted, by hash of the key.
  };

  // Null for the first use of a bundle, since one pass costs less than an index.
  std::shared_ptr<Index> index_for(const EntryRecord& record);

  Mutex mutex_;
  std::list<std::shared_ptr<Index>> indexes_ TENSORD_GUARDED_BY(mutex_);  // The latest first.
};

}  // namespace tensord::server
