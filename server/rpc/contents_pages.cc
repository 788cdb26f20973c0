#include "server/rpc/contents_pages.h"

#include <charconv>

#include "core/fail.h"
#include "proto/convert.h"

namespace tensord::server {
namespace {

constexpr std::size_t kPageBytes = 1 << 20;
constexpr std::size_t kFramingBytes = 16;  // Of a member with its shm_offset, or of an item.

// A token finds its item by this much of the key, and a count of the earlier keys that start so.
// A whole key may be as large as a page.
constexpr std::size_t kKeyBytesInToken = 4096;

// Protobuf's strings must be UTF-8, so the start of one ends between characters.
std::string_view start_of(std::string_view text, std::size_t most_bytes) {
  while (most_bytes > 0 && most_bytes < text.size() && (text[most_bytes] & 0xC0) == 0x80)
    --most_bytes;
  return text.substr(0, most_bytes);
}

[[noreturn]] void fail_token() {
  fail_invalid("the page token is not one that Open gave for this name");
}

// Removes a number, and the space after it, from the front of a token.
std::uint64_t take_number(std::string_view& token) {
  std::uint64_t number = 0;
  const auto [end, error] = std::from_chars(token.begin(), token.end(), number);
  if (error != std::errc() || end == token.end() || *end != ' ') fail_token();
  token = {end + 1, token.end()};
  return number;
}

}  // namespace

ContentsPages::ContentsPages(const EntryRecord& record, std::string_view token)
    : revision_(record.revision), contents_(record.contents), item_(contents_.metadata.begin()) {
  if (token.empty()) return;
  if (const std::uint64_t revision = take_number(token); revision != revision_) {
    fail(ErrorCode::kConflict, "it is at version ", revision_, " but the earlier pages are of ",
         revision, "; start again from the first page");
  }
  member_ = take_number(token);
  offset_ = take_number(token);
  std::uint64_t skipped = take_number(token);
  item_ = contents_.metadata.lower_bound(std::string(token));
  for (; skipped > 0 && item_ != contents_.metadata.end(); --skipped) ++item_;
  const std::string_view value =
      item_ != contents_.metadata.end() ? item_->second : std::string_view();
  if (member_ > contents_.members.size() || is_at_end() ||
      start_of(value, offset_).size() != offset_)
    fail_token();
}

std::string ContentsPages::token() const {
  if (is_at_end()) return "";
  const bool has_item = item_ != contents_.metadata.end();
  const std::string key(has_item ? start_of(item_->first, kKeyBytesInToken) : "");
  return str_cat(revision_, " ", member_, " ", offset_, " ",
                 std::distance(contents_.metadata.lower_bound(key), item_), " ", key);
}

// Messages that follow each other parse as one, whose repeated fields and maps have them all.
std::string ContentsPages::serialize(const EntryRecord& record) {
  std::string bytes;
  v1::Manifest manifest;
  ContentsPages pages(record);
  do {
    manifest.mutable_contents()->Clear();
    pages.next(*manifest.mutable_contents(), false);
    bytes += manifest.SerializeAsString();
  } while (!pages.is_at_end());
  return bytes;
}

void ContentsPages::next(v1::Contents& out, bool cuts_values) {
  proto::encode(Contents{{}, {}, contents_.queue, contents_.table}, out);
  std::size_t bytes = 0;
  for (; member_ < contents_.members.size(); ++member_) {
    if (bytes >= kPageBytes) return;
    v1::Member& member = *out.add_members();
    proto::encode(contents_.members[member_], member);
    bytes += kFramingBytes + member.ByteSizeLong();
  }
  for (; item_ != contents_.metadata.end(); ++item_, offset_ = 0) {
    const auto& [key, value] = *item_;
    if (bytes > 0 && bytes + key.size() >= kPageBytes) return;
    const std::string_view part =
        start_of(std::string_view(value).substr(offset_), cuts_values ? kPageBytes : value.size());
    (*out.mutable_metadata())[key] = part;
    bytes += kFramingBytes + key.size() + part.size();
    offset_ += part.size();
    if (offset_ < value.size()) return;
  }
}

bool ContentsPages::is_at_end() const noexcept {
  return member_ == contents_.members.size() && item_ == contents_.metadata.end();
}

}  // namespace tensord::server
