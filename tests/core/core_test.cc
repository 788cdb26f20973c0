#include <cmath>

#include "core/cast.h"
#include "core/contents.h"
#include "core/parse_number.h"
#include "core/text.h"
#include "tests/support/expect.h"

namespace tensord {
namespace {

// From the definition of the format, with none of SmallFloat's bit tricks.
double value_by_definition(unsigned bits, int exponent_bits, int mantissa_bits) {
  const int exponent = static_cast<int>(bits >> mantissa_bits);
  const double fraction = std::ldexp(bits & ((1U << mantissa_bits) - 1), -mantissa_bits);
  const int bias = (1 << (exponent_bits - 1)) - 1;
  return exponent == 0 ? std::ldexp(fraction, 1 - bias) : std::ldexp(1 + fraction, exponent - bias);
}

template <typename T>
void check_every_value(int exponent_bits, int mantissa_bits, float largest) {
  using Bits = decltype(T().bits());
  EXPECT_EQ(T::max(), largest);
  for (unsigned bits = 0; bits < T::max().bits(); ++bits) {
    const double low = value_by_definition(bits, exponent_bits, mantissa_bits);
    const double high = value_by_definition(bits + 1, exponent_bits, mantissa_bits);
    const auto middle = static_cast<float>((low + high) / 2);
    ASSERT_EQ(static_cast<float>(T::from_bits(static_cast<Bits>(bits))), low);
    ASSERT_EQ(static_cast<float>(T(static_cast<float>(-low))), -low);
    ASSERT_EQ(T(std::nextafter(middle, 0.0F)).bits(), bits);
    ASSERT_EQ(T(middle).bits(), bits + bits % 2);
    ASSERT_EQ(T(std::nextafter(middle, INFINITY)).bits(), bits + 1);
  }
  EXPECT_TRUE(std::isnan(static_cast<float>(T(NAN))));
  EXPECT_TRUE(std::isnan(static_cast<float>(T(std::bit_cast<float>(0x7F800001)))));
  EXPECT_TRUE(std::signbit(static_cast<float>(T(-0.0F))));
}

TEST(SmallFloats, RoundToNearestEven) {
  check_every_value<Float16>(5, 10, 65504);
  check_every_value<BFloat16>(8, 7, 0x1.FEp127F);
  check_every_value<Float8E4M3FN>(4, 3, 448);
  check_every_value<Float8E5M2>(5, 2, 57344);
  EXPECT_EQ(Float16(65519.0F), 65504);
  EXPECT_EQ(Float16(65520.0F), INFINITY);
  EXPECT_EQ(Float8E4M3FN(-1e9F), -448);
}

TEST(DTypes, EachIsFoundByItsNumberItsNamesAndItsType) {
  for (const DTypeInfo& info : kDTypes) {
    EXPECT_EQ(dtype_from_number(static_cast<int>(info.dtype)), info.dtype);
    const auto by_type = [&] {
      return visit_dtype(info.dtype, []<typename T>(T) { return dtype_of<T>(); });
    };
    if (is_opaque(info.dtype)) {
      EXPECT_ERROR(kUnsupported, "only stored", by_type());
    } else {
      EXPECT_EQ(by_type(), info.dtype);
    }
    EXPECT_EQ(parse_dtype(info.name), info.dtype);
    EXPECT_LE(info.size, kLargestElement);
    for (const auto column :
         {&DTypeInfo::alias, &DTypeInfo::npy, &DTypeInfo::safetensors, &DTypeInfo::buffer}) {
      EXPECT_EQ(find_dtype(column, info.*column),
                (info.*column).empty() ? std::nullopt : std::optional(info.dtype));
    }
  }
  for (const int number : {-1, 0, 255, 257})
    EXPECT_ERROR(kInvalidArgument, "no dtype has the number", dtype_from_number(number));
  EXPECT_ERROR(kInvalidArgument, "unknown dtype", parse_dtype("torch."));
}

TEST(Casts, TruncateAndStayDefined) {
  EXPECT_EQ(cast<std::int8_t>(-2.9F), -2);
  EXPECT_EQ(cast<std::uint8_t>(-1.0), 255);
  EXPECT_EQ(cast<std::uint32_t>(4e9), 4'000'000'000U);
  EXPECT_EQ(cast<std::uint64_t>(0x1p63), 1ULL << 63);
  EXPECT_EQ(cast<std::int64_t>(NAN), INT64_MIN);
  EXPECT_EQ(cast<std::int32_t>(1e30), INT32_MIN);
  EXPECT_TRUE(cast<bool>(std::complex(0.0, 1.0)));
}

TEST(Text, SizesAreReadAsPeopleWriteThem) {
  for (const char* text : {"1536MiB", "1.5GiB", "1.5 G", "1.5gi", "1610612736", "1610612736 B"}) {
    EXPECT_EQ(parse_bytes(text), 1536ULL << 20) << text;
  }
  EXPECT_EQ(parse_bytes("2MB"), 2'000'000);
  for (const char* text :
       {"", "GiB", "0", "-1G", "1X", "1,5G", "inf", "nan", "1e3", "99999999TiB"}) {
    EXPECT_ERROR(kInvalidArgument, "is not a size", parse_bytes(text)) << text;
  }
  EXPECT_EQ(format_bytes(1536ULL << 20), "1.5 GiB");
}

TEST(Text, QuotingLeavesOnlyPlainText) {
  EXPECT_EQ(quote("a\"é\n\x1b\xff\xc2\x9b"), R"("a\"é\x0a\x1b\xff\xc2\x9b")");
  for (const char* text : {"\xc0\x80", "\xed\xa0\x80", "\xf4\x90\x80\x80", "\xe2\x82", "\x80"})
    EXPECT_FALSE(is_utf8(text));
  EXPECT_TRUE(is_utf8("\xf0\x9f\x98\x80"));
  EXPECT_EQ(printable("a\"\\é\n\xff\xc2\x9b"), R"(a"\é\x0a\xff\xc2\x9b)");
  EXPECT_EQ(printable(std::string(1000, 'a')).size(), 1000);
}

// Each number of up to 21 bits, in each length that can hold it.
TEST(Text, Utf8IsTheShortestFormOfEveryCodePointButSurrogates) {
  constexpr std::array<unsigned, 5> kLeast = {0, 0, 0x80, 0x800, 0x10000};
  for (unsigned length = 2; length <= 4; ++length) {
    std::string text(length, 0);
    for (unsigned point = 0; point < 2U << 5 * length; ++point) {
      text[0] = static_cast<char>(0xFF00 >> length | point >> 6 * (length - 1));
      for (unsigned i = 1; i < length; ++i)
        text[i] = static_cast<char>(0x80 | (point >> 6 * (length - 1 - i) & 0x3F));
      const bool valid =
          point >= kLeast[length] && point <= 0x10FFFF && point >> 11 != 0xD800 >> 11;
      ASSERT_EQ(is_utf8(text), valid) << point << " in " << length << " bytes";
      ASSERT_FALSE(is_utf8(std::string_view(text).substr(0, length - 1))) << point;
    }
  }
}

TEST(Text, NumbersAreWrittenAndReadWhole) {
  EXPECT_EQ(str_cat(INT64_MIN, " ", UINT64_MAX, " ", Scalar(0.5), " ", DType::kInt8),
            "-9223372036854775808 18446744073709551615 0.5 int8");
  EXPECT_EQ(format_hex(0xABC), "0000000000000abc");
  EXPECT_EQ(format_hex(UINT64_MAX), "ffffffffffffffff");
  EXPECT_EQ(format_duration(std::chrono::microseconds(249'900)), "250 ms");
  EXPECT_EQ(format_duration(std::chrono::minutes(2)), "120.0 s");
  EXPECT_EQ(parse_number<std::uint16_t>("65535"), 65535);
  for (const char* text : {"", "65536", "-1", "1 ", "1.0", "0x1"})
    EXPECT_EQ(parse_number<std::uint16_t>(text), std::nullopt) << text;
}

TEST(Layouts, AreCheckedWithoutOverflow) {
  const auto check = [](Shape shape, Strides strides, std::int64_t offset) {
    check_layout({DType::kFloat32, std::move(shape), std::move(strides), offset}, 24);
  };
  check({2, 3}, {3, 1}, 0);
  check({0}, {1}, 100);
  EXPECT_ERROR(kInvalidArgument, "outside", check({2, 3}, {3, 1}, 1));
  EXPECT_ERROR(kInvalidArgument, "outside", check({2}, {-1}, 1));
  EXPECT_ERROR(kInvalidArgument, "outside", check({}, {}, -1));
  EXPECT_ERROR(kInvalidArgument, "outside", check({}, {}, INT64_MAX));
  EXPECT_ERROR(kInvalidArgument, "outside", check({(1LL << 32) + 1}, {1LL << 32}, 0));
  EXPECT_ERROR(kInvalidArgument, "overflows", check({0, 1LL << 40, 1LL << 40}, {0, 0, 0}, 0));
  EXPECT_ERROR(kInvalidArgument, "rank", check({2}, {}, 0));
}

TEST(Placement, AllowsTiesButNoOtherSharing) {
  const auto check = [](Storage second) {
    const Layout layout = contiguous_layout({1}, DType::kUInt8);
    check_placement({{{"a", {0, 0, 100}, layout}, {"b", second, layout}}, {}}, 2, 4096);
  };
  check({0, 0, 100});
  check({1, 128, 1});
  EXPECT_ERROR(kInvalidArgument, "overlap", check({1, 64, 1}));
  EXPECT_ERROR(kInvalidArgument, "overlap", check({0, 128, 1}));
  EXPECT_ERROR(kInvalidArgument, "outside", check({2, 128, 1}));
  EXPECT_ERROR(kInvalidArgument, "misaligned", check({1, 129, 1}));
  EXPECT_ERROR(kInvalidArgument, "outside", check({1, 128, UINT64_MAX - 100}));
}

}  // namespace
}  // namespace tensord
