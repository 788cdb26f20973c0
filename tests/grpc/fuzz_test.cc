// Random requests to a real daemon, which must refuse or serve each, and end up whole. The seed is
// fixed; TENSORD_TEST_EXAMPLES multiplies the number of requests.
#include <grpcpp/create_channel.h>
#include <grpcpp/generic/generic_stub.h>
#include <poll.h>
#include <sys/socket.h>

#include <future>
#include <random>
#include <set>

#include "os/socket.h"
#include "proto/convert.h"
#include "shm/fd_protocol.h"
#include "tests/support/store_test.h"

namespace tensord::test {
namespace {

namespace pb = google::protobuf;
using Field = pb::FieldDescriptor;

int scaled(int count) {
  const char* const factor = secure_getenv("TENSORD_TEST_EXAMPLES");
  return count * (factor != nullptr ? std::stoi(factor) : 1);
}

// Makes messages of any type from the schema. It reuses parts of the replies, so that requests get
// past the checks of tickets and ranges.
class Generator {
 public:
  std::uint64_t pick(std::uint64_t count) { return random_() % count; }

  void fill(pb::Message& message) {
    const std::vector<std::string>& known = seen_[message.GetDescriptor()];
    const bool reused = !known.empty() && pick(4) != 0;
    if (reused)
      message.ParseFromString(known[known.size() - 1 - pick(pick(2) == 0 ? 1 : known.size())]);
    for (int i = 0; i < message.GetDescriptor()->field_count(); ++i) {
      const Field& field = *message.GetDescriptor()->field(i);
      if (pick(reused ? 12 : 2) != 0) continue;
      message.GetReflection()->ClearField(&message, &field);
      for (std::uint64_t count = !field.is_repeated() || pick(2) == 0 ? 1
                                 : pick(30) == 0                      ? 70
                                                                      : pick(4);
           count > 0; --count)
        add(message, field);
    }
  }

  void learn(const pb::Message& message) {
    std::vector<std::string>& known = seen_[message.GetDescriptor()];
    if (known.size() == 16) known.erase(known.begin());
    known.push_back(message.SerializeAsString());
    std::vector<const Field*> fields;
    const pb::Reflection& reflection = *message.GetReflection();
    reflection.ListFields(message, &fields);
    for (const Field* field : fields) {
      if (field->message_type() != nullptr)
        learn(field->is_repeated() ? reflection.GetRepeatedMessage(message, field, 0)
                                   : reflection.GetMessage(message, field));
    }
  }

  std::string mutated(std::string bytes) {
    for (std::uint64_t count = 1 + pick(3); count > 0; --count)
      bytes.replace(pick(bytes.size() + 1), pick(3), pick(3), static_cast<char>(pick(256)));
    return bytes;
  }

 private:
  std::uint64_t number() {
    if (pick(4) != 0) return pick(4);
    const std::uint64_t edge = (std::uint64_t{1} << pick(64)) - pick(2);
    return pick(4) == 0 ? -edge : edge;
  }

  std::string text(const Field& field) {
    static const std::array<std::string, 9> odd = {
        "",     "a:",    "a:b:c",  "\n", std::string(1, '\0'), std::string(256, 'n'),
        "cuda", "GPU-0", "cuda:-1"};
    if (pick(8) == 0) return odd[pick(odd.size())];
    return field.name() == "device" ? "cpu" : std::string(1, static_cast<char>('a' + pick(6)));
  }

  void add(pb::Message& message, const Field& field) {
    const pb::Reflection& r = *message.GetReflection();
    const auto put = [&](auto set, auto append, auto value) {
      (r.*(field.is_repeated() ? append : set))(&message, &field, std::move(value));
    };
    using R = pb::Reflection;
    switch (field.cpp_type()) {
      case Field::CPPTYPE_MESSAGE:
        return fill(field.is_repeated() ? *r.AddMessage(&message, &field)
                                        : *r.MutableMessage(&message, &field));
      case Field::CPPTYPE_STRING: return put(&R::SetString, &R::AddString, text(field));
      case Field::CPPTYPE_BOOL: return put(&R::SetBool, &R::AddBool, pick(2) == 0);
      case Field::CPPTYPE_DOUBLE:
        return put(&R::SetDouble, &R::AddDouble, std::bit_cast<double>(number()));
      case Field::CPPTYPE_INT64:
        return put(&R::SetInt64, &R::AddInt64, static_cast<std::int64_t>(number()));
      case Field::CPPTYPE_UINT64: return put(&R::SetUInt64, &R::AddUInt64, number());
      case Field::CPPTYPE_UINT32:
        return put(&R::SetUInt32, &R::AddUInt32, static_cast<std::uint32_t>(number()));
      case Field::CPPTYPE_ENUM:
        return put(
            &R::SetEnumValue, &R::AddEnumValue,
            static_cast<int>(pick(10) == 0 ? number() : pick(field.enum_type()->value_count())));
      default: FAIL() << "no generator for " << field.full_name();
    }
  }

  std::mt19937_64 random_{20261225};  // NOLINT(cert-msc51-cpp): every run has the same cases
  std::map<const pb::Descriptor*, std::vector<std::string>> seen_;
};

class Fuzz : public StoreTest {
 protected:
  Fuzz() : StoreTest({"--memory-limit", "512MiB"}) { store.create("~canary", {}).fill_(1); }

  // Whatever was accepted must also open, now and after a restart.
  void TearDown() override {
    ASSERT_FALSE(daemon.process().has_ended()) << daemon.log();
    EXPECT_EQ(daemon.terminate(), 0);
    EXPECT_THAT(daemon.log(), testing::Not(HasSubstr("error")));
    daemon.start();
    EXPECT_THAT(daemon.log(), testing::Not(HasSubstr("error")));
    for (const Entry& entry : store.list()) {
      if (entry.kind == EntryKind::kTensor) store.open(entry.name);
      if (entry.kind == EntryKind::kBundle) store.bundle(entry.name);
      if (entry.kind == EntryKind::kChannel) store.channel(entry.name);
    }
    EXPECT_EQ(store.open("~canary").item<int>(), 1);
  }

  // The reply is left in `bytes`.
  grpc::Status call(const std::string& method, std::string& bytes, std::chrono::milliseconds time) {
    grpc::Slice slice(bytes);
    const grpc::ByteBuffer in(&slice, 1);
    grpc::ByteBuffer out;
    grpc::ClientContext context;
    context.set_deadline(std::chrono::system_clock::now() + time);
    std::promise<grpc::Status> done;
    stub.UnaryCall(&context, "/tensord.v1.TensorService/" + method, {}, &in, &out,
                   [&](const grpc::Status& status) { done.set_value(status); });
    grpc::Status status = done.get_future().get();
    bytes = out.DumpToSingleSlice(&slice).ok() ? std::string(slice.begin(), slice.end()) : "";
    return status;
  }

  Generator generator;
  grpc::GenericStub stub{
      grpc::CreateChannel("unix:" + daemon.socket(), grpc::InsecureChannelCredentials())};
};

TEST_F(Fuzz, Requests) {
  const pb::ServiceDescriptor& service = *v1::Entry::descriptor()->file()->service(0);
  const auto make = [](const pb::Descriptor* type) {
    return std::unique_ptr<pb::Message>(
        pb::MessageFactory::generated_factory()->GetPrototype(type)->New());
  };
  // By chance alone, a whole run may have no op whose operands and options fit.
  v1::ApplyRequest addition;
  addition.set_name("a");
  addition.set_op(v1::OP_ADD);
  addition.add_operands()->mutable_scalar()->set_bool_value(true);
  generator.learn(addition);
  // Nor values that fit a table or a channel.
  store.table("table", {tensord::Field::fixed("a", {}, DType::kUInt8), tensord::Field::text("b")});
  store.channel("channel", FreeForm(64), {.overflow = Overflow::kDropOldest});
  v1::AppendRequest rows;
  rows.set_name("table");
  for (const char* key : {"a", "b"}) {
    v1::FieldValues& field = *rows.add_fields();
    field.set_key(key);
    field.set_dtype(v1::D_TYPE_UINT8);
    field.add_shape(1);
    field.set_data("x");
  }
  v1::SendRequest message;
  message.set_name("channel");
  *message.mutable_message()->mutable_fields() = rows.fields();
  rows.mutable_fields(1)->add_lengths(1);
  v1::ReadRequest read;
  read.set_name("table");
  v1::ReceiveRequest receive;
  receive.set_name("channel");
  v1::PutRequest put;
  put.set_name("f");
  put.set_data("1234");
  for (const pb::Message* seed :
       std::array<pb::Message*, 5>{&rows, &message, &read, &receive, &put})
    generator.learn(*seed);
  std::map<std::string, std::map<grpc::StatusCode, int>> outcomes;
  for (int i = 0; i < scaled(40'000); ++i) {
    const pb::MethodDescriptor& method =
        *service.method(static_cast<int>(generator.pick(service.method_count())));
    if (method.name() == "Shutdown" || (method.name() == "Watch" && i % 16 != 0)) continue;
    const auto request = make(method.input_type());
    generator.fill(*request);
    std::string bytes = request->SerializeAsString();
    if (i % 10 == 0) bytes = generator.mutated(bytes);
    const bool is_message = request->ParseFromString(bytes);
    const bool may_wait =
        method.server_streaming() ||
        std::set<std::string>{"Open", "Write", "Apply", "Wait", "Send"}.contains(method.name());
    const grpc::Status status = call(method.name(), bytes, may_wait ? 5ms : 60s);
    ++outcomes[method.name()][status.error_code()];
    // Only bytes that are no message, and a call that ran out of time, get no verdict of our own.
    const bool ran_out = may_wait && (status.error_code() == grpc::DEADLINE_EXCEEDED ||
                                      status.error_code() == grpc::CANCELLED);
    ASSERT_TRUE(is_message
                    ? status.ok() || ran_out || proto::decode_status_details(status.error_details())
                    : !status.ok())
        << method.name() << " " << request->ShortDebugString() << ": " << status.error_message()
        << daemon.log();
    const auto response = make(method.output_type());
    if (status.ok() && response->ParseFromString(bytes)) generator.learn(*response);
  }
  for (const char* method :
       {"Create", "CreateChannel", "Allocate", "Commit", "CommitMany", "Open", "Delete", "Pin",
        "Write", "Apply", "Wait", "Publish", "Put", "Append", "Send", "Read", "Receive"}) {
    EXPECT_GT(outcomes[method][grpc::OK], 0) << method;
    EXPECT_GT(outcomes[method][grpc::INVALID_ARGUMENT], 0) << method;
  }
}

TEST_F(Fuzz, BytesOnBothSockets) {
  using namespace std::string_literals;
  const auto open_descriptors = [&] {
    return std::distance(std::filesystem::directory_iterator(
                             "/proc/" + std::to_string(daemon.process().pid()) + "/fd"),
                         {});
  };
  std::string bytes = "\x0a\x07~canary";
  v1::OpenResponse opened;
  ASSERT_TRUE(call("Open", bytes, 60s).ok() && opened.ParseFromString(bytes));
  const v1::Segment& segment = opened.entry().segment();
  const auto baseline = open_descriptors();
  // A whole Ping, and a request for a descriptor.
  const std::string ping =
      "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0"
      "\0\0\x4e\1\4\0\0\0\1\x83\x86\4\x1e/tensord.v1.TensorService/"
      "Ping\1\1x\0\2te\x08trailers\x0f\x10\x10"
      "application/grpc\0\0\5\0\1\0\0\0\1\0\0\0\0\0"s;
  const shm::FdRequest request{.want_liveness = 1,
                               .segment = segment.id(),
                               .ticket = proto::decode_ticket(segment.ticket())};
  int granted = 0;
  for (int i = 0; i < scaled(2000); ++i) {
    const Fd rpc = connect_to(daemon.socket(), SOCK_STREAM, Deadline(60s));
    const std::string frames = generator.mutated(ping);
    send_packet(rpc.get(), std::as_bytes(std::span(frames)), {});

    const Fd socket = connect_to(fd_socket_path(daemon.socket()), SOCK_SEQPACKET, Deadline(60s));
    const std::string packet =
        generator.mutated({reinterpret_cast<const char*>(&request), sizeof request}) +
        std::string(i % 7 == 0 ? 70'000 : 0, 'x');
    const std::array gifts = {rpc.get(), socket.get(), STDIN_FILENO};
    ASSERT_TRUE(
        send_packet(socket.get(), std::as_bytes(std::span(packet)), std::span(gifts).first(i % 4)));
    ASSERT_TRUE(wait_for_events(socket.get(), POLLIN, Deadline(60s)));
    shm::FdReply reply;
    const auto answer = receive_packet(socket.get(), writable_bytes_of(reply), 3);
    ASSERT_TRUE(answer && answer->size == sizeof reply);
    shm::FdRequest sent;
    packet.copy(reinterpret_cast<char*>(&sent), sizeof sent);
    const bool is_sound = packet.size() == sizeof sent && sent.version == request.version &&
                          sent.segment == request.segment && sent.ticket == request.ticket;
    ASSERT_EQ(reply.error == 0, is_sound);
    ASSERT_EQ(static_cast<bool>(answer->fds[0]), is_sound);
    granted += is_sound ? 1 : 0;
  }
  EXPECT_GT(granted, 0);
  EXPECT_TRUE(eventually([&] { return open_descriptors() <= baseline; }));
}

}  // namespace
}  // namespace tensord::test
