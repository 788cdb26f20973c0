#include "client/bundle/plan.h"

#include <algorithm>

#include "core/dtypes.h"

namespace tensord::internal {

Sources::Sources(const std::vector<std::pair<std::string, Operand>>& tensors)
    : operands_(tensors.size()) {
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    views.push_back(
        with_context([&] { return "member " + quote(tensors[i].first); },
                     [&] { return operands_[i].add_array(tensors[i].second, "value"); }));
    requests.insert(requests.end(), operands_[i].requests().begin(), operands_[i].requests().end());
  }
}

Plan::Plan(std::vector<ops::View> sources, std::vector<DType> dtypes)
    : members(sources.size()), sources_(std::move(sources)), dtypes_(std::move(dtypes)) {
  for (const Tie& tie : find_ties(sources_)) {
    const auto all = [&](bool (Plan::*test)(std::size_t, std::size_t) const) {
      return std::ranges::all_of(tie, [&](std::size_t i) { return (this->*test)(i, tie[0]); });
    };
    if (all(&Plan::is_same)) {
      add_compact(tie);
    } else if (all(&Plan::can_place)) {
      add_range(tie);
    } else {
      for (const std::size_t i : tie) add_compact({i});
    }
  }
}

void Plan::fill(const ViewIn& view_in) const {
  ops::CopyBatch batch;
  for (const std::size_t i : compact_)
    batch.add(view_in(members[i].storage, layout_of(members[i].placement)), sources_[i]);
  for (const Range& range : ranges_) fill(view_in, range, batch);
  batch.run();
}

// What lies between the sources was not published, and must not be seen. It becomes zeros.
void Plan::fill(const ViewIn& view_in, const Range& range, ops::CopyBatch& batch) const {
  const auto& [tie, start, unit, stored_unit, lead, count] = range;
  const std::size_t storage = members[tie[0]].storage;
  const bool is_whole = leave_no_gaps(sources_, tie);
  if (is_whole) {
    const Layout copied{stored_unit, {count}, {1}, lead};
    batch.add(view_in(storage, copied),
              {start, unit, copied.shape, copied.strides, sources_[tie[0]].accelerator});
  }
  const Layout zeros{
      DType::kUInt8,
      {(is_whole ? lead : lead + count) * static_cast<std::int64_t>(element_size(stored_unit))},
      {1}};
  if (zeros.shape[0] > 0) ops::fill({view_in(storage, zeros)}, Scalar(0));
  if (is_whole) return;
  for (const std::size_t i : tie)
    ops::copy_over_repeats(view_in(storage, layout_of(members[i].placement)), sources_[i]);
}

bool Plan::converts(std::size_t i) const { return dtypes_[i] != sources_[i].dtype; }

bool Plan::is_same(std::size_t i, std::size_t first) const {
  return ops::same_elements(sources_[i], sources_[first]) && dtypes_[i] == dtypes_[first];
}

// A range is converted as a whole or not at all.
bool Plan::can_place(std::size_t i, std::size_t first) const {
  const ops::View& view = sources_[i];
  const bool are_alike = view.dtype == sources_[first].dtype && dtypes_[i] == dtypes_[first];
  return (are_alike || !(converts(i) || converts(first))) &&
         reinterpret_cast<std::uintptr_t>(view.data) % element_size(view.dtype) == 0 &&
         std::ranges::all_of(view.strides, [](std::int64_t stride) { return stride >= 0; });
}

// One view under one key or several: only its elements are copied. If they are dense they keep
// their strides, as in PyTorch's clone, since a kernel may rely on a layout such as
// channels_last.
void Plan::add_compact(const std::vector<std::size_t>& indices) {
  const ops::View& view = sources_[indices[0]];
  Layout layout = contiguous_layout({view.shape.begin(), view.shape.end()}, dtypes_[indices[0]]);
  if (numel(view.shape) > 1 && is_dense(view.shape, view.strides) &&
      std::ranges::all_of(view.strides, [](std::int64_t stride) { return stride > 0; }))
    layout.strides.assign(view.strides.begin(), view.strides.end());
  for (const std::size_t i : indices)
    members[i] = {"", sizes.size(), {layout.dtype, layout.shape, layout.strides}};
  sizes.push_back(nbytes(layout));
  compact_.push_back(indices[0]);
}

// Different views of one range, of which each keeps its strides and alignment.
void Plan::add_range(const Tie& tie) {
  const ops::View& first = sources_[tie[0]];
  auto [low, high] = ops::address_range(first);
  for (const std::size_t i : tie) {
    low = std::min(low, ops::address_range(sources_[i]).first);
    high = std::max(high, ops::address_range(sources_[i]).second);
  }
  const auto width = [](DType dtype) { return static_cast<std::intptr_t>(element_size(dtype)); };
  const std::intptr_t origin = low - low % static_cast<std::intptr_t>(kLargestElement);
  for (const std::size_t i : tie) {
    const ops::View& view = sources_[i];
    members[i] = {"",
                  sizes.size(),
                  {dtypes_[i],
                   {view.shape.begin(), view.shape.end()},
                   {view.strides.begin(), view.strides.end()},
                   (reinterpret_cast<std::intptr_t>(view.data) - origin) / width(view.dtype)}};
  }
  const DType unit = converts(tie[0]) ? first.dtype : DType::kUInt8;
  const DType stored_unit = converts(tie[0]) ? dtypes_[tie[0]] : DType::kUInt8;
  std::byte* const start = first.data - (reinterpret_cast<std::intptr_t>(first.data) - low);
  ranges_.push_back(
      {tie, start, unit, stored_unit, (low - origin) / width(unit), (high - low) / width(unit)});
  sizes.push_back(static_cast<std::uint64_t>((high - origin) / width(unit) * width(stored_unit)));
}

}  // namespace tensord::internal
