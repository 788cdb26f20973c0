// The calls on tables' rows and on channels' messages.
#include "server/rpc/handlers.h"
#include "server/values/channel_calls.h"
#include "server/values/table_calls.h"

namespace tensord::server {
namespace {

using FieldMessages = google::protobuf::RepeatedPtrField<v1::FieldValues>;

// It takes their data.
std::vector<FieldValues> take_fields(FieldMessages& fields) {
  std::vector<FieldValues> taken;
  for (v1::FieldValues& field : fields) {
    taken.push_back({field.key(),
                     dtype_in(field),
                     {field.shape().begin(), field.shape().end()},
                     std::move(*field.mutable_data()),
                     {field.lengths().begin(), field.lengths().end()}});
  }
  return taken;
}

void give_fields(std::vector<FieldValues> parts, FieldMessages& out) {
  for (FieldValues& part : parts) {
    v1::FieldValues& field = *out.Add();
    field.set_key(part.key);
    field.set_dtype(static_cast<v1::DType>(part.dtype.value()));
    field.mutable_shape()->Add(part.shape.begin(), part.shape.end());
    field.set_data(std::move(part.data));
    field.mutable_lengths()->Add(part.lengths.begin(), part.lengths.end());
  }
}

}  // namespace

void read_table(const CallContext& call, BindingPtr table, const v1::ReadRequest& request,
                const Send<v1::ReadResponse>& send) {
  if (request.has_bundle_version() || request.has_if_bundle_version())
    fail_invalid(quote(request.name()), " is of a table, which has no bundle versions");
  std::uint64_t version = 0;
  read_rows(
      call, std::move(table), selection_in(request),
      [&](std::uint64_t appended) { version = appended; },
      [&](std::vector<FieldValues> parts, bool /*has_more*/) {
        v1::ReadResponse response;
        response.set_version(version);
        give_fields(std::move(parts), *response.mutable_fields());
        send(response);
      });
}

void handle(const CallContext& call, v1::AppendRequest& request, v1::AppendResponse& response) {
  response.set_first(with_context(
      [&] { return quote(request.name()); },
      [&] {
        return append_rows(
            call, request.name(), take_fields(*request.mutable_fields()),
            request.has_if_appended() ? std::optional(request.if_appended()) : std::nullopt);
      }));
}

void handle(const CallContext& call, v1::SendRequest& request, v1::SendResponse& response) {
  if (!request.has_message() && !request.close()) fail_invalid("give a message, or close");
  AttachedChannel channel(call, request.name(), call.store.liveness());
  if (request.has_message()) {
    v1::ChannelMessage& message = *request.mutable_message();
    response.set_sequence(channel.send(take_fields(*message.mutable_fields()),
                                       {message.metadata().begin(), message.metadata().end()}));
  }
  if (request.close()) channel.close();
}

void handle(const CallContext& call, v1::ReceiveRequest& request,
            const Conversation<v1::ReceiveRequest, v1::ReceiveResponse>& client) {
  if (request.verdict_case() != v1::ReceiveRequest::VERDICT_NOT_SET)
    fail_invalid("a stream settles only its own messages, so its first request has no verdict");
  ChannelReceiver::Delivery delivery;
  FieldStream stream(call, [&](std::vector<FieldValues> parts, bool has_more) {
    v1::ReceiveResponse response;
    response.set_sequence(delivery.receipt.sequence);
    response.set_deliveries(delivery.receipt.deliveries);
    response.set_missed(delivery.receipt.missed);
    response.set_more(has_more);
    v1::ChannelMessage& message = *response.mutable_message();
    for (const auto& [key, text] : std::exchange(delivery.metadata, {}))
      (*message.mutable_metadata())[key] = text;
    give_fields(std::move(parts), *message.mutable_fields());
    client.send(response);
  });
  const auto describe = [&](ChannelReceiver::Delivery next) { delivery = std::move(next); };

  ChannelReceiver receiver(call, request.name());
  client.send_headers();
  while (!request.finish()) {
    const std::chrono::duration<std::uint64_t, std::micro> wait(request.wait_micros());
    if (!receiver.deliver(request.has_wait_micros() ? Timeout(wait) : kForever, describe, stream) ||
        !client.receive(request))
      return;
    if (!request.name().empty()) fail_invalid("only the first request of the stream has a name");
    if (request.verdict_case() == v1::ReceiveRequest::VERDICT_NOT_SET)
      fail_invalid("each later request must acknowledge or requeue the last message");
    receiver.settle(request.has_requeue() ? request.requeue() : request.acknowledge(),
                    request.has_requeue());
  }
}

}  // namespace tensord::server
