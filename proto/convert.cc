#include "proto/convert.h"

#include <cstring>
#include <utility>

#include "core/dtypes.h"
#include "core/fail.h"
#include "core/views.h"
#include "rich_status.pb.h"

namespace tensord::proto {
namespace {

static_assert(v1::DType_MAX == kDTypeCount, "a dtype has one number, here and in the protocol");

constexpr std::string_view kDetailType = "type.googleapis.com/tensord.v1.ErrorDetail";

[[noreturn]] void fail_unknown(std::string_view what, int number) {
  fail(ErrorCode::kUnsupported, "its ", what, " has the number ", number,
       ", which this release of tensord does not know; upgrade it");
}

}  // namespace

void encode(const Scalar& scalar, v1::Scalar& out) {
  std::visit(
      [&out]<typename T>(T value) {
        if constexpr (std::is_same_v<T, bool>) {
          out.set_bool_value(value);
        } else if constexpr (std::is_same_v<T, std::int64_t>) {
          out.set_int_value(value);
        } else if constexpr (std::is_same_v<T, std::uint64_t>) {
          out.set_uint_value(value);
        } else if constexpr (std::is_same_v<T, double>) {
          out.set_double_value(value);
        } else {
          out.mutable_complex_value()->set_real(value.real());
          out.mutable_complex_value()->set_imag(value.imag());
        }
      },
      scalar.value());
}

Scalar decode(const v1::Scalar& scalar) {
  switch (scalar.value_case()) {
    case v1::Scalar::kBoolValue: return scalar.bool_value();
    case v1::Scalar::kUintValue: return scalar.uint_value();
    case v1::Scalar::kDoubleValue: return scalar.double_value();
    case v1::Scalar::kComplexValue:
      return std::complex(scalar.complex_value().real(), scalar.complex_value().imag());
    default: return scalar.int_value();
  }
}

void encode(const Storage& storage, v1::Storage& out) {
  out.set_lock_slot(storage.lock_index);
  out.set_byte_offset(storage.byte_offset);
  out.set_byte_size(storage.byte_size);
}

Storage decode(const v1::Storage& storage) {
  return {storage.lock_slot(), storage.byte_offset(), storage.byte_size()};
}

CudaSharing decode(v1::CudaSharing sharing) {
  if (!v1::CudaSharing_IsValid(sharing))
    fail_invalid("no way of sharing has the number ", static_cast<int>(sharing));
  return static_cast<CudaSharing>(sharing);
}

void encode(const GpuBuffer& buffer, v1::GpuBuffer& out) {
  out.set_device_uuid(buffer.uuid);
  out.set_byte_size(buffer.bytes);
  out.set_sharing(static_cast<v1::CudaSharing>(buffer.sharing));
  out.set_ipc_handle(buffer.ipc_handle);
  out.set_grace_micros(static_cast<std::uint64_t>(buffer.grace.count()));
}

GpuBuffer decode(const v1::GpuBuffer& buffer) {
  return {buffer.device_uuid(), buffer.byte_size(), decode(buffer.sharing()), buffer.ipc_handle(),
          std::chrono::microseconds(buffer.grace_micros())};
}

void encode(const Member& member, v1::Member& out) {
  const Layout& layout = member.layout;
  out.set_key(member.key);
  encode(member.storage, *out.mutable_storage());
  out.set_dtype(static_cast<v1::DType>(layout.dtype));
  out.mutable_shape()->Add(layout.shape.begin(), layout.shape.end());
  out.mutable_strides()->Add(layout.strides.begin(), layout.strides.end());
  out.set_byte_offset(static_cast<std::uint64_t>(layout.offset) * element_size(layout.dtype));
}

void encode(const TableSpec& spec, v1::Table& out) {
  for (const Field& field : spec.fields) {
    v1::TableField& each = *out.add_fields();
    each.set_key(field.key);
    each.set_kind(static_cast<v1::FieldKind>(field.kind));
    each.set_dtype(static_cast<v1::DType>(field.dtype));
    each.mutable_shape()->Add(field.shape.begin(), field.shape.end());
  }
  out.set_capacity(spec.capacity);
  out.set_room_bytes(spec.room_bytes);
}

TableSpec decode(const v1::Table& table) {
  TableSpec spec{{}, table.capacity(), table.room_bytes()};
  for (const v1::TableField& field : table.fields()) {
    if (!v1::FieldKind_IsValid(field.kind())) fail_unknown("kind of field", field.kind());
    if (field.dtype() > v1::DType_MAX) fail_unknown("dtype", field.dtype());
    spec.fields.push_back({field.key(),
                           static_cast<FieldKind>(field.kind()),
                           dtype_from_number(field.dtype()),
                           {field.shape().begin(), field.shape().end()}});
  }
  return spec;
}

void encode(const Contents& contents, v1::Contents& out) {
  for (const Member& member : contents.members) encode(member, *out.add_members());
  for (const auto& [key, value] : contents.metadata) (*out.mutable_metadata())[key] = value;
  if (contents.table) encode(*contents.table, *out.mutable_table());
  if (!contents.queue) return;
  out.mutable_queue()->set_slots(contents.queue->slots);
  out.mutable_queue()->set_overflow(contents.queue->drops_oldest ? v1::OVERFLOW_DROP_OLDEST
                                                                 : v1::OVERFLOW_BLOCK);
  if (contents.queue->is_broadcast) out.mutable_queue()->set_broadcast(true);
}

Member decode(const v1::Member& member) {
  if (member.dtype() > v1::DType_MAX) fail_unknown("dtype", member.dtype());
  const DType dtype = dtype_from_number(member.dtype());
  if (member.byte_offset() % element_size(dtype) != 0) {
    fail_invalid("the offset of ", member.byte_offset(), " bytes is misaligned for ", dtype);
  }
  return {member.key(),
          decode(member.storage()),
          {dtype,
           {member.shape().begin(), member.shape().end()},
           {member.strides().begin(), member.strides().end()},
           static_cast<std::int64_t>(member.byte_offset() / element_size(dtype))}};
}

Contents decode(const v1::Contents& contents) {
  Contents out;
  out.members.reserve(static_cast<std::size_t>(contents.members_size()));
  for (const v1::Member& member : contents.members()) out.members.push_back(decode(member));
  for (const auto& item : contents.metadata()) out.metadata.emplace(item.first, item.second);
  if (contents.has_table()) out.table = decode(contents.table());
  if (!contents.has_queue()) return out;
  const v1::Overflow overflow = contents.queue().overflow();
  if (!v1::Overflow_IsValid(overflow)) fail_unknown("overflow mode", overflow);
  out.queue = {contents.queue().slots(), overflow == v1::OVERFLOW_DROP_OLDEST,
               contents.queue().broadcast()};
  return out;
}

Member decode_spec(const v1::Member& member) {
  return with_context([&] { return "member " + quote(member.key()); },
                      [&] {
                        return Member{
                            member.key(),
                            {},
                            contiguous_layout({member.shape().begin(), member.shape().end()},
                                              dtype_from_number(member.dtype()))};
                      });
}

Layout sliced(Layout layout, const Slices& slices) {
  if (std::cmp_greater(slices.size(), layout.shape.size()))
    fail_invalid("the slice has ", slices.size(), " dimensions but the shape is ", layout.shape);
  std::int64_t dim = 0;
  for (const v1::Slice& slice : slices) {
    if (!slice.has_index()) {
      layout = views::slice(std::move(layout), dim++, slice.start(),
                            slice.has_stop() ? slice.stop() : INT64_MAX,
                            slice.step() != 0 ? slice.step() : 1);
    } else if (slice.has_start() || slice.has_stop() || slice.step() != 0) {
      fail_invalid("a slice has either an index or a range, not both");
    } else {
      layout = views::select(std::move(layout), dim, slice.index());
    }
  }
  return layout;
}

std::string encode_ticket(const std::array<std::uint64_t, 2>& ticket) {
  return {reinterpret_cast<const char*>(ticket.data()), sizeof ticket};
}

std::array<std::uint64_t, 2> decode_ticket(const std::string& bytes) {
  std::array<std::uint64_t, 2> ticket{};
  if (bytes.size() != sizeof ticket) fail_invalid("a ticket has 16 bytes, not ", bytes.size());
  std::memcpy(ticket.data(), bytes.data(), sizeof ticket);
  return ticket;
}

int status_code(ErrorCode code) {
  switch (code) {
    case ErrorCode::kInvalidArgument: return 3;
    case ErrorCode::kTimeout: return 4;  // DEADLINE_EXCEEDED
    case ErrorCode::kNotFound: return 5;
    case ErrorCode::kAlreadyExists: return 6;
    case ErrorCode::kPermissionDenied: return 7;
    case ErrorCode::kOutOfMemory: return 8;   // RESOURCE_EXHAUSTED
    case ErrorCode::kClosed: return 9;        // FAILED_PRECONDITION
    case ErrorCode::kConflict: return 10;     // ABORTED
    case ErrorCode::kUnsupported: return 12;  // UNIMPLEMENTED
    case ErrorCode::kUnavailable: return 14;
    case ErrorCode::kTorn: return 15;  // DATA_LOSS
  }
  return 2;  // UNKNOWN
}

std::string encode_status_details(ErrorCode code, const std::string& message) {
  v1::ErrorDetail detail;
  detail.set_code(static_cast<v1::ErrorCode>(code));
  wire::RichStatus status;
  status.set_code(status_code(code));
  status.set_message(message);
  wire::RichStatus::Detail& any = *status.add_details();
  any.set_type_url(std::string(kDetailType));
  any.set_value(detail.SerializeAsString());
  return status.SerializeAsString();
}

std::optional<ErrorCode> decode_status_details(const std::string& bytes) {
  wire::RichStatus status;
  if (!status.ParseFromString(bytes)) return std::nullopt;
  for (const wire::RichStatus::Detail& any : status.details()) {
    v1::ErrorDetail detail;
    if (any.type_url() == kDetailType && detail.ParseFromString(any.value()) &&
        detail.code() != v1::ERROR_CODE_UNSPECIFIED && v1::ErrorCode_IsValid(detail.code())) {
      return static_cast<ErrorCode>(detail.code());
    }
  }
  return std::nullopt;
}

}  // namespace tensord::proto
