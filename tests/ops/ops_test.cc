// The tuned ops against the scalar reference, on every instruction set that this CPU has.
#include "ops/ops.h"

#include <hwy/highway.h>
#include <rapidcheck.h>

#include <algorithm>
#include <cfenv>
#include <cmath>
#include <numbers>
#include <numeric>

#include "core/cast.h"
#include "core/text.h"
#include "ops/compare.h"
#include "ops/kernels/element_math.h"
#include "ops/loop/bulk_copy.h"
#include "ops/loop/thread_pool.h"
#include "ops/promotion.h"
#include "ops/transfer.h"
#include "tests/ops/arrays.h"
#include "tests/ops/reference.h"
#include "tests/support/expect.h"

namespace tensord::test {
namespace {

// The dtypes from 1 to this number have values, and the rest are opaque.
constexpr int kNumericDTypes = static_cast<int>(DType::kComplex128);

using ops::Destination;
using ops::Operand;
using ops::View;

class Ops : public testing::TestWithParam<std::int64_t> {
 protected:
  Ops() {
    hwy::SetSupportedTargetsForTest(GetParam());
    hwy::GetChosenTarget().Update(GetParam());
  }

  // RapidCheck draws the seed of each case, and reports the one that fails.
  static void for_all(int cases, const std::function<void(Random&)>& property) {
    rc::detail::TestParams parameters;
    parameters.seed = 20261225;
    parameters.maxSuccess = cases;
    const auto result = rc::detail::checkTestable(
        [&] {
          Random random(
              *rc::gen::noShrink(rc::gen::resize(100, rc::gen::arbitrary<std::uint64_t>())));
          property(random);
        },
        rc::detail::TestMetadata(), parameters);
    std::ostringstream report;
    rc::detail::printResultMessage(result, report);
    EXPECT_TRUE(result.is<rc::detail::SuccessResult>()) << report.str();
  }
};

DType any_dtype(Random& random) { return static_cast<DType>(pick(random, 1, kNumericDTypes)); }

DType arithmetic_dtype(Random& random, Kind lowest, Kind highest) {
  while (true) {
    const DType dtype = any_dtype(random);
    if (!is_float8(dtype) && kind_of(dtype) >= lowest && kind_of(dtype) <= highest) return dtype;
  }
}

Scalar value_at(const Operand& operand, Dims index) {
  const auto* const view = std::get_if<View>(&operand);
  return view != nullptr ? load_scalar(element_at(*view, index), view->dtype)
                         : std::get<Scalar>(operand);
}

double epsilon_of(DType dtype) {
  if (is_half(dtype)) return dtype == DType::kFloat16 ? 0x1p-10 : 0x1p-7;
  return dtype == DType::kFloat32 || dtype == DType::kComplex64 ? 0x1p-23 : 0x1p-52;
}

bool same(double a, double b) {
  return std::isnan(a) ? std::isnan(b) : a == b && std::signbit(a) == std::signbit(b);
}

bool matches(const Scalar& got, const Scalar& want, double tolerance) {
  if (kind_of(got) <= Kind::kInteger) return got == want;
  const auto a = cast<std::complex<double>>(got);
  const auto b = cast<std::complex<double>>(want);
  return (same(a.real(), b.real()) && same(a.imag(), b.imag())) ||
         (tolerance > 0 && std::abs(a - b) <= tolerance);
}

// Runs `op` on `out`. Every element must match `expected`, which sees the old values, and every
// byte between the elements must be as it was.
void check(Array& out, const std::function<Scalar(Dims)>& expected, const std::function<void()>& op,
           const std::function<double(const Scalar&)>& tolerance = nullptr) {
  const View view = out.view();
  std::vector<Scalar> wanted;
  for_each_index(view.shape,
                 [&](Dims index) { wanted.push_back(round_to(expected(index), view.dtype)); });
  Array before = out;
  op();
  auto want = wanted.begin();
  for_each_index(view.shape, [&](Dims index) {
    const Scalar got = value_at(view, index);
    if (!matches(got, *want, tolerance ? tolerance(*want) : 0)) {
      RC_FAIL(str_cat(view.dtype, " ", view.shape, " with strides ", view.strides, " at ", index,
                      " went from ", value_at(before.view(), index), " to ", got, " instead of ",
                      *want));
    }
    ++want;
    std::memcpy(element_at(before.view(), index), element_at(view, index),
                element_size(view.dtype));
  });
  RC_ASSERT(static_cast<bool>(before.memory() == out.memory()));
}

struct Formula {
  std::string_view name;
  int operands;
  Kind lowest;
  Kind highest;
  // How its floating-point results may differ: not at all, by rounding, or by the rounding of terms
  // that may cancel, which a fused multiply-add skips.
  enum { kExact, kRounding, kTerms } error;
  void (*run)(const Destination&, const Operand&, const Operand&, const Scalar&);
};

using O = const Operand&;
using D = const Destination&;
using S = const Scalar&;
constexpr std::array<Formula, 21> kFormulas = {{
    {"add", 1, Kind::kBool, Kind::kComplex, Formula::kExact,
     [](D d, O b, O, S) { ops::add(d, b, 1); }},
    {"sub", 1, Kind::kInteger, Kind::kComplex, Formula::kExact,
     [](D d, O b, O, S) { ops::sub(d, b, 1); }},
    {"add", 1, Kind::kInteger, Kind::kComplex, Formula::kTerms,
     [](D d, O b, O, S p) { ops::add(d, b, p); }},
    {"sub", 1, Kind::kInteger, Kind::kComplex, Formula::kTerms,
     [](D d, O b, O, S p) { ops::sub(d, b, p); }},
    {"mul", 1, Kind::kBool, Kind::kComplex, Formula::kExact,
     [](D d, O b, O, S) { ops::mul(d, b); }},
    {"div", 1, Kind::kReal, Kind::kComplex, Formula::kExact,
     [](D d, O b, O, S) { ops::div(d, b, Rounding::kNone); }},
    {"div_trunc", 1, Kind::kInteger, Kind::kReal, Formula::kExact,
     [](D d, O b, O, S) { ops::div(d, b, Rounding::kTrunc); }},
    {"div_floor", 1, Kind::kInteger, Kind::kReal, Formula::kTerms,
     [](D d, O b, O, S) { ops::div(d, b, Rounding::kFloor); }},
    {"pow", 1, Kind::kInteger, Kind::kComplex, Formula::kRounding,
     [](D d, O b, O, S) { ops::pow(d, b); }},
    {"neg", 0, Kind::kInteger, Kind::kComplex, Formula::kExact, [](D d, O, O, S) { ops::neg(d); }},
    {"abs", 0, Kind::kInteger, Kind::kReal, Formula::kExact, [](D d, O, O, S) { ops::abs(d); }},
    {"relu", 0, Kind::kInteger, Kind::kReal, Formula::kExact, [](D d, O, O, S) { ops::relu(d); }},
    {"sqrt", 0, Kind::kReal, Kind::kComplex, Formula::kExact, [](D d, O, O, S) { ops::sqrt(d); }},
    {"exp", 0, Kind::kReal, Kind::kComplex, Formula::kRounding, [](D d, O, O, S) { ops::exp(d); }},
    {"log", 0, Kind::kReal, Kind::kComplex, Formula::kRounding, [](D d, O, O, S) { ops::log(d); }},
    {"clamp", 2, Kind::kInteger, Kind::kReal, Formula::kExact,
     [](D d, O b, O c, S) { ops::clamp(d, b, c); }},
    {"clamp_min", 1, Kind::kInteger, Kind::kReal, Formula::kExact,
     [](D d, O b, O, S) { ops::clamp(d, b, std::nullopt); }},
    {"clamp_max", 1, Kind::kInteger, Kind::kReal, Formula::kExact,
     [](D d, O b, O, S) { ops::clamp(d, std::nullopt, b); }},
    {"lerp", 2, Kind::kReal, Kind::kComplex, Formula::kTerms,
     [](D d, O b, O c, S) { ops::lerp(d, b, c); }},
    {"addcmul", 2, Kind::kInteger, Kind::kComplex, Formula::kTerms,
     [](D d, O b, O c, S p) { ops::addcmul(d, b, c, p); }},
    {"addcdiv", 2, Kind::kReal, Kind::kComplex, Formula::kTerms,
     [](D d, O b, O c, S p) { ops::addcdiv(d, b, c, p); }},
}};

bool any_element(const Operand& operand, const std::function<bool(const Scalar&)>& test) {
  const auto* const view = std::get_if<View>(&operand);
  if (view == nullptr) return false;
  bool found = false;
  for_each_index(view->shape, [&](Dims index) { found = found || test(value_at(*view, index)); });
  return found;
}

bool is_beyond_int64(const Scalar& value) {
  return std::holds_alternative<std::uint64_t>(value.value());
}

// Whether it is a float that truncates to no value of the dtype.
bool is_misfit(const Scalar& value, DType dtype) {
  return kind_of(value) >= Kind::kReal && visit_dtype(dtype, [&]<typename T>(T) {
           if constexpr (kKindOf<T> == Kind::kInteger) {
             const long double whole = std::trunc(cast<double>(value));
             return !(whole >= std::numeric_limits<T>::min() &&
                      whole <= std::numeric_limits<T>::max());
           }
           return false;
         });
}

void check_refused(Array& out, const std::function<void()>& op) {
  const std::vector<std::byte> before(out.memory().begin(), out.memory().end());
  EXPECT_ERROR(kInvalidArgument, "does not fit", op());
  RC_ASSERT(static_cast<bool>(before == out.memory()));
}

void check_formula(Random& random, const Formula& formula, const Shape& shape,
                   const std::optional<Shape>& operand_shape = std::nullopt) {
  const DType dtype = arithmetic_dtype(random, formula.lowest, formula.highest);
  const Kind kind = kind_of(dtype);
  const bool tame =
      kind == Kind::kComplex || (kind == Kind::kReal && formula.error == Formula::kTerms);
  const Values values = tame ? Values::kTame : Values::kAny;
  const bool divides_integers = kind == Kind::kInteger && formula.name.starts_with("div");
  Array out(random, shape, dtype, values);
  std::vector<Array> arrays;
  arrays.reserve(2);
  const auto operand = [&](int position) -> Operand {
    if (position >= formula.operands) return out.view();
    const DType other = pick(random, 0, 1) == 0
                            ? dtype
                            : arithmetic_dtype(random, std::min(kind, Kind::kInteger), kind);
    const Shape own_shape = operand_shape ? *operand_shape : random_operand_shape(random, shape);
    // clamp may take a tensor without dimensions for a number, which the conformance tests cover.
    if (pick(random, 0, 4) == 0 || (formula.name == "clamp" && own_shape.empty()))
      return random_value(random, other, Values::kTame);
    return arrays.emplace_back(random, own_shape, other, divides_integers ? Values::kTame : values)
        .view();
  };
  const Operand a = out.view();
  const Operand b = operand(0);
  const Operand c = operand(1);
  const Scalar p = formula.error == Formula::kTerms ? Scalar(pick(random, 2, 3)) : Scalar(1);

  // Operands are rounded to the promoted dtype, apart from the single values that PyTorch leaves
  // in float32 for half-precision products, quotients and weights.
  const DType promoted = ops::result_type({&a, &b, &c});
  if (promoted == DType::kInt64 && (divides_integers || formula.name.starts_with("clamp")) &&
      std::ranges::any_of(std::array{a, b, c}, [](O x) { return any_element(x, is_beyond_int64); }))
    return check_refused(out, [&] { formula.run({out.view()}, b, c, p); });
  const bool b_is_single = !std::holds_alternative<View>(b) || numel(std::get<View>(b).shape) == 1;
  const bool b_exact = is_half(promoted) && b_is_single &&
                       (formula.name == "mul" || formula.name.starts_with("div"));
  const bool c_exact =
      is_half(promoted) && formula.name == "lerp" && std::holds_alternative<Scalar>(c);
  const auto expected = [&](Dims index) {
    if (formula.name == "div_trunc" && is_half(promoted) &&
        !b_exact) {  // The quotient is rounded too.
      return Scalar(std::trunc(cast<double>(reference(
          "div", promoted, value_at(a, index), round_to(value_at(b, index), promoted), 0, 1))));
    }
    return reference(formula.name, promoted, round_to(value_at(a, index), promoted),
                     round_to(value_at(b, index), b_exact ? DType::kFloat32 : promoted),
                     round_to(value_at(c, index), c_exact ? DType::kFloat32 : promoted), p);
  };
  const auto tolerance = [&](const Scalar& want) -> double {
    if (formula.error == Formula::kExact) return 0;
    const double size = std::abs(cast<std::complex<double>>(want));
    const double coarse = std::max(epsilon_of(dtype), epsilon_of(promoted));
    const double fine = is_half(promoted) ? 0x1p-23 : epsilon_of(promoted);
    return coarse * size + fine * (formula.error == Formula::kTerms ? 64
                                   : kind == Kind::kComplex         ? 64 * size
                                                                    : 4 * size);
  };
  RC_LOG() << formula.name << " in " << to_string(promoted);
  check(
      out, expected, [&] { formula.run({out.view()}, b, c, p); }, tolerance);
}

TEST_P(Ops, ArithmeticMatchesTheReference) {
  for (const Formula& formula : kFormulas) {
    for_all(200, [&](Random& random) { check_formula(random, formula, random_shape(random)); });
  }
}

TEST_P(Ops, AColumnOrOneValueMatchesTheReference) {
  for (const Formula& formula : kFormulas) {
    if (formula.operands == 0) continue;
    for_all(100, [&](Random& random) {
      const std::int64_t rows = pick(random, 0, 19) == 0 ? 300 : pick(random, 2, 5);
      const Shape operand = {pick(random, 0, 2) == 0 ? 1 : rows, 1};
      check_formula(random, formula, {rows, pick(random, 1, 80)}, operand);
    });
  }
}

TEST_P(Ops, ElementsThatLieApartGetTheBitsOfContiguousOnes) {
  for (const Formula& formula : std::span(kFormulas).first(5)) {
    for_all(60, [&](Random& random) {
      const DType dtype = arithmetic_dtype(random, Kind::kInteger, Kind::kReal);
      const Scalar p = kind_of(dtype) == Kind::kReal ? Scalar(0.3) : Scalar(3);
      const std::int64_t rows = pick(random, 1, 4);
      const std::int64_t columns = pick(random, 1, 100);
      Array whole(random, {rows, columns, 3}, dtype, Values::kAny);
      Array other(random, {rows, columns}, dtype, Values::kAny);
      View out = whole.view();
      out.shape = out.shape.first(2);
      out.strides = out.strides.first(2);
      const ops::PrivateCopy expected(out, dtype);
      formula.run({expected.view()}, other.view(), Scalar(0), p);
      check(
          whole,
          [&](Dims at) {
            return at[2] == 0 ? value_at(expected.view(), at.first(2)) : value_at(whole.view(), at);
          },
          [&] { formula.run({out}, other.view(), Scalar(0), p); });
    });
  }
}

void check_comparison(Random& random, const Shape& shape) {
  DType dtype = any_dtype(random);
  while (!ops::is_comparable(dtype)) dtype = any_dtype(random);
  Array a(random, shape, dtype, Values::kAny);
  Array other(random, random_operand_shape(random, shape), dtype, Values::kAny);
  const Operand b = std::array<Operand, 3>{
      other.view(), a.view(), random_value(random, dtype, Values::kAny)}[pick(random, 0, 2)];
  const std::int64_t relation = pick(random, 0, 5);
  std::vector<std::byte> expected;
  for_each_index(shape, [&](Dims index) {
    visit_dtype(dtype, [&]<typename T>(T) {
      if constexpr (!kIsComplex<T>) {
        const T x = cast<T>(value_at(a.view(), index));
        const T y = cast<T>(value_at(b, index));
        const std::array holds = {x == y, x != y, (x < y), x <= y, (x > y), x >= y};
        expected.push_back(std::byte{holds[relation]});
      }
    });
  });
  expected.push_back(std::byte{7});  // Nothing may be written beyond the end.
  std::vector<std::byte> got(expected.size(), std::byte{7});
  ops::compare(static_cast<ops::Relation>(relation), a.view(), b, got.data());
  RC_LOG() << str_cat(dtype, " ", shape, ", relation ", relation);
  RC_ASSERT(static_cast<bool>(got == expected));
}

TEST_P(Ops, ComparisonsAreThoseOfSingleElements) {
  ops::set_num_threads(3);
  for_all(600, [](Random& random) { check_comparison(random, random_shape(random)); });
  for_all(4, [](Random& random) { check_comparison(random, {pick(random, 500, 600), 530}); });
}

TEST_P(Ops, ThreadsShareLargeWork) {
  ops::set_num_threads(3);
  for_all(10, [](Random& random) {
    check_formula(random, kFormulas[0], {2, pick(random, 500, 700), pick(random, 500, 700)});
  });
}

TEST_P(Ops, ThreadsShareSlowWorkSooner) {
  ops::set_num_threads(3);
  const Formula& exp = *std::ranges::find(kFormulas, std::string_view("exp"), &Formula::name);
  for_all(4, [&](Random& random) { check_formula(random, exp, {pick(random, 260, 300), 260}); });
}

TEST_P(Ops, ABulkCopyMovesExactlyItsBytesAtAnyAlignment) {
  ops::set_num_threads(3);
  std::vector<std::byte> source(7 << 20);
  for (std::size_t i = 0; i < source.size(); ++i) source[i] = static_cast<std::byte>(1 + i % 251);
  for_all(40, [&](Random& random) {
    const auto from = std::span(source).subspan(pick(random, 0, 99),
                                                pick(random, 0, 6 << 20) >> pick(random, 0, 5));
    std::vector<std::byte> actual(from.size() + 200);
    std::vector<std::byte> expected = actual;
    const auto offset = pick(random, 0, 99);
    std::copy(from.begin(), from.end(), expected.begin() + offset);
    ops::bulk_copy(&actual[offset], from);
    EXPECT_TRUE(actual == expected) << from.size() << " bytes at " << offset;
  });
}

TEST_P(Ops, CopyConvertsBetweenEveryPairOfDTypes) {
  int pair = 0;
  for_all(4 * kNumericDTypes * kNumericDTypes, [&](Random& random) {
    const Shape shape = random_shape(random);
    Array out(random, shape, static_cast<DType>(pair % kNumericDTypes + 1), Values::kAny);
    Array source(random, random_operand_shape(random, shape),
                 static_cast<DType>(pair++ / kNumericDTypes % kNumericDTypes + 1), Values::kAny);
    const View from = source.view();
    const auto misfits = [&](const Scalar& value) { return is_misfit(value, out.view().dtype); };
    if (any_element(from, misfits)) {
      check_refused(out, [&] { ops::copy({out.view()}, from); });
      for_each_index(from.shape, [&](Dims index) {
        if (misfits(value_at(from, index)))
          std::memset(element_at(from, index), 0, element_size(from.dtype));
      });
    }
    check(
        out, [&](Dims index) { return value_at(from, index); },
        [&] { ops::copy({out.view()}, from); });
  });
}

template <typename T>
View vector_view(std::vector<T>& values, const Shape& shape) {
  static const Strides strides = {1};
  return {reinterpret_cast<std::byte*>(values.data()), dtype_of<T>(), shape, strides};
}

TEST_P(Ops, AFloatConvertsUpToTheEndsOfAnIntegerRange) {
  const Shape shape = {100'000};  // Several chunks, and only the last element is in doubt.
  const auto check_type = [&]<typename T>(std::vector<T> floats, DType dtype) {
    const ops::Scratch out(shape, dtype, nullptr);
    const auto convert = [&] { ops::copy({out.view()}, vector_view(floats, shape)); };
    const T end = std::ldexp(T{1}, static_cast<int>(8 * element_size(dtype)));
    for (const T edge : {T{-1}, end, end / 2, -end / 2, -end / 2 - 1}) {
      for (const T value : {std::nextafter(edge, -2 * end), edge, std::nextafter(edge, 2 * end)}) {
        floats.back() = value;
        if (is_misfit(value, dtype)) {
          EXPECT_ERROR(kInvalidArgument, "does not fit", convert()) << value;
        } else {
          convert();
          EXPECT_EQ(cast<T>(value_at(out.view(), Shape{shape[0] - 1})), std::trunc(value));
        }
      }
    }
  };
  for (const DTypeInfo& info : kDTypes) {
    if (info.kind != Kind::kInteger) continue;
    check_type(std::vector<float>(shape[0]), info.dtype);
    check_type(std::vector<double>(shape[0]), info.dtype);
  }
}

TEST_P(Ops, FloatsOfEverySizeTruncateToInt64) {
  const auto check_type = [&]<typename T>(std::vector<T> floats) {
    for (std::uint32_t high = 0; high < 1U << 19; ++high) {
      const T value(std::bit_cast<float>(high << 13));
      if (std::abs(value) < 0x1p63F) floats.push_back(value);
    }
    floats.erase(floats.begin());  // So that a vector has values on both sides of a limit.
    const Shape shape = {std::ssize(floats)};
    std::vector<std::int64_t> got(floats.size());
    ops::copy({vector_view(got, shape)}, vector_view(floats, shape));
    for (std::size_t i = 0; i < floats.size(); ++i)
      ASSERT_EQ(got[i], static_cast<std::int64_t>(static_cast<float>(floats[i])));
  };
  check_type(std::vector<double>());
  check_type(std::vector<float>());
  check_type(std::vector<Float16>());
  check_type(std::vector<BFloat16>());
}

TEST_P(Ops, OneBadElementIsFoundAnywhereInALargeOperand) {
  ops::set_num_threads(3);
  const Shape shape = {1'100'001};
  std::vector<BFloat16> halves(shape[0], BFloat16(1));
  std::vector<std::int32_t> divisors(shape[0], -1);
  std::vector<std::int32_t> out(shape[0], 7);
  for (const std::int64_t at : {0, 1023, 1024, 131'071, 131'072, 600'000, 1'100'000}) {
    halves[at] = BFloat16(NAN);
    divisors[at] = 0;
    const Destination to{vector_view(out, shape)};
    EXPECT_ERROR(kInvalidArgument, "does not fit", ops::copy(to, vector_view(halves, shape)));
    EXPECT_ERROR(kInvalidArgument, "by zero",
                 ops::div(to, vector_view(divisors, shape), Rounding::kTrunc));
    halves[at] = BFloat16(1);
    divisors[at] = -1;
  }
  EXPECT_EQ(std::ranges::count(out, 7), shape[0]);
}

TEST_P(Ops, FloorDivisionOfFloatsIsThatOfSingleElements) {
  const auto check_type = []<typename T, typename Bits>(T, Bits) {
    Random random(1);  // NOLINT(cert-msc51-cpp): the same cases in every run
    std::vector<T> a;
    std::vector<T> b;
    // Any bits, and dividends within a place of a multiple, where a quotient may round up.
    for (int i = 0; i < 30'000; ++i) {
      const T divisor = std::bit_cast<T>(static_cast<Bits>(random()));
      const T multiple = divisor * static_cast<T>(std::bit_cast<std::int64_t>(random()) >> i % 64);
      a.insert(a.end(), {std::bit_cast<T>(static_cast<Bits>(random())), multiple,
                         std::nextafter(multiple, T{0}), std::nextafter(multiple, 2 * multiple)});
      b.insert(b.end(), 4, divisor);
    }
    const Shape shape = {std::ssize(a)};
    std::vector<T> got = a;
    ops::div({vector_view(got, shape)}, vector_view(b, shape), Rounding::kFloor);
    for (std::size_t i = 0; i < a.size(); ++i)
      ASSERT_TRUE(same(got[i], ops::math::div_floor(a[i], b[i]))) << a[i] << " // " << b[i];
  };
  check_type(float{}, std::uint32_t{});
  check_type(double{}, std::uint64_t{});
}

TEST_P(Ops, DivisionOfInt64IsExactAtEverySizeAndInEveryRoundingMode) {
  Random random(1);  // NOLINT(cert-msc51-cpp): the same cases in every run
  const auto of_bits = [&](int bits) {
    return std::bit_cast<std::int64_t>(random()) >> (63 - bits);
  };
  std::vector<std::int64_t> a;
  std::vector<std::int64_t> b;
  // Whole vectors of one size, of dividends beside a multiple, where a quotient may round up.
  for (int bits = 0; bits < 64; ++bits) {
    for (int i = 0; i < 16 * (bits + 1); ++i) {
      const std::int64_t divisor = of_bits(i / 16) | 1;
      const std::int64_t multiple = ops::math::mul(divisor, of_bits(bits - i / 16));
      a.insert(a.end(), {ops::math::sub(multiple, 1L), multiple, ops::math::add(multiple, 1L)});
      b.insert(b.end(), 3, divisor);
    }
  }
  const Shape shape = {std::ssize(a)};
  for (const int mode : {FE_UPWARD, FE_DOWNWARD, FE_TONEAREST}) {
    for (const bool floors : {false, true}) {
      std::vector<std::int64_t> got = a;
      std::fesetround(mode);
      ops::div({vector_view(got, shape)}, vector_view(b, shape),
               floors ? Rounding::kFloor : Rounding::kTrunc);
      std::fesetround(FE_TONEAREST);
      for (std::size_t i = 0; i < a.size(); ++i) {
        ASSERT_EQ(Scalar(got[i]),
                  reference(floors ? "div_floor" : "div_trunc", DType::kInt64, a[i], b[i], 0, 1))
            << a[i] << " / " << b[i];
      }
    }
  }
}

TEST_P(Ops, AFloatsPowerIsWithinOnePlaceAndExactWhereItCanBe) {
  std::vector<float> bases = {0, 1, 2, 3, 9, -2, INFINITY, NAN};
  for (std::uint32_t bits = 1; bits < 0x7F800000; bits += 500'009)
    bases.push_back(std::bit_cast<float>(bits));
  const Shape shape{std::ssize(bases)};
  for (const float exponent : {4.0F, 1.5F, -7.0F, 0.001F, 1.7F, 140.0F, -1e30F, INFINITY, NAN}) {
    std::vector<float> values = bases;
    ops::pow({vector_view(values, shape)}, Scalar(exponent));
    for (std::size_t i = 0; i < bases.size(); ++i) {
      const double exact = std::pow(double{bases[i]}, double{exponent});
      const auto nearest = static_cast<float>(exact);
      const bool is_close = nearest != exact && std::nextafter(nearest, values[i]) == values[i];
      ASSERT_TRUE(values[i] == nearest || is_close || (std::isnan(exact) && std::isnan(values[i])))
          << bases[i] << " to the " << exponent << " is " << values[i];
    }
  }
}

TEST_P(Ops, EveryHalfPrecisionPowerIsWithinOnePlace) {
  const Shape shape = {1 << 16};
  const auto check_type = [&]<typename T>(std::vector<T> values) {
    for (const float exponent : {0.0F, 0.125F, -1.75F, 5.0F, 300.0F}) {
      for (int i = 0; i < shape[0]; ++i) values[i] = T::from_bits(static_cast<std::uint16_t>(i));
      // libm's power of a signalling NaN differs, and some conversions make it a quiet one.
      std::ranges::replace_if(
          values, [](float value) { return std::isnan(value); }, T(NAN));
      const std::vector<T> bases = values;
      ops::pow({vector_view(values, shape)}, Scalar(exponent));
      for (int i = 0; i < shape[0]; ++i) {
        const T exact(std::pow(static_cast<float>(bases[i]), exponent));
        ASSERT_TRUE(same(values[i], exact) || std::abs(values[i].bits() - exact.bits()) <= 1)
            << static_cast<float>(bases[i]) << " ** " << exponent;
      }
    }
  };
  check_type(std::vector<Float16>(shape[0]));
  check_type(std::vector<BFloat16>(shape[0]));
}

TEST_P(Ops, EveryThreadWorksInTheCallersFloatingPointMode) {
  for (const int mode : {FE_TONEAREST, FE_UPWARD, FE_DOWNWARD, FE_TONEAREST}) {
    std::atomic<bool> joined = false;
    std::array<int, 2> modes{};
    std::fesetround(mode);
    ops::parallel_for(2, 2, [&](ops::Tasks& tasks) {
      modes.at(tasks.thread()) = std::fegetround();
      if (tasks.thread() == 1) joined = true;
      EXPECT_TRUE(eventually([&] { return joined.load(); }));
    });
    EXPECT_EQ(modes, (std::array{mode, mode}));
  }
}

TEST_P(Ops, HalfPrecisionRoundsAsTheScalarTypesDo) {
  // Every pattern of the upper 20 bits, just below, on and just above a tie.
  std::vector<std::uint32_t> floats;
  for (std::uint32_t high = 0; high < 1U << 20; ++high)
    floats.insert(floats.end(), {high << 12, (high << 12) + 1, (high << 12) - 1});
  const Shape shape = {std::ssize(floats)};
  const Strides strides = {1};
  const auto check_type = [&]<typename T>(std::vector<T> narrow) {
    ops::copy({{reinterpret_cast<std::byte*>(narrow.data()), dtype_of<T>(), shape, strides}},
              View{reinterpret_cast<std::byte*>(floats.data()), DType::kFloat32, shape, strides});
    for (std::size_t i = 0; i < floats.size(); ++i)
      ASSERT_TRUE(same(narrow[i], T(std::bit_cast<float>(floats[i])))) << floats[i];
  };
  check_type(std::vector<Float16>(floats.size()));
  check_type(std::vector<BFloat16>(floats.size()));
}

TEST_P(Ops, FillsWriteOnlyWhatTheyShould) {
  for_all(500, [](Random& random) {
    const Shape shape = random_shape(random);
    const DType dtype = any_dtype(random);
    Array out(random, shape, dtype, Values::kAny);
    Array mask(random, random_operand_shape(random, shape), DType::kBool, Values::kAny);
    const Scalar value = random_value(random, dtype, Values::kTame);
    check(
        out,
        [&](Dims index) {
          return cast<bool>(value_at(mask.view(), index)) ? value : value_at(out.view(), index);
        },
        [&] { ops::masked_fill({out.view()}, mask.view(), value); });
    check(
        out, [&](Dims) { return value; }, [&] { ops::fill({out.view()}, value); });
  });
}

TEST_P(Ops, IndexOpsApplySlicesInOrder) {
  for_all(400, [](Random& random) {
    Shape shape = random_shape(random);
    const std::int64_t dim = pick(random, 0, std::ssize(shape));
    shape.insert(shape.begin() + dim, pick(random, 1, 3));
    const DType dtype = arithmetic_dtype(random, Kind::kBool, Kind::kComplex);
    Array out(random, shape, dtype, Values::kTame);
    Array index(random, {pick(random, 0, 4)},
                pick(random, 0, 1) == 0 ? DType::kInt32 : DType::kInt64, Values::kTame);
    ops::clamp({index.view()}, std::nullopt, Scalar(shape[dim]));
    ops::sub({index.view()}, Scalar(1), 1);
    shape[dim] = index.view().shape[0];
    Array source(random, shape, dtype, Values::kTame);
    const bool adds = pick(random, 0, 1) == 0;
    const auto expected = [&](Dims at) {
      Scalar value = value_at(out.view(), at);
      Shape from(at.begin(), at.end());
      for (from[dim] = 0; from[dim] < shape[dim]; ++from[dim]) {
        if (value_at(index.view(), Shape{from[dim]}) != Scalar(at[dim])) continue;
        const Scalar next = value_at(source.view(), from);
        value = adds ? reference("add", dtype, value, next, 0, 2) : next;
      }
      return value;
    };
    check(out, expected, [&] {
      adds ? ops::index_add({out.view()}, dim, index.view(), source.view(), 2)
           : ops::index_copy({out.view()}, dim, index.view(), source.view());
    });
  });
}

// One slice, which keeps the dimension.
View slice_of(View view, std::size_t dim, std::int64_t at, const Shape& shape) {
  view.data += at * view.strides[dim] * static_cast<std::int64_t>(element_size(view.dtype));
  view.shape = shape;
  return view;
}

// The sums round, so any other order or formula would show.
void check_index_op(Random& random, Shape shape, std::size_t dim, std::int64_t count, DType dtype) {
  Array out(random, shape, dtype, Values::kTame);
  Array expected = out;
  std::vector<std::int64_t> positions(count);
  for (std::int64_t& position : positions) position = pick(random, 0, shape[dim] - 1);
  shape[dim] = count;
  Array source(random, shape, dtype, Values::kTame);
  shape[dim] = 1;
  const bool adds = pick(random, 0, 2) != 0;
  const Scalar alpha = pick(random, 0, 1) == 0         ? Scalar(1)
                       : kind_of(dtype) >= Kind::kReal ? Scalar(0.3)
                                                       : Scalar(pick(random, 0, 3));
  for (std::int64_t i = 0; i < count; ++i) {
    const Destination to{slice_of(expected.view(), dim, positions[i], shape)};
    const View from = slice_of(source.view(), dim, i, shape);
    adds ? ops::add(to, from, alpha) : ops::copy(to, from);
  }
  const Shape length = {count};
  const View index = vector_view(positions, length);
  const auto d = static_cast<std::int64_t>(dim);
  adds ? ops::index_add({out.view()}, d, index, source.view(), alpha)
       : ops::index_copy({out.view()}, d, index, source.view());
  RC_LOG() << str_cat(dtype, " ", out.view().shape, " along ", dim);
  RC_ASSERT(static_cast<bool>(out.memory() == expected.memory()));
}

TEST_P(Ops, IndexOpsGiveTheBitsOfOneOpForEachSlice) {
  for_all(400, [](Random& random) {
    Shape shape(pick(random, 1, 3));
    for (std::int64_t& size : shape) size = pick(random, 1, pick(random, 0, 1) == 0 ? 4 : 40);
    const std::int64_t count = pick(random, 1, numel(shape) < 100 ? 2500 : 20);
    check_index_op(random, shape, pick(random, 0, std::ssize(shape) - 1), count,
                   arithmetic_dtype(random, Kind::kBool, Kind::kComplex));
  });
}

TEST_P(Ops, HalfPrecisionLinesTakeAnIndexTogether) {
  for_all(100, [](Random& random) {
    check_index_op(random, {pick(random, 1, 14), pick(random, 1, 30)}, 1, pick(random, 1, 60),
                   pick(random, 0, 1) == 0 ? DType::kFloat16 : DType::kBFloat16);
  });
}

TEST_P(Ops, ThreadsKeepTheOrderOfAnIndex) {
  ops::set_num_threads(3);
  for_all(16, [](Random& random) {
    check_index_op(random, {pick(random, 20, 60), pick(random, 40, 70)}, pick(random, 0, 1), 7000,
                   DType::kFloat32);
  });
}

TEST_P(Ops, AnOverlappingOperandActsAsIfCopiedFirst) {
  for_all(300, [](Random& random) {
    const std::int64_t side = pick(random, 1, 120);
    Array out(random, {side, side}, arithmetic_dtype(random, Kind::kInteger, Kind::kReal),
              Values::kAny);
    const View whole = out.view();
    const Strides swapped = {whole.strides[1], whole.strides[0]};
    const View row{element_at(whole, Shape{side / 2, 0}), whole.dtype, whole.shape.subspan(1),
                   whole.strides.subspan(1)};
    const View other = std::array{whole, View{whole.data, whole.dtype, whole.shape, swapped},
                                  row}[pick(random, 0, 2)];
    check(
        out,
        [&](Dims at) {
          return reference("sub", whole.dtype, value_at(whole, at), value_at(other, at), 0, 1);
        },
        [&] { ops::sub({whole}, other, 1); });
  });
}

template <typename T>
std::vector<T> drawn(int threads, const std::function<void(const Destination&)>& draw) {
  ops::set_num_threads(threads);
  std::vector<T> values(1'000'000);
  const Layout layout = contiguous_layout({1000, 1000}, dtype_of<T>());
  draw({ops::view_of(reinterpret_cast<std::byte*>(values.data()), layout)});
  return values;
}

template <typename T>
double mean_of(const std::vector<T>& values, const std::function<double(double, double)>& term) {
  double sum = 0;
  for (std::size_t i = 1; i < values.size(); ++i) sum += term(values[i], values[i - 1]);
  return sum / static_cast<double>(values.size());
}

TEST_P(Ops, RandomFillsHaveTheRightDistribution) {
  // The bounds are five standard errors.
  const auto normal = drawn<float>(1, [](D d) { ops::normal(d, 3, 2, 7); });
  EXPECT_NEAR(mean_of(normal, [](double x, double) { return x; }), 3, 0.01);
  EXPECT_NEAR(mean_of(normal, [](double x, double) { return (x - 3) * (x - 3); }), 4, 0.03);
  EXPECT_NEAR(mean_of(normal, [](double x, double) { return std::abs(x - 3) > 4; }), 0.0455, 0.001);
  EXPECT_NEAR(mean_of(normal, [](double x, double y) { return (x - 3) * (y - 3); }), 0, 0.02);
  EXPECT_TRUE(normal == drawn<float>(4, [](D d) { ops::normal(d, 3, 2, 7); }));
  EXPECT_TRUE(normal != drawn<float>(1, [](D d) { ops::normal(d, 3, 2, 8); }));

  const auto uniform = drawn<double>(2, [](D d) { ops::uniform(d, -1, 3, 7); });
  EXPECT_NEAR(mean_of(uniform, [](double x, double) { return x < 0; }), 0.25, 0.0022);
  EXPECT_NEAR(mean_of(uniform, [](double x, double) { return x; }), 1, 0.006);
  const auto coarse = drawn<BFloat16>(2, [](D d) { ops::uniform(d, 0, 1, 7); });
  EXPECT_EQ(mean_of(coarse, [](double x, double) { return x < 0 || x >= 1; }), 0);
}

// A GPU computes each element in this way.
TEST_P(Ops, AnElementsPlaceDecidesWhatItDraws) {
  using ops::math::random_bits;
  const auto draw = [](std::uint64_t index) {
    return ops::math::unit_interval<float>(random_bits(random_bits(7, 0), index));
  };
  const auto uniform = drawn<float>(2, [](D d) { ops::uniform(d, 0, 1, 7); });
  const auto normal = drawn<float>(2, [](D d) { ops::normal(d, 0, 1, 7); });
  for (std::size_t i = 0; i < normal.size(); i += 97) {
    ASSERT_EQ(uniform[i], draw(i));
    const double radius = std::sqrt(-2 * std::log(1.0 - draw(2 * i)));
    ASSERT_NEAR(normal[i], radius * std::cos(2 * std::numbers::pi * draw(2 * i + 1)), 1e-5);
  }
}

INSTANTIATE_TEST_SUITE_P(Targets, Ops, testing::ValuesIn(hwy::SupportedAndGeneratedTargets()),
                         [](const auto& info) { return hwy::TargetName(info.param); });

}  // namespace
}  // namespace tensord::test
