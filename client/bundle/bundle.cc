#include <tensord/pending_lock.h>

#include <algorithm>

#include "client/bundle/bundle_impl.h"
#include "client/bundle/keys.h"
#include "client/bundle/uncleared.h"

namespace tensord {

using internal::tensors_of;

namespace {

internal::Staging& checked(const std::unique_ptr<internal::Staging>& staging) {
  if (!staging) fail_invalid("the staged bundle was moved from");
  return *staging;
}

const std::vector<Bundle::Item>& items_of(const internal::BundleImpl& impl) {
  return impl.items.get([&] {
    std::vector<Bundle::Item> items;
    items.reserve(impl.contents.size());
    for (std::size_t i = 0; i < impl.contents.size(); ++i)
      items.emplace_back(impl.contents.key(i), impl.tensor_at(i));
    return items;
  });
}

internal::Outline outline_of(std::string_view name, const std::vector<MemberSpec>& members) {
  internal::Outline outline{EntryKind::kBundle};
  for (const MemberSpec& spec : members) {
    with_context([&] { return str_cat("stage ", quote(name), ": member ", quote(spec.key)); },
                 [&] { outline.add(spec.key, spec.shape, spec.dtype); });
  }
  return outline;
}

StagedBundle stage_outline(const Store& store, std::string_view name, internal::Outline outline,
                           const StageOptions& options, internal::Initial initial) {
  return internal::operation("stage", name, [&] {
    const RetentionChange retention = internal::retention_for(options);
    outline.metadata = options.metadata;
    internal::Draft draft(internal::Access::shared_impl(store), name, std::move(outline),
                          internal::place_for(options.device, options), initial);
    const Bundle bundle = draft.bundle();
    return internal::Access::staged(std::make_unique<internal::Staging>(
        internal::Staging{std::move(draft), bundle, options.if_version, retention}));
  });
}

}  // namespace

internal::BundleImpl::BundleImpl(std::shared_ptr<StoreImpl> owner, std::string_view bundle_name,
                                 Attached attached)
    : store(std::move(owner)),
      name(bundle_name),
      version(attached.revision),
      segment(std::move(attached.segment)),
      contents(attached.packed ? PackedContents(std::move(*attached.packed))
                               : PackedContents(attached.contents)) {}

Tensor internal::BundleImpl::tensor_at(std::size_t position) const {
  std::string address = name + ":";
  address += contents.key(position);
  Member member =
      with_context([&] { return quote(address); },
                   [&] {
                     Member decoded = contents.member(position);
                     check_placement(decoded, segment->lock_count(), segment->data().size());
                     return decoded;
                   });
  return make_tensor(store, segment, std::move(address), std::move(member));
}

std::string_view internal::key_at(const Bundle& bundle, std::size_t position) {
  return Access::impl(bundle).contents.key(position);
}

std::vector<std::pair<std::string_view, std::string_view>> internal::metadata_views(
    const Bundle& bundle, std::string_view prefix) {
  auto entries = Access::impl(bundle).contents.metadata_views();
  std::erase_if(entries, [&](const auto& entry) { return !entry.first.starts_with(prefix); });
  std::ranges::sort(entries);
  return entries;
}

std::vector<Tensor> internal::tensors_of(const Bundle& bundle) {
  std::vector<Tensor> tensors;
  tensors.reserve(bundle.size());
  for (const Bundle::Item& item : bundle) tensors.push_back(item.second);
  return tensors;
}

Bundle internal::make_bundle(const std::shared_ptr<StoreImpl>& store, std::string_view name,
                             Attached attached) {
  return Access::bundle(std::make_shared<BundleImpl>(store, name, std::move(attached)));
}

const std::string& Bundle::name() const& noexcept { return impl_->name; }
const Metadata& Bundle::metadata() const& {
  return impl_->metadata.get([this] { return impl_->contents.metadata(); });
}
std::uint64_t Bundle::version() const noexcept { return impl_->version; }
bool Bundle::stale() const noexcept { return !impl_->segment->is_bound_as(impl_->version); }
bool Bundle::atomic() const noexcept { return impl_->segment->is_atomic(); }
std::vector<Bundle::Item>::const_iterator Bundle::begin() const { return items_of(*impl_).begin(); }
std::vector<Bundle::Item>::const_iterator Bundle::end() const { return items_of(*impl_).end(); }
Store Bundle::store() const { return internal::Access::store(impl_->store); }
std::size_t Bundle::size() const noexcept { return impl_->contents.size(); }
bool Bundle::contains(std::string_view key) const { return impl_->contents.find(key).has_value(); }
Guard Bundle::read(Timeout timeout) const { return lock(tensors_of(*this), {}, timeout); }
Guard Bundle::write(Timeout timeout) const { return lock({}, tensors_of(*this), timeout); }

Guard Bundle::read(const ReadOptions& options) const {
  return lock(tensors_of(*this), {}, LockOptions{options.timeout, options.allow_torn});
}

Guard Bundle::write(const WriteOptions& options) const {
  return lock({}, tensors_of(*this), LockOptions{options.timeout, options.repair});
}

bool Bundle::torn() const {
  return std::any_of(begin(), end(), [](const Item& item) { return item.second.torn(); });
}

void Bundle::clear_torn() const {
  for (const Item& item : *this) item.second.clear_torn();
}

const Tensor Bundle::operator[](std::string_view key) const& {
  const std::optional<std::size_t> position = impl_->contents.find(key);
  if (!position)
    fail(ErrorCode::kNotFound, "the bundle ", quote(name()), " has no member ", quote(key));
  return impl_->tensor_at(*position);
}

StagedBundle::StagedBundle(std::unique_ptr<internal::Staging> staging)
    : staging_(std::move(staging)) {}
StagedBundle::StagedBundle(StagedBundle&& other) noexcept = default;
StagedBundle& StagedBundle::operator=(StagedBundle&& other) noexcept = default;
StagedBundle::~StagedBundle() = default;

const Bundle& StagedBundle::members() const { return checked(staging_).members; }

std::uint64_t StagedBundle::commit() {
  internal::Staging& staging = checked(staging_);
  return internal::operation("commit", staging.members.name(), [&] {
    const std::uint64_t version = staging.draft.commit(true, staging.if_version, staging.retention);
    staging.draft.protect_if_sealed();
    return version;
  });
}

StagedBundle Store::stage(std::string_view name, const std::vector<MemberSpec>& members,
                          const StageOptions& options) const {
  return stage_outline(*this, name, outline_of(name, members), options, internal::Initial::kZeros);
}

StagedBundle Store::stage_placed(std::string_view name,
                                 const std::vector<std::uint64_t>& storage_sizes,
                                 const std::vector<PlacedMember>& members,
                                 const StageOptions& options) const {
  return stage_outline(*this, name, {EntryKind::kBundle, storage_sizes, members}, options,
                       internal::Initial::kZeros);
}

StagedBundle internal::stage_uncleared(const Store& store, std::string_view name,
                                       const std::vector<MemberSpec>& members,
                                       const StageOptions& options) {
  return stage_outline(store, name, outline_of(name, members), options, Initial::kAnything);
}

}  // namespace tensord
