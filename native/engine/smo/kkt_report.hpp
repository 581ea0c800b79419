// The KKT violation and the duality gap of a feasible β, and the intercept that goes with it.
//
// Any feasible β bounds the optimum from below by its dual objective, and the model (w, b) that it
// defines bounds it from above. Their difference is a sum with one term for each variable, none
// negative, and each is zero exactly when that variable meets its KKT condition. Rounding errors
// count on the safe side.
//
// These formulas serve every backend, through optim/duality.py, as well as the batched solver. They
// read β through `Terms`, which has the members of `GapTerms` in optim/backend.py.
#pragma once

#include <optional>
#include <stdexcept>
#include <string_view>

#include "engine/smo/gap_terms.hpp"

namespace maxmargin {

// How the model is read from β. `Kind` in optim/problem.py explains each.
enum class Kind { kSoft, kHard, kHardTube, kNovelty, kNuMargin, kNuTube };

inline Kind kind_named(std::string_view name) {
  constexpr std::array names{"soft", "hard", "hard-tube", "novelty", "nu-margin", "nu-tube"};
  const auto found = std::find(names.begin(), names.end(), name);
  if (found == names.end()) throw std::invalid_argument("there is no such kind of problem");
  return Kind(found - names.begin());
}
inline bool is_hard(Kind kind) { return kind == Kind::kHard || kind == Kind::kHardTube; }
inline bool is_split(Kind kind) { return kind == Kind::kNuMargin || kind == Kind::kNuTube; }

// `KKTReport` in optim/duality.py explains the fields, and has them in the same order.
struct KKTReport {
  double intercept, margin, epsilon, violation, misplacement, noise, is_rounding, primal, dual,
      zero_rounding, squared_norm, norm_error;
};

// A short and a long move of the intercept, each followed by the most that it adds to the primal.
using InterceptCosts = std::array<double, 4>;

// The relative spacing of float64 numbers.
inline constexpr double kSpacing = std::numeric_limits<double>::epsilon();
// A novelty detector's intercept is moved by this fraction of itself, to clear later rounding.
inline constexpr double kClearance = 1e-12;
// The absolute limit on that move, which counts in the KKT violation.
inline constexpr double kMostClearance = 1e-6;
// However noisy its kernel, a novelty detector's objective counts as zero only under this fraction
// of the largest that ‖w‖² could be.
inline constexpr double kZeroFraction = 2.5e-14;

// Returns the mean of those of the two that are finite, or zero.
inline double finite_midpoint(double a, double b) {
  if (std::isfinite(a) && std::isfinite(b)) return (a + b) / 2;
  return std::isfinite(a) ? a : std::isfinite(b) ? b : 0;
}

// Returns the multiplier of a group's sum: the mean gradient of its free variables. Without free
// variables it is midway between max_up and min_low, as in LIBSVM. With C = ∞ it is midway between
// the extremes that have no bound.
inline double multiplier(const Extremes& group, Kind kind) {
  if (is_hard(kind)) return (group.max_up_unbounded + group.min_low_unbounded) / 2;
  if (group.free_count > 0) return group.free_sum / group.free_count;
  return finite_midpoint(group.max_up, group.min_low);
}

// Returns a novelty detector's intercept, raised so that rounding makes no free row an outlier.
// Beyond the residuals' errors, the raise may add only `tol` times the objective to the gap.
template <class Terms>
double clear_intercept(const Terms& terms, const Extremes& group, double tol) {
  const double top = std::isfinite(group.max_up) ? group.max_up : group.min_low;
  const Totals sums = terms.totals({top, top});
  const double affordable = tol * std::abs(sums.linear - sums.quadratic / 2) / sums.l1;
  return top + 4 * group.free_error +
         std::min({kClearance * std::abs(top), kMostClearance, affordable});
}

// Returns the primal objective for C = ∞: ½‖w‖² of a feasible model, or ∞ if β gives none.
inline double hard_primal(Kind kind, const Extremes& group, const Totals& sums, double intercept,
                          double tol) {
  const double half_norm = (sums.quadratic + sums.quadratic_error) / 2;
  const double overshoot =
      std::max(group.max_up_unbounded - intercept, intercept - group.min_low_unbounded);
  if (kind == Kind::kHardTube) return overshoot <= tol ? half_norm : kInfinity;
  // (w, b) divided by the least yf(x) separates with a margin of 1.
  return overshoot < 1 ? half_norm / ((1 - overshoot) * (1 - overshoot)) : kInfinity;
}

// Returns the gap that rounding can leave if the optimum is zero, or 0 if β rules that out.
//
// Where errors cost C, the optimum is zero only if a constant fits every row, and then w is exactly
// zero. A novelty detector's Σβ is fixed, so its w cancels only to a rounding.
template <class Terms>
double zero_rounding(const Terms& terms, const Totals& sums, double dual, double noise) {
  if (terms.kind != Kind::kNovelty)
    return sums.quadratic == 0 && sums.quadratic_error == 0 ? 4 * sums.gap_error : 0;
  const double most = kZeroFraction * terms.largest_diagonal * sums.l1 * sums.l1;
  if (!(terms.precise && std::abs(dual) <= std::min(4 * sums.quadratic_error, most))) return 0;
  // SVDD, whose optimum only the primal objective bounds above.
  if (terms.largest_target != 0) return most;
  // With no targets, w = 0 is feasible, so the optimum lies between the dual objective and zero.
  return 4 * (sums.quadratic_error + sums.gap_error + noise * sums.l1);
}

// Computes the KKT violation, both objectives and the intercept. `given` are the multipliers of the
// groups' sums, which by default are those that β implies. A single group counts as both.
template <class Terms>
KKTReport assess(const Terms& terms, double tol, std::optional<PerGroup> given = {}) {
  const Kind kind = terms.kind;
  const auto [first, second] = terms.extremes();
  if (!given && kind == Kind::kNovelty)
    given.emplace().fill(clear_intercept(terms, first, tol));
  else if (!given)
    given = {multiplier(first, kind), multiplier(second, kind)};
  const auto [a, b] = *given;
  const Totals sums = terms.totals({a, b});
  const double middle = (a + b) / 2, half_spread = (a - b) / 2;
  const double margin = kind == Kind::kNuMargin ? -half_spread : 1;

  // The residuals that matter are near the intercepts, and each is rounded at that size.
  const auto size_of = [](double x) { return std::isfinite(x) ? std::abs(x) : 0; };
  const double spacing = kSpacing * std::max(size_of(a), size_of(b));
  const double width = std::max(first.max_up - first.min_low, second.max_up - second.min_low);
  const double misplacement =
      std::max({first.max_up - a, a - first.min_low, second.max_up - b, b - second.min_low});
  double violation = std::max(width + spacing, 0.0);
  double noise = 2 * std::max(first.free_error, second.free_error) + spacing;
  // A novelty detector's intercept is set clear of the residuals' errors.
  if (kind == Kind::kNovelty) violation = std::max(violation, misplacement + spacing), noise *= 3;
  // The division by the margin rounds each coefficient again.
  if (kind == Kind::kNuMargin) violation += noise;

  const double dual = sums.linear - sums.quadratic / 2, dual_error = sums.quadratic_error / 2;
  // A tube that is wider by tol may have a lower optimum than the dual's.
  const double primal = is_hard(kind) ? std::max(hard_primal(kind, first, sums, middle, tol), dual)
                                      : dual + dual_error + sums.gap + sums.gap_error;
  const auto in_margins = [&](double x) { return margin > noise ? x / margin : kInfinity; };
  return {.intercept = middle,
          .margin = margin,
          .epsilon = kind == Kind::kNuTube ? half_spread : terms.epsilon,
          .violation = in_margins(violation),
          .misplacement = in_margins(misplacement),
          .noise = in_margins(noise),
          .is_rounding = double(violation <= 4 * noise),
          .primal = primal,
          .dual = dual - dual_error,
          .zero_rounding = zero_rounding(terms, sums, dual, noise),
          .squared_norm = std::max(sums.quadratic, 0.0),
          .norm_error = sums.quadratic_error + kSpacing * std::abs(sums.quadratic)};
}

// Bounds how much the primal objective grows if the intercept is later rounded, in either
// direction. The primal is convex in the intercept, so a shorter move costs at most in proportion.
template <class Terms>
InterceptCosts intercept_costs(const Terms& terms, const KKTReport& state, double tol) {
  if (is_hard(terms.kind) || state.violation == kInfinity) return {tol, 0, tol, 0};
  const double spread = terms.kind == Kind::kNuMargin ? -state.margin
                        : terms.kind == Kind::kNuTube ? state.epsilon
                                                      : 0;
  const auto gap = [&](double move) {
    const double intercept = state.intercept + move * state.margin;
    const Totals sums = terms.totals({intercept + spread, intercept - spread});
    return sums.gap + sums.gap_error;
  };
  const auto cost = [&, here = gap(0)](double move) {
    return std::max({gap(move), gap(-move), here}) - here;
  };
  const double least = state.violation / 4, most = std::max(tol, state.violation);
  return {least, cost(least), most, cost(most)};
}

}  // namespace maxmargin
