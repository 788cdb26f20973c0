#include <tensord/pending_lock.h>

#include <algorithm>

#include "client/bundle/bundle_impl.h"

namespace tensord {

using internal::tensors_of;

namespace {

internal::Staging& checked(const std::unique_ptr<internal::Staging>& staging) {
  if (!staging) fail_invalid("the staged bundle was moved from");
  return *staging;
}

}  // namespace

std::vector<Tensor> internal::tensors_of(const Bundle& bundle) {
  std::vector<Tensor> tensors;
  tensors.reserve(bundle.size());
  for (const Bundle::Item& item : bundle) tensors.push_back(item.second);
  return tensors;
}

Bundle internal::make_bundle(const std::shared_ptr<StoreImpl>& store, std::string_view name,
                             Attached attached) {
  auto impl = std::make_shared<BundleImpl>(BundleImpl{store,
                                                      std::string(name),
                                                      attached.revision,
                                                      attached.segment,
                                                      std::move(attached.contents.metadata),
                                                      {},
                                                      {}});
  impl->items.reserve(attached.contents.members.size());  // So that the keys stay where they are.
  for (Member& member : attached.contents.members) {
    auto& [key, tensor] = impl->items.emplace_back(std::move(member.key), Tensor());
    tensor = make_tensor(store, attached.segment, str_cat(name, ":", key),
                         {"", member.storage, std::move(member.layout)});
    impl->positions.emplace(key, impl->items.size() - 1);
  }
  return Access::bundle(std::move(impl));
}

const std::string& Bundle::name() const noexcept { return impl_->name; }
const Metadata& Bundle::metadata() const noexcept { return impl_->metadata; }
std::uint64_t Bundle::version() const noexcept { return impl_->version; }
bool Bundle::stale() const noexcept { return impl_->segment->retired(); }
std::vector<Bundle::Item>::const_iterator Bundle::begin() const noexcept {
  return impl_->items.begin();
}
std::vector<Bundle::Item>::const_iterator Bundle::end() const noexcept {
  return impl_->items.end();
}
Store Bundle::store() const { return internal::Access::store(impl_->store); }
std::size_t Bundle::size() const noexcept { return impl_->items.size(); }
bool Bundle::contains(std::string_view key) const { return impl_->positions.contains(key); }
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

Tensor Bundle::operator[](std::string_view key) const {
  const auto found = impl_->positions.find(key);
  if (found == impl_->positions.end())
    fail(ErrorCode::kNotFound, "the bundle ", quote(name()), " has no member ", quote(key));
  return impl_->items[found->second].second;
}

StagedBundle::StagedBundle(std::unique_ptr<internal::Staging> staging)
    : staging_(std::move(staging)) {}
StagedBundle::StagedBundle(StagedBundle&& other) noexcept = default;
StagedBundle& StagedBundle::operator=(StagedBundle&& other) noexcept = default;
StagedBundle::~StagedBundle() = default;

const Bundle& StagedBundle::members() const { return checked(staging_).members; }

std::uint64_t StagedBundle::commit() {
  internal::Staging& staging = checked(staging_);
  return internal::operation("commit", staging.members.name(),
                             [&] { return staging.draft.commit(true, staging.if_version); });
}

StagedBundle Store::stage(std::string_view name, const std::vector<MemberSpec>& members,
                          const StageOptions& options) const {
  internal::Outline outline{EntryKind::kBundle};
  for (const MemberSpec& spec : members) {
    with_context([&] { return str_cat("stage ", quote(name), ": member ", quote(spec.key)); },
                 [&] { outline.add(spec.key, spec.shape, spec.dtype); });
  }
  return stage_placed(name, outline.sizes, outline.members, options);
}

StagedBundle Store::stage_placed(std::string_view name,
                                 const std::vector<std::uint64_t>& storage_sizes,
                                 const std::vector<PlacedMember>& members,
                                 const StageOptions& options) const {
  return internal::operation("stage", name, [&] {
    internal::Draft draft(impl_, name,
                          {EntryKind::kBundle, storage_sizes, members, options.metadata},
                          {options.device, options.cuda_sharing}, internal::Initial::kZeros);
    const Bundle bundle = draft.bundle();
    return internal::Access::staged(std::make_unique<internal::Staging>(
        internal::Staging{std::move(draft), bundle, options.if_version}));
  });
}

}  // namespace tensord
