#include "formats/ties.h"

#include <xxhash.h>

#include <algorithm>
#include <numeric>

#include "core/contents.h"
#include "core/fail.h"
#include "core/parse_number.h"
#include "formats/safetensors_header.h"
#include "formats/tensor_io.h"
#include "os/random.h"

namespace tensord::formats {
namespace {

// All that tells one view of a storage from another.
std::vector<std::int64_t> numbers_of(const SavedMember& member, std::int64_t storage) {
  std::vector<std::int64_t> numbers = {storage, member.offset};
  numbers.insert(numbers.end(), member.view.shape.begin(), member.view.shape.end());
  numbers.insert(numbers.end(), member.view.strides.begin(), member.view.strides.end());
  return numbers;
}

struct NotedView {
  std::int64_t storage;
  Layout layout;
};

// Nothing if the text is malformed, or about a tensor of another shape.
std::optional<NotedView> parse_view(std::string_view text, const Shape& shape, DType dtype) {
  std::vector<std::int64_t> numbers(2 + 2 * shape.size());
  for (std::int64_t& number : numbers) {
    const std::size_t end = text.find(' ');
    const auto parsed = parse_number<std::int64_t>(text.substr(0, end));
    if (!parsed || end == std::string_view::npos) return std::nullopt;
    number = *parsed;
    text.remove_prefix(end + 1);
  }
  const auto strides = numbers.end() - std::ssize(shape);
  Layout layout{dtype, {numbers.begin() + 2, strides}, {strides, numbers.end()}, numbers[1]};
  if (!text.empty() || layout.shape != shape) return std::nullopt;
  try {
    check_layout(layout, kMaxBytes);
  } catch (const Error&) {
    return std::nullopt;
  }
  return NotedView{numbers[0], std::move(layout)};
}

// Moves the layouts down over what none of them reaches, such as the room of a skipped member.
// Returns the size of the storage that they then need.
std::uint64_t close_gaps(std::map<std::size_t, Layout>& layouts) {
  std::multimap<std::uint64_t, Layout*> by_start;
  for (auto& [index, layout] : layouts) {
    if (numel(layout.shape) == 0) layout.offset = 0;
    by_start.emplace(layout.offset * element_size(layout.dtype), &layout);
  }
  std::uint64_t shift = 0;
  std::uint64_t end = 0;
  for (const auto& [start, layout] : by_start) {
    if (numel(layout->shape) == 0) continue;
    if (start - shift > end) shift += (start - shift - end) / kStorageAlignment * kStorageAlignment;
    layout->offset -= static_cast<std::int64_t>(shift / element_size(layout->dtype));
    std::int64_t last = layout->offset;
    for (std::size_t d = 0; d < layout->shape.size(); ++d)
      last += (layout->shape[d] - 1) * layout->strides[d];
    end = std::max<std::uint64_t>(end, (last + 1) * element_size(layout->dtype));
  }
  return end;
}

// The seed is random, so that no file can be made to collide.
std::uint64_t hash_of(const ops::View& view, std::uint64_t seed) {
  pass_row_major(view, [&](std::span<const std::byte> bytes) {
    seed = XXH3_64bits_withSeed(bytes.data(), bytes.size(), seed);
  });
  return seed;
}

}  // namespace

NotedTies note_ties(std::span<const SavedMember> members, Metadata& metadata) {
  NotedTies noted;
  noted.tensors.reserve(members.size());
  for (const SavedMember& member : members)
    noted.tensors.push_back({std::string(member.key), member.view});

  std::vector<std::size_t> order(members.size());
  std::iota(order.begin(), order.end(), 0);
  const auto storage_of = [&](std::size_t i) { return members[i].storage; };
  std::ranges::sort(order, {}, [&](std::size_t i) { return std::pair(storage_of(i), i); });
  Metadata note;
  std::int64_t storage = 0;
  for (auto first = order.begin(), last = first; first != order.end(); first = last) {
    while (last != order.end() && storage_of(*last) == storage_of(*first)) ++last;
    if (last - first == 1) continue;
    std::map<std::pair<DType, std::string_view>, std::size_t> distinct;
    for (const std::size_t i : std::span(first, last)) {
      std::string& text = note[noted.tensors[i].key];
      for (const std::int64_t number : numbers_of(members[i], storage))
        text += str_cat(number, " ");
      const auto [same, is_new] = distinct.try_emplace({members[i].view.dtype, text}, i);
      if (!is_new) noted.tensors[i].tied_to = same->second;
    }
    noted.has_partial_ties |= distinct.size() > 1;
    ++storage;
  }
  metadata.erase(kViewsKey);
  if (!note.empty()) metadata[kViewsKey] = format_string_map(note);
  return noted;
}

Loader::Loader(Source& source, std::vector<DType> dtypes)
    : source_(source), dtypes_(std::move(dtypes)) {
  if (const auto note = source.metadata.extract(kViewsKey)) read_note(note.mapped());
}

bool Loader::is_alias(std::size_t index) const {
  const std::optional<std::size_t> earlier = source_.tensors[index].tied_to;
  return earlier && dtypes_[*earlier] == dtypes_[index];
}

void Loader::read_note(std::string_view note) {
  const Metadata views = parse_string_map(note).value_or(Metadata());
  using Conversion = std::optional<std::pair<DType, DType>>;
  std::map<std::pair<std::int64_t, Conversion>, Group> groups;
  for (std::size_t i = 0; i < source_.tensors.size(); ++i) {
    const Layout& stored = source_.tensors[i].layout;
    const auto text = views.find(source_.tensors[i].key);
    if (text == views.end() || is_alias(i)) continue;
    std::optional<NotedView> view = parse_view(text->second, stored.shape, dtypes_[i]);
    if (!view) continue;
    const auto conversion =
        stored.dtype == dtypes_[i] ? Conversion() : Conversion({stored.dtype, dtypes_[i]});
    groups[{view->storage, conversion}].layouts.emplace(i, std::move(view->layout));
  }
  for (auto& [storage, group] : groups) {
    if (group.layouts.size() == 1) continue;
    // One view under several keys becomes row-major, as one under a single key does.
    const Layout first = group.layouts.begin()->second;
    if (std::ranges::all_of(group.layouts, [&](const auto& one) { return one.second == first; })) {
      for (auto& [index, layout] : group.layouts)
        layout = contiguous_layout(first.shape, first.dtype);
    }
    group.bytes = close_gaps(group.layouts);
    groups_.push_back(std::move(group));
  }
}

Loader::Arrangement Loader::arrange() const {
  Arrangement result{.sizes = {}, .members = {}, .has_gaps = !groups_.empty()};
  std::vector<const Group*> group_of(source_.tensors.size());
  for (const Group& group : groups_) {
    for (const auto& [index, layout] : group.layouts) group_of[index] = &group;
  }
  result.members.reserve(source_.tensors.size());
  for (std::size_t i = 0; i < source_.tensors.size(); ++i) {
    const auto& [key, stored, tied_to] = source_.tensors[i];
    if (tied_to && is_alias(i)) {
      result.members.push_back(result.members[*tied_to]);
      result.members.back().key = key;
      continue;
    }
    const Group* const group = group_of[i];
    Layout layout =
        group != nullptr ? group->layouts.at(i) : contiguous_layout(stored.shape, dtypes_[i]);
    const std::size_t first = group != nullptr ? group->layouts.begin()->first : i;
    if (first == i) result.sizes.push_back(group != nullptr ? group->bytes : nbytes(layout));
    result.members.push_back(
        {key,
         first == i ? result.sizes.size() - 1 : result.members[first].storage,
         {layout.dtype, std::move(layout.shape), std::move(layout.strides), layout.offset}});
  }
  return result;
}

bool Loader::fill(const std::function<ops::View(std::size_t)>& member_view,
                  const std::function<void(std::uint64_t, std::uint64_t)>& on_progress) {
  std::uint64_t done = 0;
  std::uint64_t total = 0;
  std::vector<bool> is_unread(source_.tensors.size());
  for (std::size_t i = 0; i < is_unread.size(); ++i) {
    is_unread[i] = !is_alias(i);
    if (is_unread[i]) total += nbytes(source_.tensors[i].layout);
  }
  std::size_t width = 0;
  const Progress progress = [&](std::int64_t elements) {
    on_progress(done += static_cast<std::uint64_t>(elements) * width, total);
  };
  const auto read = [&](std::size_t index, const ops::View& into) {
    width = element_size(source_.tensors[index].layout.dtype);
    source_.read(index, into, progress);
    is_unread[index] = false;
  };

  // Each member is read over those before it. They agree if each is then still as it was read.
  const std::uint64_t seed = groups_.empty() ? 0 : random_u64();
  const auto disagrees = [&](const Group& group) {
    std::vector<std::pair<ops::View, std::uint64_t>> hashes;
    for (const auto& [index, layout] : group.layouts) {
      const ops::View view = member_view(index);
      if (ops::repeats_elements(view)) {
        const ops::Scratch whole(view.shape, view.dtype, nullptr);
        read(index, whole.view());
        ops::copy_over_repeats(view, whole.view());
        hashes.emplace_back(view, hash_of(whole.view(), seed));
      } else {
        read(index, view);
        if (index != group.layouts.rbegin()->first) hashes.emplace_back(view, hash_of(view, seed));
      }
    }
    return std::ranges::any_of(
        hashes, [&](const auto& hash) { return hash_of(hash.first, seed) != hash.second; });
  };
  if (std::erase_if(groups_, disagrees) > 0) return false;

  for (std::size_t i = 0; i < is_unread.size(); ++i) {
    if (is_unread[i]) read(i, member_view(i));
  }
  return true;
}

}  // namespace tensord::formats
