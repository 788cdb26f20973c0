#include "formats/locate.h"

#include <algorithm>
#include <filesystem>

#include "core/fail.h"
#include "formats/model_folder.h"
#include "formats/numpy/npy_header.h"
#include "formats/numpy/numpy.h"
#include "formats/tensor_io.h"

namespace tensord::formats {
namespace {

namespace fs = std::filesystem;
using namespace std::string_view_literals;

struct OurFormat {
  Format format;
  std::string_view name;     // As in SaveOptions.
  std::string_view endings;  // Each is followed by a space.
};

constexpr auto kOurFormats = std::to_array<OurFormat>({
    {Format::kSafetensors, "safetensors", ".safetensors "},
    {Format::kNpy, "npy", ".npy "},
    {Format::kNpz, "npz", ".npz "},
    {Format::kHdf5, "hdf5", ".h5 .hdf5 .hdf .he5 "},
    {Format::kPyTorch, "pytorch", ".pt .pth .bin .ckpt .pt.tar .pth.tar "},
    {Format::kArrow, "arrow", ".arrow .feather .ipc "},
    {Format::kParquet, "parquet", ".parquet .pq "},
});

constexpr std::string_view kFormatNames = "safetensors, npy, npz, hdf5, pytorch, arrow or parquet";

// The endings of formats that we do not have. A file so named would be trusted to be one.
constexpr std::string_view kForeignEndings =
    ".gguf .ggml .onnx .ort .pb .tflite .keras .msgpack .mlmodel .engine .pt2 .pte .nemo .dduf "
    ".pdparams .pkl .pickle .joblib .mat .nc .zarr .fits .rds .tfrecord "
    ".json .jsonl .yaml .xml .csv .tsv .txt .png .jpg .jpeg .tif .tiff .wav "
    ".zip .tar .tgz .gz .bz2 .xz .zst .lz4 .7z ";

constexpr std::string_view kUtf16 = "text in UTF-16 (an index must be in UTF-8)";

// How files start that are often taken for weights. They only make a refusal clearer.
constexpr auto kForeignSignatures = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"version https://git-lfs", "a Git LFS pointer (git lfs pull fetches the file itself)"},
    {"GGUF", "GGUF"},
    {"\xFF\xFE", kUtf16},
    {"\xFE\xFF", kUtf16},
    {"{\0\"\0"sv, kUtf16},
    {"{\0\n\0"sv, kUtf16},
    {"{\0\r\0"sv, kUtf16},
    {"<!DOCTYPE html", "a web page"},
    {"<!doctype html", "a web page"},
    {"\x1F\x8B\x08", "compressed with gzip"},
});

// The one of `endings` that the path has, in either case.
std::optional<std::string_view> ending_among(std::string_view endings, const std::string& path) {
  const std::string lower = lower_case(path);
  for (; !endings.empty(); endings.remove_prefix(endings.find(' ') + 1)) {
    const std::string_view ending = endings.substr(0, endings.find(' '));
    if (lower.ends_with(ending)) return ending;
  }
  return std::nullopt;
}

[[noreturn]] void refuse_foreign(std::string_view what) {
  fail_invalid("it is ", what, what.empty() ? "" : ", ",
               "not a safetensors file, nor of another format that tensord reads: "
               ".npy, .npz, HDF5, PyTorch's, Arrow, Parquet, or an index of shards");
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
std::optional<Format> format_of(const std::string& path) {
  std::error_code error;
  if (fs::is_symlink(path, error) && fs::status(path, error).type() == fs::file_type::not_found) {
    fail(ErrorCode::kNotFound, quote(path), " is a link to ",
         quote(fs::read_symlink(path, error).string()), ", which does not exist");
  }
  const Fd file = open_regular_file(path);
  std::array<char, 256> buffer{};
  const std::string_view start(buffer.data(), read_at(file.get(), writable_bytes_of(buffer), 0));

  // safetensors has no signature, but starts with a length of 8 bytes that is far below 2^32.
  const bool has_length =
      start.size() >= 8 && start.find_first_not_of('\0') < 4 && start.substr(4, 4) == "\0\0\0\0"sv;
  if (has_length && start.substr(8).starts_with('{')) return Format::kSafetensors;
  if (start.starts_with(kNpyMagic)) return Format::kNpy;
  if (start.starts_with("PK\3\4") || start.starts_with("PK\5\6"))
    return is_pytorch_archive(file.get()) ? Format::kPyTorch : Format::kNpz;
  if (start.substr(0, 16).find("\x8a\x0a\x6c\xfc\x9c") != std::string_view::npos)
    return Format::kPyTorch;  // The magic of its first format.
  if (start.starts_with("PAR1")) return Format::kParquet;
  // The second is how its streams start.
  if (start.starts_with("ARROW1") || start.starts_with("\xFF\xFF\xFF\xFF")) return Format::kArrow;
  if (is_hdf5(file.get())) return Format::kHdf5;
  for (const auto& [signature, what] : kForeignSignatures) {
    if (start.starts_with(signature)) refuse_foreign(what);
  }
  const std::size_t first = start.find_first_not_of(" \t\r\n\xEF\xBB\xBF");
  if (first < start.size() && start[first] == '{' && start.find('\0') == std::string_view::npos)
    return std::nullopt;

  // It is damaged or foreign. For the first, the likely format's reader gives the cause.
  const std::optional<std::string_view> ending = ending_among(kForeignEndings, path);
  if (ending == ".json") return std::nullopt;
  if (start.size() < 8 || has_length) return Format::kSafetensors;
  refuse_foreign(ending ? str_cat("a ", *ending, " file") : "");
}

Format format_of_shard(const Shard& shard) {
  return with_context("shard " + quote(shard.path), [&] {
    const std::optional<Format> format = format_of(shard.path);
    if (format != Format::kSafetensors && format != Format::kPyTorch)
      fail_invalid("a shard must be safetensors or PyTorch's");
    return format == Format::kPyTorch ? Format::kPyTorch : Format::kSafetensors;
  });
}

Located locate_file(const std::string& path) {
  if (const std::optional<Format> format = format_of(path)) return {*format, {{path}}};
  std::vector<Shard> shards = shards_named_by(path);
  const Format format = format_of_shard(shards[0]);
  for (const Shard& shard : std::span(shards).subspan(1)) {
    if (format_of_shard(shard) != format) {
      fail_invalid("the shards ", quote(shards[0].path), " and ", quote(shard.path),
                   " are of different formats, or one is damaged");
    }
  }
  return {format, std::move(shards)};
}

}  // namespace

Located locate(const std::string& path) {
  std::error_code absent;
  if (!fs::is_directory(path, absent)) return locate_file(path);
  const std::string chosen = checkpoint_in(path);
  return with_context(quote(fs::path(chosen).filename().string()),
                      [&] { return locate_file(chosen); });
}

std::string_view name_of(Format format) {
  return std::ranges::find(kOurFormats, format, &OurFormat::format)->name;
}

Format format_to_write(const std::string& path, std::string_view named) {
  for (const auto& [format, name, endings] : kOurFormats) {
    if (named.empty() ? ending_among(endings, path).has_value() : named == name) return format;
  }
  if (!named.empty()) fail_invalid(quote(named), " is no format; use ", kFormatNames);
  if (const auto ending = ending_among(kForeignEndings, path)) {
    fail_invalid("tensord does not write ", *ending, " files such as ", quote(path),
                 "; change the ending, or choose ", kFormatNames, " with format= (--format)");
  }
  return Format::kSafetensors;
}

}  // namespace tensord::formats
