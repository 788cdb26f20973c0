// Lending a storage's memory to other libraries, and recognising it when it comes back.
#pragma once

#include <memory>

#include "python/src/bridge.h"

namespace tensord::python {

// One mapping of one storage. Every array and torch tensor over our memory keeps its Export alive,
// and there is one at a time for each mapping. A private mapping is copy-on-write, and is never
// lent a second time. The GIL guards all of this.
class Export {
 public:
  // With `writable`, a read-only tensor in host memory gets a new private mapping. Throws Torn.
  static nb::object of(const Tensor& tensor, bool writable);

  // The writable one of each member. Tied members have the same.
  static nb::list of(const Bundle& bundle);

  // The store's own mapping, even of a torn tensor.
  static nb::object shared(const Tensor& tensor);

  // The one whose memory contains the address, or null.
  static Export* containing(const void* address) noexcept;

  Export(Tensor storage, std::shared_ptr<void> private_mapping);
  Export(const Export&) = delete;
  Export& operator=(const Export&) = delete;
  ~Export();

  const Tensor& storage() const noexcept { return storage_; }
  std::byte* data() const noexcept { return data_; }
  bool is_private() const noexcept { return private_mapping_ != nullptr; }
  bool is_writable() const { return is_private() || !storage_.readonly(); }

  nb::object torch_storage = nb::none();  // A weak reference, for tensord._torch.

 private:
  Tensor storage_;
  std::shared_ptr<void> private_mapping_;
  std::byte* data_;
};

// For the class Tensor: the buffer protocol.
const PyType_Slot* tensor_buffer_slots();

}  // namespace tensord::python
