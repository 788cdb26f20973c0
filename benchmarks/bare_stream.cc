// The peer of a pull: grpc++ at both ends of a loopback connection. One process sends the same
// 1 MiB message again and again, and the other stores it in huge pages. Prints the seconds for
// 256 MiB.
//
//   bare_stream new|touched     (the memory that it is stored in)
#include <grpcpp/create_channel.h>
#include <grpcpp/server_builder.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>

#include "tensord/v1/tensord.grpc.pb.h"

namespace {

namespace v1 = tensord::v1;

constexpr std::size_t kMessages = 256;
constexpr std::size_t kMessageBytes = 1 << 20;

class Sender final : public v1::TensorService::Service {
  grpc::Status Export(grpc::ServerContext* /*context*/, const v1::ExportRequest* /*request*/,
                      grpc::ServerWriter<v1::ExportResponse>* writer) override {
    v1::ExportResponse response;
    response.set_data(std::string(kMessageBytes, 'x'));
    for (std::size_t i = 0; i < kMessages; ++i) writer->Write(response);
    return grpc::Status::OK;
  }
};

// Tells `report` its port.
void serve(int report) {
  Sender sender;
  int port = 0;
  const auto server = grpc::ServerBuilder()
                          .AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port)
                          .RegisterService(&sender)
                          .BuildAndStart();
  if (server && write(report, &port, sizeof port) == sizeof port) server->Wait();
}

// Null if it fails. The kernel gives it pages as it is touched.
char* new_memory() {
  constexpr std::size_t kBytes = kMessages * kMessageBytes;
  void* const memory =
      mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) return nullptr;
  madvise(memory, kBytes, MADV_HUGEPAGE);
  return static_cast<char*>(memory);
}

// Negative if it fails. Without memory, it throws the messages away.
double seconds_to_receive(v1::TensorService::Stub& stub, char* memory) {
  const auto start = std::chrono::steady_clock::now();
  grpc::ClientContext context;
  const auto reader = stub.Export(&context, {});
  std::size_t count = 0;
  for (v1::ExportResponse response; reader->Read(&response); ++count) {
    if (memory != nullptr && count < kMessages)
      response.data().copy(memory + count * kMessageBytes, kMessageBytes);
  }
  if (!reader->Finish().ok() || count != kMessages) return -1;
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

}  // namespace

int main(int argc, char** argv) {
  char* const memory = new_memory();
  if (argc != 2 || memory == nullptr) return 1;
  const bool is_touched = std::string_view(argv[1]) == "touched";
  std::array<int, 2> ends{};
  if (pipe(ends.data()) != 0) return 1;
  const pid_t server = fork();
  if (server < 0) return 1;
  if (server == 0) return serve(ends[1]), 1;
  close(ends[1]);
  int port = 0;
  if (read(ends[0], &port, sizeof port) != sizeof port) return 1;
  grpc::ChannelArguments direct;
  direct.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  const auto stub = v1::TensorService::NewStub(grpc::CreateCustomChannel(
      "127.0.0.1:" + std::to_string(port), grpc::InsecureChannelCredentials(), direct));
  // So that the connection's windows have grown.
  seconds_to_receive(*stub, is_touched ? memory : nullptr);
  const double seconds = seconds_to_receive(*stub, memory);
  kill(server, SIGKILL);
  waitpid(server, nullptr, 0);
  std::printf("%g\n", seconds);
  return seconds < 0 ? 1 : 0;
}
