// Elementary functions on vectors, accurate to a few units in the last place.
#pragma once

#include <array>
#include <numbers>

#include "common/simd.hpp"

namespace maxmargin {

template <class T>
inline constexpr int kMantissaBits = std::numeric_limits<T>::digits - 1;

// Adding this rounds a small number to an integer, which lands in the low bits of the sum.
template <class T>
inline constexpr T kRounder = T(1.5) * T(std::uint64_t{1} << kMantissaBits<T>);

template <class T, std::size_t count>
[[gnu::always_inline]] inline Vec<T> polynomial(Vec<T> x,
                                                const std::array<T, count>& highest_first) {
  Vec<T> value = splat(highest_first[0]);
  for (std::size_t k = 1; k < count; ++k) value = value * x + highest_first[k];
  return value;
}

// 2^x for x below the overflow threshold. In float32 the result stops falling at 2^-80, which
// keeps later products clear of slow subnormal numbers; in float64 it becomes zero at 2^-1020.
template <class T>
[[gnu::always_inline]] inline Vec<T> exp2_bounded(Vec<T> x) {
  constexpr bool single = std::is_same_v<T, float>;
  const Vec<T> least = splat(T(single ? -80 : -1020));
  const Vec<T> clamped = max(least, x);
  const Vec<T> shifted = clamped + kRounder<T>;
  const Vec<T> fraction = clamped - (shifted - kRounder<T>);
  const Bits<T> exponent = Bits<T>(shifted) << kMantissaBits<T>;
  // Chebyshev fits of 2^f on [−½, ½].
  if constexpr (single) {
    constexpr std::array fit{1.33813025e-3f, 9.66636852e-3f, 5.55038101e-2f,
                             2.40223490e-1f, 6.93147181e-1f, 1.0f};
    return Vec<T>(Bits<T>(polynomial(fraction, fit)) + exponent);
  } else {
    constexpr std::array fit{
        4.45496059818651839e-10, 7.0725859492692237e-9,  1.01780624458457735e-7,
        1.32154425879216897e-6,  1.52527338298361184e-5, 1.54035304417360502e-4,
        1.33335581464169353e-3,  9.61812910760688853e-3, 5.55041086648215943e-2,
        2.40226506959100982e-1,  6.93147180559945309e-1, 1.0};
    return Vec<T>((Bits<T>(polynomial(fraction, fit)) + exponent) & (x > least));
  }
}

template <class T>
[[gnu::always_inline]] inline Vec<T> exp2(Vec<T> x) {
  constexpr T most = std::numeric_limits<T>::max_exponent - 1;
  // The product is infinite for a large x and NaN for NaN.
  return x < most ? exp2_bounded<T>(x) : x * std::numeric_limits<T>::infinity();
}

// For positive, normal x.
template <class T>
[[gnu::always_inline]] inline Vec<T> log2(Vec<T> x) {
  // x = 2^exponent × m with m in [1/√2, √2), and ln m = 2 artanh((m − 1) / (m + 1)).
  const Bits<T> exponent =
      (Bits<T>(x) - Bits<T>(splat(std::numbers::sqrt2_v<T> / 2))) >> kMantissaBits<T>;
  const Vec<T> m = Vec<T>(Bits<T>(x) - (exponent << kMantissaBits<T>));
  const Vec<T> s = (m - 1) / (m + 1);
  Vec<T> series{};
  for (int k = sizeof(T) == 4 ? 9 : 21; k > 0; k -= 2) series = series * (s * s) + T(1) / k;
  const Vec<T> whole = Vec<T>(exponent + Bits<T>(splat(kRounder<T>))) - kRounder<T>;
  return whole + (2 * std::numbers::log2e_v<T>)*s * series;
}

template <class T>
[[gnu::always_inline]] inline Vec<T> tanh(Vec<T> x) {
  const Vec<T> decay = exp2_bounded<T>(abs(x) * (-2 * std::numbers::log2e_v<T>));
  const Vec<T> magnitude = (1 - decay) / (1 + decay);
  return x < 0 ? -magnitude : magnitude;
}

// Rounding can leave a squared distance just below zero, which counts as zero.
template <class T>
[[gnu::always_inline]] inline Vec<T> sqrt(Vec<T> x) {
  x = max(Vec<T>{}, x);
  for (int lane = 0; lane < kLanes<T>; ++lane) x[lane] = std::sqrt(x[lane]);
  return x;
}

}  // namespace maxmargin
