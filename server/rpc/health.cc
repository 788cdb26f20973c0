#include "server/rpc/health.h"

#include <google/protobuf/wrappers.pb.h>

#include <thread>

#include "core/fail.h"

namespace tensord::server {
namespace {

// On the wire, these two are the service's request and response.
using ServiceName = google::protobuf::StringValue;
using ServingStatus = google::protobuf::UInt32Value;

enum Serving : std::uint32_t { kServing = 1, kNotServing = 2, kServiceUnknown = 3 };

ServingStatus status_of(const ServiceName& service, const StopGate& stop) {
  const bool is_known = service.value().empty() || service.value() == "tensord.v1.TensorService";
  ServingStatus status;
  status.set_value(!is_known ? kServiceUnknown : stop.is_stopping() ? kNotServing : kServing);
  return status;
}

}  // namespace

void check_health(const CallContext& call, MessageStream& stream) {
  ServiceName service;
  stream.receive_first(service);
  const ServingStatus status = status_of(service, call.stop);
  if (status.value() == kServiceUnknown)
    fail(ErrorCode::kNotFound, "there is no service ", quote(service.value()));
  stream.reply(MessageStream::serialize(status));
}

void watch_health(const CallContext& call, MessageStream& stream) {
  ServiceName service;
  stream.receive_first(service);
  for (std::uint32_t sent = 0;; std::this_thread::sleep_for(kInterruptInterval / 2)) {
    const bool is_over = call.cancelled();  // First, so that the client hears of a stop.
    const ServingStatus status = status_of(service, call.stop);
    if (std::exchange(sent, status.value()) != status.value()) stream.send(status);
    if (is_over) throw Interrupted();
  }
}

}  // namespace tensord::server
