#include "core/names.h"

#include "core/fail.h"

namespace tensord {
namespace {

void check_text(std::string_view what, std::string_view text, std::size_t max_bytes) {
  if (text.size() > max_bytes) {
    fail_invalid("the ", what, " ", quote(text), " has ", text.size(), " bytes; the limit is ",
                 max_bytes);
  }
  if (!is_utf8(text)) fail_invalid("the ", what, " ", quote(text), " is not valid UTF-8");
  for (std::size_t i = 0; i < text.size(); ++i) {
    if (starts_with_control(text.substr(i))) {
      fail_invalid("the ", what, " ", quote(text), " contains a control character");
    }
  }
}

}  // namespace

void check_name(std::string_view name) {
  if (name.empty()) fail_invalid("a name cannot be empty");
  check_text("name", name, kMaxNameBytes);
  if (name.find(':') != std::string_view::npos) {
    fail_invalid("the name ", quote(name), " contains ':', which separates a bundle from a key");
  }
}

void check_key(std::string_view key) { check_text("key", key, kMaxKeyBytes); }

void check_name_count(std::size_t count) {
  if (count > kMaxNamesInCall)
    fail_invalid("there are ", count, " names; the limit for one call is ", kMaxNamesInCall);
}

std::uint64_t stable_hash(std::string_view text) {
  std::uint64_t hash = 0xCBF29CE484222325;
  for (const char c : text) hash = (hash ^ static_cast<unsigned char>(c)) * 0x100000001B3;
  return hash;
}

Address parse_address(std::string_view text) {
  const std::size_t colon = text.find(':');
  Address address{text.substr(0, colon), std::nullopt};
  check_name(address.name);
  if (colon != std::string_view::npos) {
    address.key = text.substr(colon + 1);
    check_key(*address.key);
  }
  return address;
}

}  // namespace tensord
