// Exchanging tensors with any library that speaks DLPack, without a copy. The structures are those
// of your own <dlpack/dlpack.h>, which this header does not need.
#pragma once

#include <tensord/bundle.h>

#include <functional>

struct DLManagedTensor;
struct DLManagedTensorVersioned;

namespace tensord {

// A view that keeps the memory until its deleter is called, on any thread. Like data(), it takes no
// lock, and throws Torn. Since consumers write to what they are given, a read-only tensor on the
// host is lent by map_copy_on_write(). The second also flags it as read-only.
[[nodiscard]] TENSORD_API DLManagedTensor* to_dlpack(const Tensor& tensor);
[[nodiscard]] TENSORD_API DLManagedTensorVersioned* to_dlpack_versioned(const Tensor& tensor);

// The same for each member in turn, with at most one call to the daemon. `take` owns what it gets.
TENSORD_API void to_dlpack(
    const Bundle& bundle,
    const std::function<void(const std::string& key, DLManagedTensor* member)>& take);

// Another library's tensor, for any op, put() or publish() to read in place. The last copy of the
// result calls the deleter. So does a refusal, such as Unsupported for a dtype or a device.
TENSORD_API ArrayView from_dlpack(DLManagedTensor* tensor);
TENSORD_API ArrayView from_dlpack(DLManagedTensorVersioned* tensor);

}  // namespace tensord
