// A bundle's contents in pages of 1 to 2 MiB, for clients that limit the size of a message. The
// members come first, in their order, and then the metadata, in the order of its keys.
#pragma once

#include <string>
#include <string_view>

#include "server/catalog/records.h"
#include "tensord/v1/tensord.pb.h"

namespace tensord::server {

// It must not outlive the record. A page takes time for its own size, not the bundle's.
class ContentsPages {
 public:
  // From the start if the token is empty. Throws Conflict if it is of another revision.
  explicit ContentsPages(const EntryRecord& record, std::string_view token = {});

  // Encodes the next page. A long metadata value is cut between characters, and goes on under the
  // same key on the page after.
  void next(v1::Contents& out) { next(out, true); }

  // Where the next page starts. Empty after the last.
  std::string token() const;

  // The contents as a serialized Manifest that has no other field. It goes a page at a time, since
  // a message takes several times the memory of its bytes.
  static std::string serialize(const EntryRecord& record);

 private:
  void next(v1::Contents& out, bool cuts_values);
  bool is_at_end() const noexcept;

  const std::uint64_t revision_;
  const Contents& contents_;
  std::size_t member_ = 0;
  std::map<std::string, std::string>::const_iterator item_;
  std::size_t offset_ = 0;  // In the item's value.
};

}  // namespace tensord::server
