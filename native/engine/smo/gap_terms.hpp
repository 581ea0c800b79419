// The gap terms: the extremes and sums over all variables from which the KKT violation and the
// duality gap follow. `error` bounds the error of each residual.
#pragma once

#include "engine/smo/variables.hpp"

namespace maxmargin {

// The twins of `Extremes` and `Totals` in optim/backend.py, which explains their fields.
struct Extremes {
  double max_up, min_low, max_up_unbounded, min_low_unbounded, free_sum, free_count, free_error;
};
struct Totals {
  double linear, quadratic, quadratic_error, gap, gap_error, l1;
};

// The rounding of ridge × β and of its subtraction from the residual, as a fraction of ridge × β.
inline constexpr double kRidgeRounding = 4 * std::numeric_limits<double>::epsilon();

// Returns one group's extreme gradients, each moved by its error to the safe side, and the sums
// over its free variables.
inline Extremes extremes(const Variables& v, const double* error, int group) {
  double max_up = -kInfinity, min_low = kInfinity, max_up_unbounded = -kInfinity,
         min_low_unbounded = kInfinity;
  double free_sum = 0, free_count = 0, free_error = 0;
  for (Index i = 0; i < v.size; ++i) {
    if (v.group(i) != group) continue;
    const double slack = error[i] + kRidgeRounding * std::abs(v.ridge(i) * v.beta[i]);
    // An unknown residual, with an infinite error, must not hide behind a NaN.
    if (v.beta[i] < v.upper[i]) max_up = max(max_up, v.up_gradient(i) + slack);
    if (v.beta[i] > v.lower[i]) min_low = min(min_low, v.low_gradient(i) - slack);
    if (v.upper[i] == kInfinity)
      max_up_unbounded = max(max_up_unbounded, v.residual[i] - v.epsilon + error[i]);
    if (v.lower[i] == -kInfinity)
      min_low_unbounded = min(min_low_unbounded, v.residual[i] + v.epsilon - error[i]);
    if (v.is_free(i)) {
      free_sum += v.up_gradient(i);
      free_count += 1;
      free_error = max(free_error, slack);
    }
  }
  return {max_up, min_low, max_up_unbounded, min_low_unbounded, free_sum, free_count, free_error};
}

// Returns the terms of the dual objective and of the duality gap at these intercepts, with their
// errors.
inline Totals totals(const Variables& v, const double* target, const double* error,
                     PerGroup intercepts) {
  using V = Vec<double>;
  const V zero{};
  V linear{}, quadratic{}, quadratic_error{}, gap{}, gap_error{}, l1{};
  for (Index i = 0; i < v.size; i += kLanes<double>) {
    // Past the end lie variables that are pinned to zero, which add nothing.
    const auto read = [i, count = v.size - i](const double* values) {
      if (count >= kLanes<double>) return load(values + i);
      V some{};
      for (int lane = 0; lane < kLanes<double>; ++lane)
        some[lane] = lane < count ? values[i + lane] : 0;
      return some;
    };
    const V beta = read(v.beta), lower = read(v.lower), upper = read(v.upper), size = abs(beta);
    const V residual = read(v.residual), goal = read(target), slack = read(error);
    const V ridge = times_ridge(splat(1.0), lower, upper, v.smoothing);
    // Each variable's term of the gap: the most it could gain alone at the given intercept, less
    // what it does gain. An infinite bound is a constraint of the primal, and adds no loss.
    const auto gap_term = [&](V gradient) {
      const V up = gradient - v.epsilon, down = gradient + v.epsilon;
      V best = ((up > 0) & (upper < kInfinity)) ? upper * up : zero;
      best = ((down < 0) & (lower > -kInfinity)) ? lower * down : best;
      const V sharp = best - beta * (beta > 0 ? up : down);
      if (v.smoothing == 0) return sharp;
      best = min(upper, max(lower, (max(up, zero) + min(down, zero)) / ridge));
      const auto gain = [&](V b) { return b * ((b > 0 ? up : down) - ridge * b / 2); };
      return ridge > 0 ? gain(best) - gain(beta) + kRidgeRounding * abs(gain(best)) : sharp;
    };
    const V intercept = upper <= 0 ? splat(intercepts[v.groups() - 1]) : splat(intercepts[0]);
    const V gradient = residual - intercept, nominal = gap_term(gradient);
    gap += nominal;
    // The term is convex in the gradient, so it is largest at an end of the gradient's interval.
    const V worst = max(gap_term(gradient - slack), gap_term(gradient + slack));
    gap_error += worst - nominal;
    linear += goal * beta - v.epsilon * size;
    if (v.smoothing > 0) linear -= ridge * beta * beta / 2;
    quadratic += beta * (goal - residual);
    quadratic_error += size * slack;
    l1 += size;
  }
  return {sum_of(linear), sum_of(quadratic), sum_of(quadratic_error),
          sum_of(gap),    sum_of(gap_error), sum_of(l1)};
}

}  // namespace maxmargin
