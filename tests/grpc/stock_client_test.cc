// The daemon, as a program without our library sees it: through grpc++ and the raw fd socket.
#include <grpcpp/create_channel.h>
#include <grpcpp/generic/generic_stub.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <future>

#include "os/socket.h"
#include "proto/convert.h"
#include "shm/fd_protocol.h"
#include "shm/segment.h"
#include "tensord/v1/tensord.grpc.pb.h"
#include "tests/support/store_test.h"

namespace tensord::test {
namespace {

using Stub = v1::TensorService::Stub;

class StockClient : public StoreTest {
 protected:
  template <typename Request, typename Response>
  Response call(grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&, Response*),
                const Request& request) {
    grpc::ClientContext context;
    Response response;
    status = (stub.get()->*method)(&context, request, &response);
    return response;
  }

  // One request and one reply, as bytes, to any service.
  std::string call_raw(const std::string& method, const std::string& request) {
    grpc::GenericStub generic(channel);
    grpc::ClientContext context;
    grpc::Slice slice(request);
    const grpc::ByteBuffer in(&slice, 1);
    grpc::ByteBuffer out;
    std::promise<grpc::Status> done;
    generic.UnaryCall(&context, method, {}, &in, &out,
                      [&](const grpc::Status& result) { done.set_value(result); });
    status = done.get_future().get();
    return out.DumpToSingleSlice(&slice).ok() ? std::string(slice.begin(), slice.end()) : "";
  }

  static v1::CreateRequest create_request(const std::string& name, std::int64_t size) {
    v1::CreateRequest request;
    request.set_name(name);
    request.add_shape(size);
    return request;
  }

  Fd dial_fd_socket() const {
    return connect_to(fd_socket_path(daemon.socket()), SOCK_SEQPACKET, Deadline(10s));
  }

  std::pair<shm::FdReply, Fd> redeem(std::span<const std::byte> request) const {
    const Fd socket = dial_fd_socket();
    require(send_packet(socket.get(), request, {}) &&
            wait_for_events(socket.get(), POLLIN, Deadline(60s)));
    shm::FdReply reply;
    Fd fd = std::move(receive_packet(socket.get(), writable_bytes_of(reply), 2).value().fds[0]);
    return {reply, std::move(fd)};
  }

  static shm::FdRequest request_for(const v1::Segment& segment) {
    return {.segment = segment.id(), .ticket = proto::decode_ticket(segment.ticket())};
  }

  std::shared_ptr<grpc::Channel> channel =
      grpc::CreateChannel("unix:" + daemon.socket(), grpc::InsecureChannelCredentials());
  std::unique_ptr<Stub> stub = v1::TensorService::NewStub(channel);
  grpc::Status status;
};

TEST_F(StockClient, CreatesAndReadsThroughADescriptor) {
  store.create("first", {3});
  v1::CreateRequest request = create_request("x", 2);
  request.mutable_fill()->set_double_value(1.5);
  const v1::Entry entry = call(&Stub::Create, request).entry();
  ASSERT_TRUE(status.ok()) << status.error_message();
  store.open("x")[1].add_(1);
  const Fd fd = redeem(bytes_of(request_for(entry.segment()))).second;
  std::array<float, 2> values{};
  read_at(fd.get(), writable_bytes_of(values),
          shm::read_header(fd.get(), entry.segment().id()).data_offset +
              entry.contents().members(0).storage().byte_offset());
  EXPECT_THAT(values, ElementsAre(1.5, 2.5));
}

TEST_F(StockClient, GetsStandardCodesAndDetails) {
  const auto expect = [&](const v1::CreateRequest& request, grpc::StatusCode code,
                          ErrorCode detail) {
    call(&Stub::Create, request);
    EXPECT_EQ(status.error_code(), code) << status.error_message();
    EXPECT_EQ(proto::decode_status_details(status.error_details()), detail);
  };
  store.create("x", {});
  expect(create_request("x", 1), grpc::ALREADY_EXISTS, ErrorCode::kAlreadyExists);
  expect(create_request("a:b", 1), grpc::INVALID_ARGUMENT, ErrorCode::kInvalidArgument);
  expect(create_request("y", -1), grpc::INVALID_ARGUMENT, ErrorCode::kInvalidArgument);
  expect(create_request("y", INT64_MAX), grpc::INVALID_ARGUMENT, ErrorCode::kInvalidArgument);
  expect(create_request("y", 1LL << 50), grpc::RESOURCE_EXHAUSTED, ErrorCode::kOutOfMemory);
  v1::CreateRequest odd = create_request("y", 1);
  odd.set_dtype(static_cast<v1::DType>(256 + 12));
  expect(odd, grpc::INVALID_ARGUMENT, ErrorCode::kInvalidArgument);
  call_raw("/tensord.v1.TensorService/Create", "\xff\xff\xff");
  EXPECT_FALSE(status.ok());
  EXPECT_EQ(store.list().size(), 1);
}

TEST_F(StockClient, ARetryIsAppliedOnceEvenAcrossARestart) {
  v1::CreateRequest create = create_request("x", 1);
  create.set_request_id(1);
  const std::uint64_t revision = call(&Stub::Create, create).entry().revision();
  daemon.kill();
  daemon.start();
  ASSERT_TRUE(eventually([&] { return call(&Stub::Ping, {}), status.ok(); }));
  EXPECT_EQ(call(&Stub::Create, create).entry().revision(), revision);

  v1::DeleteRequest remove;
  remove.set_name("x");
  remove.set_request_id(2);
  call(&Stub::Delete, remove);
  store.create("x", {5});
  call(&Stub::Delete, remove);
  EXPECT_TRUE(status.ok());
  EXPECT_EQ(store.open("x").numel(), 5);
}

TEST_F(StockClient, CommitChecksTheTicketAndEveryRange) {
  v1::AllocateRequest allocate;
  allocate.set_kind(v1::KIND_TENSOR);
  allocate.add_byte_sizes(24);
  const v1::AllocateResponse allocated = call(&Stub::Allocate, allocate);
  const Fd held = redeem(bytes_of(request_for(allocated.segment()))).second;
  const auto commit = [&](const std::function<void(v1::CommitRequest&, v1::Member&)>& change) {
    v1::CommitRequest request;
    request.set_name("x");
    request.set_kind(v1::KIND_TENSOR);
    *request.mutable_segment() = allocated.segment();
    v1::Member& member = *request.mutable_contents()->add_members();
    proto::encode(
        Member{"", proto::decode(allocated.storages(0)), {DType::kFloat32, {3, 2}, {1, 3}, 0}},
        member);
    change(request, member);
    call(&Stub::Commit, request);
    return status.error_code();
  };
  EXPECT_EQ(commit([](auto& r, auto&) { r.mutable_segment()->set_ticket(std::string(16, 'x')); }),
            grpc::NOT_FOUND);
  EXPECT_EQ(commit([](auto& r, auto&) { r.set_kind(v1::KIND_BUNDLE); }), grpc::INVALID_ARGUMENT);
  EXPECT_EQ(commit([](auto& r, auto&) { r.clear_contents(); }), grpc::INVALID_ARGUMENT);
  EXPECT_EQ(commit([](auto& r, auto&) { r.set_if_revision(3); }), grpc::ABORTED);
  EXPECT_EQ(commit([](auto&, auto& m) { m.set_byte_offset(4); }), grpc::INVALID_ARGUMENT);
  EXPECT_EQ(commit([](auto&, auto& m) { m.set_byte_offset(UINT64_MAX - 3); }),
            grpc::INVALID_ARGUMENT);
  EXPECT_EQ(commit([](auto&, auto& m) { m.mutable_storage()->set_byte_size(UINT64_MAX); }),
            grpc::INVALID_ARGUMENT);
  EXPECT_EQ(commit([](auto&, auto& m) { m.mutable_storage()->set_lock_slot(1 << 20); }),
            grpc::INVALID_ARGUMENT);
  EXPECT_EQ(commit([](auto&, auto&) {}), grpc::OK);

  // A named tensor need not be contiguous, and is saved row-major all the same.
  const TemporaryFolder folder;
  store.open("x").t().copy_(arange(kUnnamed, {2, 3}));
  store.save("x", folder / "x");
  store.load("saved", folder / "x");
  EXPECT_THAT(store.open("saved:x").tolist<int>(), ElementsAre(0, 3, 1, 4, 2, 5));
}

TEST_F(StockClient, HealthAndReflectionAnswer) {
  EXPECT_EQ(call_raw("/grpc.health.v1.Health/Check", ""), "\x08\x01");  // SERVING
  const std::string list_services("\x3a\x00", 2);
  EXPECT_THAT(
      call_raw("/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo", list_services),
      HasSubstr("tensord.v1.TensorService"));
}

TEST_F(StockClient, TheFdSocketRefusesBadRequestsAndWaitsForNobody) {
  shm::FdRequest request =
      request_for(call(&Stub::Create, create_request("x", 1)).entry().segment());
  const Fd silent = dial_fd_socket();
  const Fd deaf = dial_fd_socket();
  for (int i = 0; i < 2000; ++i) send_packet(deaf.get(), bytes_of(request), {});
  EXPECT_EQ(redeem(bytes_of('?')).first.error, static_cast<std::uint32_t>(ErrorCode::kUnsupported));
  EXPECT_TRUE(redeem(bytes_of(request)).second);
  request.ticket[1] ^= 1;
  const auto [reply, fd] = redeem(bytes_of(request));
  EXPECT_EQ(reply.error, static_cast<std::uint32_t>(ErrorCode::kNotFound));
  EXPECT_FALSE(fd);
}

TEST_F(StockClient, ScribblingOnOrTruncatingASegmentDoesNotHarmTheDaemon) {
  const Tensor other = store.create("other", {kMiB});
  for (const bool truncates : {false, true}) {
    const v1::Entry entry = call(&Stub::Create, create_request("x", kMiB)).entry();
    {
      const Fd fd = redeem(bytes_of(request_for(entry.segment()))).second;
      write_at(fd.get(), std::vector(stat_file(fd.get()).st_size, std::byte{0xFF}), 0);
      ASSERT_TRUE(!truncates || ftruncate(fd.get(), 0) == 0);
    }
    EXPECT_ERROR(kUnavailable, "damaged", store.open("x"));
    store.remove("x");
    EXPECT_EQ(store.create(kUnnamed, {kMiB}).add_(other)[kMiB - 1].item<int>(), 0);
  }
}

}  // namespace
}  // namespace tensord::test
