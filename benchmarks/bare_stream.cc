// The peer of a pull: grpc++ at both ends of a loopback connection. One process sends the same
// 1 MiB message again and again, and the other throws it away. Prints the seconds for 256 MiB.
#include <grpcpp/create_channel.h>
#include <grpcpp/server_builder.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>

#include "tensord/v1/tensord.grpc.pb.h"

namespace {

namespace v1 = tensord::v1;

constexpr int kMessages = 256;

class Sender final : public v1::TensorService::Service {
  grpc::Status Export(grpc::ServerContext* /*context*/, const v1::ExportRequest* /*request*/,
                      grpc::ServerWriter<v1::ExportResponse>* writer) override {
    v1::ExportResponse response;
    response.set_data(std::string(1 << 20, 'x'));
    for (int i = 0; i < kMessages; ++i) writer->Write(response);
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

// Negative if it fails.
double seconds_to_receive(v1::TensorService::Stub& stub) {
  const auto start = std::chrono::steady_clock::now();
  grpc::ClientContext context;
  const auto reader = stub.Export(&context, {});
  int count = 0;
  for (v1::ExportResponse response; reader->Read(&response);) ++count;
  if (!reader->Finish().ok() || count != kMessages) return -1;
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

}  // namespace

int main() {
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
  seconds_to_receive(*stub);  // So that the connection's windows have grown.
  const double seconds = seconds_to_receive(*stub);
  kill(server, SIGKILL);
  waitpid(server, nullptr, 0);
  std::printf("%g\n", seconds);
  return seconds < 0 ? 1 : 0;
}
