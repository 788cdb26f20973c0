#include "client/store/draft.h"

#include "client/bundle/bundle_impl.h"
#include "client/store/pinned_memory.h"
#include "core/names.h"
#include "ops/transfer.h"

namespace tensord::internal {

void Outline::add(std::string key, Shape shape, DType dtype) {
  Layout layout = contiguous_layout(std::move(shape), dtype);
  sizes.push_back(nbytes(layout));
  members.push_back({std::move(key),
                     sizes.size() - 1,
                     {dtype, std::move(layout.shape), std::move(layout.strides)}});
}

Draft::Draft(std::shared_ptr<StoreImpl> store, Name name, Outline outline, const Place& place,
             Initial initial)
    : Draft(std::move(store), name, outline) {
  contents_.metadata = std::move(outline.metadata);
  check_keys(contents_);
  take(store_->allocate(name ? std::optional(kind_) : std::nullopt, outline.sizes, place, initial),
       outline, initial);
}

std::vector<Draft> Draft::many(const std::shared_ptr<StoreImpl>& store,
                               std::span<const Order> orders) {
  std::vector<Draft> drafts;
  drafts.reserve(orders.size());
  for (const Order& order : orders) {
    with_context([&] { return quote(order.name); },
                 [&] { drafts.push_back(Draft(store, order.name, order.outline)); });
  }
  for (std::size_t next = 0; next < orders.size();) {
    const Place& place = orders[next].place;
    std::vector<std::uint64_t> sizes;
    for (std::size_t i = next; i < orders.size() && orders[i].place == place; ++i)
      sizes.push_back(orders[i].outline.sizes.at(0));
    for (Allocated& allocated : store->allocate_tensors(sizes, place)) {
      drafts[next].take(std::move(allocated), orders[next].outline, Initial::kAnything);
      ++next;
    }
  }
  return drafts;
}

Draft::Draft(std::shared_ptr<StoreImpl> store, Name name, const Outline& outline)
    : store_(std::move(store)), name_(name.value_or("")), kind_(outline.kind) {
  if (name) check_name(*name);
  contents_.members.reserve(outline.members.size());
  for (const PlacedMember& member : outline.members) {
    contents_.members.push_back({member.key, {}, layout_of(member.placement)});
    const auto check = [&] {
      if (member.storage >= outline.sizes.size())
        fail_invalid("there is no storage ", member.storage);
      check_layout(contents_.members.back().layout, outline.sizes[member.storage]);
    };
    if (kind_ == EntryKind::kTensor) {
      check();
    } else {
      with_context([&] { return "member " + quote(member.key); }, check);
    }
  }
}

void Draft::take(Allocated allocated, const Outline& outline, Initial initial) {
  allocated_ = std::move(allocated);
  const shm::Segment& segment = *allocated_.segment;
  // A small tensor shares a sparse slab, where a look at the holes would allocate them.
  if (initial == Initial::kAnything && !allocated_.is_reused && segment.external() == nullptr &&
      segment.header().is_sparse == 0)
    ops::prepare_to_fill(segment.data());
  for (std::size_t i = 0; i < outline.members.size(); ++i)
    contents_.members[i].storage = allocated_.storages.at(outline.members[i].storage);
}

ops::View Draft::member_view(std::size_t member) const {
  const Member& chosen = contents_.members.at(member);
  return view_in(*allocated_.segment, chosen.storage, chosen.layout);
}

ops::View Draft::storage_view(std::size_t storage, const Layout& layout) const {
  return view_in(*allocated_.segment, allocated_.storages.at(storage), layout);
}

Tensor Draft::tensor() const {
  return make_tensor(store_, allocated_.segment, name_, contents_.members.at(0));
}

Bundle Draft::bundle() const {
  return make_bundle(store_, name_, {kind_, 0, allocated_.segment, contents_});
}

std::uint64_t Draft::commit(bool overwrite, std::optional<std::uint64_t> if_version,
                            const RetentionChange& retention) {
  if (committed_) fail_invalid("it has been committed already");
  const std::uint64_t version =
      store_->commit(name_, kind_, allocated_, contents_, overwrite, if_version, retention);
  committed_ = true;
  return version;
}

void Draft::protect_if_sealed() const {
  const shm::Segment& segment = *allocated_.segment;
  if (!segment.is_sealed() || segment.external() != nullptr) return;
  client::unpin(segment);
  segment.make_writes_private(store_->open_data(segment, 0, segment.data().size()).get());
}

void Draft::commit_all(std::span<const Draft> drafts, bool overwrite) {
  if (drafts.empty()) return;
  std::vector<NewTensor> tensors;
  tensors.reserve(drafts.size());
  for (const Draft& each : drafts) tensors.push_back({each.name_, each.allocated_, each.contents_});
  drafts[0].store_->commit_many(tensors, overwrite);
}

}  // namespace tensord::internal
