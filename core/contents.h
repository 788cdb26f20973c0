// What a name stands for: tensors laid out in the storages of one segment.
#pragma once

#include <tensord/field.h>

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "core/layout.h"

namespace tensord {

inline constexpr std::uint64_t kStorageAlignment = 64;
inline constexpr std::size_t kMaxMembers = 4'000'000;
inline constexpr std::size_t kMaxMetadataBytes = 16 << 20;
// Apart from that, for the keys that start with "tensord.": they describe the members.
inline constexpr std::size_t kMaxNoteBytes = 256 << 20;

// A range of a segment's data area, and the index of its lock.
struct Storage {
  std::uint32_t lock_index = 0;
  std::uint64_t byte_offset = 0;
  std::uint64_t byte_size = 0;

  friend bool operator==(const Storage&, const Storage&) = default;
};

struct Member {
  std::string key;
  Storage storage;
  Layout layout;

  friend bool operator==(const Member&, const Member&) = default;
};

// What makes a channel of some members.
struct Queue {
  std::uint32_t slots = 0;
  bool drops_oldest = false;
  bool is_broadcast = false;

  friend bool operator==(const Queue&, const Queue&) = default;
};

struct TableSpec {
  std::vector<Field> fields;
  std::uint64_t capacity = 0;    // In rows, or 0 if it grows.
  std::uint64_t room_bytes = 0;  // If it grows: how much it has addresses for.
};

// A tensor is one member with an empty key. Tied members of a bundle have equal storages. A
// channel's members are the fields of its first slot. A table has no members.
struct Contents {
  std::vector<Member> members;
  std::map<std::string, std::string> metadata;
  std::optional<Queue> queue{};
  std::optional<TableSpec> table{};
};

// Refuses too many members, a bad or repeated key, and metadata that is too large or not UTF-8.
void check_keys(const Contents& contents);

// Refuses a member that reaches outside its storage, a storage outside the segment, and storages
// that share a lock or bytes without being the same.
void check_placement(const Contents& contents, std::uint32_t lock_count, std::uint64_t data_bytes);
void check_placement(const Member& member, std::uint32_t lock_count, std::uint64_t data_bytes);

// In the order of their locks.
std::vector<Storage> distinct_storages(const Contents& contents);

// Whether the elements are all of the storage's bytes.
bool covers(const Layout& layout, const Storage& storage);

// The size of the storages, counting each once.
std::uint64_t storage_bytes(const Contents& contents);

}  // namespace tensord
