// Dual coordinate descent for linear SVMs, with shrinking. It keeps w = Xᵀβ up to date, so that a
// step costs only one row's non-zeros.
//
// Hsieh, Chang, Lin, Keerthi and Sundararajan (2008), "A dual coordinate descent method for
// large-scale linear SVM".
#pragma once

#include <numeric>
#include <utility>

#include "linear/rows.hpp"

namespace maxmargin {

// A linear congruential generator with Knuth's constants. Unlike the standard library's
// distributions, it gives the same numbers everywhere.
struct Random {
  std::uint64_t state;

  // Returns a number from 0 to count − 1, by the state's high bits.
  Index below(Index count) {
    state = state * 6364136223846793005u + 1442695040888963407u;
    return Index(double(Index(state >> 12)) * 0x1p-52 * count);
  }
};

inline void shuffle(std::vector<Index>& order, Random& random) {
  for (Index k = order.size(); k > 1; --k) std::swap(order[k - 1], order[random.below(k)]);
}

// Sweeps over the active set in random order, and shrinks away the rows that are firmly at a bound.
//
// step(i) optimizes row i's variables, and returns their KKT violation before the step. That is
// negative at a bound, by as much as the gradient pushes against the bound. The sweeps set
// step.relaxation.
class Sweeps {
 public:
  // `goal` is the violation that the caller wants. Reaching half of it on the active set unshrinks.
  Sweeps(Index rows, double goal, std::uint64_t seed) : size(rows), goal_(goal), random_{seed} {}

  const Index size;

  // Runs sweeps until about as many rows were visited as there are. Returns the violation of the
  // last sweep over all the rows, so that shrinking cannot hide a violator.
  template <class Step>
  double pass(const Rows& rows, Step&& step, const std::function<void()>& after_sweep = [] {}) {
    for (; passes_ < 1; passes_ += max(active_fraction_, kLeastPassFraction)) {
      if (active_.empty()) {
        active_.resize(size);
        std::iota(active_.begin(), active_.end(), 0);
      }
      active_fraction_ = double(active_.size()) / size;
      step.relaxation = is_slow_ ? kOverRelaxation : 1;
      const double violation = sweep(rows, step);
      pace_ = sweeps_++ ? pace_ * kFastRate : violation;
      is_slow_ = sweeps_ >= kPlainSweeps && violation > pace_;
      if constexpr (requires { step.has_cheap_support(); })
        if (step.has_cheap_support()) sweep_supports(step, violation);
      if (is_slow_) sweep_worst(step, violation);
      after_sweep();
      if (active_fraction_ == 1) full_violation_ = violation, passes_since_full_ = 0;
      if (active_fraction_ < 1 &&
          (passes_since_full_ >= kUnshrinkPasses ||
           violation <= max(goal_ / 2, kUnshrinkFraction * full_violation_)))
        active_.clear();
      else
        shrink_threshold_ = kShrinkFraction * violation;
    }
    passes_ -= 1, ++passes_since_full_;
    return full_violation_;
  }

 private:
  // Unshrink once the active set's violation is this fraction of the last full sweep's.
  static constexpr double kUnshrinkFraction = 0.03;
  // Unshrink at least once in this many passes.
  static constexpr double kUnshrinkPasses = 12;
  // Shrink a row whose gradient pushes against its bound by over this fraction of the last
  // violation.
  static constexpr double kShrinkFraction = 0.1;
  // A sweep counts as at least this fraction of a pass, however few rows it visits.
  static constexpr double kLeastPassFraction = 0.05;
  // A matrix whose product takes no more multiplications stays in the cache without prefetching.
  static constexpr double kCachedWork = 3e5;
  // Steps of the optimal length solve nearly orthogonal rows soonest. They are taken for this many
  // sweeps, and then while the violation has fallen by this factor for each sweep.
  static constexpr Index kPlainSweeps = 3;
  static constexpr double kFastRate = 0.4;
  // Otherwise steps go this many times as far, which offsets part of the correlation between rows.
  static constexpr double kOverRelaxation = 1.25;
  // A row is among the worst if its violation is over this fraction of the largest.
  static constexpr double kWorstFraction = 0.1;
  // The worst rows get sweeps of their own if they are at most this fraction of the active set.
  static constexpr double kFewWorst = 0.1;
  // Those sweeps may make this fraction of the visits of a sweep of the active set.
  static constexpr double kWorstVisits = 0.5;

  // Steps once on each active row, shrinks the active set, and returns the largest violation.
  template <class Step>
  double sweep(const Rows& rows, Step& step) {
    const Index count = active_.size();
    shuffle(active_, random_);
    violations_.resize(count);
    const bool prefetches = rows.work() > kCachedWork;
    Index kept = 0;
    double worst = 0;
    for (Index k = 0; k < count; ++k) {
      if (prefetches && k + 1 < count) rows[active_[k + 1]].prefetch();
      const double violation = step(active_[k]);
      worst = max(worst, violation);
      if (violation >= -shrink_threshold_)
        violations_[kept] = violation, active_[kept++] = active_[k];
    }
    active_.resize(kept);
    return worst;
  }

  // Sweeps the rows with the largest violations, if they are few. Nearly equal rows, such as a text
  // and its quotation, need hundreds of steps after all the others are solved.
  template <class Step>
  void sweep_worst(Step& step, double violation) {
    const double threshold = kWorstFraction * violation, count = active_.size();
    focus_.clear();
    for (Index k = 0; k < count && focus_.size() <= kFewWorst * count; ++k)
      if (violations_[k] > threshold) focus_.push_back(active_[k]);
    if (focus_.empty() || focus_.size() > kFewWorst * count) return;
    for (double visits = focus_.size(); visits <= kWorstVisits * count; visits += focus_.size()) {
      double worst = 0;
      for (const Index i : focus_) worst = max(worst, step(i));
      if (worst <= kWorstFraction * threshold) return;
    }
  }

  // Sweeps the active rows with their cheaper steps, for about the cost of a whole sweep.
  template <class Step>
  void sweep_supports(Step& step, double violation) {
    focus_ = active_;
    for (double visits = 0; visits < active_.size();) {
      shuffle(focus_, random_);
      double worst = 0;
      for (const Index i : focus_) worst = max(worst, step.on_support(i, visits));
      if (worst <= kWorstFraction * violation) return;
    }
  }

  const double goal_;
  Random random_;
  Index sweeps_ = 0;
  // The violation that fast progress would have reached by now.
  double pace_ = 0;
  bool is_slow_ = false;
  std::vector<Index> active_, focus_;
  // The violation of each active row in the last sweep.
  std::vector<double> violations_;
  double shrink_threshold_ = kInfinity, full_violation_ = kInfinity, passes_ = 0,
         active_fraction_ = 1, passes_since_full_ = 0;
};

// One coordinate's step on the problem
//   maximize  targetᵀβ − ε‖β‖₁ − ½ Σ ridgeᵢ βᵢ² − ½‖Xᵀβ‖²  over  lower ≤ β ≤ upper.
struct BoxStep {
  const Rows& rows;
  const double *squared_norms, *target, *lower, *upper, *ridge;
  double epsilon;
  double *beta, *w;
  // An intercept acts as one more feature, which is constant and whose square is `intercept_rate`.
  // Each step moves it by that rate times its change of β. If `is_split`, the variables that cannot
  // be positive have the second intercept to themselves.
  double intercept_rate = 0, intercepts[2] = {};
  bool is_split = false;
  // A step goes this many times its optimal length.
  double relaxation = 1;

  int group_of(Index i) const { return is_split && !(upper[i] > 0); }

  double operator()(Index i) {
    const Row x = rows[i];
    double& intercept = intercepts[group_of(i)];
    const double old = beta[i], gradient = target[i] - x.times(w) - intercept - ridge[i] * old;
    const double up = old < upper[i] ? gradient - (old >= 0 ? epsilon : -epsilon) : -kInfinity;
    const double down = old > lower[i] ? -gradient - (old <= 0 ? epsilon : -epsilon) : -kInfinity;
    const double violation = max(up, down);
    if (violation > 0) {
      // An empty row has no curvature, and goes to its bound.
      const double curvature =
          max((squared_norms[i] + intercept_rate + ridge[i]) / relaxation, 1e-300);
      const double aim = gradient + curvature * old;
      const double best = std::copysign(max(abs(aim) - epsilon, 0.0), aim) / curvature;
      beta[i] = min(max(best, lower[i]), upper[i]);
      x.add_to(w, beta[i] - old);
      intercept += intercept_rate * (beta[i] - old);
    }
    return violation;
  }
};

}  // namespace maxmargin
