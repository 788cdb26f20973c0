// Publishing copies as a bundle, and electing who builds one.
#include <algorithm>
#include <thread>

#include "client/bundle/bundle_impl.h"
#include "client/bundle/conversion.h"
#include "client/bundle/plan.h"
#include "core/dtypes.h"
#include "core/names.h"

namespace tensord {
namespace {

std::vector<DType> stored_dtypes(const std::vector<std::pair<std::string, Operand>>& tensors,
                                 const std::vector<ops::View>& views, std::optional<DType> floats) {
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
    internal::Sources sources(tensors);
    const Device device = options.device ? *options.device : common_device(sources.views);
    std::vector<DType> dtypes = stored_dtypes(tensors, sources.views, options.dtype);
    internal::Plan plan(sources.views, std::move(dtypes));
    for (std::size_t i = 0; i < tensors.size(); ++i) plan.members[i].key = tensors[i].first;
    internal::Draft draft(impl_, name,
                          {EntryKind::kBundle, plan.sizes, plan.members, options.metadata},
                          internal::place_for(device, options), internal::Initial::kAnything);
    {
      const shm::LockSet locks = internal::lock_for_op(sources.requests);
      plan.fill([&](std::size_t storage, const Layout& layout) {
        return draft.storage_view(storage, layout);
      });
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
