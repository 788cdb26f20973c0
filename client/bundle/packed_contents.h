#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/contents.h"

namespace tensord::internal {

// A bundle's members and metadata, kept as the bytes of a tensord.v1.Contents and decoded on
// demand. A member takes its key and some 40 bytes that way, and hundreds when decoded. Immutable.
class PackedContents {
 public:
  explicit PackedContents(std::string bytes);
  explicit PackedContents(const Contents& contents);

  std::size_t size() const noexcept { return starts_.size(); }
  std::optional<std::size_t> find(std::string_view key) const;

  std::string_view key(std::size_t position) const;
  Member member(std::size_t position) const;  // Its place has not been checked.
  std::map<std::string, std::string> metadata() const;
  std::vector<std::pair<std::string_view, std::string_view>> metadata_views()
      const;  // In no order.

 private:
  // The cell of `positions_` that has the key, or would get it.
  std::size_t cell_for(std::string_view key) const;
  std::string_view bytes_of(std::size_t position) const;

  std::string bytes_;
  std::vector<std::uint32_t> starts_;     // Of each member's field in `bytes_`.
  std::vector<std::uint32_t> positions_;  // A hash table with linear probing.
};

}  // namespace tensord::internal
