// Between the messages of tensord.v1 and core's types. It is compiled twice: against
// Protobuf's classes for the daemon, and against those of proto/lite/ for the client library.
#pragma once

#include <tensord/error.h>
#include <tensord/scalar.h>

#include <array>
#include <optional>
#include <string>

#include "core/contents.h"
#include "core/gpu_buffer.h"
#include "tensord/v1/tensord.pb.h"

namespace tensord::proto {

// The largest request, and so the largest description of a bundle.
inline constexpr int kMaxRequestBytes = 512 << 20;

void encode(const Scalar& scalar, v1::Scalar& out);
Scalar decode(const v1::Scalar& scalar);

void encode(const Storage& storage, v1::Storage& out);
Storage decode(const v1::Storage& storage);

CudaSharing decode(v1::CudaSharing sharing);

void encode(const GpuBuffer& buffer, v1::GpuBuffer& out);
GpuBuffer decode(const v1::GpuBuffer& buffer);

// The decoders check only what the conversion needs. See core/contents.h for the rest.
void encode(const Member& member, v1::Member& out);
Member decode(const v1::Member& member);

void encode(const TableSpec& spec, v1::Table& out);
TableSpec decode(const v1::Table& table);

void encode(const Contents& contents, v1::Contents& out);

Contents decode(const v1::Contents& contents);

// Contiguous, from the key, the dtype and the shape alone.
Member decode_spec(const v1::Member& member);

// The part of a tensor that the slices pick.
using Slices = std::remove_cvref_t<decltype(v1::TensorRef().slice())>;
Layout sliced(Layout layout, const Slices& slices);

std::string encode_ticket(const std::array<std::uint64_t, 2>& ticket);
std::array<std::uint64_t, 2> decode_ticket(const std::string& bytes);

// The standard gRPC status code for an error.
int status_code(ErrorCode code);

// The value of "grpc-status-details-bin", and the code in one, if it has one.
std::string encode_status_details(ErrorCode code, const std::string& message);
std::optional<ErrorCode> decode_status_details(const std::string& bytes);

}  // namespace tensord::proto
