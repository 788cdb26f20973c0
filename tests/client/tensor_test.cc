// Views, copies and ops through the public interface. Expected values are PyTorch's.
#include "tests/support/store_test.h"

namespace tensord::test {
namespace {

using Tensors = StoreTest;
using Longs = std::vector<std::int64_t>;

TEST_F(Tensors, ViewsShareStorageAndLock) {
  const Tensor x = arange("x", {2, 3, 4});
  const auto check = [&](const Tensor& view, const Shape& shape, const Strides& strides,
                         std::int64_t offset) {
    EXPECT_EQ(std::tuple(view.shape(), view.stride(), view.storage_offset()),
              std::tie(shape, strides, offset));
    EXPECT_TRUE(view.shares_storage(x));
    EXPECT_EQ(view.data<float>(), x.data<float>() + offset);
  };
  check(x[-1], {3, 4}, {4, 1}, 12);
  check(x.select(2, 1), {2, 3}, {12, 4}, 1);
  check(x.narrow(1, -2, 2), {2, 2, 4}, {12, 4, 1}, 4);
  check(x.slice(2, 1, Tensor::kEnd, 2), {2, 3, 2}, {12, 4, 2}, 1);
  check(x.view({4, -1}), {4, 6}, {6, 1}, 0);
  check(x.slice(2, 0, 2).view({6, 2}), {6, 2}, {4, 1}, 0);
  check(x.transpose(0, -1), {4, 3, 2}, {1, 4, 12}, 0);
  check(x[0].t(), {4, 3}, {1, 4}, 0);
  check(x.permute({2, 0, 1}).flatten(1), {4, 6}, {1, 4}, 0);
  check(x[1][0].expand_as(x), {2, 3, 4}, {0, 0, 1}, 12);
  check(x.unsqueeze(1), {2, 1, 3, 4}, {12, 12, 4, 1}, 0);
  check(x.narrow(0, 1, 1).squeeze(), {3, 4}, {4, 1}, 12);
  check(x.chunk(2, 1).at(1), {2, 1, 4}, {12, 4, 1}, 8);
  check(x.split(3, 2).at(1), {2, 3, 1}, {12, 4, 1}, 3);
  check(x.reshape({24}).contiguous().to(DType::kFloat32).cpu(), {24}, {1}, 0);
  x[1].add_(1);
  EXPECT_EQ(x.version(), 1);
}

TEST_F(Tensors, BadViewsAreRefused) {
  const Tensor x = arange("x", {2, 3});
  EXPECT_ERROR(kInvalidArgument, "out of range", x[2]);
  EXPECT_ERROR(kInvalidArgument, "out of range", x.select(2, 0));
  EXPECT_ERROR(kInvalidArgument, "out of range", x.narrow(1, 1, INT64_MAX));
  EXPECT_ERROR(kInvalidArgument, "out of range", x.narrow(1, 1, 2).narrow(1, 1, 2));
  EXPECT_ERROR(kInvalidArgument, "positive", x.slice(0, 0, 2, -1));
  EXPECT_ERROR(kInvalidArgument, "cannot hold", x.view({4, -1}));
  EXPECT_ERROR(kInvalidArgument, "use reshape", x.t().view({6}));
  EXPECT_ERROR(kInvalidArgument, "once", x.permute({0, 0}));
  EXPECT_ERROR(kInvalidArgument, "cannot expand", x.expand({4, 3}));
  EXPECT_ERROR(kInvalidArgument, "overflows", x.expand({1LL << 62, 2, 3}));
  EXPECT_ERROR(kInvalidArgument, "outside its storage", x.as_strided({2}, {INT64_MAX}));
  EXPECT_ERROR(kInvalidArgument, "do not add up", x.split_with_sizes({1, 2}));
  EXPECT_ERROR(kInvalidArgument, "outside the shape", x.at<float>({0, 3}));
  EXPECT_ERROR(kInvalidArgument, "accessed as int32", x.span<int>());
  EXPECT_ERROR(kInvalidArgument, "not contiguous", x.t().span<float>());
  EXPECT_ERROR(kInvalidArgument, "6 elements", x.item());
  EXPECT_ERROR(kInvalidArgument, "undefined", Tensor().shape());
  EXPECT_ERROR(kUnsupported, "CUDA", x.cuda());
}

TEST_F(Tensors, ResizeChangesOneHandleWithinTheStorage) {
  const Tensor x = arange("x", {2, 3});
  Tensor y = x;
  EXPECT_THAT(y.resize_({2, 2}).tolist<int>(), ElementsAre(0, 1, 2, 3));
  EXPECT_EQ(x.shape(), (Shape{2, 3}));
  EXPECT_EQ(y.resize_({6})[5].item<int>(), 5);
  EXPECT_ERROR(kInvalidArgument, "cannot grow", y.resize_({7}));
  EXPECT_ERROR(kInvalidArgument, "cannot grow", x[1].resize_({4}));
  EXPECT_EQ(y.shape(), Shape{6});
}

TEST_F(Tensors, CopiesAreUnnamedAndLeaveTheSourceAlone) {
  const Tensor x = arange("x", {2, 2});
  for (const Tensor& copy :
       {x.t().clone(), x.t().contiguous(), x.t().reshape({4}), x.t().to(DType::kInt8)}) {
    EXPECT_THAT(copy.tolist<int>(), ElementsAre(0, 2, 1, 3));
    EXPECT_TRUE(copy.name().empty() && copy.is_contiguous() && !copy.shares_storage(x));
  }
  EXPECT_THAT((10 - x * 2 + x[1]).tolist<int>(), ElementsAre(12, 11, 8, 7));
  const Tensor integers = x.to(DType::kInt32);
  EXPECT_EQ((integers + 1).dtype(), DType::kInt32);
  EXPECT_THAT((integers / 2).tolist<float>(), ElementsAre(0, 0.5, 1, 1.5));
  const Tensor joined = cat({integers, x.narrow(1, 0, 1)}, -1);
  EXPECT_EQ(joined.dtype(), DType::kFloat32);
  EXPECT_THAT(joined.tolist<int>(), ElementsAre(0, 1, 0, 2, 3, 2));
  EXPECT_ERROR(kInvalidArgument, "differ outside", cat({x, x[0]}));
  EXPECT_ERROR(kInvalidArgument, "do not broadcast", x + joined);
  EXPECT_EQ(x.version(), 0);
  EXPECT_EQ(store.list().size(), 1);
}

TEST_F(Tensors, EveryOpIsWiredToItsKernel) {
  const Tensor x = store.put("x", std::vector<double>{-4, 1, 9});
  const Tensor y = store.put("y", std::vector<double>{1, 2, 4});
  EXPECT_THAT(x.add_(y, 2).sub_(y, 3).mul_(y).div_(2).tolist<double>(), ElementsAre(-2.5, -1, 10));
  EXPECT_THAT(x.abs_().pow_(2).sqrt_().neg_().clamp_(-5, -2).tolist<double>(),
              ElementsAre(-2.5, -2, -5));
  EXPECT_THAT(x.lerp_(y, 0.5).addcmul_(y, y, 2).addcdiv_(y, 4, -4).tolist<double>(),
              ElementsAre(0.25, 6, 27.5));
  EXPECT_THAT(x.sub_(1).relu_().div_(2, Rounding::kFloor).tolist<double>(), ElementsAre(0, 2, 13));
  EXPECT_THAT(x.masked_fill_(std::array{true, false, true}, 7).tolist<double>(),
              ElementsAre(7, 2, 7));
  EXPECT_THAT(x.index_add_(0, Longs{1, 1, 0}, y, 10).tolist<double>(), ElementsAre(47, 32, 7));
  EXPECT_THAT(x.index_copy_(0, Longs{2, 0, 1}, y).tolist<double>(), ElementsAre(2, 4, 1));
  EXPECT_THAT(x.zero_().exp_().log_().tolist<double>(), ElementsAre(0, 0, 0));
  EXPECT_THAT(x.uniform_(2, 3).tolist<int>(), ElementsAre(2, 2, 2));
  EXPECT_THAT(x.normal_(5, 0).tolist<double>(), ElementsAre(5, 5, 5));
  x.copy_(y) += 1;
  x *= y;
  x -= 2;
  x /= 2;
  EXPECT_THAT(x.tolist<double>(), ElementsAre(0, 2, 9));
  EXPECT_EQ(y.version(), 0);
}

TEST_F(Tensors, ARefusedOpChangesNeitherDataNorVersion) {
  const Tensor x = store.put("x", std::vector<std::int32_t>{1, 2, 3});
  EXPECT_ERROR(kInvalidArgument,
               "add_ \"x\": the tensor has shape [3] but the operand has shape [2]",
               x.add_(Longs{1, 2}));
  EXPECT_ERROR(kInvalidArgument, "cannot be stored in int32", x.add_(0.5));
  EXPECT_ERROR(kInvalidArgument, "rounding mode", x.div_(2));
  EXPECT_ERROR(kInvalidArgument, "division by zero", x.div_(Longs{1, 1, 0}, Rounding::kTrunc));
  EXPECT_ERROR(kInvalidArgument, "does not fit", x.fill_(1LL << 31));
  EXPECT_ERROR(kInvalidArgument, "repeats elements", x.expand({2, 3}).add_(1));
  EXPECT_ERROR(kInvalidArgument, "index 3 is out of range", x.index_add_(0, Longs{0, 1, 3}, x));
  EXPECT_ERROR(kInvalidArgument, "must be bool", x.masked_fill_(x, 0));
  EXPECT_ERROR(kInvalidArgument, "not defined for int32", x.normal_());
  EXPECT_ERROR(kUnsupported, "no arithmetic", x.to(DType::kFloat8E5M2).add_(1));
  EXPECT_THAT(x.tolist<int>(), ElementsAre(1, 2, 3));
  EXPECT_EQ(x.version(), 0);
}

TEST_F(Tensors, IntegersWrapAndNeverTrap) {
  const Tensor x = store.put("x", Longs{INT64_MIN, INT64_MAX, -7});
  EXPECT_THAT(x.div_(-1, Rounding::kFloor).tolist<std::int64_t>(),
              ElementsAre(INT64_MIN, -INT64_MAX, 7));
  EXPECT_THAT(x.sub_(1).tolist<std::int64_t>(), ElementsAre(INT64_MAX, INT64_MIN, 6));
  const Tensor bytes = store.put(kUnnamed, std::vector<std::uint8_t>{0, 200});
  EXPECT_THAT(bytes.clamp_(-1, 300).tolist<int>(), ElementsAre(0, 200));
}

TEST_F(Tensors, AnOverlappingOperandActsAsIfCopiedFirst) {
  constexpr std::int64_t kCount = 100'000;
  const Tensor x = arange("x", {kCount});
  // Through a second mapping, whose addresses say nothing of the overlap.
  const Tensor alias = store.open("x", {.readonly = true});
  x.narrow(0, 1, kCount - 1).add_(alias.narrow(0, 0, kCount - 1));
  for (std::int64_t i = 1; i < kCount; ++i)
    ASSERT_EQ(x.span<float>()[i], static_cast<float>(2 * i - 1));
  const Tensor square = arange(kUnnamed, {2, 2});
  EXPECT_THAT(square.sub_(square.t()).tolist<int>(), ElementsAre(0, -1, 1, 0));
}

}  // namespace
}  // namespace tensord::test
