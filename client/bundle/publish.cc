// Publishing copies as a bundle, and electing who builds one.
#include <algorithm>
#include <deque>
#include <thread>

#include "client/bundle/bundle_impl.h"
#include "client/tensor/operands.h"
#include "core/dtypes.h"
#include "core/names.h"
#include "ops/transfer.h"

namespace tensord {
namespace {

// Sources that become one storage.
struct Group {
  std::vector<std::size_t> members;
  std::intptr_t low;
  std::intptr_t high;
};

// Sources whose address ranges overlap are tied.
std::vector<Group> group_by_address(const std::vector<ops::View>& sources) {
  std::vector<Group> ranges;
  for (std::size_t i = 0; i < sources.size(); ++i) {
    const auto [low, high] = numel(sources[i].shape) > 0
                                 ? ops::address_range(sources[i])
                                 : std::pair<std::intptr_t, std::intptr_t>();
    ranges.push_back({{i}, low, high});
  }
  std::stable_sort(ranges.begin(), ranges.end(),
                   [](const Group& a, const Group& b) { return a.low < b.low; });
  std::vector<Group> groups;
  for (Group& range : ranges) {
    if (groups.empty() || range.low >= groups.back().high) {
      groups.push_back(std::move(range));
    } else {
      groups.back().members.push_back(range.members[0]);
      groups.back().high = std::max(groups.back().high, range.high);
    }
  }
  for (Group& group : groups) std::sort(group.members.begin(), group.members.end());
  std::sort(groups.begin(), groups.end(),
            [](const Group& a, const Group& b) { return a.members < b.members; });
  return groups;
}

// The storages of a bundle, and what fills each.
class Plan {
 public:
  Plan(std::vector<ops::View> sources, std::optional<DType> floats)
      : members(sources.size()), sources_(std::move(sources)), floats_(floats) {
    for (const Group& group : group_by_address(sources_)) {
      const ops::View& first = sources_[group.members[0]];
      const auto all = [&](const auto& test) {
        return std::all_of(group.members.begin(), group.members.end(), test);
      };
      if (all([&](std::size_t i) { return ops::same_elements(first, sources_[i]); })) {
        add_compact(group.members);
      } else if (all([&](std::size_t i) { return can_place(sources_[i], first); })) {
        add_range(group);
      } else {
        for (const std::size_t i : group.members) add_compact({i});
      }
    }
  }

  void fill(const internal::Draft& draft) const {
    for (const Copy& copy : copies_) {
      const ops::View& source = sources_[copy.member];
      if (!copy.range) {
        ops::start_copy(draft.member_view(copy.member), source);
        continue;
      }
      const auto& [start, unit, lead, count] = *copy.range;
      const std::size_t storage = members[copy.member].storage;
      const Layout copied{stored_dtype(unit), {count}, {1}, lead};
      const Layout padding{copied.dtype, {lead}, {1}, 0};
      ops::start_copy(draft.storage_view(storage, copied),
                      {start, unit, copied.shape, copied.strides, source.accelerator});
      if (lead > 0) ops::fill({draft.storage_view(storage, padding)}, Scalar(0));
    }
  }

  std::vector<std::uint64_t> sizes;
  std::vector<PlacedMember> members;

 private:
  // A storage that is `count` elements from `start` on, after `lead` of padding.
  struct Range {
    std::byte* start;
    DType unit;
    std::int64_t lead;
    std::int64_t count;
  };

  struct Copy {
    std::size_t member;
    std::optional<Range> range{};  // Without one, the storage is that member.
  };

  DType stored_dtype(DType dtype) const { return internal::converted_dtype(dtype, floats_); }
  bool converts(const ops::View& view) const { return stored_dtype(view.dtype) != view.dtype; }

  // A range is converted as a whole or not at all.
  bool can_place(const ops::View& view, const ops::View& first) const {
    return (view.dtype == first.dtype || !(converts(view) || converts(first))) &&
           reinterpret_cast<std::uintptr_t>(view.data) % element_size(view.dtype) == 0 &&
           std::all_of(view.strides.begin(), view.strides.end(),
                       [](std::int64_t stride) { return stride >= 0; });
  }

  // One view under one key or several: only its elements are copied. If they are dense they keep
  // their strides, as in PyTorch's clone, since a kernel may rely on a layout such as
  // channels_last.
  void add_compact(const std::vector<std::size_t>& indices) {
    const ops::View& view = sources_[indices[0]];
    Layout layout =
        contiguous_layout({view.shape.begin(), view.shape.end()}, stored_dtype(view.dtype));
    if (numel(view.shape) > 1 && is_dense(view.shape, view.strides) &&
        std::ranges::all_of(view.strides, [](std::int64_t stride) { return stride > 0; }))
      layout.strides.assign(view.strides.begin(), view.strides.end());
    for (const std::size_t i : indices)
      members[i] = {"", sizes.size(), {layout.dtype, layout.shape, layout.strides}};
    sizes.push_back(nbytes(layout));
    copies_.push_back({indices[0]});
  }

  // Different views of one range: all of it is copied, and each keeps its strides and alignment.
  void add_range(const Group& group) {
    const ops::View& first = sources_[group.members[0]];
    const auto width = [](DType dtype) { return static_cast<std::intptr_t>(element_size(dtype)); };
    const std::intptr_t origin =
        group.low - group.low % static_cast<std::intptr_t>(kLargestElement);
    for (const std::size_t i : group.members) {
      const ops::View& view = sources_[i];
      members[i] = {"",
                    sizes.size(),
                    {stored_dtype(view.dtype),
                     {view.shape.begin(), view.shape.end()},
                     {view.strides.begin(), view.strides.end()},
                     (reinterpret_cast<std::intptr_t>(view.data) - origin) / width(view.dtype)}};
    }
    const DType unit = converts(first) ? first.dtype : DType::kUInt8;
    std::byte* const start = first.data - (reinterpret_cast<std::intptr_t>(first.data) - group.low);
    const Range range{start, unit, (group.low - origin) / width(unit),
                      (group.high - group.low) / width(unit)};
    copies_.push_back({group.members[0], range});
    sizes.push_back(
        static_cast<std::uint64_t>((range.lead + range.count) * width(stored_dtype(unit))));
  }

  std::vector<ops::View> sources_;
  std::optional<DType> floats_;
  std::vector<Copy> copies_;
};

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
    Plan plan(std::move(sources), options.dtype);
    for (std::size_t i = 0; i < tensors.size(); ++i) plan.members[i].key = tensors[i].first;
    internal::Draft draft(impl_, name,
                          {EntryKind::kBundle, plan.sizes, plan.members, options.metadata},
                          {device, options.cuda_sharing}, internal::Initial::kAnything);
    {
      const shm::LockSet locks(requests, kForever);
      plan.fill(draft);
    }
    return draft.commit(true, options.if_version);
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
