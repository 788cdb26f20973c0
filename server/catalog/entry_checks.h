// What an entry must be like, whether a client or the catalog describes it.
#pragma once

#include <string>

#include "server/catalog/records.h"

namespace tensord::server {

// Refuses an entry that does not fit its segment.
void check_entry(const EntryRecord& entry, const SegmentRecord& segment);

// For messages, such as "a float32 tensor of shape [2]".
std::string describe(const EntryRecord& entry);
std::string describe_channel(const Contents& channel);
std::string describe_table(const TableSpec& table);

// The size of its storages, counting tied ones once.
std::uint64_t payload_bytes(const Contents& contents);

// About what the daemon's copy of it takes.
std::uint64_t description_bytes(const Contents& contents);

// Throws unless the entry is a bundle with that key.
const Member& member_of(const EntryRecord& entry, std::string_view key);

}  // namespace tensord::server
