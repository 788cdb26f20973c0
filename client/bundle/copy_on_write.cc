// Private mappings of a tensor or a bundle, for code that may write to what is read-only.
#include <algorithm>
#include <map>

#include "client/bundle/bundle_impl.h"
#include "client/channel/loan.h"
#include "client/tensor/torn.h"

namespace tensord {
namespace {

using internal::impl_of;
using internal::TensorImpl;

// Whole pages of a segment's data area, in bytes.
struct Pages {
  std::uint64_t begin;
  std::uint64_t end;
};

Pages pages_of(const Storage& storage) {
  return {storage.byte_offset - storage.byte_offset % page_bytes(),
          round_up(storage.byte_offset + storage.byte_size, page_bytes())};
}

// The start of each tensor's storage. They are all in one segment.
//
// A write makes its whole page private, so two storages on one page need separate mappings. But a
// mapping for each storage would be slow, and the kernel allows only some 65,000. So a storage
// joins the first mapping that ends before its pages, and most models need two or three.
std::vector<std::shared_ptr<void>> map_private(const std::vector<Tensor>& tensors) {
  if (tensors.empty()) return {};
  const TensorImpl& first = impl_of(tensors[0]);
  const shm::Segment& segment = first.segment();
  if (segment.external() != nullptr)
    fail(ErrorCode::kUnsupported, "a GPU has no copy-on-write mappings");

  struct Place {
    Pages pages;
    std::size_t mapping = 0;
  };
  std::map<std::uint64_t, Place> places;  // By the storage's offset.
  for (const Tensor& tensor : tensors) {
    internal::check_whole(tensor);
    const Storage& storage = impl_of(tensor).storage;
    if (storage.byte_size > 0) places.emplace(storage.byte_offset, Place{pages_of(storage)});
  }
  std::vector<Pages> ranges;
  for (auto& [offset, place] : places) {
    while (place.mapping < ranges.size() && ranges[place.mapping].end > place.pages.begin)
      ++place.mapping;
    if (place.mapping == ranges.size()) ranges.push_back(place.pages);
    ranges[place.mapping].end = place.pages.end;
  }
  if (ranges.empty()) ranges.push_back({0, page_bytes()});  // An empty storage has an address too.

  const std::uint64_t start = ranges[0].begin;
  const std::uint64_t stop = std::ranges::max(ranges, {}, &Pages::end).end;
  client::DroppedStorages::never_reuse(first.lock->segment);
  const Fd file = first.store->open_data(segment, start, stop - start);
  std::vector<std::shared_ptr<Mapping>> mappings;
  mappings.reserve(ranges.size());
  for (const auto& [begin, end] : ranges) {
    mappings.push_back(std::make_shared<Mapping>(file.get(), segment.data_offset() + begin,
                                                 end - begin, MapMode::kCopyOnWrite));
  }
  std::vector<std::shared_ptr<void>> starts;
  starts.reserve(tensors.size());
  for (const Tensor& tensor : tensors) {
    const Storage& storage = impl_of(tensor).storage;
    const bool is_empty = storage.byte_size == 0;
    const std::size_t i = is_empty ? 0 : places.at(storage.byte_offset).mapping;
    const std::uint64_t offset = is_empty ? 0 : storage.byte_offset - ranges[i].begin;
    starts.emplace_back(mappings[i], mappings[i]->data() + offset);
  }
  return starts;
}

}  // namespace

std::shared_ptr<void> Tensor::map_copy_on_write() const {
  if (const shm::Segment& segment = impl_of(*this).segment(); segment.home() != shm::Home::kStore)
    return internal::private_view_of_message(segment.data());
  return with_context("map_copy_on_write", [&] { return map_private({*this})[0]; });
}

std::vector<std::shared_ptr<void>> Bundle::map_copy_on_write() const {
  return with_context("map_copy_on_write",
                      [&] { return map_private(internal::tensors_of(*this)); });
}

}  // namespace tensord
