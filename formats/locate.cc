#include "formats/locate.h"

#include <filesystem>

#include "core/fail.h"
#include "formats/numpy/npy_header.h"
#include "formats/numpy/numpy.h"
#include "formats/safetensors_header.h"
#include "formats/tensor_io.h"

namespace tensord::formats {
namespace {

namespace fs = std::filesystem;
using namespace std::string_view_literals;

std::string lower_case(std::string text) {
  for (char& c : text) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return text;
}

// An index comes before the shards that it names, and safetensors before pickles.
std::string checkpoint_in(const fs::path& folder) {
  std::error_code error;
  std::vector<fs::path> files;
  for (fs::directory_iterator next(folder, error); !error && next != fs::directory_iterator();
       next.increment(error))
    files.push_back(*next);
  if (error) throw os_error(error.value(), "cannot list the folder");
  for (const std::string_view ending :
       {".safetensors.index.json", ".safetensors", ".bin.index.json", "pytorch_model.bin"}) {
    std::vector<fs::path> found;
    std::copy_if(files.begin(), files.end(), std::back_inserter(found), [&](const fs::path& file) {
      return lower_case(file.filename()).ends_with(ending);
    });
    for (const fs::path& file : found) {
      // A lone shard would silently be part of a model.
      const bool is_shard =
          ending == ".safetensors" && file.filename().string().find("-of-0") != std::string::npos;
      if ((found.size() == 1 && !is_shard) ||
          lower_case(file.filename()) == str_cat("model", ending))
        return file;
    }
    if (!found.empty())
      fail_invalid("the folder has ", found.size(), " files ending in ", ending,
                   " and no index of them; name one");
  }
  fail_invalid("it is not a regular file, nor a folder with a model's safetensors in it");
}

bool is_hdf5(int fd) {
  // The signature may follow a block of the user's, of 512 bytes or a greater power of two.
  std::array<char, 8> signature{};
  for (std::uint64_t offset = 0;
       read_at(fd, writable_bytes_of(signature), offset) == signature.size();
       offset = std::max<std::uint64_t>(512, 2 * offset)) {
    if (std::string_view(signature.data(), signature.size()) == "\x89HDF\r\n\x1a\n") return true;
  }
  return false;
}

// Nothing for JSON, which can only be an index of shards.
std::optional<Format> format_of(int fd) {
  std::array<char, 16> buffer{};
  const std::string_view start(buffer.data(), read_at(fd, writable_bytes_of(buffer), 0));
  // A small length and then a brace, which none of the signatures below can be.
  if (start.size() > 8 && start.substr(4, 5) == "\0\0\0\0{"sv) return Format::kSafetensors;
  if (start.starts_with(kNpyMagic)) return Format::kNpy;
  if (start.starts_with("PK\3\4") || start.starts_with("PK\5\6"))
    return is_pytorch_archive(fd) ? Format::kPyTorch : Format::kNpz;
  if (start.find("\x8a\x0a\x6c\xfc\x9c") != std::string_view::npos)
    return Format::kPyTorch;  // The magic of its first format.
  if (is_hdf5(fd)) return Format::kHdf5;
  const std::size_t first = start.find_first_not_of(" \t\r\n\xEF\xBB\xBF");
  if (first == std::string_view::npos || start[first] != '{' ||
      start.find('\0') != std::string_view::npos)
    return Format::kSafetensors;
  return std::nullopt;
}

// In the order of their names.
std::vector<Shard> shards_in(int index, const fs::path& folder) {
  const auto size = static_cast<std::uint64_t>(stat_file(index).st_size);
  if (size > kMaxJsonBytes)
    fail_invalid("the index has ", size, " bytes; the limit is ", kMaxJsonBytes);
  std::string text(size, ' ');
  read_at(index, std::as_writable_bytes(std::span(text)), 0);
  std::map<std::string, std::vector<std::string>> keys_by_file;
  for (const auto& [key, file] : parse_shard_index(text)) keys_by_file[file].push_back(key);

  std::vector<Shard> shards;
  for (auto& [file, keys] : keys_by_file) {
    shards.push_back({folder / file, std::move(keys)});
    with_context("shard " + quote(file), [&] { open_regular_file(shards.back().path); });
  }
  return shards;
}

}  // namespace

Located locate(const std::string& path) {
  std::error_code absent;
  const std::string chosen = fs::is_directory(path, absent) ? checkpoint_in(path) : path;
  const Fd file = open_regular_file(chosen);
  if (const std::optional<Format> format = format_of(file.get())) return {*format, {{chosen}}};
  return {lower_case(chosen).ends_with(".bin.index.json") ? Format::kPyTorch : Format::kSafetensors,
          shards_in(file.get(), fs::path(chosen).parent_path())};
}

Format format_to_write(const std::string& path, std::string_view named) {
  if (named == "safetensors") return Format::kSafetensors;
  if (named == "npy") return Format::kNpy;
  if (named == "npz") return Format::kNpz;
  if (named == "hdf5") return Format::kHdf5;
  if (named == "pytorch") return Format::kPyTorch;
  if (!named.empty())
    fail_invalid(quote(named), " is no format; use safetensors, npy, npz, hdf5 or pytorch");
  const std::string extension = lower_case(fs::path(path).extension());
  if (extension == ".npy") return Format::kNpy;
  if (extension == ".npz") return Format::kNpz;
  if (extension == ".h5" || extension == ".hdf5" || extension == ".hdf") return Format::kHdf5;
  return extension == ".pt" || extension == ".pth" || extension == ".bin" ? Format::kPyTorch
                                                                          : Format::kSafetensors;
}

}  // namespace tensord::formats
