// Making a tensor or a bundle: allocate its storages, fill them, and commit them under a name.
#pragma once

#include "client/store/store_impl.h"
#include "ops/view.h"

namespace tensord::internal {

// What is to be made: the sizes of its storages in bytes, and its members in them. A tensor is one
// member with an empty key.
struct Outline {
  // Appends a member, with a storage of its own that is just large enough for contiguous elements.
  void add(std::string key, Shape shape, DType dtype);

  EntryKind kind;
  std::vector<std::uint64_t> sizes{};
  std::vector<PlacedMember> members{};
  Metadata metadata{};
};

// An outline's memory, which nobody else can see yet, so it is filled without locks. The daemon
// keeps no record of it: without commit(), it goes with its last mapping.
class Draft {
 public:
  // Checks the name and the outline, then allocates. Only a tensor can do without a name.
  Draft(std::shared_ptr<StoreImpl> store, Name name, Outline outline, const Place& place,
        Initial initial);

  // For several named tensors, in fewer calls.
  struct Order {
    std::string_view name;
    Outline outline;
    Place place;
  };
  static std::vector<Draft> many(const std::shared_ptr<StoreImpl>& store,
                                 std::span<const Order> orders);

  // What to fill: a member, or any layout in a storage. The indices are the outline's.
  ops::View member_view(std::size_t member) const;
  ops::View storage_view(std::size_t storage, const Layout& layout) const;

  // Handles, which stay valid after commit().
  Tensor tensor() const;
  Bundle bundle() const;

  // Binds the name atomically, and returns the version. Can succeed only once.
  std::uint64_t commit(bool overwrite = true, std::optional<std::uint64_t> if_version = {},
                       const RetentionChange& retention = {});

  // For whoever may have kept views of a bundle that commit() has sealed, and could write to them.
  void protect_if_sealed() const;

  // Binds the names of what many() has made: all of them, or none.
  static void commit_all(std::span<const Draft> drafts, bool overwrite);

 private:
  // Only checks. Then it takes its memory.
  Draft(std::shared_ptr<StoreImpl> store, Name name, const Outline& outline);
  void take(Allocated allocated, const Outline& outline, Initial initial);

  std::shared_ptr<StoreImpl> store_;
  std::string name_;
  EntryKind kind_;
  Contents contents_;
  Allocated allocated_;
  bool committed_ = false;
};

}  // namespace tensord::internal
