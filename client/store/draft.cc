#include "client/store/draft.h"

#include "client/bundle/bundle_impl.h"
#include "core/names.h"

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
    : store_(std::move(store)),
      name_(name.value_or("")),
      kind_(outline.kind),
      contents_{{}, std::move(outline.metadata)} {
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
  check_keys(contents_);
  allocated_ =
      store_->allocate(name ? std::optional(kind_) : std::nullopt, outline.sizes, place, initial);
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

std::uint64_t Draft::commit(bool overwrite, std::optional<std::uint64_t> if_version) {
  if (committed_) fail_invalid("it has been committed already");
  const std::uint64_t version =
      store_->commit(name_, kind_, allocated_, contents_, overwrite, if_version);
  committed_ = true;
  return version;
}

}  // namespace tensord::internal
