#include "client/bundle/bundle_impl.h"
#include "core/names.h"

namespace tensord {

namespace {

std::vector<Tensor> tensors_of(const Bundle& bundle) {
  std::vector<Tensor> tensors;
  tensors.reserve(bundle.size());
  for (const Bundle::Item& item : bundle) tensors.push_back(item.second);
  return tensors;
}

internal::Staging& checked(const std::unique_ptr<internal::Staging>& staging) {
  if (!staging) fail_invalid("the staged bundle was moved from");
  return *staging;
}

}  // namespace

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

StagedBundle internal::make_staged(const std::shared_ptr<StoreImpl>& store, std::string_view name,
                                   std::span<const std::uint64_t> sizes,
                                   const std::vector<PlacedMember>& members,
                                   const StageOptions& options, Initial initial) {
  check_name(name);
  Contents contents{{}, options.metadata};
  for (const PlacedMember& member : members) {
    contents.members.push_back({member.key, {}, layout_of(member.placement)});
    with_context([&] { return "member " + quote(member.key); },
                 [&] {
                   if (member.storage >= sizes.size())
                     fail_invalid("there is no storage ", member.storage);
                   check_layout(contents.members.back().layout, sizes[member.storage]);
                 });
  }
  check_keys(contents);
  Allocated allocated =
      store->allocate(EntryKind::kBundle, sizes, {options.device, options.cuda_sharing}, initial);
  for (std::size_t i = 0; i < members.size(); ++i)
    contents.members[i].storage = allocated.storages.at(members[i].storage);
  const Bundle bundle =
      make_bundle(store, name, {EntryKind::kBundle, 0, allocated.segment, contents});
  return Access::staged(std::make_unique<Staging>(
      Staging{store, std::move(allocated), std::move(contents), options.if_version, bundle}));
}

StagedBundle internal::make_staged(const std::shared_ptr<StoreImpl>& store, std::string_view name,
                                   const std::vector<MemberSpec>& members,
                                   const StageOptions& options, Initial initial) {
  std::vector<std::uint64_t> sizes;
  std::vector<PlacedMember> placed;
  for (const MemberSpec& spec : members) {
    const Layout layout = with_context([&] { return "member " + quote(spec.key); },
                                       [&] { return contiguous_layout(spec.shape, spec.dtype); });
    placed.push_back({spec.key, sizes.size(), {layout.dtype, layout.shape, layout.strides}});
    sizes.push_back(nbytes(layout));
  }
  return make_staged(store, name, sizes, placed, options, initial);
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
  const std::string& name = staging.members.name();
  return internal::operation("commit", name, [&] {
    if (staging.committed) fail_invalid("it has been committed already");
    const std::uint64_t version = staging.store->commit(name, EntryKind::kBundle, staging.allocated,
                                                        staging.contents, true, staging.if_version);
    staging.committed = true;
    return version;
  });
}

}  // namespace tensord
