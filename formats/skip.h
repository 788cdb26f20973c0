#pragma once

#include <set>
#include <span>
#include <string>
#include <string_view>

namespace tensord::formats {

// The keys that a load leaves out, as in LoadOptions.
class Skip {
 public:
  explicit Skip(std::span<const std::string> keys) : keys_(keys.begin(), keys.end()) {}

  bool empty() const noexcept { return keys_.empty(); }
  const std::set<std::string, std::less<>>& keys() const noexcept { return keys_; }
  bool names(std::string_view key) const { return keys_.contains(key); }

  // Whether it names the key, or the part of it before a '.', '/', '#' or '@'.
  bool covers(std::string_view key) const {
    for (std::size_t end = 0; !empty() && (end = key.find_first_of("./#@", end)) < key.size();
         ++end) {
      if (names(key.substr(0, end))) return true;
    }
    return names(key);
  }

  // A group that happens to be called "tensord" does not have our notes under it.
  bool covers_metadata(std::string_view key) const {
    return key.starts_with("tensord.") ? names(key) : covers(key);
  }

 private:
  std::set<std::string, std::less<>> keys_;
};

}  // namespace tensord::formats
