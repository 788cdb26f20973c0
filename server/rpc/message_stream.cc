#include "server/rpc/message_stream.h"

#include <google/protobuf/wire_format_lite.h>
#include <grpcpp/impl/codegen/proto_utils.h>
#include <grpcpp/support/proto_buffer_reader.h>

#include <charconv>
#include <tuple>

#include "proto/convert.h"

namespace tensord::server {
namespace {

using google::protobuf::Descriptor;
using google::protobuf::FieldDescriptor;
using google::protobuf::internal::WireFormatLite;
using google::protobuf::io::CodedInputStream;

// More than the largest bundle's takes.
constexpr std::uint64_t kLargestDescription = std::uint64_t{6} << 30;

// A Commit's weight over its size.
constexpr std::uint64_t kTypicalGrowth = 12;

// About the memory that a request will take, which is found from its bytes before it is parsed. A
// field of two bytes can take a hundred.
struct Weight {
  std::uint64_t data = 0;         // Its fields of type bytes.
  std::uint64_t description = 0;  // The rest, parsed and then converted.
  std::uint64_t members = 0;

  // Up to the input's limit, or to anything malformed, which is for the parser to refuse.
  void add(CodedInputStream& input, const Descriptor& type) {
    constexpr std::uint64_t kFieldBytes = 48;
    constexpr std::uint64_t kMessageBytes = 128;
    while (const std::uint32_t tag = input.ReadTag()) {
      const FieldDescriptor* field = type.FindFieldByNumber(WireFormatLite::GetTagFieldNumber(tag));
      if (WireFormatLite::GetTagWireType(tag) != WireFormatLite::WIRETYPE_LENGTH_DELIMITED) {
        if (field == nullptr || field->is_repeated()) description += kFieldBytes;
        if (!WireFormatLite::SkipField(&input, tag)) return;
        continue;
      }
      int size = 0;
      if (!input.ReadVarintSizeAsInt(&size) || size > input.BytesUntilLimit()) return;
      const CodedInputStream::Limit outer = input.PushLimit(size);
      const auto bytes = static_cast<std::uint64_t>(size);
      description += kFieldBytes;
      if (field == nullptr || field->type() == FieldDescriptor::TYPE_STRING) {
        description += 2 * bytes;
      } else if (field->type() == FieldDescriptor::TYPE_BYTES) {
        data += bytes;
      } else if (field->message_type() == nullptr) {
        description += 2 * sizeof(std::uint64_t) * bytes;  // Packed numbers.
      } else {
        description += kMessageBytes;
        if (field->message_type() == v1::Member::descriptor()) ++members;
        add(input, *field->message_type());
      }
      std::ignore = input.Skip(input.BytesUntilLimit());
      input.PopLimit(outer);
      if (members > kMaxMembers)
        fail_invalid("there are too many members; the limit is ", kMaxMembers);
      if (description > kLargestDescription)
        fail_invalid("the request has too many fields: they would take more than ",
                     format_bytes(kLargestDescription));
    }
  }
};

Weight weigh(grpc::ByteBuffer& bytes, const Descriptor& type) {
  Weight weight;
  if (bytes.Length() <= kSmallMessageBytes) return weight;
  grpc::ProtoBufferReader reader(&bytes);
  CodedInputStream input(&reader);
  std::ignore = input.PushLimit(static_cast<int>(bytes.Length()));
  weight.add(input, type);
  return weight;
}

}  // namespace

bool MessageStream::receive(google::protobuf::Message& request, Pace pace) {
  call_.release_memory(data_bytes_);
  const std::uint64_t kept = call_.held_memory();
  const bool is_first = !std::exchange(has_received_, true);
  const std::uint64_t announced = is_first ? announced_bytes() : 0;
  call_.hold_memory(kept + kTypicalGrowth * announced);
  grpc::ByteBuffer bytes;
  bool has_message = false;
  {
    const std::uint64_t expected = std::max(announced, std::exchange(data_bytes_, 0));
    std::optional<RunningCall::Waiting> waiting;
    if (pace == Pace::kPrompt)
      waiting.emplace(call_, RunningCall::Waiting::For::kRequest, expected);
    has_message = bytes_.Read(&bytes);
  }
  if (call_.is_cut_off() || (!has_message && context_.IsCancelled())) throw Interrupted();
  if (!has_message) return false;
  const Weight weight = weigh(bytes, *request.GetDescriptor());
  const std::uint64_t parsed = kept + weight.description + weight.data;
  call_.hold_memory(parsed + (parsed == kept ? 0 : bytes.Length()), bytes.Length());
  if (grpc::ProtoBufferReader reader(&bytes); !request.ParseFromZeroCopyStream(&reader))
    fail_invalid("the request is not a ", request.GetTypeName());
  bytes.Clear();
  call_.hold_memory(parsed);
  data_bytes_ = weight.data + (is_first ? 0 : weight.description);
  return true;
}

void MessageStream::receive_first(google::protobuf::Message& request) {
  if (!receive(request)) fail_invalid("the stream has no request");
}

void MessageStream::reply(const grpc::ByteBuffer& response) {
  call_.hold_memory(response.Length());
  if (response.Length() > kSmallMessageBytes) return send(response);
  bytes_.WriteLast(response, {});  // It leaves with the status, in one system call.
}

grpc::ByteBuffer MessageStream::serialize(const google::protobuf::Message& message) {
  grpc::ByteBuffer bytes;
  bool is_owned = false;
  if (!grpc::SerializationTraits<google::protobuf::Message>::Serialize(message, &bytes, &is_owned)
           .ok())
    fail(ErrorCode::kOutOfMemory, "the reply is too large for one message");
  return bytes;
}

void MessageStream::send(const grpc::ByteBuffer& response) {
  const RunningCall::Waiting waiting(call_, RunningCall::Waiting::For::kResponse,
                                     response.Length());
  if (!bytes_.Write(response)) throw Interrupted();
}

// gRPC tells of a request only once it has all of it. A client that says how large its first will
// be lets it wait for room before it is read.
std::uint64_t MessageStream::announced_bytes() const {
  const auto found = context_.client_metadata().find("tensord-request-bytes");
  std::uint64_t bytes = 0;
  if (found != context_.client_metadata().end())
    std::from_chars(found->second.begin(), found->second.end(), bytes);
  return bytes <= kSmallMessageBytes ? 0 : std::min<std::uint64_t>(bytes, proto::kMaxRequestBytes);
}

}  // namespace tensord::server
