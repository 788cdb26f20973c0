#include "formats/files.h"

#include <unordered_map>

#include "core/fail.h"
#include "core/names.h"
#include "formats/arrays.h"
#include "formats/hdf5/hdf5.h"
#include "formats/numpy/numpy.h"
#include "formats/safetensors.h"
#include "formats/safetensors_header.h"

namespace tensord::formats {
namespace {

// The note from which Python's state() builds its tree, and the one that has it give NumPy arrays.
constexpr const char* kStateKey = "tensord.state";
constexpr const char* kStateOfArrays = R"({"rest":"array"})";
// The keys of this one are what state() leaves out of that tree.
constexpr const char* kSkippedKey = "tensord.skipped";

bool holds_arrays(Format format) { return format == Format::kNpz || format == Format::kHdf5; }

[[noreturn]] void fail_needs_python(Format format) {
  if (holds_a_table(format)) {
    fail(ErrorCode::kUnsupported,
         "Arrow and Parquet files need pyarrow, so only tensorctl and the Python package handle "
         "them");
  }
  fail(ErrorCode::kUnsupported,
       "PyTorch's checkpoints are pickles, which only tensorctl and the Python package handle");
}

// The formats that take `skip` need not look at what it covers, but may still offer some of it.
std::unique_ptr<Source> open_format(const Located& located, const Skip& skip) {
  switch (located.format) {
    case Format::kSafetensors: return open_safetensors(located.files);
    case Format::kNpy: return open_npy(located.files.at(0).path);
    case Format::kNpz: return open_npz(located.files.at(0).path, skip);
    case Format::kHdf5: return open_hdf5(located.files.at(0).path, skip);
    default: fail_needs_python(located.format);
  }
}

// A source without what is skipped.
class Selection final : public Source {
 public:
  Selection(std::unique_ptr<Source> whole, const Skip& skip) : whole_(std::move(whole)) {
    std::unordered_map<std::size_t, std::size_t> first_kept;  // By the tensor that it is.
    for (std::size_t i = 0; i < whole_->tensors.size(); ++i) {
      const StoredTensor& tensor = whole_->tensors[i];
      if (skip.covers(tensor.key)) continue;
      const auto [first, is_new] = first_kept.emplace(tensor.tied_to.value_or(i), tensors.size());
      tensors.push_back(
          {tensor.key, tensor.layout, is_new ? std::nullopt : std::optional(first->second)});
      indices_.push_back(i);
    }
    metadata = std::move(whole_->metadata);
    std::erase_if(metadata, [&](const auto& entry) { return skip.covers_metadata(entry.first); });
    forget_skipped_arrays(metadata, skip);
    if (metadata.contains(kStateKey)) {
      Metadata skipped = noted_map(metadata, kSkippedKey);
      for (const std::string& key : skip.keys()) skipped[key];
      metadata[kSkippedKey] = format_string_map(skipped);
    }
    refused = std::move(whole_->refused);
    std::erase_if(refused, [&](const Refusal& refusal) { return skip.covers(refusal.key); });
    warnings = std::move(whole_->warnings);
  }

  void read(std::size_t index, const ops::View& into, const Progress& progress) override {
    whole_->read(indices_[index], into, progress);
  }

 private:
  std::unique_ptr<Source> whole_;
  std::vector<std::size_t> indices_;  // In whole_.
};

// safetensors is left out since its keys are those of models, where a bad one is damage.
void refuse_bad_keys(Source& source) {
  for (const StoredTensor& tensor : source.tensors) {
    try {
      check_key(tensor.key);
    } catch (const Error& error) {
      source.refused.push_back({tensor.key, error.what()});
    }
  }
}

// Names several, so that one more try is usually enough.
[[noreturn]] void fail_refused(std::span<const Refusal> refused) {
  constexpr std::size_t kMostNamed = 8;
  std::string causes;
  std::string keys;
  for (const auto& [key, cause] : refused.first(std::min(refused.size(), kMostNamed))) {
    causes += str_cat("cannot keep ", quote(key), ": ", cause, "; ");
    keys += str_cat(keys.empty() ? "" : ", ", quote(key));
  }
  if (refused.size() > kMostNamed)
    causes += str_cat("nor ", refused.size() - kMostNamed, " more; ");
  fail(ErrorCode::kUnsupported, causes, "load the rest with skip=[", keys,
       refused.size() > kMostNamed ? ", ...]" : "]");
}

}  // namespace

std::unique_ptr<Source> open_source(const Located& located, const Skip& skip) {
  std::unique_ptr<Source> source = open_format(located, skip);
  // A .npy file has no keys.
  if (!skip.empty() && located.format != Format::kNpy)
    source = std::make_unique<Selection>(std::move(source), skip);
  if (holds_arrays(located.format)) {
    refuse_bad_keys(*source);
    source->metadata.try_emplace(kStateKey, kStateOfArrays);
  }
  if (!source->refused.empty()) fail_refused(source->refused);
  return source;
}

std::unique_ptr<AtomicFile> write_file(const std::string& path, Format format,
                                       std::span<const SavedMember> members, Metadata metadata) {
  const auto state = metadata.find(kStateKey);
  if (holds_arrays(format) && state != metadata.end() && state->second == kStateOfArrays)
    metadata.erase(state);
  const auto [tensors, has_partial_ties] = note_ties(members, metadata);
  auto file = std::make_unique<AtomicFile>(path);
  switch (format) {
    case Format::kSafetensors: write_safetensors(file->fd(), tensors, metadata); break;
    case Format::kNpy: write_npy(file->fd(), tensors.front().view); break;
    case Format::kNpz: write_npz(file->fd(), tensors, std::move(metadata)); break;
    case Format::kHdf5: write_hdf5(*file, tensors, std::move(metadata), has_partial_ties); break;
    default: fail_needs_python(format);
  }
  return file;
}

}  // namespace tensord::formats
