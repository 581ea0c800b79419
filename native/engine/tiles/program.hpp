// The elementwise part of a kernel: a straight-line program over tiles of pairwise terms.
#pragma once

#include "engine/tiles/functions.hpp"

namespace maxmargin {

// The operations, with x and y the operands, and a and b the constants.
enum class Operation {
  kAffine,     // a x + b
  kDecay,      // exp(a x), where a x ≤ 0
  kExp,        // exp(x)
  kTanh,       // tanh(x)
  kSqrt,       // √x
  kPower,      // x^a, for a whole a ≥ 0
  kRealPower,  // x^a, for x > 0
  kAdd,        // x + y
  kMultiply,   // x y
  kRatio,      // x / y, and 1 where y = 0
};

// One instruction. x and y are register numbers: the terms come first, and each step writes the
// next register.
struct Step {
  Operation operation;
  int x, y;
  double a, b;
};

// Writes exp(a x). Inlined, its loop would run out of registers.
template <class T>
[[gnu::noinline]] void run_decay(double a, const Vec<T>* x, Vec<T>* out, Index vectors) {
  const T rate = a * std::numbers::log2e, most = std::abs(kLeastPower<T> / rate);
  Index v = 0;
  for (; v + 6 <= vectors; v += 6) decay<6>(rate, most, x + v, out + v);
  for (; v < vectors; v += 2) decay<2>(rate, most, x + v, out + v);
}

// Runs one step on registers of `count` values, which are aligned and hold pairs of whole vectors.
template <class T>
void run_step(const Step& step, const T* x, const T* y, T* out, Index count) {
  using V = Vec<T>;
  constexpr int lanes = kLanes<T>;
  // Take two vectors at a time: each function is a long dependency chain, and one would leave the
  // core half idle.
  const auto map = [&](auto function) {
    for (Index i = 0; i < count; i += 2 * lanes) {
      const V first = function(load(x + i), load(y + i));
      const V second = function(load(x + i + lanes), load(y + i + lanes));
      store(out + i, first);
      store(out + i + lanes, second);
    }
  };
  const T a = step.a, b = step.b;
  switch (step.operation) {
    case Operation::kAffine:
      return map([=](V u, V) { return a * u + b; });
    case Operation::kDecay:
      return run_decay<T>(step.a, reinterpret_cast<const V*>(x), reinterpret_cast<V*>(out),
                          count / lanes);
    case Operation::kExp:
      return map([](V u, V) { return exp2<T>(std::numbers::log2e_v<T> * u); });
    case Operation::kTanh:
      return map([](V u, V) { return tanh<T>(u); });
    case Operation::kSqrt:
      return map([](V u, V) { return sqrt<T>(u); });
    case Operation::kPower:
      if (step.a == 2) return map([](V u, V) { return u * u; });
      if (step.a == 3) return map([](V u, V) { return u * u * u; });
      return map([degree = std::uint64_t(step.a)](V u, V) {
        V power = splat(T(1));
        for (auto bits = degree; bits; bits >>= 1, u *= u)
          if (bits & 1) power *= u;
        return power;
      });
    case Operation::kRealPower:
      return map([=](V u, V) { return exp2<T>(a * log2<T>(u)); });
    case Operation::kAdd:
      return map([](V u, V v) { return u + v; });
    case Operation::kMultiply:
      return map([](V u, V v) { return u * v; });
    case Operation::kRatio:
      return map([](V u, V v) { return v == 0 ? splat(T(1)) : u / v; });
  }
}

}  // namespace maxmargin
