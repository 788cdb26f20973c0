// A program with only the .proto and the CUDA driver.
#include <grpcpp/create_channel.h>

#include "tensord/v1/tensord.grpc.pb.h"
#include "tests/cuda/caller.h"
#include "tests/cuda/fixture.h"

namespace tensord::test {
namespace {

TEST_P(Gpu, AStockClientOpensTheClassicHandle) {
  const auto stub = v1::TensorService::NewStub(
      grpc::CreateChannel("unix:" + daemon.socket(), grpc::InsecureChannelCredentials()));
  v1::CreateRequest request;
  request.set_dtype(v1::D_TYPE_INT32);
  request.set_device("cuda:0");
  request.set_cuda_sharing(v1::CUDA_SHARING_IPC);
  v1::CreateResponse response;
  for (const int value : {6, 7}) {
    request.set_name(std::to_string(value));
    request.mutable_fill()->set_int_value(value);
    grpc::ClientContext context;
    ASSERT_TRUE(stub->Create(&context, request, &response).ok());
  }
  const v1::GpuBuffer& buffer = response.entry().segment().gpu();
  EXPECT_THAT(buffer.device_uuid(),
              testing::MatchesRegex("GPU-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"));
  if (is_simulated()) {
    EXPECT_EQ(buffer.device_uuid(), "GPU-00112233-4455-6677-8899-aabbccddeeff");
  }
  CUipcMemHandle handle{};
  ASSERT_EQ(buffer.ipc_handle().copy(handle.reserved, sizeof handle), sizeof handle);

  const Caller caller;
  CUdeviceptr base = 0;
  ok(caller.ipc_open(&base, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS));
  const v1::Member& member = response.entry().contents().members(0);
  const std::byte* const address =
      cuda::from_device(base + member.storage().byte_offset() + member.byte_offset());
  EXPECT_EQ(caller.read(address), 7);
  EXPECT_EQ(tensorctl({"op", "7", "add_", "1"}).err, "");
  EXPECT_EQ(caller.read(address), 8);
  ok(caller.ipc_close(base));

  request.set_cuda_sharing(static_cast<v1::CudaSharing>(9));
  grpc::ClientContext context;
  EXPECT_EQ(stub->Create(&context, request, &response).error_code(), grpc::INVALID_ARGUMENT);
}

TEST_P(Gpu, TheDaemonRunsAStockClientsCalls) {
  const auto stub = v1::TensorService::NewStub(
      grpc::CreateChannel("unix:" + daemon.socket(), grpc::InsecureChannelCredentials()));
  const Tensor x = integers("x");
  std::array<grpc::ClientContext, 3> contexts;
  std::array<std::int32_t, 2> values = {3, 4};
  v1::WriteRequest write;
  write.set_name("x");
  write.set_data(values.data(), sizeof values);
  v1::WriteResponse written;
  const auto writer = stub->Write(&contexts[0], &written);
  ASSERT_TRUE(writer->Write(write) && writer->WritesDone() && writer->Finish().ok());

  v1::ApplyRequest apply;
  apply.set_name("x");
  apply.set_op(v1::OP_NEG);
  v1::ApplyResponse applied;
  ASSERT_TRUE(stub->Apply(&contexts[1], apply, &applied).ok());
  EXPECT_THAT(x.add_(1).tolist<int>(), ElementsAre(-2, -3));

  v1::ReadRequest read;
  read.set_name("x");
  v1::ReadResponse chunk;
  const auto reader = stub->Read(&contexts[2], read);
  ASSERT_TRUE(reader->Read(&chunk) && reader->Finish().ok());
  chunk.data().copy(reinterpret_cast<char*>(values.data()), sizeof values);
  EXPECT_THAT(values, ElementsAre(-2, -3));
}

}  // namespace
}  // namespace tensord::test
