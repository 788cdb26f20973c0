// Calls that carry values, from gRPC's own C++ client.
#include <grpcpp/create_channel.h>

#include "benchmarks/suite.h"
#include "tensord/v1/tensord.grpc.pb.h"
#include "tests/support/daemon.h"

namespace tensord::bench {
namespace {

constexpr std::int64_t kRows = 100'000;
constexpr std::int64_t kRowBytes = 512;
constexpr std::int64_t kRowsRead = 256;

using Stub = v1::TensorService::Stub;

std::unique_ptr<Stub> connect_to(const std::string& socket) {
  const auto channel = grpc::CreateChannel("unix:" + socket, grpc::InsecureChannelCredentials());
  test::require(
      channel->WaitForConnected(std::chrono::system_clock::now() + std::chrono::minutes(1)));
  return v1::TensorService::NewStub(channel);
}

Stub& the_daemon() {
  static const auto stub = [] {
    const Tensor rows = shared_store().create("rows", {kRows, kRowBytes}, DType::kUInt8);
    shared_store()
        .table("table", {Field::fixed("row", {kRowBytes}, DType::kUInt8)})
        .append({{"row", rows}});
    return connect_to(shared_store().socket());
  }();
  return *stub;
}

Stub& bare_server() {
  static const test::TemporaryFolder folder;
  static const std::string socket = folder / "socket";
  static const test::Child server([] { test::exec({test::program("bare_read"), socket}); });
  static const auto stub = connect_to(socket);
  return *stub;
}

void stock_ping(benchmark::State& state) {
  Stub& daemon = the_daemon();
  for ([[maybe_unused]] auto _ : state) {
    grpc::ClientContext context;
    v1::PingResponse response;
    test::require(daemon.Ping(&context, {}, &response).ok());
  }
}

template <typename Request, typename Response>
void make_tensors(benchmark::State& state, Request request,
                  grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&, Response*)) {
  Stub& daemon = the_daemon();
  request.add_shape(1024);
  for (int i = 0; [[maybe_unused]] auto _ : state) {
    grpc::ClientContext context;
    Response response;
    request.set_name("new/" + std::to_string(i++));
    test::require((daemon.*method)(&context, request, &response).ok());
  }
  for (const Entry& entry : shared_store().list("new/")) shared_store().remove(entry.name);
}

void stock_put(benchmark::State& state) {
  v1::PutRequest request;
  request.set_data(std::string(4096, 1));
  make_tensors(state, request, &Stub::Put);
}

// In the same kind of slab as a Put's.
void stock_create(benchmark::State& state) {
  v1::CreateRequest request;
  request.set_tracks_holds(true);
  request.set_omit_shm_name(true);
  make_tensors(state, request, &Stub::Create);
}

void stock_read(benchmark::State& state, Stub& (*server)(), const char* name) {
  Stub& stub = server();
  v1::ReadRequest request;
  request.set_name(name);
  for (std::int64_t row = 0; [[maybe_unused]] auto _ : state) {
    request.clear_rows();
    for (int i = 0; i < kRowsRead; ++i)
      request.mutable_rows()->add_values(row = (row + 7919) % kRows);
    grpc::ClientContext context;
    const auto responses = stub.Read(&context, request);
    std::size_t bytes = 0;
    for (v1::ReadResponse response; responses->Read(&response);)
      bytes += (response.fields().empty() ? response.data() : response.fields(0).data()).size();
    test::require(responses->Finish().ok() && bytes == kRowsRead * kRowBytes);
  }
}

void rounds(benchmark::internal::Benchmark* benchmark) {
  benchmark->Iterations(1000)->UseRealTime();
}

BENCHMARK(stock_ping)->Apply(rounds);
BENCHMARK(stock_put)->Apply(rounds);
BENCHMARK(stock_create)->Apply(rounds);
BENCHMARK_CAPTURE(stock_read, tensor, the_daemon, "rows")->Apply(rounds);
BENCHMARK_CAPTURE(stock_read, table, the_daemon, "table")->Apply(rounds);
BENCHMARK_CAPTURE(stock_read, bare, bare_server, "rows")->Apply(rounds);

const bool kCompared = compare({
    {"stock gRPC: `Put` of 4 KiB / an empty RPC", "stock_put", "stock_ping", 1.5},
    {"stock gRPC: `Put` of 4 KiB / `Create`, which has no values", "stock_put", "stock_create"},
    {"stock gRPC: `Read` of 256 rows of 512 bytes / an empty RPC", "stock_read/tensor",
     "stock_ping", 2},
    {"stock gRPC: the same from a table / an empty RPC", "stock_read/table", "stock_ping", 2},
    {"stock gRPC: that `Read` / a bare server's constant reply", "stock_read/tensor",
     "stock_read/bare"},
});

}  // namespace
}  // namespace tensord::bench
