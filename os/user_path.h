// Paths that people write where no shell reads them: in files, variables, and after "--flag=".
#pragma once

#include <cstdlib>
#include <filesystem>
#include <string>

#include "core/fail.h"

namespace tensord {

// Replaces a leading "~/" by $HOME, and starts another relative path at `folder`. It refuses
// what only a shell or gRPC could make sense of, unless there is a file of that very name.
inline std::string expand_user_path(const std::string& text,
                                    const std::filesystem::path& folder = {}) {
  if (text == "~" || text.starts_with("~/")) {
    const char* const home = secure_getenv("HOME");
    if (home == nullptr || home[0] != '/')
      fail_invalid(quote(text), " begins with ~, but $HOME is not set; write the whole path");
    return home + text.substr(1);
  }
  std::filesystem::path so_far;
  for (const std::filesystem::path& part : std::filesystem::path(text)) {
    const std::string& name = part.native();
    const bool is_first = so_far.empty();
    so_far /= part;
    const char* const mistake =
        name.starts_with('$')                          ? "variables are not expanded"
        : is_first && name.starts_with('~')            ? "only your own ~/ is expanded"
        : is_first && name.starts_with("unix:")        ? "\"unix:\" is for gRPC's addresses"
        : name.starts_with(' ') || name.ends_with(' ') ? "a name in it begins or ends with a space"
                                                       : nullptr;
    if (std::error_code unknown; mistake != nullptr && !exists(folder / so_far, unknown))
      fail_invalid("in ", quote(text), ", ", mistake, "; write the plain path");
  }
  return folder / text;
}

}  // namespace tensord
