// What each thread of a kernel does. It also compiles for the host, where the simulated driver of
// the tests runs it.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstring>
#include <cuda/std/complex>
#include <numbers>

#include "cuda/launch.h"
#include "ops/kernels/formulas.h"

#ifdef __CUDACC__
#define TENSORD_OUT_OF_LINE __host__ __device__ __noinline__
#define TENSORD_UNROLL _Pragma("unroll")
#else
#define TENSORD_OUT_OF_LINE
#define TENSORD_UNROLL
#endif

template <typename T>
inline constexpr bool tensord::kIsComplex<::cuda::std::complex<T>> = true;

namespace tensord::cuda::kernels {

using ops::Formula;

// The element types, under the names of TENSORD_DTYPES.
using Bool = bool;
using UInt8 = std::uint8_t;
using UInt16 = std::uint16_t;
using UInt32 = std::uint32_t;
using UInt64 = std::uint64_t;
using Int8 = std::int8_t;
using Int16 = std::int16_t;
using Int32 = std::int32_t;
using Int64 = std::int64_t;
using Float32 = float;
using Float64 = double;
using Complex64 = ::cuda::std::complex<float>;
using Complex128 = ::cuda::std::complex<double>;
using tensord::BFloat16, tensord::Float16, tensord::Float8E4M3FN, tensord::Float8E5M2;

// The type in which elements of type S are computed.
template <typename S>
using Wide = std::conditional_t<kIsSmallFloat<S>, float, Stored<S>>;

template <typename S>
inline constexpr bool kHasArithmetic = !kIsSmallFloat<S> || sizeof(S) > 1;

// As cast() does, but with the GPU's own instructions for half precision.
template <typename S>
TENSORD_ELEMENTWISE Wide<S> widen(Stored<S> value) {
  if constexpr (std::is_same_v<S, Float16>) {
    return __half2float(__half(__half_raw{value.bits()}));
  } else if constexpr (std::is_same_v<S, BFloat16>) {
    return std::bit_cast<float>(std::uint32_t{value.bits()} << 16);
  } else {
    return cast<Wide<S>>(value);
  }
}

template <typename S>
TENSORD_ELEMENTWISE Stored<S> narrow(Wide<S> value) {
  if constexpr (std::is_same_v<S, Float16>) {
    return S::from_bits(__half_raw(__float2half_rn(value)).x);
  } else if constexpr (std::is_same_v<S, BFloat16>) {
    return S::from_bits(__nv_bfloat16_raw(__float2bfloat16_rn(value)).x);
  } else {
    return cast<Stored<S>>(value);
  }
}

template <typename T>
TENSORD_ELEMENTWISE T value_of(const Element& element) {
  T value;
  memcpy(static_cast<void*>(&value), element.bytes.data(), sizeof value);
  return value;
}

template <typename T>
TENSORD_OUT_OF_LINE Stored<T> load_converted(const std::byte* address, DType dtype) {
  switch (dtype) {
// NOLINTBEGIN(bugprone-macro-parentheses): it is a type
#define TENSORD_CASE(Name, ...) \
  case DType::k##Name: return cast<T>(cast<Name>(*reinterpret_cast<const Stored<Name>*>(address)));
    TENSORD_DTYPES(TENSORD_CASE)
#undef TENSORD_CASE
    // NOLINTEND(bugprone-macro-parentheses)
    default: return {};  // An opaque dtype gets here as uint8.
  }
}

template <typename T>
TENSORD_OUT_OF_LINE void store_converted(Stored<T> value, std::byte* address, DType dtype) {
  switch (dtype) {
// NOLINTBEGIN(bugprone-macro-parentheses): it is a type
#define TENSORD_CASE(Name, ...) \
  case DType::k##Name: *reinterpret_cast<Name*>(address) = cast<Name>(cast<T>(value)); break;
    TENSORD_DTYPES(TENSORD_CASE)
#undef TENSORD_CASE
    // NOLINTEND(bugprone-macro-parentheses)
    default: break;
  }
}

// Calls `use` with the formula as a function of three inputs.
template <typename S, typename Use>
TENSORD_ELEMENTWISE void with_formula(const Launch& launch, const Use& use) {
  namespace formulas = ops::formulas;
  using T = Wide<S>;
  const T p = value_of<T>(launch.parameters.values[0]);
  const auto adapt = [&](auto inputs, auto function) {
    use([&](T a, [[maybe_unused]] T b, [[maybe_unused]] T c) {
      if constexpr (decltype(inputs)::value == 1) {
        return static_cast<T>(formulas::call(function, p, a));
      } else if constexpr (decltype(inputs)::value == 2) {
        return static_cast<T>(formulas::call(function, p, a, b));
      } else {
        return static_cast<T>(formulas::call(function, p, a, b, c));
      }
    });
    return true;
  };
  if constexpr (std::is_same_v<S, bool>) {
    formulas::boolean<T, bool>(launch.formula, adapt);
  } else if constexpr (std::is_integral_v<S>) {
    formulas::integer<T, bool>(launch.formula, adapt);
  } else if constexpr (kIsComplex<S>) {
    formulas::complex<T, bool>(launch.formula, adapt);
  } else if constexpr (kHasArithmetic<S>) {
    formulas::real<S, T, bool>(launch.formula, adapt);
  }
}

// The element's place in the sequence decides, as on the CPU.
template <typename T>
TENSORD_ELEMENTWISE T random_value(const Launch& launch, std::uint64_t element) {
  const auto draw = [&](std::uint64_t index) {
    return ops::math::unit_interval<T>(ops::math::random_bits(launch.parameters.seed, index));
  };
  const T p = value_of<T>(launch.parameters.values[0]);
  const T q = value_of<T>(launch.parameters.values[1]);
  if (launch.formula == Formula::kUniform)
    return ops::math::min(p + draw(element) * (q - p), value_of<T>(launch.parameters.values[2]));
  constexpr T kTurn = 2 * std::numbers::pi_v<T>;
  const T radius = std::sqrt(-2 * std::log(1 - draw(2 * element)));
  return p + q * (radius * std::cos(kTurn * draw(2 * element + 1)));
}

using Offsets = std::array<std::int64_t, ops::kMaxStreams>;

// Index is 32 bits wide where that will do, since a GPU divides those several times as fast.
template <typename Index>
TENSORD_ELEMENTWISE Offsets offsets_of(const Launch& launch, Index element) {
  Offsets offsets{};
  for (std::uint32_t d = 0; d < launch.depth; ++d) {
    const ops::Loop& loop = launch.loops[d];
    const Index outer = element / static_cast<Index>(loop.size);
    const auto position =
        static_cast<std::int64_t>(element - outer * static_cast<Index>(loop.size));
    TENSORD_UNROLL
    for (std::size_t s = 0; s < ops::kMaxStreams; ++s) offsets[s] += position * loop.strides[s];
    element = outer;
  }
  if (launch.slices != nullptr) {
    const ops::SliceOffsets slice = launch.slices[element];
    TENSORD_UNROLL
    for (std::size_t s = 0; s < ops::kMaxStreams; ++s)
      offsets[s] += s == launch.input_count ? slice.source : slice.target;
  }
  return offsets;
}

// `dtype` is that of S.
template <typename S>
TENSORD_ELEMENTWISE void strided(const Launch& launch, DType dtype, std::uint64_t thread) {
  using T = Wide<S>;
  const std::uint64_t element = launch.first + thread;
  const Offsets offsets = launch.is_small ? offsets_of(launch, static_cast<std::uint32_t>(element))
                                          : offsets_of(launch, element);
  const auto stored = [&](std::size_t i) {
    const Launch::Input& input = launch.inputs[i];
    if (input.data == nullptr) return value_of<Stored<S>>(input.value);
    const std::byte* const address = input.data + offsets[1 + i];
    return input.dtype == dtype ? *reinterpret_cast<const Stored<S>*>(address)
                                : load_converted<S>(address, input.dtype);
  };
  const auto wide = [&](std::size_t i) {
    const Launch::Input& input = launch.inputs[i];
    if (input.data == nullptr) return value_of<T>(input.value);
    if constexpr (kIsSmallFloat<S>) {
      if (input.is_unrounded) return load_converted<T>(input.data + offsets[1 + i], input.dtype);
    }
    return widen<S>(stored(i));
  };

  auto result = value_of<Stored<S>>(launch.parameters.values[0]);
  if (launch.formula == Formula::kCopy) {
    result = stored(0);
  } else if (launch.formula == Formula::kMaskedFill) {
    const Launch::Input& mask = launch.inputs[1];
    if ((mask.data != nullptr ? mask.data[offsets[2]] : mask.value.bytes[0]) == std::byte{0})
      return;
  } else if (launch.formula == Formula::kUniform || launch.formula == Formula::kNormal) {
    if constexpr (std::is_floating_point_v<T> && kHasArithmetic<S>)
      result = narrow<S>(random_value<T>(launch, element));
  } else if (launch.formula != Formula::kFill) {
    const T a = wide(0);
    const T b = wide(1);
    const T c = wide(2);
    with_formula<S>(launch, [&](const auto& function) { result = narrow<S>(function(a, b, c)); });
  }
  std::byte* const out = launch.out + offsets[0];
  if (launch.out_dtype == dtype) {
    *reinterpret_cast<Stored<S>*>(out) = result;
  } else {
    store_converted<S>(result, out, launch.out_dtype);
  }
}

// The compiler moves one of these in a single instruction.
using Pack = uint4;
static_assert(sizeof(Pack) == kPackBytes && alignof(Pack) == kPackBytes);

template <typename S>
TENSORD_ELEMENTWISE void packed(const Launch& launch, std::uint64_t thread) {
  using T = Wide<S>;
  constexpr std::size_t kLanes = kPackBytes / sizeof(S);
  using Lanes = std::array<Stored<S>, kLanes>;
  const std::uint64_t offset = launch.first * sizeof(S) + thread * kPackBytes;

  // Every load is on its way before the formula is looked at.
  std::array<Lanes, ops::kMaxInputs> inputs;
  TENSORD_UNROLL
  for (std::size_t i = 0; i < ops::kMaxInputs; ++i) {
    const std::byte* const data = launch.inputs[i].data;
    const Pack pack = data != nullptr ? *reinterpret_cast<const Pack*>(data + offset) : Pack{};
    memcpy(static_cast<void*>(&inputs[i]), &pack, sizeof pack);
  }
  const auto wide = [&](std::size_t i, std::size_t lane) {
    return launch.inputs[i].data != nullptr ? widen<S>(inputs[i][lane])
                                            : value_of<T>(launch.inputs[i].value);
  };

  Lanes result = inputs[0];
  if (launch.formula == Formula::kFill) {
    TENSORD_UNROLL
    for (std::size_t lane = 0; lane < kLanes; ++lane)
      result[lane] = value_of<Stored<S>>(launch.parameters.values[0]);
  } else {
    with_formula<S>(launch, [&](const auto& function) {
      TENSORD_UNROLL
      for (std::size_t lane = 0; lane < kLanes; ++lane)
        result[lane] = narrow<S>(function(wide(0, lane), wide(1, lane), wide(2, lane)));
    });
  }
  Pack pack;
  memcpy(&pack, &result, sizeof pack);
  *reinterpret_cast<Pack*>(launch.out + offset) = pack;
}

}  // namespace tensord::cuda::kernels
