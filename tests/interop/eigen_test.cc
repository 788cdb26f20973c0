#include <tensord/eigen.h>

#include <random>

#include "tests/support/store_test.h"

namespace tensord::test {
namespace {

using Eigen::MatrixXf;
using Eigen::VectorXf;
using RowMajorXf = Eigen::Matrix<float, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;

class EigenViews : public StoreTest {
 protected:
  // Element by element, which is how Eigen defines it.
  template <typename Dense>
  void expect_stored_as_it_is(const Dense& values) const {
    std::vector<float> expected;
    for (Eigen::Index i = 0; i < values.rows(); ++i) {
      for (Eigen::Index j = 0; j < values.cols(); ++j) expected.push_back(values(i, j));
    }
    const Tensor stored = store.put(kUnnamed, values);
    EXPECT_EQ(stored.tolist<float>(), expected);
    EXPECT_EQ(stored.shape(), Dense::IsVectorAtCompileTime ? Shape{values.size()}
                                                           : Shape({values.rows(), values.cols()}));
  }

  template <typename Map>
  static void expect_same_elements(const Map& map, const Tensor& tensor) {
    ASSERT_EQ(Shape({map.rows(), map.cols()}), tensor.shape());
    for (Eigen::Index i = 0; i < map.rows(); ++i) {
      for (Eigen::Index j = 0; j < map.cols(); ++j)
        ASSERT_EQ(&map.coeffRef(i, j), &tensor.at<float>({i, j}));
    }
  }
};

TEST_F(EigenViews, OperandsHaveEigensElements) {
  const MatrixXf m = MatrixXf::Random(5, 4);
  const RowMajorXf r = m;
  expect_stored_as_it_is(m);
  expect_stored_as_it_is(r);
  expect_stored_as_it_is(m.row(1));
  expect_stored_as_it_is(r.col(2));
  expect_stored_as_it_is(r.row(2));
  expect_stored_as_it_is(m.transpose());
  expect_stored_as_it_is(m.diagonal());
  expect_stored_as_it_is(m.row(1).segment(1, 2));
  expect_stored_as_it_is(r.block(1, 1, 3, 2));
  expect_stored_as_it_is(m.block(1, 1, 1, 3));
  expect_stored_as_it_is(m(Eigen::seq(0, 4, 2), Eigen::seq(3, 0, -1)));
  expect_stored_as_it_is(m.array() * 2);
  expect_stored_as_it_is(m.reverse());
  expect_stored_as_it_is(MatrixXf(0, 3));
  expect_stored_as_it_is(Eigen::Matrix2f{{1, 2}, {3, 4}});
  EXPECT_EQ(from_eigen(m.row(1)).data, &m(1, 0));

  const Tensor t = store.create(kUnnamed, {2, 4});
  t[0] = m.row(0);
  t[0] -= r.row(0);
  EXPECT_THAT(t[0].tolist<float>(), testing::Each(0));
}

TEST_F(EigenViews, AMapShowsTheTensorsOwnElements) {
  const Tensor base = arange(kUnnamed, {400});
  std::mt19937 random(0);  // NOLINT(cert-msc51-cpp): every run has the same cases
  const auto below = [&](int end) { return std::int64_t(random() % end); };
  for (int round = 0; round < 300; ++round) {
    const Tensor t = base.as_strided({below(6), below(6)}, {below(9), below(9)}, below(50));
    expect_same_elements(to_eigen<MatrixXf>(t), t);
    expect_same_elements(to_eigen<RowMajorXf>(t), t);
    const std::vector<float> values = t.tolist<float>();
    const Eigen::Map<const RowMajorXf> dense(values.data(), t.size(0), t.size(1));
    const auto map = to_eigen<const MatrixXf>(t);
    ASSERT_TRUE(MatrixXf(map * map.transpose()) == MatrixXf(dense * dense.transpose())) << t;
    ASSERT_EQ(store.put(kUnnamed, map).tolist<float>(), values);
  }
}

TEST_F(EigenViews, VectorsAndOtherTypes) {
  const Tensor t = arange(kUnnamed, {3, 2});
  to_eigen<VectorXf>(t.select(1, 1)) *= 10;
  to_eigen<Eigen::RowVector2f, 1>(t[0]).array() += 1;
  EXPECT_THAT(t.tolist<float>(), ElementsAre(1, 11, 2, 30, 4, 50));
  expect_same_elements(to_eigen<RowMajorXf, 1>(t), t);

  const Tensor half = t.to(DType::kBFloat16);
  const auto map = to_eigen<Eigen::MatrixX<Eigen::bfloat16>>(half);
  EXPECT_EQ(static_cast<float>(map(2, 1)), 50);
  EXPECT_EQ(from_eigen(map).dtype, DType::kBFloat16);
}

TEST_F(EigenViews, WhatIsMadeOfATemporaryKeepsItsMemory) {
  const auto row = to_eigen<MatrixXf>(arange(kUnnamed, {1024, 1024})).row(1);
  const auto twice = to_eigen<VectorXf>(arange(kUnnamed, {kMiB})) * 2;
  const Operand matrix = MatrixXf(MatrixXf::Constant(2, 2, 7));
  const Operand map = to_eigen<VectorXf>(arange(kUnnamed, {kMiB})).tail(1);
  store.create(kUnnamed, {kMiB}, DType::kFloat32, {.fill = -1});
  EXPECT_EQ(row(5), 1029);
  EXPECT_EQ(twice(kMiB - 1), 2 * (kMiB - 1));
  EXPECT_THAT(store.put(kUnnamed, matrix).tolist<float>(), testing::Each(7));
  EXPECT_EQ(store.put(kUnnamed, map).item<float>(), kMiB - 1);
}

TEST_F(EigenViews, RefusesWhatTheTypeCannotShow) {
  const Tensor t = arange("t", {3, 2});
  EXPECT_ERROR(kInvalidArgument, "accessed as float64", to_eigen<Eigen::MatrixXd>(t));
  EXPECT_ERROR(kInvalidArgument, "[2] needs two dimensions", to_eigen<MatrixXf>(t[0]));
  EXPECT_ERROR(kInvalidArgument, "fixed size", to_eigen<VectorXf>(t));
  EXPECT_ERROR(kInvalidArgument, "fixed size", to_eigen<Eigen::Matrix2f>(t));
  EXPECT_ERROR(kInvalidArgument, "inner stride of 2", to_eigen<MatrixXf, 1>(t));
  const Tensor readonly = store.open("t", {.readonly = true});
  EXPECT_ERROR(kPermissionDenied, "read-only", to_eigen<MatrixXf>(readonly));
  EXPECT_EQ(to_eigen<const MatrixXf>(readonly).sum(), 15);
  tear(t);
  EXPECT_ERROR(kTorn, "torn", to_eigen<MatrixXf>(t));
}

}  // namespace
}  // namespace tensord::test
