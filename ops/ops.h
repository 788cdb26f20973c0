// In-place ops with PyTorch's broadcasting, promotion and rounding. They take no locks.
//
// Every op checks everything, and allocates all it needs, before it writes: one that throws has
// changed nothing, unless an accelerator failed. An operand that overlaps the destination acts as
// if it were copied first. An op runs where its destination is, and has finished on return.
#pragma once

#include <tensord/rounding.h>
#include <tensord/scalar.h>

#include <functional>
#include <optional>
#include <variant>

#include "ops/view.h"

namespace tensord::ops {

class Journal;

struct Destination {
  Destination seen_as(const View& same_bytes) const {
    return {same_bytes, before_writing, journal};
  }

  View view;
  std::function<void()> before_writing{};  // If set, called once the op can no longer fail.
  Journal* journal = nullptr;  // Only for host memory, and strides that are not negative.
};

using Operand = std::variant<Scalar, View>;

void fill(const Destination& out, const Operand& value);  // A tensor must be 0-d.
void copy(const Destination& out, const Operand& source);
void masked_fill(const Destination& out, const View& mask, const Operand& value);

void add(const Destination& out, const Operand& other, const Scalar& alpha);
void sub(const Destination& out, const Operand& other, const Scalar& alpha);
void mul(const Destination& out, const Operand& other);
void div(const Destination& out, const Operand& other, Rounding rounding);
void pow(const Destination& out, const Operand& exponent);

void neg(const Destination& out);
void abs(const Destination& out);
void sqrt(const Destination& out);
void exp(const Destination& out);
void log(const Destination& out);
void relu(const Destination& out);

void clamp(const Destination& out, const std::optional<Operand>& min,
           const std::optional<Operand>& max);
void lerp(const Destination& out, const Operand& end, const Operand& weight);
void addcmul(const Destination& out, const Operand& a, const Operand& b, const Scalar& value);
void addcdiv(const Destination& out, const Operand& a, const Operand& b, const Scalar& value);

void index_add(const Destination& out, std::int64_t dim, const View& index, const View& source,
               const Scalar& alpha);
void index_copy(const Destination& out, std::int64_t dim, const View& index, const View& source);

// The same seed and layout give the same values, with any number of threads.
void uniform(const Destination& out, double from, double to, std::uint64_t seed);
void normal(const Destination& out, double mean, double deviation, std::uint64_t seed);

// out = a + b and so on, where `out` is apart from both and has their broadcast shape.
enum class Arithmetic { kAdd, kSub, kMul, kDiv };
DType result_dtype(Arithmetic op, const Operand& a, const Operand& b);
void compute(Arithmetic op, const View& out, const Operand& a, const Operand& b);

}  // namespace tensord::ops
