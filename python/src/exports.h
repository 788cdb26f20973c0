// Lending a storage's memory to other libraries, and recognising it when it comes back.
#pragma once

#include <memory>

#include "python/src/bridge.h"

namespace tensord::python {

// One mapping of one storage. Every array and torch tensor over our memory keeps its Export alive,
// and there is one at a time for each mapping. The GIL guards all of this.
class Export {
 public:
  // With `writable`, a read-only tensor in host memory gets a copy-on-write mapping.
  static nb::object of(const Tensor& tensor, bool writable);

  // The writable one of each member, with one mapping for all that need a new one.
  static nb::list of(const Bundle& bundle);

  // The one whose memory contains the address, or null.
  static Export* containing(const void* address) noexcept;

  Export(Tensor storage, std::shared_ptr<void> private_mapping);
  Export(const Export&) = delete;
  Export& operator=(const Export&) = delete;
  ~Export();

  const Tensor& storage() const noexcept { return storage_; }
  std::byte* data() const noexcept { return data_; }
  bool is_writable() const { return private_mapping_ || !storage_.readonly(); }

  // Where the first element of a view of the storage is in this mapping.
  std::byte* first_element(const Tensor& view) const;

  nb::object torch_storage = nb::none();  // A weak reference, for tensord._torch.

 private:
  static nb::object find(const Tensor& storage, bool is_private);
  static nb::object find_or_make(const Tensor& storage, std::shared_ptr<void> private_mapping);

  Tensor storage_;
  std::shared_ptr<void> private_mapping_;
  std::byte* data_;
};

// For the class Tensor: the buffer protocol.
const PyType_Slot* tensor_buffer_slots();

}  // namespace tensord::python
