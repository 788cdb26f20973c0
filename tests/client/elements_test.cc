// Direct access, temporaries and printing.
#include <sstream>

#include "tests/support/store_test.h"

namespace tensord::test {
namespace {

class Elements : public StoreTest {
 protected:
  // Too large to share a mapping with another tensor.
  Tensor large() const { return arange(kUnnamed, {1024, 1024}); }
};

TEST_F(Elements, AnAccessorFollowsTheStrides) {
  const Tensor x = arange("x", {4, 3, 6}).permute({2, 0, 1}).slice(0, 1, 6, 2);
  const auto a = x.accessor<float, 3>();
  EXPECT_EQ(Shape({a.size(0), a.size(1), a.size(2)}), x.shape());
  for (std::int64_t n = 0; n < x.numel(); ++n) {
    const std::int64_t i = n / 12;
    const std::int64_t j = n / 3 % 4;
    const std::int64_t k = n % 3;
    EXPECT_EQ(&a[i][j][k], &x.at<float>({i, j, k}));
    EXPECT_EQ(&a(i, j, k), &a[i][j][k]);
  }
  EXPECT_ERROR(kInvalidArgument, "N must be 3, not 2", x.accessor<float, 2>());
  EXPECT_ERROR(kInvalidArgument, "accessed as int32", x.accessor<int, 3>());
  EXPECT_ERROR(kPermissionDenied, "const",
               store.open("x", {.readonly = true}).accessor<float, 3>());
  tear(x);
  EXPECT_ERROR(kTorn, "torn", x.accessor<const float, 3>());
}

TEST_F(Elements, AssigningToATemporaryCopies) {
  const Tensor t = arange("t", {3, 2});
  t[0] = t[2];
  t[1][1] = -1;
  t.select(1, 0).slice(0, 1) = std::vector{7, 8};
  store.open("t")[2][1] = 9;
  EXPECT_THAT(t.tolist<float>(), ElementsAre(4, 5, 7, -1, 8, 9));
  EXPECT_EQ(t.version(), 4);
  EXPECT_ERROR(kInvalidArgument, "shape", t[0] = t);

  Tensor handle = t[0];
  handle = t[1];
  EXPECT_EQ(handle.storage_offset(), 2);
  EXPECT_EQ(t.version(), 4);
}

TEST_F(Elements, WhatATemporaryGivesKeepsItsMemory) {
  const auto values = large().span<float>();
  const auto row = large()[1].span<const float>();
  const auto accessor = large().accessor<float, 2>();
  const auto part = large().accessor<float, 2>()[2];
  const float& element = large().at<float>({3, 0});
  const Shape& shape = large().t()[0].shape();
  store.create(kUnnamed, {kMiB}, DType::kFloat32, {.fill = -1});
  EXPECT_EQ(std::span<const float>(values).back(), kMiB - 1);
  EXPECT_EQ(row.front(), 1024);
  EXPECT_EQ(accessor(1, 1), 1025);
  EXPECT_EQ(part[1], 2049);
  EXPECT_EQ(element, 3072);
  EXPECT_EQ(shape, Shape{1024});

  store.publish("b", {{"w", large()}},
                {.metadata = {{"a key that is too long to be inline", "v"}}});
  const auto member = store.bundle("b")["w"].span<const float>();
  const Metadata& metadata = store.bundle("b").metadata();
  store.remove("b");
  EXPECT_EQ(member[5], 5);
  EXPECT_EQ(metadata.begin()->second, "v");
}

TEST_F(Elements, AViewOfAVariableGivesPointers) {
  const Tensor t = arange(kUnnamed, {2, 3});
  const std::span<float> row = t[1].span<float>();
  t.t()[2].at<float>({1}) = -5;
  EXPECT_EQ(t.narrow(0, 1, 1).data<float>(), row.data());
  EXPECT_THAT(row, ElementsAre(3, 4, -5));
}

TEST_F(Elements, ATemporaryMessageOrRowKeepsItsValues) {
  for (const std::int64_t size : {std::int64_t{1}, kMiB}) {
    const Channel channel = store.channel(kUnnamed, {size}, DType::kInt32, {.slots = 1});
    const auto send = [&](int value) {
      Slot slot = channel.send();
      std::ranges::fill(slot.span<int>(), value);
      slot.commit();
    };
    send(1);
    const Tensor first = channel.receive().tensor();
    send(2);
    const auto second = channel.receive().span<const int>();
    send(3);
    EXPECT_EQ(first[-1].item<int>(), 1);
    EXPECT_EQ(second.back(), 2);
  }
  const Table ring = store.table(kUnnamed, {Field::fixed("n", {}, DType::kInt32)}, {.capacity = 1});
  ring.append({{"n", std::vector{4}}});
  const auto row = ring[0].span<int>("n");
  ring.append({{"n", std::vector{5}}});
  EXPECT_EQ(row[0], 4);
}

TEST_F(Elements, AnOperandKeepsATemporaryContainer) {
  std::vector<std::pair<std::string, Operand>> members;
  std::vector<std::pair<std::string, Column>> columns;
  members.emplace_back("vector", std::vector<int>(100, 1));
  members.emplace_back("array", std::array{2, 3});
  members.emplace_back("shaped", ArrayView(std::vector<int>(100, 4), {10, 10}));
  columns.emplace_back("n", std::vector<int>(1, 5));
  columns.emplace_back("list", std::vector<std::vector<int>>{std::vector<int>(100, 6)});
  columns.emplace_back("text", std::vector{std::string(100, 'x')});
  const std::vector<std::vector<int>> reuse(10, std::vector<int>(100, -1));

  store.publish("b", members);
  const Bundle bundle = store.bundle("b");
  EXPECT_THAT(bundle["vector"].tolist<int>(), testing::Each(1));
  EXPECT_THAT(bundle["array"].tolist<int>(), ElementsAre(2, 3));
  EXPECT_THAT(bundle["shaped"].tolist<int>(), testing::Each(4));
  const Table table =
      store.table(kUnnamed, {Field::fixed("n", {}, DType::kInt32),
                             Field::variable("list", DType::kInt32), Field::text("text")});
  table.append(columns);
  const Row row = table[0];
  EXPECT_THAT(row.span<int>("n"), ElementsAre(5));
  EXPECT_THAT(row.span<int>("list"), testing::Each(6));
  EXPECT_EQ(row.text("text"), std::string(100, 'x'));
}

TEST_F(Elements, DLPackOfOurOwnGoesRound) {
  const ArrayView view = from_dlpack(to_dlpack(large().t()[1].slice(0, 0, 2)));
  const ArrayView versioned = from_dlpack(to_dlpack_versioned(large()[0][7]));
  EXPECT_THAT(store.put(kUnnamed, view).tolist<float>(), ElementsAre(1, 1025));
  EXPECT_EQ(store.put(kUnnamed, versioned).item<float>(), 7);
  EXPECT_ERROR(kInvalidArgument, "null", from_dlpack(static_cast<DLManagedTensor*>(nullptr)));
}

TEST_F(Elements, Printing) {
  const Tensor x = store.put("x", ArrayView(std::array{0.1F, -20.0F, 3.5F, 1e-9F}, {2, 2}));
  std::ostringstream out;
  out << x.t() << ' ' << x.dtype() << ' ' << x.device() << ' ' << x[1][0].item() << ' '
      << ErrorCode::kTorn;
  EXPECT_EQ(out.str(),
            "tensord::Tensor([[  0.1,   3.5],\n"
            "                 [  -20, 1e-09]], dtype=float32, name=\"x\") float32 cpu 3.5 Torn");
  EXPECT_EQ(to_string(arange(kUnnamed, {2, 1000}).to(DType::kInt16)),
            "tensord::Tensor([[   0,    1,    2, ...,  997,  998,  999],\n"
            "                 [1000, 1001, 1002, ..., 1997, 1998, 1999]], shape=[2, 1000], "
            "dtype=int16)");
  EXPECT_EQ(to_string(store.put(kUnnamed, std::array{std::complex(0.1F, -2.0F)})[0]),
            "tensord::Tensor((0.1-2j), dtype=complex64)");
  EXPECT_EQ(to_string(store.create(kUnnamed, {0, 3}, DType::kBool)),
            "tensord::Tensor([], shape=[0, 3], dtype=bool)");
  EXPECT_EQ(to_string(store.create(kUnnamed, {1}, DType::kFloat8E8M0FNU)),
            "tensord::Tensor([0], dtype=float8_e8m0fnu)");
  EXPECT_EQ(to_string(Tensor()), "tensord::Tensor(undefined)");
  EXPECT_LT(to_string(x[0][0].expand(Shape(20, 6))).size(), kMiB);

  Child writer = holder([&] { return x.write(); });
  EXPECT_EQ(to_string(x), "tensord::Tensor(..., shape=[2, 2], dtype=float32, name=\"x\")");
  writer.kill();
  EXPECT_EQ(to_string(store.open("x", {.readonly = true})[0]),
            "tensord::Tensor([0.1, -20], dtype=float32, name=\"x\", readonly, torn)");
}

}  // namespace
}  // namespace tensord::test
