// What is behind a Bundle and a StagedBundle.
#pragma once

#include <atomic>

#include "client/bundle/packed_contents.h"
#include "client/store/draft.h"
#include "client/tensor/tensor_impl.h"

namespace tensord::internal {

// A value that is made on first use. Threads that race each make one, and all but one is dropped,
// since a lock could be left held by a fork.
template <typename T>
class Lazy {
 public:
  Lazy() = default;
  Lazy(const Lazy&) = delete;
  Lazy& operator=(const Lazy&) = delete;
  ~Lazy() { delete value_.load(); }

  template <typename Make>
  const T& get(const Make& make) const {
    const T* present = value_.load();
    if (present != nullptr) return *present;
    auto made = std::make_unique<const T>(make());
    return value_.compare_exchange_strong(present, made.get()) ? *made.release() : *present;
  }

 private:
  mutable std::atomic<const T*> value_{nullptr};
};

// Immutable. Only what is asked for is decoded, since there may be millions of members.
struct BundleImpl {
  BundleImpl(std::shared_ptr<StoreImpl> owner, std::string_view bundle_name, Attached attached);

  Tensor tensor_at(std::size_t position) const;

  std::shared_ptr<StoreImpl> store;
  std::string name;
  std::uint64_t version = 0;
  std::shared_ptr<const shm::Segment> segment;
  PackedContents contents;
  Lazy<Metadata> metadata;
  Lazy<std::vector<Bundle::Item>> items;
};

struct Staging {
  Draft draft;
  Bundle members;
  std::optional<std::uint64_t> if_version;
  RetentionChange retention;
};

inline StagedBundle Access::staged(std::unique_ptr<Staging> staging) {
  return StagedBundle(std::move(staging));
}

Bundle make_bundle(const std::shared_ptr<StoreImpl>& store, std::string_view name,
                   Attached attached);

std::vector<Tensor> tensors_of(const Bundle& bundle);

}  // namespace tensord::internal
