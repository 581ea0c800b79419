// Turns a guess at β into a feasible point that differs from it in few places.
#pragma once

#include <numbers>
#include <numeric>

#include "engine/smo/variables.hpp"

namespace maxmargin {

// Calls visit(i) for each i in [0, size) until it returns false. The order is scattered by the
// golden ratio, so that sorted data starts as well as shuffled data.
template <class Visit>
void visit_scattered(Index size, Visit visit) {
  Index step = size * (std::numbers::phi - 1);
  while (std::gcd(step, size) > 1) ++step;
  for (Index left = size, i = 0; left > 0 && visit(i); --left)
    i += i + step < size ? step : step - size;
}

// Clips β to its box, and brings each group's sum to `sums`. From β = 0, that leaves all variables
// of a group but one at an end of their range.
inline void make_feasible(const Variables& v, PerGroup sums) {
  // A sum that is off by this fraction of ‖β‖₁ is right but for rounding.
  constexpr double kRounding = 1e-15;
  // A small error is spread over free variables, each moving this fraction of the room around it.
  constexpr double kLeeway = 1e-3;
  const auto leeway = [&](Index i) {
    return kLeeway * min(std::abs(v.beta[i]), min(v.upper[i] - v.beta[i], v.beta[i] - v.lower[i]));
  };
  for (Index i = 0; i < v.size; ++i) v.beta[i] = std::clamp(v.beta[i], v.lower[i], v.upper[i]);
  for (int g = 0; g < v.groups(); ++g) {
    long double lack = sums[g];
    double size = 0, total_leeway = 0;
    for (Index i = 0; i < v.size; ++i) {
      size += std::abs(v.beta[i]);
      if (v.group(i) == g) lack -= v.beta[i], total_leeway += leeway(i);
    }
    const double sign = lack > 0 ? 1 : -1;
    long double left = sign * lack;
    // A remainder that is only the rounding of the sum would pose as a support vector.
    const double slack = kRounding * max(size, double(left));
    const auto move_toward = [&](auto end_of) {
      visit_scattered(v.size, [&](Index i) {
        if (!(left > slack)) return false;
        if (v.group(i) != g) return true;
        const double end = end_of(i), room = std::abs(end - v.beta[i]);
        v.beta[i] = left >= room - slack ? end : v.beta[i] + sign * double(left);
        left = room < left ? left - room : 0;
        return true;
      });
    };
    // A guess that is nearly feasible keeps its bounded variables on their bounds.
    if (left < total_leeway) move_toward([&](Index i) { return v.beta[i] + sign * leeway(i); });
    // Moving toward zero keeps β sparse, so move outward only if that is not enough.
    if (size > 0) move_toward([&](Index i) { return sign * v.beta[i] < 0 ? 0 : v.beta[i]; });
    move_toward([&](Index i) { return sign > 0 ? v.upper[i] : v.lower[i]; });
  }
}

}  // namespace maxmargin
