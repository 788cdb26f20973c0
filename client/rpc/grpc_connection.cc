#include "client/rpc/grpc_connection.h"

#include <arpa/inet.h>
#include <nghttp2/nghttp2.h>
#include <openssl/evp.h>
#include <poll.h>

#include <array>
#include <charconv>
#include <cstring>
#include <vector>

#include "core/fail.h"

namespace tensord::client {
namespace {

constexpr std::size_t kPrefixBytes = 5;           // A compression flag, then a big-endian length.
constexpr std::size_t kLargestMessage = 1 << 30;  // Above any bundle's description.
constexpr std::size_t kSendBatchBytes = 256 << 10;
constexpr std::int32_t kWindowBytes = 16 << 20;
constexpr std::uint32_t kFrameBytes = 1 << 20;

template <typename Result>
Result checked(Result result) {
  if (result < 0)
    throw Disconnected(str_cat("HTTP/2 failed: ", nghttp2_strerror(static_cast<int>(result))));
  return result;
}

nghttp2_nv header(std::string_view name, std::string_view value) {
  const auto bytes = [](std::string_view text) {
    return reinterpret_cast<std::uint8_t*>(const_cast<char*>(text.data()));
  };
  return {bytes(name), bytes(value), name.size(), value.size(), NGHTTP2_NV_FLAG_NONE};
}

std::string_view as_text(const std::uint8_t* data, std::size_t size) {
  return {reinterpret_cast<const char*>(data), size};
}

std::string percent_decoded(std::string_view text) {
  std::string out;
  for (std::size_t i = 0; i < text.size(); ++i) {
    std::uint8_t byte = 0;
    const bool escaped =
        text[i] == '%' && i + 2 < text.size() &&
        std::from_chars(&text[i + 1], &text[i + 1] + 2, byte, 16).ptr == &text[i + 1] + 2;
    out += escaped ? static_cast<char>(byte) : text[i];
    if (escaped) i += 2;
  }
  return out;
}

// Empty if it is not base64. gRPC leaves the padding out, which OpenSSL needs, and decodes as
// zeros.
std::string base64_decoded(std::string_view text) {
  text = text.substr(0, text.find('='));
  std::vector<unsigned char> padded((text.size() + 3) / 4 * 4, '=');
  std::copy(text.begin(), text.end(), padded.begin());
  std::vector<unsigned char> bytes(padded.size());
  if (text.empty() ||
      EVP_DecodeBlock(bytes.data(), padded.data(), static_cast<int>(padded.size())) < 0)
    return {};
  return std::string(as_text(bytes.data(), text.size() * 3 / 4));
}

// This mapping and the next are those of gRPC's specification.
int code_for_http_status(int status) {
  switch (status) {
    case 400: return GrpcStatus::kInternal;
    case 401: return GrpcStatus::kUnauthenticated;
    case 403: return GrpcStatus::kPermissionDenied;
    case 404: return GrpcStatus::kUnimplemented;
    case 429:
    case 502:
    case 503:
    case 504: return GrpcStatus::kUnavailable;
    default: return GrpcStatus::kUnknown;
  }
}

int code_for_reset(std::uint32_t error) {
  switch (error) {
    case NGHTTP2_REFUSED_STREAM: return GrpcStatus::kUnavailable;
    case NGHTTP2_CANCEL: return GrpcStatus::kCancelled;
    case NGHTTP2_ENHANCE_YOUR_CALM: return GrpcStatus::kResourceExhausted;
    case NGHTTP2_INADEQUATE_SECURITY: return GrpcStatus::kPermissionDenied;
    default: return GrpcStatus::kInternal;
  }
}

}  // namespace

// The state of the running call, which nghttp2's callbacks fill in.
struct GrpcConnection::Call {
  std::string request;  // With its prefix.
  std::size_t sent = 0;
  std::string received;
  GrpcStatus status;
  int http_status = 0;  // Until the headers have come.
  bool has_grpc_type = false;
  bool was_reset = false;
  std::uint32_t close_error = NGHTTP2_NO_ERROR;
  bool closed = false;

  // Otherwise the body is something else, such as a proxy's error page.
  bool is_grpc() const noexcept { return http_status == 200 && has_grpc_type; }

  GrpcStatus inferred_status() const {
    if (http_status >= 200 && !is_grpc()) {
      return {code_for_http_status(http_status),
              str_cat("a proxy or another server answered with HTTP status ", http_status,
                      ", and not in gRPC"),
              "", true};
    }
    if (!was_reset && close_error == NGHTTP2_NO_ERROR)
      return {GrpcStatus::kUnknown, "the reply lacks its trailers, which a proxy must pass on", "",
              true};
    return {code_for_reset(close_error),
            str_cat("the call was reset with HTTP/2's ", nghttp2_http2_strerror(close_error)), "",
            true};
  }

  // No exception may cross nghttp2. Frames of a cancelled call find no Call.
  template <typename Update>
  static int update(nghttp2_session* session, std::int32_t stream, const Update& update) noexcept {
    try {
      if (void* const call = nghttp2_session_get_stream_user_data(session, stream))
        update(*static_cast<Call*>(call));
      return 0;
    } catch (const std::bad_alloc&) {
      return NGHTTP2_ERR_CALLBACK_FAILURE;
    }
  }

  static ssize_t on_read(nghttp2_session* session, std::int32_t stream, std::uint8_t* buffer,
                         std::size_t size, std::uint32_t* flags, nghttp2_data_source* /*source*/,
                         void* /*user*/) {
    ssize_t count = NGHTTP2_ERR_TEMPORAL_CALLBACK_FAILURE;
    update(session, stream, [&](Call& call) {
      count =
          static_cast<ssize_t>(call.request.copy(reinterpret_cast<char*>(buffer), size, call.sent));
      call.sent += static_cast<std::size_t>(count);
      if (call.sent == call.request.size()) *flags |= NGHTTP2_DATA_FLAG_EOF;
    });
    return count;
  }

  static int on_header(nghttp2_session* session, const nghttp2_frame* frame,
                       const std::uint8_t* name_data, std::size_t name_size,
                       const std::uint8_t* value_data, std::size_t value_size,
                       std::uint8_t /*flags*/, void* /*user*/) {
    const std::string_view name = as_text(name_data, name_size);
    const std::string_view value = as_text(value_data, value_size);
    return update(session, frame->hd.stream_id, [&](Call& call) {
      if (name == ":status") std::from_chars(value.begin(), value.end(), call.http_status);
      if (name == "content-type") call.has_grpc_type = value.starts_with("application/grpc");
      if (name == "grpc-status") std::from_chars(value.begin(), value.end(), call.status.code);
      if (name == "grpc-message") call.status.message = percent_decoded(value);
      if (name == "grpc-status-details-bin") call.status.details = base64_decoded(value);
    });
  }

  static int on_data(nghttp2_session* session, std::uint8_t /*flags*/, std::int32_t stream,
                     const std::uint8_t* data, std::size_t size, void* /*user*/) {
    return update(session, stream, [&](Call& call) {
      if (call.is_grpc()) call.received += as_text(data, size);
    });
  }

  static int on_close(nghttp2_session* session, std::int32_t stream, std::uint32_t error,
                      void* /*user*/) {
    return update(session, stream, [&](Call& call) {
      call.closed = true;
      call.close_error = error;
    });
  }

  static int on_frame(nghttp2_session* session, const nghttp2_frame* frame, void* user) {
    auto& refusal = static_cast<GrpcConnection*>(user)->refusal_;
    if (frame->hd.type == NGHTTP2_GOAWAY && frame->goaway.error_code == NGHTTP2_ENHANCE_YOUR_CALM)
      as_text(frame->goaway.opaque_data, frame->goaway.opaque_data_len)
          .copy(refusal.data(), refusal.size() - 1);
    if (frame->hd.type != NGHTTP2_RST_STREAM) return 0;
    return update(session, frame->hd.stream_id, [](Call& call) { call.was_reset = true; });
  }

  // Passes on every whole message. False if the receiver wants no more.
  bool deliver(const OnMessage& on_message) {
    std::string_view rest = received;
    while (rest.size() >= kPrefixBytes) {
      std::uint32_t size = 0;
      std::memcpy(&size, &rest[1], sizeof size);
      size = ntohl(size);
      if (rest[0] != 0 || size > kLargestMessage)
        throw Disconnected("the reply is compressed or too large");
      if (rest.size() - kPrefixBytes < size) break;
      if (!on_message(rest.substr(kPrefixBytes, size))) return false;
      rest.remove_prefix(kPrefixBytes + size);
    }
    received.erase(0, received.size() - rest.size());
    return true;
  }
};

GrpcConnection::GrpcConnection(std::unique_ptr<Wire> wire, Origin origin)
    : wire_(std::move(wire)),
      origin_(std::move(origin)),
      session_(nullptr, nghttp2_session_del),
      arrived_(std::make_unique_for_overwrite<decltype(arrived_)::element_type>()) {
  nghttp2_session_callbacks* callbacks = nullptr;
  checked(nghttp2_session_callbacks_new(&callbacks));
  nghttp2_session_callbacks_set_on_header_callback(callbacks, Call::on_header);
  nghttp2_session_callbacks_set_on_data_chunk_recv_callback(callbacks, Call::on_data);
  nghttp2_session_callbacks_set_on_stream_close_callback(callbacks, Call::on_close);
  nghttp2_session_callbacks_set_on_frame_recv_callback(callbacks, Call::on_frame);
  nghttp2_session* session = nullptr;
  const int result = nghttp2_session_client_new(&session, callbacks, this);
  nghttp2_session_callbacks_del(callbacks);
  session_.reset(session);
  checked(result);

  const std::array<nghttp2_settings_entry, 3> settings = {
      {{NGHTTP2_SETTINGS_ENABLE_PUSH, 0},
       {NGHTTP2_SETTINGS_INITIAL_WINDOW_SIZE, kWindowBytes},
       {NGHTTP2_SETTINGS_MAX_FRAME_SIZE, kFrameBytes}}};
  checked(nghttp2_submit_settings(session, NGHTTP2_FLAG_NONE, settings.data(), settings.size()));
  checked(nghttp2_session_set_local_window_size(session, NGHTTP2_FLAG_NONE, 0, kWindowBytes));
}

GrpcConnection::~GrpcConnection() = default;

bool GrpcConnection::can_call() const noexcept {
  return nghttp2_session_check_request_allowed(session_.get()) != 0;
}

GrpcStatus GrpcConnection::call(std::string_view method, std::string_view request,
                                const Deadline& deadline, const OnMessage& on_message,
                                const std::function<void()>& meanwhile) {
  Call call;
  const std::uint32_t size = htonl(static_cast<std::uint32_t>(request.size()));
  call.request.append(1, '\0')
      .append(reinterpret_cast<const char*>(&size), sizeof size)
      .append(request);
  std::vector headers = {header(":method", "POST"), header(":scheme", origin_.scheme),
                         header(":path", method),   header(":authority", origin_.authority),
                         header("te", "trailers"),  header("content-type", "application/grpc")};
  if (!origin_.authorization.empty())
    headers.push_back(header("authorization", origin_.authorization));
  // A large request then waits for room in the daemon before it is read.
  const std::string announced = std::to_string(request.size());
  if (request.size() > kFrameBytes) headers.push_back(header("tensord-request-bytes", announced));
  const nghttp2_data_provider body{{}, Call::on_read};
  const std::int32_t stream = checked(nghttp2_submit_request(
      session_.get(), nullptr, headers.data(), headers.size(), &body, &call));

  for (bool is_first = true; !call.closed; is_first = false) {
    const bool all_sent = send_pending();
    if (call.closed) break;
    if (all_sent && nghttp2_session_want_read(session_.get()) == 0)
      throw Disconnected("the server went away");
    // Reading goes on while we write: the server may refuse the request, or must widen the window.
    if (!wire_->may_have_more() &&
        !(is_first && all_sent && watch_.sees_reply_on(wire_->fd(), meanwhile)) &&
        !wait_for_events(wire_->fd(), all_sent ? POLLIN : POLLIN | POLLOUT, deadline)) {
      fail(ErrorCode::kTimeout, "the daemon did not answer in time");
    }
    receive();
    if (!call.deliver(on_message)) {
      nghttp2_session_set_stream_user_data(session_.get(), stream, nullptr);
      checked(nghttp2_submit_rst_stream(session_.get(), NGHTTP2_FLAG_NONE, stream, NGHTTP2_CANCEL));
      send_pending();
      return {GrpcStatus::kCancelled, "cancelled", ""};
    }
  }
  return call.status.code < 0 ? call.inferred_status() : std::move(call.status);
}

// False if the socket is full.
bool GrpcConnection::send_pending() {
  while (true) {
    while (unsent_.size() < kSendBatchBytes) {
      const std::uint8_t* data = nullptr;
      const ssize_t size = checked(nghttp2_session_mem_send(session_.get(), &data));
      if (size == 0) break;
      unsent_ += as_text(data, static_cast<std::size_t>(size));
    }
    if (unsent_.empty()) return true;
    try {
      const std::size_t sent = wire_->send(unsent_);
      if (sent == 0) return false;
      unsent_.erase(0, sent);
    } catch (const Disconnected&) {
      receive();  // The server may have said why.
      throw;
    }
  }
}

void GrpcConnection::receive() {
  const std::size_t size = wire_->receive(*arrived_);
  checked(nghttp2_session_mem_recv(session_.get(),
                                   reinterpret_cast<const std::uint8_t*>(arrived_->data()), size));
  if (refusal_[0] != 0) fail(ErrorCode::kOutOfMemory, refusal_.data());
}

}  // namespace tensord::client
