#include "formats/model_folder.h"

#include <algorithm>
#include <filesystem>
#include <set>

#include "core/fail.h"
#include "formats/safetensors_header.h"
#include "formats/tensor_io.h"

namespace tensord::formats {
namespace {

namespace fs = std::filesystem;
using Names = std::set<std::string>;
using Words = std::initializer_list<std::string_view>;

constexpr std::string_view kIndexEnding = ".index.json";

bool has_part(std::string_view name, std::string_view part) {
  return name.find(part) != std::string_view::npos;
}

// With a variant, it is such as "model.safetensors.index.fp16.json".
bool is_index(const std::string& name) {
  const std::string lower = lower_case(name);
  return lower.ends_with(".json") &&
         (has_part(lower, ".safetensors.index.") || has_part(lower, ".bin.index."));
}

bool is_safetensors(const std::string& name) {
  const std::string lower = lower_case(name);
  return lower.ends_with(".safetensors") || (is_index(name) && has_part(lower, ".safetensors."));
}

// Whether the name is that of weights or their index, and not of what a trainer saves beside them.
bool may_be_weights(const std::string& name) {
  if (is_safetensors(name) || is_index(name)) return true;
  const std::string lower = lower_case(name);
  return std::ranges::any_of(Words{".bin", ".pt", ".pth", ".ckpt"},
                             [&](std::string_view ending) { return lower.ends_with(ending); }) &&
         std::ranges::none_of(
             Words{"optimizer", "scheduler", "scaler", "rng_state", "training_args", "tokenizer"},
             [&](std::string_view start) { return lower.starts_with(start); });
}

// What one model's names in either format have in common: "model.fp16" for
// "pytorch_model.fp16.bin".
std::string model_name(const std::string& file) {
  std::string name = lower_case(fs::path(file).stem());
  for (const std::string_view part : {"pytorch_", ".safetensors.index", ".bin.index"}) {
    if (const std::size_t at = name.find(part); at != std::string::npos)
      name.erase(at, part.size());
  }
  return name;
}

std::string listed(const Names& names) {
  constexpr std::size_t kMost = 8;
  std::string text;
  for (std::size_t i = 0; const std::string& name : names) {
    if (i == kMost) return str_cat(text, " and ", names.size() - kMost, " more");
    text += str_cat(i == 0 ? "" : i + 1 == names.size() ? " and " : ", ", quote(name));
    ++i;
  }
  return text;
}

// A folder's entries, but for hidden ones. A broken link is a file, so that its error is seen.
struct Listing {
  explicit Listing(fs::path folder) : path(std::move(folder)) {
    for (fs::directory_iterator next(path, error); !error && next != fs::directory_iterator();
         next.increment(error)) {
      const std::string name = next->path().filename();
      std::error_code broken;
      if (!name.starts_with('.')) (next->is_directory(broken) ? folders : files).insert(name);
    }
  }

  // The file of that name, or else those that differ from it only in case.
  Names find(const std::string& lower) const {
    if (files.contains(lower)) return {lower};
    Names found;
    for (const std::string& file : files) {
      if (lower_case(file) == lower) found.insert(file);
    }
    return found;
  }

  fs::path path;
  std::error_code error;
  Names files;
  Names folders;
};

// The file that a configuration tells transformers to load instead of the usual ones.
std::optional<std::string> configured_weights(const Listing& folder) {
  constexpr std::string_view kKey = "transformers_weights";
  if (!folder.files.contains("config.json")) return std::nullopt;
  std::string text;
  try {
    const Fd file = open_regular_file(folder.path / "config.json");
    text.resize(std::min<std::size_t>(stat_file(file.get()).st_size, kMaxHeaderBytes));
    read_at(file.get(), std::as_writable_bytes(std::span(text)), 0);
  } catch (const Error&) {  // Weights can be loaded without it.
    return std::nullopt;
  }
  std::optional<std::string> name;
  if (!has_part(text, kKey)) return name;  // Most are not parsed, since Python writes NaN in some.
  with_context("config.json", [&] {
    read_json(reader_of_text(text), [&](const JsonEvent& event) {
      if (event.depth == 1 && event.key == kKey && !event.text.empty()) name = event.text;
    });
    if (name) check_stays_in_folder(*name);
  });
  return name;
}

// The first of these files that is there, whole or as an index, or as both.
Names first_present(const Listing& folder, Words files) {
  for (const std::string_view file : files) {
    Names found = folder.find(std::string(file));
    found.merge(folder.find(str_cat(file, kIndexEnding)));
    if (!found.empty()) return found;
  }
  return {};
}

// What the libraries look for, each with safetensors before pickles.
Names standard_weights(const Listing& folder) {
  Names found = first_present(folder, {"model.safetensors", "pytorch_model.bin"});
  found.merge(first_present(
      folder, {"diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.bin"}));
  // transformers would apply the adapter, so the base alone is not this folder's model.
  if (!found.empty() && folder.files.contains("adapter_config.json"))
    found.merge(first_present(folder, {"adapter_model.safetensors", "adapter_model.bin"}));
  return found;
}

// Without the pickles that are there as safetensors too.
Names any_weights(const Listing& folder) {
  Names in_safetensors;
  for (const std::string& file : folder.files) {
    if (is_safetensors(file)) in_safetensors.insert(model_name(file));
  }
  Names found;
  for (const std::string& file : folder.files) {
    if (is_safetensors(file) ||
        (may_be_weights(file) && !in_safetensors.contains(model_name(file))))
      found.insert(file);
  }
  return found;
}

// Leaves one name for each checkpoint: an index stands for its shards, unless the file that it is
// named after replaces it. Saving a model whole leaves its old index, without the shards. But
// saving it in shards leaves the old whole file, so where both can be loaded, either may be the
// stale one.
void merge_indexes(const Listing& folder, Names& found) {
  if (found.size() == 1) return;
  for (const std::string& index : Names(found)) {
    if (!is_index(index)) continue;
    Names shards;
    bool is_complete = false;
    try {
      for (const Shard& shard : shards_named_by(folder.path / index))
        shards.insert(fs::path(shard.path).lexically_relative(folder.path).lexically_normal());
      std::error_code absent;
      is_complete = std::ranges::all_of(shards, [&](const std::string& shard) {
        return fs::exists(folder.path / shard, absent);
      });
    } catch (const Error&) {  // Its cause is given if it is chosen after all.
    }
    const std::string whole = index.substr(0, index.size() - kIndexEnding.size());
    if (found.contains(whole) && (!is_complete || shards == Names{whole})) {
      found.erase(index);
    } else {
      for (const std::string& shard : shards) {
        if (shard != whole && !is_index(shard)) found.erase(shard);
      }
    }
  }
}

// Only to be named in a refusal. Hugging Face's cache has its models one level further down.
Names folders_with_weights(const Listing& folder) {
  Names found;
  for (const std::string& name : folder.folders) {
    const Listing inner(folder.path / name);
    if (std::ranges::any_of(inner.files, may_be_weights)) found.insert(name + "/");
    if (name != "snapshots") continue;
    for (const std::string& snapshot : inner.folders)
      found.insert(str_cat(name, "/", snapshot, "/"));
  }
  return found;
}

}  // namespace

std::string checkpoint_in(const std::string& folder) {
  const Listing listing(folder);
  if (listing.error) throw os_error(listing.error.value(), "cannot list the folder");
  if (const auto configured = configured_weights(listing)) return listing.path / *configured;

  Names found = standard_weights(listing);
  if (found.empty()) found = any_weights(listing);
  merge_indexes(listing, found);
  // A diffusers pipeline is its subfolders, whatever lies beside them.
  if (found.empty() || listing.files.contains("model_index.json")) {
    if (Names parts = folders_with_weights(listing); !parts.empty()) {
      parts.merge(found);
      fail_invalid("the folder is not one model: it has weights in ", listed(parts), "; name one");
    }
  }
  if (found.empty())
    fail_invalid(
        "it is not a regular file, nor a folder with safetensors or PyTorch weights in it");
  if (has_part(*found.begin(), "-of-0") && std::ranges::none_of(found, is_index))
    fail_invalid("the folder has ", listed(found), " but no index of its shards; name one");
  if (found.size() > 1)
    fail_invalid("the folder has ", listed(found), ", and any may be the model; name one");
  return listing.path / *found.begin();
}

std::vector<Shard> shards_named_by(const std::string& index) {
  const Fd file = open_regular_file(index);
  std::uint64_t offset = 0;
  std::vector<Shard> shards = parse_shard_index([&](std::span<std::byte> into) {
    const std::size_t size = read_at(file.get(), into, offset);
    offset += size;
    return size;
  });
  for (Shard& shard : shards) shard.path = fs::path(index).parent_path() / shard.path;
  return shards;
}

std::string lower_case(std::string name) {
  for (char& c : name) c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  return name;
}

}  // namespace tensord::formats
