// Coordinate descent on a dual problem, keeping w = Xᵀβ up to date.
#pragma once

#include <random>
#include <utility>

#include "linear/rows.hpp"

namespace maxmargin {

// Visits the `active` rows in a random order. step(i) optimises row i's variables and returns their
// violation beforehand, which is negative by as much as they are held at their bounds. Rows held by
// more than `hold` are dropped. Returns how many are left, and the largest violation.
template <class Step>
std::pair<Index, double> sweep(const Rows& rows, Index* active, Index count, std::uint64_t seed,
                               double hold, Step&& step) {
  // std::shuffle differs between standard libraries.
  std::mt19937_64 random(seed);
  for (Index k = count; k > 1; --k) std::swap(active[k - 1], active[random() % k]);

  Index kept = 0;
  double worst = 0;
  for (Index k = 0; k < count; ++k) {
    if (k + 1 < count) {
      const Row next = rows[active[k + 1]];
      for (Index at = 0; at < min<Index>(next.size, 512); at += 8) {
        __builtin_prefetch(next.values + at);
        if (next.columns) __builtin_prefetch(next.columns + at);
      }
    }
    const double violation = step(active[k]);
    worst = max(worst, violation);
    if (violation >= -hold) active[kept++] = active[k];
  }
  return {kept, worst};
}

// Steps past each coordinate's optimum cancel part of what the rows have in common.
inline constexpr double kOverRelaxation = 1.25;

// maximise  targetᵀβ − ε‖β‖₁ − ½ Σ ridgeᵢ βᵢ² − ½‖Xᵀβ‖²  over  lower ≤ β ≤ upper.
struct BoxStep {
  const Rows& rows;
  const double *squared_norms, *target, *lower, *upper, *ridge;
  double epsilon;
  double *beta, *w;

  double operator()(Index i) const {
    const Row x = rows[i];
    const double old = beta[i], slope = target[i] - x.times(w) - ridge[i] * old;
    const double up = old < upper[i] ? slope - (old >= 0 ? epsilon : -epsilon) : -kInfinity;
    const double down = old > lower[i] ? -slope - (old <= 0 ? epsilon : -epsilon) : -kInfinity;
    const double violation = max(up, down);
    if (violation > 0) {
      // An empty row has no curvature, and goes to its bound.
      const double curvature = max((squared_norms[i] + ridge[i]) / kOverRelaxation, 1e-300);
      const double pull = slope + curvature * old;
      const double best = std::copysign(max(abs(pull) - epsilon, 0.0), pull) / curvature;
      beta[i] = min(max(best, lower[i]), upper[i]);
      x.add_to(w, beta[i] - old);
    }
    return violation;
  }
};

// Moves `point` to the nearest β with Σβ = 0, β[label] ≤ cost and the others ≤ 0.
inline void project_on_simplex(double* point, Index classes, Index label, double cost) {
  // β = min(bound, point + shift). The shift only grows as entries reach their bounds.
  const auto bound = [&](Index m) { return m == label ? cost : 0.0; };
  // No entry can end under −cost, which gives a first shift.
  double shift = -cost - *std::min_element(point, point + classes);
  for (Index before = classes + 1;;) {
    Index free = 0;
    double total = 0;
    for (Index m = 0; m < classes; ++m) {
      const bool is_free = point[m] + shift < bound(m);
      free += is_free;
      total += is_free ? point[m] : bound(m);
    }
    if (free == 0 || free >= before) break;
    shift = -total / free;
    before = free;
  }
  // The sum is made exact by the label's entry, or, at its bound, by scaling the others.
  double others = 0;
  for (Index m = 0; m < classes; ++m)
    if (m != label) others -= point[m] = min(point[m] + shift, 0.0);
  const bool capped = others > 0 && (others > cost || point[label] + shift >= cost);
  if (capped)
    for (Index m = 0; m < classes; ++m) point[m] *= cost / others;
  point[label] = capped ? cost : others;
}

// Crammer and Singer: maximise  Σᵢ β[i, labelᵢ] − ½‖Xᵀβ‖²  with each row of β in its simplex.
struct SimplexStep {
  const Rows& rows;
  const double *squared_norms, *cost;
  const Index* labels;
  Index classes;
  double *beta, *w;
  std::vector<double> slope = std::vector<double>(classes), next = slope;

  double operator()(Index i) {
    const Row x = rows[i];
    double* old = beta + i * classes;
    x.times(w, classes, slope.data());
    for (Index m = 0; m < classes; ++m) slope[m] = (m == labels[i]) - slope[m];

    // The best exchange: raise an entry that is under its bound, and lower another.
    const Index lowest = std::min_element(slope.begin(), slope.end()) - slope.begin();
    double violation = -kInfinity;
    for (Index m = 0; m < classes; ++m) {
      if (m == lowest) continue;
      const bool free = old[m] < (m == labels[i] ? cost[i] : 0.0);
      violation = max(violation, free ? slope[m] - slope[lowest] : slope[lowest] - slope[m]);
    }
    if (violation <= 0) return violation;

    // A longer step would gain nothing, and lose digits in the projection.
    const double length = min(1 / squared_norms[i], 1e6 * cost[i]);
    for (Index m = 0; m < classes; ++m) next[m] = old[m] + length * (slope[m] - slope[lowest]);
    project_on_simplex(next.data(), classes, labels[i], cost[i]);
    for (Index m = 0; m < classes; ++m) next[m] -= std::exchange(old[m], next[m]);
    x.add_to(w, classes, next.data());
    return violation;
  }
};

}  // namespace maxmargin
