// What the solvers of small linear problems share: their limits, their result, when coordinate
// descent gives way, and the line search. Each solves and certifies one problem on one thread.
#pragma once

#include "common/duality_gap.hpp"
#include "linear/descent.hpp"
#include "linear/shared_data.hpp"

namespace maxmargin {

// The limits of one problem. `Budget` in solvers/linear/batched.py explains them.
struct Budget {
  Index least_passes, most_passes, newton_steps, max_iter;
  double newton_passes, most_work;
  bool is_wide;
  double tol, relative_gap;
  std::uint64_t seed;
};

// A problem's count of steps and, once it is certified, its KKT violation and the bounds on its
// optimum.
struct Bounds {
  double steps = 0, violation = kInfinity, primal = kInfinity, dual = 0;
  // The factor by which the last figures missed their limits.
  double shortfall = kInfinity;

  bool is_certified() const { return violation < kInfinity; }

  // Returns the count of steps at which Newton's method, starting now, must end.
  double last_newton_step(const Budget& budget) const {
    return min<double>(steps + budget.newton_steps, budget.max_iter);
  }

  bool wants_newton(const Budget& budget) const {
    return !is_certified() && steps < last_newton_step(budget);
  }

  // Returns whether these figures show optimality.
  bool suffice(const Budget& budget, double new_violation, double upper, double lower) {
    const double gap = relative_gap(upper, lower);
    shortfall = max(new_violation / budget.tol, gap / budget.relative_gap);
    return new_violation <= budget.tol && gap <= budget.relative_gap;
  }

  // Records these figures if they show optimality, and returns whether they do.
  bool accept(const Budget& budget, double new_violation, double upper, double lower) {
    if (!suffice(budget, new_violation, upper, lower)) return false;
    violation = new_violation, primal = upper, dual = lower;
    return true;
  }
};

// Calls pass(sweeps), which returns a violation, until certify() succeeds or the budget's passes
// are spent. It gives way early if, at its rate so far, Newton's method would finish sooner.
template <class Pass, class Certify>
void descend(Index rows, const Budget& budget, Bounds& bounds, Pass&& pass, Certify&& certify) {
  double goal = budget.tol, worst = 0;
  Sweeps sweeps(rows, budget.tol / 4, budget.seed);
  while (bounds.steps < min(budget.most_passes, budget.max_iter)) {
    const double violation = pass(sweeps);
    ++bounds.steps;
    if (violation <= goal) {
      if (certify()) return;
      // The gap falls about in proportion to the violation. A check costs less than a pass, so the
      // next one comes early.
      goal = violation / std::clamp(bounds.shortfall / 3, 1.2, 1e3);
    }
    worst = max(worst, violation);
    const double done = std::log(worst / violation), left = std::log(violation / goal);
    if (bounds.steps >= budget.least_passes && !(bounds.steps * left < budget.newton_passes * done))
      return;
  }
}

// How far a Newton step leaves the scores from the smoothed problem's optimum, and β from the KKT
// conditions.
struct Remainder {
  double error, violation;
};

// Calls step() until certify() succeeds or the budget's steps are spent. A loss with kinks is
// smoothed by a proximal term on β, and recenter(sharpness) moves that term's center to the latest
// β, as in the method of multipliers. A larger sharpness narrows the smoothed zone.
template <class Recenter, class Step, class Certify>
void take_newton_steps(bool has_kinks, const Budget& budget, Bounds& bounds, Recenter&& recenter,
                       Step&& step, Certify&& certify) {
  double sharpness = 1, best = kInfinity;
  recenter(sharpness);
  for (const double last = bounds.last_newton_step(budget); bounds.steps < last;) {
    const auto [error, violation] = step();
    ++bounds.steps;
    if (!std::isfinite(error + violation)) return;
    if (max(error, violation) <= budget.tol && certify()) return;
    if (!has_kinks || error > 0.1 * violation) continue;
    if (violation > 0.1 * best) sharpness *= 4;
    best = min(best, violation);
    recenter(sharpness);
  }
}

// Returns a step length of at most `longest` at which slope_at(length) is about zero, by the
// Illinois variant of false position.
template <class Slope>
double line_search(double first_slope, double longest, Slope&& slope_at) {
  // The search ends when the slope is this fraction of the first one.
  constexpr double kSlopeFraction = 0.02;
  constexpr int kMostTrials = 40;
  std::array<double, 2> lengths{0, kInfinity}, slopes{first_slope, kInfinity};
  double length = 1;
  for (int trial = 0, last_side = -1; trial < kMostTrials && first_slope < 0; ++trial) {
    const double slope = slope_at(length);
    if (std::abs(slope) <= -kSlopeFraction * first_slope || (slope < 0 && length >= longest)) break;
    const int side = !(slope < 0);
    if (side == std::exchange(last_side, side)) slopes[1 - side] /= 2;
    lengths[side] = length, slopes[side] = slope;
    const double fraction = max(slopes[0] / (slopes[0] - slopes[1]), 0.05);
    length = lengths[1] == kInfinity ? 2 * length : std::lerp(lengths[0], lengths[1], fraction);
  }
  return length;
}

}  // namespace maxmargin
