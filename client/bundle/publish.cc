// Publishing copies as a bundle, and electing who builds one.
#include <algorithm>
#include <deque>
#include <thread>

#include "client/bundle/bundle_impl.h"
#include "client/bundle/conversion.h"
#include "client/bundle/ties.h"
#include "client/tensor/operands.h"
#include "core/dtypes.h"
#include "core/names.h"
#include "ops/transfer.h"

namespace tensord {
namespace {

using Sources = std::vector<std::pair<std::string, Operand>>;

// The storages of a bundle, and what fills each.
class Plan {
 public:
  // `dtypes` are what the sources are stored as.
  Plan(std::vector<ops::View> sources, std::vector<DType> dtypes)
      : members(sources.size()), sources_(std::move(sources)), dtypes_(std::move(dtypes)) {
    for (const internal::Tie& tie : internal::find_ties(sources_)) {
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

  void fill(const internal::Draft& draft) const {
    ops::CopyBatch batch;
    for (const std::size_t i : compact_) batch.add(draft.member_view(i), sources_[i]);
    for (const Range& range : ranges_) fill(draft, range, batch);
    batch.run();
  }

  std::vector<std::uint64_t> sizes;
  std::vector<PlacedMember> members;

 private:
  // A storage that is `count` elements from `start` on, after `lead` of padding.
  struct Range {
    internal::Tie tie;
    std::byte* start;
    DType unit;
    DType stored_unit;
    std::int64_t lead;
    std::int64_t count;
  };

  // What lies between the sources was not published, and must not be seen. It becomes zeros.
  void fill(const internal::Draft& draft, const Range& range, ops::CopyBatch& batch) const {
    const auto& [tie, start, unit, stored_unit, lead, count] = range;
    const std::size_t storage = members[tie[0]].storage;
    const bool is_whole = internal::leave_no_gaps(sources_, tie);
    if (is_whole) {
      const Layout copied{stored_unit, {count}, {1}, lead};
      batch.add(draft.storage_view(storage, copied),
                {start, unit, copied.shape, copied.strides, sources_[tie[0]].accelerator});
    }
    const Layout zeros{
        DType::kUInt8,
        {(is_whole ? lead : lead + count) * static_cast<std::int64_t>(element_size(stored_unit))},
        {1}};
    if (zeros.shape[0] > 0) ops::fill({draft.storage_view(storage, zeros)}, Scalar(0));
    if (is_whole) return;
    for (const std::size_t i : tie) ops::copy_over_repeats(draft.member_view(i), sources_[i]);
  }

  bool converts(std::size_t i) const { return dtypes_[i] != sources_[i].dtype; }

  bool is_same(std::size_t i, std::size_t first) const {
    return ops::same_elements(sources_[i], sources_[first]) && dtypes_[i] == dtypes_[first];
  }

  // A range is converted as a whole or not at all.
  bool can_place(std::size_t i, std::size_t first) const {
    const ops::View& view = sources_[i];
    const bool are_alike = view.dtype == sources_[first].dtype && dtypes_[i] == dtypes_[first];
    return (are_alike || !(converts(i) || converts(first))) &&
           reinterpret_cast<std::uintptr_t>(view.data) % element_size(view.dtype) == 0 &&
           std::ranges::all_of(view.strides, [](std::int64_t stride) { return stride >= 0; });
  }

  // One view under one key or several: only its elements are copied. If they are dense they keep
  // their strides, as in PyTorch's clone, since a kernel may rely on a layout such as
  // channels_last.
  void add_compact(const std::vector<std::size_t>& indices) {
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
  void add_range(const internal::Tie& tie) {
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

  std::vector<ops::View> sources_;
  std::vector<DType> dtypes_;
  std::vector<std::size_t> compact_;
  std::vector<Range> ranges_;
};

std::vector<DType> stored_dtypes(const Sources& tensors, const std::vector<ops::View>& views,
                                 std::optional<DType> floats) {
  internal::Conversion conversion(floats);
  for (std::size_t i = 0; i < views.size(); ++i)
    conversion.survey(tensors[i].first, views[i].dtype);
  std::vector<DType> dtypes(views.size());
  for (std::size_t i = 0; i < views.size(); ++i)
    dtypes[i] = conversion.of(tensors[i].first, views[i].dtype);
  return dtypes;
}

Device common_device(const std::vector<ops::View>& sources) {
  std::optional<Device> common;
  for (const ops::View& source : sources) {
    if (numel(source.shape) == 0 && source.accelerator == nullptr)
      continue;  // An empty array is nowhere.
    const Device device = internal::device_of(source);
    if (common && *common != device) {
      fail_invalid("the tensors are on ", to_string(*common), " and ", to_string(device),
                   ", but a bundle is on one device; say which");
    }
    common = device;
  }
  return common.value_or(Device());
}

bool is_lost(const Store& store, std::string_view name) {
  const std::vector<Entry> entries = store.list(name);
  return !entries.empty() && entries[0].name == name && entries[0].lost;
}

// Nothing if the name does not appear in time, or its memory has been lost.
std::optional<Bundle> try_bundle(const Store& store, std::string_view name, Timeout timeout) {
  try {
    return store.bundle(name, {.timeout = timeout});
  } catch (const Error& error) {
    if (error.code() == ErrorCode::kUnavailable && is_lost(store, name)) {
      std::this_thread::sleep_for(timeout.duration());
      return std::nullopt;
    }
    if (error.code() != ErrorCode::kNotFound && error.code() != ErrorCode::kTimeout) throw;
    return std::nullopt;
  }
}

}  // namespace

std::uint64_t Store::publish(std::string_view name,
                             const std::vector<std::pair<std::string, Operand>>& tensors,
                             const PublishOptions& options) const {
  return internal::operation("publish", name, [&] {
    const RetentionChange retention = internal::retention_for(options);
    std::deque<internal::Operands> operands(tensors.size());
    std::vector<ops::View> sources;
    std::vector<shm::LockRequest> requests;
    for (std::size_t i = 0; i < tensors.size(); ++i) {
      sources.push_back(
          with_context([&] { return "member " + quote(tensors[i].first); },
                       [&] { return operands[i].add_array(tensors[i].second, "value"); }));
      requests.insert(requests.end(), operands[i].requests().begin(), operands[i].requests().end());
    }
    const Device device = options.device ? *options.device : common_device(sources);
    std::vector<DType> dtypes = stored_dtypes(tensors, sources, options.dtype);
    Plan plan(std::move(sources), std::move(dtypes));
    for (std::size_t i = 0; i < tensors.size(); ++i) plan.members[i].key = tensors[i].first;
    internal::Draft draft(impl_, name,
                          {EntryKind::kBundle, plan.sizes, plan.members, options.metadata},
                          internal::place_for(device, options), internal::Initial::kAnything);
    {
      const shm::LockSet locks = internal::lock_for_op(requests);
      plan.fill(draft);
    }
    return draft.commit(true, options.if_version, retention);
  });
}

Bundle Store::get_or_publish(std::string_view name, const std::function<void()>& publish,
                             Timeout timeout) const {
  // A publication wakes the waiters at once. Only a builder's failure needs them to look again.
  constexpr std::chrono::milliseconds kElectionInterval{50};
  const Deadline deadline(timeout);
  if (auto found = try_bundle(*this, name, kNoWait)) return *found;
  // Any tensor leads to the store's liveness file, where the election is held.
  const std::shared_ptr<shm::Liveness> liveness =
      internal::impl_of(create(kUnnamed, {0})).segment().shared_liveness();
  while (true) {
    if (const auto mandate = liveness->try_claim(stable_hash(name))) {
      if (auto found = try_bundle(*this, name, kNoWait)) return *found;
      publish();
      return bundle(name);
    }
    if (auto found = try_bundle(*this, name, deadline.remaining(kElectionInterval))) return *found;
    if (deadline.should_give_up())
      fail(ErrorCode::kTimeout, "get_or_publish ", quote(name),
           ": another process is still building it");
  }
}

}  // namespace tensord
