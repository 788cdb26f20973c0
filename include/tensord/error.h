#pragma once

#include <tensord/export.h>

#include <stdexcept>
#include <string>
#include <string_view>

namespace tensord {

enum class ErrorCode {
  kNotFound = 1,
  kAlreadyExists = 2,
  kInvalidArgument = 3,
  kOutOfMemory = 4,  // The store, the disk or a limit of the process is exhausted.
  kTimeout = 5,
  kUnavailable = 6,  // The daemon, or the memory behind a name, cannot be reached.
  kPermissionDenied = 7,
  kUnsupported = 8,
  kConflict = 9,  // An `if_version` condition did not hold.
  kTorn = 10,     // A writer died, and the data may be half-written.
  kClosed = 11,
};

// "NotFound", "Torn", and so on.
TENSORD_API std::string_view to_string(ErrorCode code) noexcept;

// Every failure of the library. Tell errors apart by code(): the text is for people.
class TENSORD_API Error : public std::runtime_error {
 public:
  Error(ErrorCode code, const std::string& message) : std::runtime_error(message), code_(code) {}

  ErrorCode code() const noexcept { return code_; }

 private:
  ErrorCode code_;
};

}  // namespace tensord
