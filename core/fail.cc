#include "core/fail.h"

#include <system_error>

namespace tensord {

std::string_view to_string(ErrorCode code) noexcept {
  switch (code) {
    case ErrorCode::kNotFound: return "NotFound";
    case ErrorCode::kAlreadyExists: return "AlreadyExists";
    case ErrorCode::kInvalidArgument: return "InvalidArgument";
    case ErrorCode::kOutOfMemory: return "OutOfMemory";
    case ErrorCode::kTimeout: return "Timeout";
    case ErrorCode::kUnavailable: return "Unavailable";
    case ErrorCode::kPermissionDenied: return "PermissionDenied";
    case ErrorCode::kUnsupported: return "Unsupported";
    case ErrorCode::kConflict: return "Conflict";
    case ErrorCode::kTorn: return "Torn";
    case ErrorCode::kClosed: return "Closed";
  }
  return "Unknown";
}

void internal::throw_error(ErrorCode code, const std::string& message) {
  throw Error(code, message);
}

Error os_error(int number, std::string_view what) {
  const std::string message = str_cat(what, ": ", std::generic_category().message(number));
  switch (number) {
    case ENOENT: return {ErrorCode::kNotFound, message};
    case EEXIST: return {ErrorCode::kAlreadyExists, message};
    case EACCES:
    case EPERM:
    case EROFS: return {ErrorCode::kPermissionDenied, message};
    case EISDIR:
    case ENOTDIR:
    case ENAMETOOLONG:
    case ELOOP: return {ErrorCode::kInvalidArgument, message};
    case ENOSPC:
    case EDQUOT: return {ErrorCode::kOutOfMemory, message};
    case EFBIG:
      return {ErrorCode::kOutOfMemory, message + "; raise the file size limit (ulimit -f)"};
    case ENOMEM:
      return {ErrorCode::kOutOfMemory,
              message + "; check free memory, ulimit -v and vm.max_map_count"};
    case EMFILE:
      return {ErrorCode::kOutOfMemory, message + "; raise the descriptor limit (ulimit -n)"};
    case ENFILE: return {ErrorCode::kOutOfMemory, message + "; raise fs.file-max"};
    default: return {ErrorCode::kUnavailable, message};
  }
}

}  // namespace tensord
