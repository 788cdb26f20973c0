// Lending and borrowing by DLPack.
#include <tensord/dlpack.h>

#include <algorithm>

#include "client/tensor/tensor_impl.h"
#include "client/tensor/torn.h"

namespace tensord {
namespace {

// DLPack's layouts, which tests/interop/torch_test.cc holds to libtorch's.

enum DeviceType : std::int32_t { kDlCpu = 1, kDlCuda = 2, kDlPinned = 3 };

struct DlTensor {
  void* data;
  std::int32_t device_type;
  std::int32_t device_index;
  std::int32_t rank;
  std::uint8_t code;
  std::uint8_t bits;
  std::uint16_t lanes;  // The values in one element, as PyTorch has it.
  const std::int64_t* shape;
  const std::int64_t* strides;  // Null stands for row-major.
  std::uint64_t byte_offset;
};

struct DlManaged {
  DlTensor tensor{};
  void* context = nullptr;
  void (*deleter)(DlManaged*) = nullptr;
};

struct DlVersioned {
  static constexpr std::uint64_t kReadOnly = 1;

  std::uint32_t major = 1;
  std::uint32_t minor = 1;  // The first with the dtypes of 8 bits and fewer.
  void* context = nullptr;
  void (*deleter)(DlVersioned*) = nullptr;
  std::uint64_t flags = 0;
  DlTensor tensor{};
};

// Zero if the values do not fill whole elements.
std::uint16_t lanes_of(const DTypeInfo& info) {
  return 8 * info.size % info.bits == 0 ? static_cast<std::uint16_t>(8 * info.size / info.bits) : 0;
}

bool is_lent_privately(const Tensor& tensor) {
  return tensor.readonly() && !tensor.device().is_cuda();
}

// `mapping` is the start of a private mapping of the storage, or null.
template <typename Managed>
Managed* lend_as(const Tensor& tensor, std::shared_ptr<void> mapping) {
  const DTypeInfo& info = info_of(tensor.dtype());
  if (lanes_of(info) == 0)
    fail(ErrorCode::kUnsupported, "DLPack has no ", info.name, "; view it as uint8 for its bytes");
  internal::check_whole(tensor);
  // The offset is folded into the address, because consumers ignore byte_offset.
  void* const data = mapping ? static_cast<std::byte*>(mapping.get()) +
                                   static_cast<std::size_t>(tensor.storage_offset()) * info.size
                             : tensor.data_ptr();
  struct Loan {
    Tensor tensor;
    std::shared_ptr<void> mapping;
    Managed managed{};
  };
  auto loan = std::make_unique<Loan>(Loan{tensor.under({}), std::move(mapping)});
  const Device device = tensor.device();
  Managed& managed = loan->managed;
  managed.tensor = {data,
                    device.is_cuda() ? kDlCuda : kDlCpu,
                    device.index(),
                    static_cast<std::int32_t>(tensor.dim()),
                    info.dlpack,
                    info.bits,
                    lanes_of(info),
                    loan->tensor.shape().data(),
                    loan->tensor.stride().data(),
                    0};
  managed.deleter = [](Managed* self) { delete static_cast<Loan*>(self->context); };
  managed.context = loan.release();
  return &managed;
}

template <typename Managed>
Managed* lend_as(const Tensor& tensor) {
  return with_context("to_dlpack", [&] {
    return lend_as<Managed>(tensor,
                            is_lent_privately(tensor) ? tensor.map_copy_on_write() : nullptr);
  });
}

template <typename Managed>
std::shared_ptr<Managed> take_over(Managed* managed) {
  if (managed == nullptr) fail_invalid("from_dlpack: the pointer is null");
  return {managed, [](Managed* self) {
            if (self->deleter != nullptr) self->deleter(self);
          }};
}

ArrayView borrow(const DlTensor& tensor, std::shared_ptr<const void> owner) {
  if (tensor.device_type != kDlCpu && tensor.device_type != kDlCuda &&
      tensor.device_type != kDlPinned) {
    fail(ErrorCode::kUnsupported, "from_dlpack: the tensor is on a device of type ",
         tensor.device_type, "; move it to the CPU or to a CUDA GPU");
  }
  const auto* const info = std::ranges::find_if(kDTypes, [&](const DTypeInfo& each) {
    return each.dlpack == tensor.code && each.bits == tensor.bits && tensor.lanes != 0 &&
           lanes_of(each) == tensor.lanes;
  });
  if (info == kDTypes.end()) {
    fail(ErrorCode::kUnsupported, "from_dlpack: no dtype has the code ", tensor.code, " with ",
         tensor.bits, " bits and ", tensor.lanes, " lanes; convert the tensor first");
  }
  if (tensor.rank < 0 || std::cmp_greater(tensor.rank, kMaxRank))
    fail_invalid("from_dlpack: there are ", tensor.rank, " dimensions; the limit is ", kMaxRank);
  ArrayView view(static_cast<const std::byte*>(tensor.data) + tensor.byte_offset, info->dtype,
                 Shape(tensor.shape, tensor.shape + tensor.rank),
                 tensor.strides != nullptr ? Strides(tensor.strides, tensor.strides + tensor.rank)
                                           : Strides());
  view.is_cuda = tensor.device_type == kDlCuda;
  view.owner = std::move(owner);
  return view;
}

}  // namespace

DLManagedTensor* to_dlpack(const Tensor& tensor) {
  return reinterpret_cast<DLManagedTensor*>(lend_as<DlManaged>(tensor));
}

DLManagedTensorVersioned* to_dlpack_versioned(const Tensor& tensor) {
  auto* const managed = lend_as<DlVersioned>(tensor);
  if (tensor.readonly()) managed->flags = DlVersioned::kReadOnly;
  return reinterpret_cast<DLManagedTensorVersioned*>(managed);
}

void to_dlpack(const Bundle& bundle,
               const std::function<void(const std::string&, DLManagedTensor*)>& take) {
  const auto mappings = bundle.size() > 0 && is_lent_privately(bundle.begin()->second)
                            ? bundle.map_copy_on_write()
                            : std::vector<std::shared_ptr<void>>(bundle.size());
  for (auto mapping = mappings.begin(); const Bundle::Item& item : bundle) {
    auto* const managed = with_context([&] { return "to_dlpack " + quote(item.second.name()); },
                                       [&] { return lend_as<DlManaged>(item.second, *mapping++); });
    take(item.first, reinterpret_cast<DLManagedTensor*>(managed));
  }
}

ArrayView from_dlpack(DLManagedTensor* tensor) {
  const auto managed = take_over(reinterpret_cast<DlManaged*>(tensor));
  return borrow(managed->tensor, managed);
}

ArrayView from_dlpack(DLManagedTensorVersioned* tensor) {
  const auto managed = take_over(reinterpret_cast<DlVersioned*>(tensor));
  if (managed->major != DlVersioned().major) {
    fail(ErrorCode::kUnsupported, "from_dlpack: the tensor is of DLPack ", managed->major,
         ", but only 1 is known; ask its library for that");
  }
  return borrow(managed->tensor, managed);
}

}  // namespace tensord
