// The subproblem of a proximal Newton step, on a working set of features:
//
//   minimize  ‖v‖₁ − correlationᵀ(v − start) + ½ (v − start)ᵀ H (v − start),  H = Xᵀ diag(weights)
//   X
#pragma once

#include "linear/descent.hpp"
#include "linear/shared_data.hpp"

namespace maxmargin {

// Returns the distance of `correlation` from the subdifferential of |w|.
inline double subgradient_violation(double w, double correlation) {
  return w == 0 ? max(std::abs(correlation) - 1, 0.0)
                : std::abs(correlation - std::copysign(1.0, w));
}

class Lasso {
 public:
  // Both solvers stop at a violation of `goal`. Only one of them may be called.
  Lasso(Values start, Values correlation, double goal)
      : v(std::move(start)), correlation_(std::move(correlation)), goal_(goal) {}

  Values v;
  // The multiplications so far, in the units of a dense pass.
  double work = 0;

  // Runs coordinate descent on the columns of X, and returns whether it reached the goal.
  bool solve_by_columns(const Rows& columns, const Values& weights, Index most_passes) {
    // With H = F Fᵀ, this is the dual of an ε-insensitive loss on the rows of F, without bounds.
    const ScaledColumns factor(columns, weights.data());
    const Rows& rows = factor.rows;
    const Values lower(size_, -kInfinity), upper(size_, kInfinity), ridge(size_, 0);
    Values norms(size_), image(rows.features + 1, 0);
    for (Index j = 0; j < size_; ++j) norms[j] = rows[j].squared_norm();
    BoxStep step{rows, norms.data(), correlation_.data(), lower.data(), upper.data(), ridge.data(),
                 1,    v.data(),     image.data()};
    Sweeps sweeps(size_, goal_, 0);
    for (Index pass = 0; pass < most_passes; ++pass) {
      work += 2 * rows.work();
      if (sweeps.pass(rows, step) <= goal_) return true;
    }
    return false;
  }

  // Solves with H given: coordinate descent finds the signs, and Newton steps the sizes. A fraction
  // `damping` of H's diagonal is added to it.
  void solve_directly(const WeightedGram& gram, double damping) {
    hessian_.resize(size_ * size_);
    for (Index j = 0; j < size_; ++j) {
      for (Index k = 0; k < size_; ++k) hessian_[j * size_ + k] = gram.symmetric(j, k);
      hessian_[j * size_ + j] *= 1 + damping;
    }
    for (int round = 0; round < kRounds; ++round) {
      if (descend(kLeastPasses + size_ / kSizePerPass)) return;
      for (int solve = 0; solve < kMostSolves && !step_on_support(); ++solve) continue;
    }
  }

 private:
  // A direct solve alternates at most this often between finding the signs and finding the sizes.
  static constexpr int kRounds = 4;
  // The most factorizations in a round.
  static constexpr int kMostSolves = 20;
  // A round starts with this many passes, and one more for every so many features: a factorization
  // takes about as long.
  static constexpr Index kLeastPasses = 3;
  static constexpr Index kSizePerPass = 30;

  // Runs coordinate descent with H given, and returns whether a pass met the goal.
  bool descend(Index most_passes) {
    std::vector<Index> order(size_);
    std::iota(order.begin(), order.end(), 0);
    for (Index pass = 0; pass < most_passes; ++pass) {
      shuffle(order, random_);
      double worst = 0;
      for (const Index j : order) {
        const double correlation = correlation_[j],
                     violation = subgradient_violation(v[j], correlation);
        if (!(violation > 0)) continue;
        worst = max(worst, violation);
        const double diagonal = hessian_[j * size_ + j];
        const double aim = correlation + diagonal * v[j], excess = std::abs(aim) - 1;
        // A feature of no row with curvature has only its penalty.
        const double best = excess > 0 && diagonal > 0 ? std::copysign(excess, aim) / diagonal : 0;
        subtract_column(j, best - std::exchange(v[j], best), correlation_);
      }
      if (worst <= goal_) return true;
    }
    return false;
  }

  // correlation −= step × column j of H
  void subtract_column(Index j, double step, Values& correlation) {
    add_scaled(correlation.data(), -step, &hessian_[j * size_], size_);
    work += size_;
  }

  // Takes a Newton step with the signs of v fixed. If the full step would change a sign, a shorter
  // one sets some entries to zero instead. Returns whether no further step can help.
  bool step_on_support() {
    std::vector<Index> support;
    std::vector<double> step, zero_at;
    for (Index j = 0; j < size_; ++j)
      if (v[j] != 0) support.push_back(j), step.push_back(downhill(j, correlation_));
    const Index count = support.size();
    Cholesky factor(count);
    work += double(count) * count * count / 30;
    if (!factor.factor([&](Index a, Index b) { return hessian_[support[a] * size_ + support[b]]; }))
      return true;
    factor.solve(step.data());

    // The length at which each entry reaches zero, if that is within the step.
    const auto length_to_zero = [&](Index a) {
      const double length = -v[support[a]] / step[a];
      return length > 0 && length < 1 ? length : kInfinity;
    };
    for (Index a = 0; a < count; ++a)
      if (length_to_zero(a) < 1) zero_at.push_back(length_to_zero(a));
    std::sort(zero_at.begin(), zero_at.end());
    zero_at.push_back(1);

    // Stopping at the first zero is always downhill. Passing several saves factorizations.
    Values best_v, best_correlation;
    double best_gain = 0;
    for (Index passed = 0;; passed = min<Index>(2 * passed + 1, zero_at.size() - 1)) {
      const double length = zero_at[passed];
      Values moved = v, correlation = correlation_;
      for (Index a = 0; a < count; ++a) {
        const Index j = support[a];
        moved[j] = length_to_zero(a) <= length ? 0 : v[j] + length * step[a];
        subtract_column(j, moved[j] - v[j], correlation);
      }
      double gain = 0;
      for (const Index j : support)
        gain += (moved[j] - v[j]) * (downhill(j, correlation_) + downhill(j, correlation));
      if (!(gain > best_gain)) break;
      best_gain = gain, best_v.swap(moved), best_correlation.swap(correlation);
      if (length == 1) break;
    }
    if (best_v.empty()) return true;
    v.swap(best_v), correlation_.swap(best_correlation);
    return zero_at.size() == 1;
  }

  // Returns the objective's negative slope in an entry of the support.
  double downhill(Index j, const Values& correlation) const {
    return correlation[j] - std::copysign(1.0, v[j]);
  }

  const Index size_ = v.size();
  // In a direct solve it follows v.
  Values correlation_;
  const double goal_;
  Values hessian_;
  Random random_{0};
};

}  // namespace maxmargin
