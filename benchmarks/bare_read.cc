// The floor of a Read: a grpc++ server that looks nothing up and copies nothing, but answers each
// with the same 128 KiB. It runs until it is killed.
//
//   bare_read SOCKET
#include <grpcpp/server_builder.h>

#include "tensord/v1/tensord.grpc.pb.h"

namespace {

namespace v1 = tensord::v1;

class Repeater final : public v1::TensorService::Service {
 public:
  Repeater() { response_.set_data(std::string(128 << 10, 'x')); }

 private:
  grpc::Status Read(grpc::ServerContext* /*context*/, const v1::ReadRequest* /*request*/,
                    grpc::ServerWriter<v1::ReadResponse>* writer) override {
    writer->WriteLast(response_, {});
    return grpc::Status::OK;
  }

  v1::ReadResponse response_;
};

}  // namespace

int main(int argc, char** argv) {
  if (argc != 2) return 2;
  Repeater repeater;
  const auto server =
      grpc::ServerBuilder()
          .AddListeningPort("unix:" + std::string(argv[1]), grpc::InsecureServerCredentials())
          .SetSyncServerOption(grpc::ServerBuilder::MAX_POLLERS, 8)  // As the daemon has it.
          .RegisterService(&repeater)
          .BuildAndStart();
  if (!server) return 1;
  server->Wait();
}
