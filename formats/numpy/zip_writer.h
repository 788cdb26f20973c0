// Writing a zip archive of uncompressed entries, as np.savez does. libzip cannot leave an entry out
// of the directory, and would keep a source for every entry until the end.
#pragma once

#include <string>
#include <string_view>

#include "formats/tensor_io.h"

namespace tensord::formats {

class ZipWriter {
 public:
  static constexpr std::size_t kMaxCommentBytes = UINT16_MAX;

  // The file is empty.
  explicit ZipWriter(int fd) : fd_(fd) {}

  // An entry of `head` and then the view's elements.
  void add(std::string_view name, std::string_view head, const ops::View& view);

  // An entry that the directory does not list, so that readers do not see it. Returns its offset.
  std::uint64_t add_unlisted(std::string_view name, std::string_view contents);

  void finish(std::string_view comment);

 private:
  // Returns the entry's record for the directory.
  std::string write_entry(std::string_view name, std::string_view head, const ops::View* view);

  int fd_;
  std::uint64_t end_ = 0;
  std::uint64_t listed_ = 0;
  std::string directory_;
};

// What add_unlisted() wrote there. Nothing if it is gone or damaged.
std::optional<std::string> read_unlisted(int fd, std::string_view name, std::uint64_t offset,
                                         std::uint64_t size);

}  // namespace tensord::formats
