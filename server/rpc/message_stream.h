// A call's messages, as gRPC carries them.
//
// Every method is served as a stream of bytes in both directions, which looks the same on the wire.
// gRPC would otherwise parse a request before its handler runs, and send a unary reply after it has
// returned, where neither their memory nor a client that stalls could be seen.
#pragma once

#include <google/protobuf/message.h>
#include <grpcpp/server_context.h>
#include <grpcpp/support/byte_buffer.h>
#include <grpcpp/support/sync_stream.h>

#include "server/values/running_calls.h"

namespace tensord::server {

using ByteStream = grpc::ServerReaderWriter<grpc::ByteBuffer, grpc::ByteBuffer>;

// Not thread-safe. What waits for the client throws Interrupted if the stream has broken.
class MessageStream {
 public:
  // Whether a client that takes long to send a request has stalled.
  enum class Pace { kPrompt, kAny };

  MessageStream(const grpc::ServerContext& context, ByteStream& bytes, RunningCall& call)
      : context_(context), bytes_(bytes), call_(call) {}

  // False at the stream's proper end. The call holds the memory of what the first request
  // describes from then on, and that of a request's data until it asks for the next.
  bool receive(google::protobuf::Message& request, Pace pace = Pace::kPrompt);

  // The same, but it refuses a stream that has none.
  void receive_first(google::protobuf::Message& request);

  void send_headers() { bytes_.SendInitialMetadata(); }
  void send(const google::protobuf::Message& response) { send(serialize(response)); }

  // The only response. The call then holds no memory but that of these bytes.
  void reply(const grpc::ByteBuffer& response);

  static grpc::ByteBuffer serialize(const google::protobuf::Message& message);

 private:
  void send(const grpc::ByteBuffer& response);
  std::uint64_t announced_bytes() const;

  const grpc::ServerContext& context_;
  ByteStream& bytes_;
  RunningCall& call_;
  bool has_received_ = false;
  std::uint64_t data_bytes_ = 0;  // Of the last request.
};

}  // namespace tensord::server
