// The GPU's kernels against the CPU's, which other tests hold to PyTorch.
#include <cmath>
#include <random>

#include "core/dtypes.h"
#include "core/text.h"
#include "tests/cuda/fixture.h"

namespace tensord::test {
namespace {

// The dtypes from 1 to this number have values, and the rest are opaque.
constexpr int kNumericDTypes = static_cast<int>(DType::kComplex128);

using T = const Tensor&;
using Complex = std::complex<double>;

struct Op {
  const char* name;
  // Whether the two may differ in rounding: by their maths libraries, or on a CPU that cannot fuse
  // a multiply and an add. The rest agree in every bit, as all do on integers.
  bool rounds;
  void (*run)(T a, T b, T c);
};

// The first of the elements, as a tensor without dimensions.
Tensor first(Tensor t) {
  while (t.dim() > 0) t = t[0];
  return t;
}

Tensor indices(T beside, std::int64_t count, bool repeated) {
  std::vector<std::int64_t> values(count);
  for (std::int64_t i = 0; i < count; ++i) values[i] = repeated ? i * i % 3 % count : count - 1 - i;
  return beside.store().put(kUnnamed, values, {.device = beside.device()});
}

constexpr std::array<Op, 39> kOps = {{
    {"fill", false, [](T a, T, T) { a.fill_(3); }},
    {"fill from a tensor", false, [](T a, T b, T) { a.fill_(first(b)); }},
    {"fill expanded", false,
     [](T a, T, T) {
       a.unsqueeze(0).expand_as(cat({a.unsqueeze(0), a.unsqueeze(0)})).zero_();
     }},
    {"copy", false, [](T a, T b, T) { a.copy_(b); }},
    {"copy a number", false, [](T a, T, T) { a.copy_(2.5); }},
    {"copy from the host", false, [](T a, T b, T) { a.copy_(b.cpu()); }},
    {"masked fill", false,
     [](T a, T b, T) {
       a.masked_fill_(b.to(DType::kFloat32).clone().relu_().to(DType::kBool), 1);
     }},
    {"add", false, [](T a, T b, T) { a.add_(b); }},
    {"add a number", false, [](T a, T, T) { a.add_(3); }},
    {"add from the host", false, [](T a, T b, T) { a.add_(b.cpu()).add_(first(b).cpu()); }},
    {"add an overlap", false, [](T a, T, T) { a.slice(0, 1).add_(a.slice(0, 0, -1)); }},
    {"add scaled", true, [](T a, T b, T) { a.add_(b, 3); }},
    {"sub", false, [](T a, T b, T) { a.sub_(b); }},
    {"sub scaled", true, [](T a, T b, T) { a.sub_(b, 2); }},
    {"mul", false, [](T a, T b, T) { a.mul_(b); }},
    {"mul by one value", false, [](T a, T b, T) { a.mul_(first(b)).mul_(0.1); }},
    {"div", true, [](T a, T b, T) { a.div_(b); }},
    {"div trunc", false, [](T a, T b, T) { a.div_(b, Rounding::kTrunc); }},
    {"div floor", false, [](T a, T b, T) { a.div_(b, Rounding::kFloor); }},
    {"div floor by a number", false, [](T a, T, T) { a.div_(-2, Rounding::kFloor); }},
    {"neg abs", false, [](T a, T, T) { a.neg_().abs_(); }},
    {"sqrt", true, [](T a, T, T) { a.sqrt_(); }},
    {"exp", true, [](T a, T, T) { a.exp_(); }},
    {"log", true, [](T a, T, T) { a.log_(); }},
    {"pow", true, [](T a, T b, T) { a.pow_(b); }},
    {"square", false, [](T a, T, T) { a.pow_(2); }},
    {"cube", true, [](T a, T, T) { a.pow_(3); }},
    {"inverse powers", true, [](T a, T, T) { a.pow_(-1).pow_(-2); }},
    {"inverse root", true, [](T a, T, T) { a.pow_(-0.5); }},
    {"relu", false, [](T a, T, T) { a.relu_(); }},
    {"min", false, [](T a, T b, T) { a.clamp_(std::nullopt, b); }},
    {"clamp", false, [](T a, T b, T c) { a.clamp_(b, c).clamp_(first(b), 2); }},
    {"lerp", true, [](T a, T b, T c) { a.lerp_(b, c).lerp_(b, 0.25); }},
    {"addcmul", true, [](T a, T b, T c) { a.addcmul_(b, c, 2); }},
    {"addcdiv", true, [](T a, T b, T c) { a.addcdiv_(b, c, 2); }},
    {"index add", false,
     [](T a, T b, T) { a.index_add_(-1, indices(a, a.size(-1), true), b.expand_as(a)); }},
    {"index copy", false,
     [](T a, T b,
        T) { a.index_copy_(0, indices(a, a.size(0), a.size(0) % 2 == 0), b.expand_as(a)); }},
    {"uniform", false, [](T a, T, T) { a.uniform_(-1, 3, 7); }},
    {"normal", true, [](T a, T, T) { a.normal_(1, 2, 7); }},
}};

// Two tensors of the same values and strides, one on each device.
struct Twins {
  Tensor cpu;
  Tensor gpu;
};

class Cases {
 public:
  explicit Cases(const Store& store) : store_(store) {}

  std::int64_t pick(std::int64_t low, std::int64_t high) {
    return std::uniform_int_distribution(low, high)(random_);
  }

  // With `flat` it is contiguous but starts anywhere, as the packed kernels' operands do.
  Twins make(Shape shape, DType dtype, std::optional<std::int64_t> flat) {
    Strides strides(shape.size());
    std::vector<std::size_t> order(shape.size());
    std::iota(order.rbegin(), order.rend(), 0);
    if (!flat) std::shuffle(order.begin(), order.end(), random_);
    std::int64_t span = 1;
    for (const std::size_t d : order) {
      strides[d] = span * (flat ? 1 : pick(1, 2));
      span = strides[d] * shape[d];
    }
    const std::int64_t offset = flat.value_or(pick(0, 3));
    std::vector<Complex> values(span + offset + 2);
    for (Complex& value : values) value = {number(dtype), number(dtype)};
    // By way of int64, negative values wrap into an unsigned dtype rather than being refused.
    const DType first = kind_of(dtype) == Kind::kInteger ? DType::kInt64 : dtype;
    const Tensor cpu = store_.put(kUnnamed, values, {.dtype = first}).to(dtype);
    return latest_ = {cpu.as_strided(shape, strides, offset),
                      cpu.cuda().as_strided(shape, strides, offset)};
  }

 private:
  double number(DType dtype) {
    if (kind_of(dtype) == Kind::kReal && pick(0, 30) == 0)
      return std::array<double, 4>{NAN, INFINITY, -0.0, 1e-7}[pick(0, 3)];
    if (dtype == DType::kBool) return pick(0, 1) != 0 ? 1 : 0;
    const double magnitude =
        std::uniform_real_distribution(kind_of(dtype) == Kind::kInteger ? 1.0 : 0.25, 4.0)(random_);
    return pick(0, 2) == 0 ? -magnitude : magnitude;
  }

  Store store_;
  Twins latest_;                      // Keeps the slabs, which saves time.
  std::mt19937_64 random_{20261225};  // NOLINT(cert-msc51-cpp): every run has the same cases
};

std::string outcome(const std::function<void()>& action) {
  try {
    action();
    return "";
  } catch (const Error& error) {
    return error.what();
  }
}

// Compares the whole storages, so a write between the elements shows too.
testing::AssertionResult agree(const Twins& twins, bool rounds) {
  const DType dtype = twins.cpu.dtype();
  const auto values = [dtype](T t) { return t.storage().view_dtype(dtype).tolist<Complex>(); };
  if (kind_of(dtype) <= Kind::kInteger) {
    if (twins.cpu.storage().tolist<int>() == twins.gpu.storage().tolist<int>())
      return testing::AssertionSuccess();
    return testing::AssertionFailure() << "the bytes differ";
  }
  const bool is_double = dtype == DType::kFloat64 || dtype == DType::kComplex128;
  const double tolerance = !rounds ? 0 : is_half(dtype) ? 0x1p-6 : is_double ? 1e-13 : 1e-5;
  const auto same = [](double a, double b) {
    return std::isnan(a) ? std::isnan(b) : a == b && std::signbit(a) == std::signbit(b);
  };
  const std::vector<Complex> wanted = values(twins.cpu);
  const std::vector<Complex> got = values(twins.gpu);
  for (std::size_t i = 0; i < got.size(); ++i) {
    if (same(got[i].real(), wanted[i].real()) && same(got[i].imag(), wanted[i].imag())) continue;
    if (std::abs(got[i] - wanted[i]) < tolerance * (1 + std::abs(wanted[i])) &&
        std::isfinite(std::abs(wanted[i])))
      continue;
    return testing::AssertionFailure()
           << "element " << i << " is " << got[i] << ", not " << wanted[i];
  }
  return testing::AssertionSuccess();
}

TEST_P(Gpu, KernelsAgreeWithTheCpu) {
  Cases cases(store);

  for (const Op& op : kOps) {
    int applied = 0;
    for (int round = 0; round < 4 * kNumericDTypes; ++round) {
      const auto dtype = static_cast<DType>(1 + round / 4);
      const bool packed = round % 4 < 2;
      const auto flat = packed ? std::optional(round % 2 * cases.pick(1, 3)) : std::nullopt;
      const Shape shape = packed ? Shape{cases.pick(17, 1100)}
                                 : Shape{cases.pick(2, 5), cases.pick(1, 4), cases.pick(2, 19)};
      const auto operand = [&] {
        const bool mixed = round % 4 == 3;
        Shape sizes(shape.begin() + (mixed ? cases.pick(0, 2) : 0), shape.end());
        if (mixed && cases.pick(0, 1) == 0) sizes.back() = 1;
        return cases.make(sizes, mixed ? static_cast<DType>(cases.pick(1, kNumericDTypes)) : dtype,
                          flat);
      };
      const Twins a = cases.make(shape, dtype, flat);
      const Twins b = operand();
      const Twins c = operand();
      SCOPED_TRACE(str_cat(op.name, " on ", dtype, " ", shape, " with strides ", a.cpu.stride(),
                           ", ", b.cpu.dtype(), " ", b.cpu.shape(), " and ", c.cpu.dtype()));
      const std::string refusal = outcome([&] { op.run(a.cpu, b.cpu, c.cpu); });
      ASSERT_EQ(outcome([&] { op.run(a.gpu, b.gpu, c.gpu); }), refusal);
      ASSERT_TRUE(agree(a, op.rounds));
      ASSERT_EQ(a.gpu.version(), a.cpu.version());
      applied += refusal.empty() ? 1 : 0;
    }
    EXPECT_GE(applied, 12) << op.name;
  }
}

TEST_P(Gpu, CopiesConvertBetweenEveryPairOfDTypes) {
  Cases cases(store);
  for (int from = 1; from <= kNumericDTypes; ++from) {
    const Twins source = cases.make({3, 50}, static_cast<DType>(from), std::nullopt);
    for (int to = 1; to <= kNumericDTypes; ++to) {
      const Twins target = cases.make({3, 50}, static_cast<DType>(to), std::nullopt);
      const std::string refusal = outcome([&] { target.cpu.copy_(source.cpu); });
      ASSERT_EQ(outcome([&] { target.gpu.copy_(source.gpu); }), refusal);
      if (!refusal.empty()) {  // Some floats have no such integer, but these all have.
        std::vector<double> fitting(150);
        for (double& value : fitting) value = static_cast<double>(cases.pick(-3, 400)) / 4;
        const Tensor tame =
            store.put(kUnnamed, ArrayView(fitting, {3, 50}), {.dtype = source.cpu.dtype()});
        target.cpu.copy_(tame);
        target.gpu.copy_(tame.cuda());
      }
      ASSERT_TRUE(agree(target, false))
          << to_string(source.cpu.dtype()) << " to " << to_string(target.cpu.dtype());
    }
  }
}

TEST_P(Gpu, ARefusedOpChangesNothing) {
  const Tensor x = integers("x", {3}, 6);
  EXPECT_ERROR(kInvalidArgument, "division by zero",
               x.div_(integers(kUnnamed, {3}), Rounding::kTrunc));
  EXPECT_ERROR(kInvalidArgument, "index 6 is out of range", x.index_add_(0, x, x));
  EXPECT_ERROR(kInvalidArgument, "must broadcast", x.copy_(std::vector{1, 2}));
  EXPECT_EQ(std::pair(x.version(), x.torn()), std::pair(0UL, false));
  EXPECT_THAT(x.tolist<int>(), testing::Each(6));
}

TEST_P(Gpu, IndicesGoBeyond32Bits) {
  if (is_simulated()) GTEST_SKIP() << "the simulated GPU is too small";
  const Daemon roomy;
  constexpr std::int64_t kRows = 65537;
  const Tensor x = roomy.connect().create("x", {kRows, 65536}, DType::kUInt8, {.device = "cuda"});
  x.add_(1).add_(std::vector<std::uint8_t>(65536, 2));
  EXPECT_THAT(x.select(1, -1).tolist<int>(), testing::Each(3));
}

}  // namespace
}  // namespace tensord::test
