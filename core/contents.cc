#include "core/contents.h"

#include <algorithm>
#include <tuple>
#include <unordered_set>

#include "core/fail.h"
#include "core/names.h"

namespace tensord {

std::vector<Storage> distinct_storages(const Contents& contents) {
  std::vector<Storage> storages;
  storages.reserve(contents.members.size());
  for (const Member& member : contents.members) storages.push_back(member.storage);
  std::sort(storages.begin(), storages.end(),
            [](const Storage& a, const Storage& b) { return a.lock_index < b.lock_index; });
  storages.erase(std::unique(storages.begin(), storages.end()), storages.end());
  return storages;
}

bool covers(const Layout& layout, const Storage& storage) {
  return nbytes(layout) == storage.byte_size && is_dense(layout.shape, layout.strides);
}

void check_keys(const Contents& contents) {
  if (contents.members.size() > kMaxMembers) {
    fail_invalid("there are ", contents.members.size(), " members; the limit is ", kMaxMembers);
  }
  std::unordered_set<std::string_view> keys(contents.members.size());
  for (const Member& member : contents.members) {
    check_key(member.key);
    if (!keys.insert(member.key).second)
      fail_invalid("the key ", quote(member.key), " is repeated");
  }
  std::size_t metadata_bytes = 0;
  std::size_t note_bytes = 0;
  for (const auto& [key, value] : contents.metadata) {
    (key.starts_with("tensord.") ? note_bytes : metadata_bytes) += key.size() + value.size();
    if (metadata_bytes > kMaxMetadataBytes)
      fail_invalid("the metadata is larger than the limit of ", format_bytes(kMaxMetadataBytes));
    if (note_bytes > kMaxNoteBytes)
      fail_invalid("the notes on the members are over the limit of ", format_bytes(kMaxNoteBytes));
    if (!is_utf8(key) || !is_utf8(value)) {
      fail_invalid("the metadata under ", quote(key), " is not valid UTF-8");
    }
  }
}

void check_placement(const Member& member, std::uint32_t lock_count, std::uint64_t data_bytes) {
  const Storage& storage = member.storage;
  if (storage.lock_index >= lock_count || storage.byte_offset > data_bytes ||
      storage.byte_size > data_bytes - storage.byte_offset ||
      storage.byte_offset % kStorageAlignment != 0) {
    fail_invalid("the storage of ", storage.byte_size, " bytes at ", storage.byte_offset,
                 " with lock ", storage.lock_index, " is misaligned or outside its segment");
  }
  check_layout(member.layout, storage.byte_size);
}

void check_placement(const Contents& contents, std::uint32_t lock_count, std::uint64_t data_bytes) {
  for (const Member& member : contents.members) check_placement(member, lock_count, data_bytes);
  const Storage* previous = nullptr;
  const std::vector<Storage> storages = distinct_storages(contents);
  for (const Storage& storage : storages) {
    if (previous != nullptr &&
        (previous->lock_index == storage.lock_index ||
         previous->byte_offset + previous->byte_size > storage.byte_offset)) {
      fail_invalid("the storages with locks ", previous->lock_index, " and ", storage.lock_index,
                   " overlap or are out of order");
    }
    previous = &storage;
  }
}

std::uint64_t storage_bytes(const Contents& contents) {
  std::uint64_t total = 0;
  for (const Storage& storage : distinct_storages(contents)) total += storage.byte_size;
  return total;
}

}  // namespace tensord
