// What is behind a Bundle and a StagedBundle.
#pragma once

#include <unordered_map>

#include "client/store/draft.h"
#include "client/tensor/tensor_impl.h"

namespace tensord::internal {

// Immutable.
struct BundleImpl {
  std::shared_ptr<StoreImpl> store;
  std::string name;
  std::uint64_t version = 0;
  std::shared_ptr<const shm::Segment> segment;
  Metadata metadata;
  std::vector<Bundle::Item> items;
  std::unordered_map<std::string_view, std::size_t> positions;  // The keys are those of `items`.
};

struct Staging {
  Draft draft;
  Bundle members;
  std::optional<std::uint64_t> if_version;
};

inline StagedBundle Access::staged(std::unique_ptr<Staging> staging) {
  return StagedBundle(std::move(staging));
}

Bundle make_bundle(const std::shared_ptr<StoreImpl>& store, std::string_view name,
                   Attached attached);

std::vector<Tensor> tensors_of(const Bundle& bundle);

// What a bundle's member becomes when the caller asks for floats of some dtype.
inline DType converted_dtype(DType dtype, std::optional<DType> floats) {
  return kind_of(dtype) == Kind::kReal ? floats.value_or(dtype) : dtype;
}

}  // namespace tensord::internal
