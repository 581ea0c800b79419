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

// Chebyshev fits of 2^f on [−½, ½], the highest power first.
template <class T>
inline constexpr std::array kExp2Fit{
    4.45496059818651839e-10, 7.0725859492692237e-9,  1.01780624458457735e-7, 1.32154425879216897e-6,
    1.52527338298361184e-5,  1.54035304417360502e-4, 1.33335581464169353e-3, 9.61812910760688853e-3,
    5.55041086648215943e-2,  2.40226506959100982e-1, 6.93147180559945309e-1, 1.0};
template <>
inline constexpr std::array kExp2Fit<float>{1.33813025e-3f, 9.66636852e-3f, 5.55038101e-2f,
                                            2.40223490e-1f, 6.93147181e-1f, 1.0f};

// The least power of two that `exp2_bounded` computes. In float32 the result stays there, which
// keeps later products clear of slow subnormal numbers. In float64 it is zero from there down.
template <class T>
inline constexpr T kLeastPower = std::is_same_v<T, float> ? -80 : -1020;

// Writes 2^(rate × x) for this many vectors, where rate ≤ 0 and the exponent is below the overflow
// threshold. `most` is kLeastPower / rate. The vectors are interleaved, since each is one long
// dependency chain and a core looks only so far ahead.
template <int vectors, class T>
[[gnu::always_inline]] inline void decay(T rate, T most, const Vec<T>* x, Vec<T>* out) {
  Vec<T> shifted[vectors], fraction[vectors], power[vectors];
#pragma GCC unroll 6
  for (int v = 0; v < vectors; ++v) {
    const Vec<T> clamped = min(splat(most), x[v]);
    shifted[v] = rate * clamped + kRounder<T>;
    fraction[v] = rate * clamped - (shifted[v] - kRounder<T>);
    power[v] = splat(kExp2Fit<T>[0]);
  }
#pragma GCC unroll 12
  for (std::size_t k = 1; k < kExp2Fit<T>.size(); ++k)
#pragma GCC unroll 6
    for (int v = 0; v < vectors; ++v) power[v] = power[v] * fraction[v] + kExp2Fit<T>[k];
#pragma GCC unroll 6
  for (int v = 0; v < vectors; ++v) {
    const Bits<T> bits = Bits<T>(power[v]) + (Bits<T>(shifted[v]) << kMantissaBits<T>);
    out[v] = Vec<T>(std::is_same_v<T, float> ? bits : bits & (x[v] < most));
  }
}

// Returns 2^x, for x below the overflow threshold.
template <class T>
[[gnu::always_inline]] inline Vec<T> exp2_bounded(Vec<T> x) {
  x = -x;
  decay<1>(T(-1), -kLeastPower<T>, &x, &x);
  return x;
}

template <class T>
[[gnu::always_inline]] inline Vec<T> exp2(Vec<T> x) {
  constexpr T most = std::numeric_limits<T>::max_exponent - 1;
  // The product is infinite for a large x and NaN for NaN.
  return x < most ? exp2_bounded<T>(x) : x * std::numeric_limits<T>::infinity();
}

// Returns log₂ x, for positive, normal x.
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
  const Vec<T> tail = exp2_bounded<T>(abs(x) * (-2 * std::numbers::log2e_v<T>));
  const Vec<T> magnitude = (1 - tail) / (1 + tail);
  return x < 0 ? -magnitude : magnitude;
}

// Returns √max(x, 0), since rounding can leave a squared distance just below zero.
template <class T>
[[gnu::always_inline]] inline Vec<T> sqrt(Vec<T> x) {
  x = max(Vec<T>{}, x);
  for (int lane = 0; lane < kLanes<T>; ++lane) x[lane] = std::sqrt(x[lane]);
  return x;
}

}  // namespace maxmargin
