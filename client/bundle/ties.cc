#include "client/bundle/ties.h"

#include <algorithm>
#include <numeric>
#include <tuple>

#include "core/dtypes.h"

namespace tensord::internal {
namespace {

constexpr std::size_t kMostRuns = 1 << 20;

// The bytes of a view: a run of them from `low` on, repeated along each axis.
struct Footprint {
  struct Axis {
    std::int64_t stride;  // In bytes.
    std::int64_t size;
    auto operator<=>(const Axis&) const = default;
  };

  explicit Footprint(const ops::View& view) {
    if (numel(view.shape) == 0) return;
    std::tie(low, high) = ops::address_range(view);
    const auto width = static_cast<std::int64_t>(element_size(view.dtype));
    for (std::size_t i = 0; i < view.shape.size(); ++i)
      if (view.shape[i] > 1) axes.push_back({std::abs(view.strides[i]) * width, view.shape[i]});
    std::ranges::sort(axes);
    auto outer = axes.begin();
    for (run = width; outer != axes.end() && outer->stride <= run; ++outer)
      run += (outer->size - 1) * outer->stride;
    axes.erase(axes.begin(), outer);
  }

  std::int64_t low = 0;
  std::int64_t high = 0;
  std::int64_t run = 0;
  std::vector<Axis> axes;  // By rising stride.
};

// Numbers from `low` up to `high` that the view at some place of a group has.
struct Interval {
  std::int64_t low;
  std::int64_t high;
  std::size_t place;
};

using Footprints = std::vector<Footprint>;

// Gives intervals that two views have in common if they have a byte in common. None if it cannot
// tell anything.
using Projection = std::vector<Interval> (*)(const Footprints& footprints, const Tie& group);

std::vector<Interval> spans_of(const Footprints& footprints, const Tie& group) {
  std::vector<Interval> spans;
  spans.reserve(group.size());
  for (std::size_t place = 0; place < group.size(); ++place)
    spans.push_back({footprints[group[place]].low, footprints[group[place]].high, place});
  return spans;
}

// The addresses modulo the length of a row. For a table, those are its columns.
template <bool kOfOutermostAxes>
std::vector<Interval> columns_of(const Footprints& footprints, const Tie& group) {
  std::int64_t row = 0;
  for (const std::size_t i : group) {
    for (const Footprint::Axis& axis : footprints[i].axes)
      if (!kOfOutermostAxes || axis == footprints[i].axes.back()) row = std::gcd(row, axis.stride);
  }
  std::vector<Interval> columns;
  for (std::size_t place = 0; row > 0 && place < group.size(); ++place) {
    const Footprint& footprint = footprints[group[place]];
    const std::int64_t first = footprint.low % row;
    std::int64_t end = first + footprint.run;
    for (const auto& [stride, size] : footprint.axes)
      if (stride % row != 0) end += (size - 1) * stride;
    columns.push_back({first, end, place});
    if (end > row) columns.push_back({0, end - row, place});
  }
  return columns;
}

std::vector<Interval> runs_of(const Footprints& footprints, const Tie& group) {
  std::vector<Interval> runs;
  for (std::size_t place = 0; place < group.size(); ++place) {
    const Footprint& footprint = footprints[group[place]];
    const std::size_t first = runs.size();
    runs.push_back({footprint.low, footprint.low + footprint.run, place});
    for (const auto& [stride, size] : footprint.axes) {
      const std::size_t count = runs.size() - first;
      const auto copies = static_cast<std::size_t>(size - 1);
      if (copies > kMostRuns || runs.size() + copies * count > kMostRuns) return {};
      for (std::size_t i = first; i < first + copies * count; ++i)
        runs.push_back({runs[i].low + stride, runs[i].high + stride, place});
    }
  }
  return runs;
}

// Appends the parts of a group that the intervals connect.
void split(Tie group, std::vector<Interval> intervals, std::vector<Tie>& parts) {
  if (intervals.empty()) return parts.push_back(std::move(group));
  std::vector<std::size_t> parents(group.size());
  std::iota(parents.begin(), parents.end(), 0);
  const auto root_of = [&](std::size_t place) {
    while (parents[place] != place) place = parents[place] = parents[parents[place]];
    return place;
  };
  std::ranges::sort(intervals, {}, &Interval::low);
  Interval furthest = intervals[0];
  for (const Interval& interval : intervals) {
    if (interval.low < furthest.high) parents[root_of(interval.place)] = root_of(furthest.place);
    if (interval.high > furthest.high) furthest = interval;
  }
  std::vector<std::size_t> part_of(group.size(), SIZE_MAX);
  for (std::size_t place = 0; place < group.size(); ++place) {
    std::size_t& part = part_of[root_of(place)];
    if (part == SIZE_MAX) {
      part = parts.size();
      parts.emplace_back();
    }
    parts[part].push_back(group[place]);
  }
}

}  // namespace

std::vector<Tie> find_ties(std::span<const ops::View> views) {
  if (views.empty()) return {};
  const Footprints footprints(views.begin(), views.end());
  std::vector<Tie> ties = {Tie(views.size())};
  std::iota(ties[0].begin(), ties[0].end(), 0);
  // From the cheapest to the exact one, each on what those before it have left together.
  for (const Projection project : {spans_of, columns_of<true>, columns_of<false>, runs_of}) {
    std::vector<Tie> finer;
    for (Tie& group : ties) {
      auto intervals = group.size() > 1 ? project(footprints, group) : std::vector<Interval>();
      split(std::move(group), std::move(intervals), finer);
    }
    ties = std::move(finer);
  }
  std::ranges::sort(ties);
  return ties;
}

bool leave_no_gaps(std::span<const ops::View> views, const Tie& tie) {
  Footprints footprints;
  for (const std::size_t i : tie) footprints.emplace_back(views[i]);
  std::ranges::sort(footprints, {}, &Footprint::low);
  std::int64_t covered = footprints[0].low;
  for (const Footprint& footprint : footprints)
    if (footprint.low <= covered) covered = std::max(covered, footprint.low + footprint.run);
  return covered == std::ranges::max_element(footprints, {}, &Footprint::high)->high;
}

}  // namespace tensord::internal
