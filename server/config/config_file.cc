#include "server/config/config_file.h"

#include <toml++/toml.h>

#include <algorithm>
#include <filesystem>

#include "core/fail.h"
#include "os/user_path.h"

namespace tensord::server {
namespace {

std::string key_of(std::string flag) {
  std::replace(flag.begin(), flag.end(), '-', '_');
  return flag;
}

const Setting& setting_for(std::string_view key) {
  std::string hint =
      "the keys are the flags of tensord --help, with _ for -, and there are no tables";
  for (const Setting& setting : all_settings()) {
    if (key == key_of(setting.flag)) return setting;
    if (key == setting.flag) hint = "write " + key_of(setting.flag);
  }
  fail_invalid("unknown key ", quote(key), "; ", hint);
}

std::string text_of(const toml::node& value, Setting::Type type,
                    const std::filesystem::path& folder) {
  using enum Setting::Type;
  if (type == kSwitch) {
    if (!value.is_boolean()) fail_invalid("it must be true or false");
    return value.ref<bool>() ? "true" : "false";
  }
  if (value.is_integer() && (type == kInteger || type == kTextOrInteger))
    return std::to_string(value.ref<std::int64_t>());
  if (type == kInteger) fail_invalid("it must be a whole number, without quotes");
  if (!value.is_string()) fail_invalid("it must be text in quotes");
  const auto& text = value.ref<std::string>();
  if (text.empty() || text.find('\0') != std::string::npos)
    fail_invalid("it must not be empty or contain NUL; leave it out for the default");
  return type == kPath ? expand_user_path(text, folder) : text;
}

}  // namespace

std::map<std::string, std::string> apply_config_file(const std::string& path, Settings& settings) {
  toml::table table;
  try {
    table = toml::parse(read_small_file(path));
  } catch (const toml::parse_error& error) {
    fail_invalid(path, ":", error.source().begin.line, ": ", error.description());
  }
  std::multimap<toml::source_index, std::pair<std::string_view, const toml::node*>> by_line;
  for (const auto& [key, value] : table)
    by_line.insert({key.source().begin.line, {key.str(), &value}});

  std::map<std::string, std::string> places;
  const std::filesystem::path folder = std::filesystem::absolute(path).parent_path();
  for (const auto& [line, pair] : by_line) {
    const auto& [key, value] = pair;
    const std::string place = str_cat(path, ":", line);
    const Setting& setting =
        with_context(place, [key = key]() -> const Setting& { return setting_for(key); });
    with_context(str_cat(place, ": ", key), [&, value = value] {
      setting.apply(settings, text_of(*value, setting.type, folder));
    });
    places[setting.flag] = place;
  }
  return places;
}

}  // namespace tensord::server
