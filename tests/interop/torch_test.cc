#include <tensord/torch.h>
#include <torch/csrc/jit/api/module.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/linear.h>

#include <random>

#include "tests/support/store_test.h"

namespace tensord::test {
namespace {

struct Net : torch::nn::Module {
  explicit Net(std::int64_t width = 4)
      : linear(register_module("linear", torch::nn::Linear(3, width))),
        norm(register_module("norm", torch::nn::BatchNorm1d(width))) {}

  at::Tensor forward(const at::Tensor& x) { return norm(linear(x)); }

  torch::nn::Linear linear;
  torch::nn::BatchNorm1d norm;
};

struct Tied : torch::nn::Module {
  at::Tensor a = register_parameter("a", at::rand({2}));
  at::Tensor b = register_parameter("b", a);
};

using Libtorch = StoreTest;

TEST_F(Libtorch, EveryDTypeGoesBothWays) {
  const std::vector<std::pair<at::ScalarType, std::string>> types = {
      {at::kBool, "bool"},
      {at::kByte, "uint8"},
      {at::kUInt16, "uint16"},
      {at::kUInt32, "uint32"},
      {at::kUInt64, "uint64"},
      {at::kChar, "int8"},
      {at::kShort, "int16"},
      {at::kInt, "int32"},
      {at::kLong, "int64"},
      {at::kHalf, "float16"},
      {at::kBFloat16, "bfloat16"},
      {at::kFloat, "float32"},
      {at::kDouble, "float64"},
      {at::kComplexFloat, "complex64"},
      {at::kComplexDouble, "complex128"},
      {at::kFloat8_e4m3fn, "float8_e4m3fn"},
      {at::kFloat8_e5m2, "float8_e5m2"},
      {at::kFloat8_e4m3fnuz, "float8_e4m3fnuz"},
      {at::kFloat8_e5m2fnuz, "float8_e5m2fnuz"},
      {at::kFloat8_e8m0fnu, "float8_e8m0fnu"},
      {at::kFloat4_e2m1fn_x2, "float4_e2m1fn_x2"}};
  for (const auto& [type, name] : types) {
    const at::Tensor bytes = at::randint(2, {3, 32}, at::kByte);
    const Tensor stored = store.put(kUnnamed, bytes.view(type));
    EXPECT_EQ(stored.dtype(), parse_dtype(name));
    EXPECT_EQ(to_torch(stored).scalar_type(), type);
    EXPECT_TRUE(to_torch(stored).view(at::kByte).equal(bytes)) << name;
  }
}

TEST_F(Libtorch, ViewsShareMemoryWithAnyStrides) {
  const Tensor ours = arange("x", {400});
  const Tensor readonly = store.open("x", {.readonly = true});
  const at::Tensor theirs = at::arange(400, at::kFloat);
  std::mt19937 random(0);  // NOLINT(cert-msc51-cpp): every run has the same cases
  const auto below = [&](int end) { return std::int64_t(random() % end); };
  for (int round = 0; round < 300; ++round) {
    Shape shape(below(4));
    Strides strides(shape.size());
    for (std::int64_t& size : shape) size = below(5);
    for (std::int64_t& stride : strides) stride = below(20);
    const std::int64_t offset = below(50);
    const Tensor view = ours.as_strided(shape, strides, offset);
    const at::Tensor expected = theirs.as_strided(shape, strides, offset);
    ASSERT_TRUE(to_torch(view).equal(expected)) << view;
    ASSERT_TRUE(to_torch(readonly.as_strided(shape, strides, offset)).equal(expected)) << view;
    ASSERT_EQ(store.put(kUnnamed, expected).tolist<float>(), view.tolist<float>());
    if (view.numel() == 0) continue;
    ASSERT_EQ(to_torch(view).data_ptr(), view.data_ptr());
    ASSERT_EQ(from_torch(expected).data, expected.data_ptr());
  }
}

TEST_F(Libtorch, EachSideKeepsTheOthersMemoryAndThenFreesIt) {
  at::Tensor row = to_torch(arange(kUnnamed, {1024, 1024}))[1];
  const Operand kept = at::full({kMiB}, 7.0F).slice(0, 0, 2);
  at::zeros({kMiB});
  EXPECT_EQ(row[5].item<float>(), 1029);
  EXPECT_GE(store.status().unnamed_bytes, 4 * kMiB);
  row.reset();
  EXPECT_TRUE(eventually([&] { return store.status().unnamed_bytes == 0; }));
  EXPECT_THAT(store.put(kUnnamed, kept).tolist<float>(), ElementsAre(7, 7));

  const at::Tensor source = at::ones({2});
  store.put(kUnnamed, source);
  EXPECT_EQ(source.storage().use_count(), 1);
}

TEST_F(Libtorch, WritesToWhatIsReadOnlyStayPrivate) {
  const Tensor x = arange("x", {2});
  EXPECT_EQ(to_torch(store.open("x", {.readonly = true})).add_(5)[1].item<float>(), 6);
  to_torch(x).mul_(3);
  EXPECT_THAT(x.tolist<float>(), ElementsAre(0, 3));
}

TEST_F(Libtorch, LazyAndOddTensors) {
  const at::Tensor z = at::complex(at::ones({1}), at::full({1}, 2.0F));
  EXPECT_EQ(store.put(kUnnamed, z.conj()).item<std::complex<float>>(), std::complex(1.0F, -2.0F));
  EXPECT_EQ(store.put(kUnnamed, at::imag(z.conj())).item<float>(), -2);
  EXPECT_EQ(store.put(kUnnamed, at::ones({}).requires_grad_() * 3).item<float>(), 3);
  EXPECT_ERROR(kUnsupported, "sparse", from_torch(at::eye(2).to_sparse()));
  EXPECT_ERROR(kUnsupported, "meta", from_torch(at::empty({2}, at::kMeta)));
  EXPECT_ERROR(kUnsupported, "undefined", from_torch({}));
  EXPECT_ERROR(kUnsupported, "no dtype", from_torch(at::empty({2}, at::kComplexHalf)));
  EXPECT_ERROR(kUnsupported, "as uint8",
               to_torch(store.create(kUnnamed, {3}, DType::kFloat6E2M3FNPacked)));
  const Tensor torn = arange("torn", {2});
  tear(torn);
  EXPECT_ERROR(kTorn, "torn", to_torch(torn));
}

TEST_F(Libtorch, VersionedDLPack) {
  const Tensor x = arange("x", {2, 3});
  DLManagedTensorVersioned* const lent =
      to_dlpack_versioned(store.open("x", {.readonly = true}).t());
  EXPECT_EQ(lent->version.major, DLPACK_MAJOR_VERSION);
  EXPECT_EQ(lent->flags, DLPACK_FLAG_BITMASK_READ_ONLY);
  EXPECT_TRUE(at::fromDLPackVersioned(lent).equal(to_torch(x).t()));

  const at::Tensor source = at::arange(4, at::kInt);
  DLManagedTensorVersioned* shifted = at::toDLPackVersioned(source);
  std::int64_t two = 2;
  shifted->dl_tensor.shape = &two;
  shifted->dl_tensor.strides = nullptr;
  shifted->dl_tensor.byte_offset = 8;
  EXPECT_THAT(store.put(kUnnamed, from_dlpack(shifted)).tolist<int>(), ElementsAre(2, 3));

  DLManagedTensorVersioned* const newer = at::toDLPackVersioned(source);
  newer->version.major = 2;
  EXPECT_ERROR(kUnsupported, "DLPack 2", from_dlpack(newer));
  DLManagedTensor* const elsewhere = at::toDLPack(source);
  elsewhere->dl_tensor.device.device_type = kDLROCM;
  EXPECT_ERROR(kUnsupported, "device", from_dlpack(elsewhere));
  EXPECT_EQ(source.use_count(), 1);
  EXPECT_EQ(source.storage().use_count(), 1);
}

TEST_F(Libtorch, AModuleRunsOnABundlesMemory) {
  Net trained;
  const at::Tensor x = at::rand({8, 3});
  trained.forward(x);
  trained.eval();
  store.publish("net", state_of(trained));
  const auto served = std::make_shared<Net>();
  served->eval();
  load_into(served, store.bundle("net"));
  EXPECT_TRUE(served->forward(x).equal(trained.forward(x)));
  served->forward(x).sum().backward();
  EXPECT_TRUE(served->linear->weight.grad().defined());

  const Bundle writable = store.bundle("net", {.readonly = false});
  writable["linear.bias"].fill_(9);
  EXPECT_EQ(served->linear->bias[0].item<float>(), 9);

  const torch::nn::Linear part(3, 4);
  load_into(part, writable, "linear.");
  EXPECT_EQ(part->weight.data_ptr(), writable["linear.weight"].data_ptr());

  torch::jit::Module script("Script");
  script.register_parameter("weight", at::zeros({4, 3}), false);
  script.register_buffer("bias", at::zeros({4}));
  load_into(script, writable, "linear.");
  EXPECT_EQ(script.attr("bias").toTensor()[0].item<float>(), 9);
}

TEST_F(Libtorch, AModuleThatDiffersIsLeftAlone) {
  auto state = state_of(Net());
  const auto refuses = [&](const Net& net, const char* why) {
    const at::Tensor before = net.linear->weight.clone();
    store.publish("net", state);
    EXPECT_ERROR(kInvalidArgument, why, load_into(net, store.bundle("net")));
    EXPECT_TRUE(net.linear->weight.equal(before));
  };
  refuses(Net(5), "but the module has float [5, 3]");
  state.emplace_back("more", at::ones({1}));
  refuses(Net(), "no place for \"more\"");
  state.erase(state.end() - 2, state.end());
  refuses(Net(), "no member \"norm.num_batches_tracked\"");

  const Tied tied;
  store.publish("tied", {{"a", at::ones({2})}, {"b", at::zeros({2})}});
  EXPECT_ERROR(kInvalidArgument, "ties \"b\"", load_into(tied, store.bundle("tied")));
  const Tied other;
  store.publish("tied", state_of(other));
  load_into(tied, store.bundle("tied"));
  EXPECT_TRUE(tied.b.equal(other.a));
}

}  // namespace
}  // namespace tensord::test
