// A Newton step on the free variables, on which SMO converges slowly when K is ill-conditioned.
//
// It maximizes gradientᵀd − ½ dᵀ(K + ridge + jitter)d with each group's sum fixed. As in an
// active-set method, a variable that reaches a bound is pinned there and the step goes on with the
// rest. Where K is singular the tiny jitter makes the step long, so it follows the flat direction
// to a bound, as the simplex method would. Where K is slightly indefinite, as values that were
// rounded to float32 leave it, the jitter grows until the matrix has a factor.
#pragma once

#include "engine/smo/pinning.hpp"
#include "engine/smo/variables.hpp"

namespace maxmargin {

// The constructor computes the step, and leaves the variables unchanged.
class NewtonStep {
 public:
  // The new value of each free variable.
  Vector beta;
  // The cost of pinning variables, in multiply-adds of a `StripTile`.
  double pin_work = 0;
  // The relative jitter that it took to factor the matrix, or zero if the least did.
  double needed_jitter = 0;

  // `rows` and `columns` are the free variables' rows and columns of K, and `gradient` is the
  // objective's gradient in them. `earlier_jitter` is what the last step needed.
  template <class T>
  NewtonStep(const Variables& variables, std::span<const Index> free,
             std::span<const T* const> rows, std::span<const Index> columns, Vector gradient,
             double earlier_jitter, int threads)
      : v_(variables),
        free_(free),
        columns_(columns),
        size_(free.size()),
        factor_(size_),
        urgency_(size_) {
    for (Vector* each : {&beta, &floor_, &ceiling_}) each->resize(size_);
    for (int g = 0; g < v_.groups(); ++g) moving_[g].resize(size_);
    double stiffness = 0;
    for (Index a = 0; a < size_; ++a) {
      beta[a] = v_.beta[free[a]], floor_[a] = v_.floor(free[a]), ceiling_[a] = v_.ceiling(free[a]);
      stiffness = max(stiffness, (ceiling_[a] - floor_[a]) * rows[a][columns[a]]);
      moving_[v_.group(free[a])][a] = 1;
    }
    const bool is_large = size_ >= kLeastBatched;
    double least = std::numeric_limits<T>::epsilon() * (2 + std::sqrt(size_));
    if (is_large && stiffness * kBatchedJitter < kHarmlessGradient)
      least = max(least, kBatchedJitter);
    double jitter = max(least, earlier_jitter / kJitterGrowth);
    bool is_factored;
    while (!(is_factored = factorize(rows, jitter, threads)) && jitter < kMostJitter)
      jitter *= kJitterGrowth;
    if (jitter > least) needed_jitter = jitter;
    if (!is_factored) return;
    project(gradient);
    if (is_large && jitter >= kBatchedJitter)
      follow(BatchedPins(factor_, std::move(gradient), threads));
    else
      follow(OrthogonalPins(factor_, std::move(gradient)));
  }

  // Returns whether the step keeps each group's sum, up to rounding. It may not if K's scale swamps
  // a direction, since what `project` leaves of that direction is then mostly rounding error.
  bool keeps_the_sums() const {
    PerGroup change{}, size{};
    for (Index a = 0; a < size_; ++a) {
      const double old = v_.beta[free_[a]];
      change[v_.group(free_[a])] += beta[a] - old;
      size[v_.group(free_[a])] += std::abs(beta[a]) + std::abs(old);
    }
    return std::abs(change[0]) <= kSumRounding * size[0] &&
           std::abs(change[1]) <= kSumRounding * size[1];
  }

 private:
  // The fewest free variables for `BatchedPins`. A smaller factor stays in the processor's cache,
  // where solving for one column at a time is fast.
  static constexpr Index kLeastBatched = 200;
  // The relative jitter that `BatchedPins` needs.
  static constexpr double kBatchedJitter = 1e-10;
  // The largest gradient that this jitter may leave behind, after a step across the whole box.
  static constexpr double kHarmlessGradient = 1e-3;
  // The factor by which the jitter grows after a failure, and falls from one step to the next.
  static constexpr double kJitterGrowth = 10;
  // With more jitter than this, a step gains no more than SMO would.
  static constexpr double kMostJitter = 1e-2;
  // The limit on the work of pinning in one step, since Ctrl-C is not seen during a step.
  static constexpr double kMostPinWork = 1e10;
  // The relative change of a group's sum that counts as rounding.
  static constexpr double kSumRounding = 1e-13;

  // Computes the Cholesky factor of K + ridge on the free variables, or returns false. It adds a
  // constant to the entries within each group. That leaves the step unchanged, and keeps the
  // direction of the sum out of the null space, where it would cancel digits.
  template <class T>
  bool factorize(std::span<const T* const> rows, double jitter, int threads) {
    double constant = kInfinity;
    for (Index a = 0; a < size_; ++a)
      if (rows[a][columns_[a]] > 0) constant = min<double>(constant, rows[a][columns_[a]]);
    const auto entry = [&](Index a, Index b) {
      const double value = rows[b][columns_[a]] + (moving_[0][a] == moving_[0][b] ? constant : 0);
      return a == b ? (value + v_.ridge(free_[a])) * (1 + jitter) : value;
    };
    return constant < kInfinity && factor_.factor(entry, threads);
  }

  // Follows Newton's direction, pinning each variable that blocks it, until a step is whole or the
  // limit on pins is reached.
  template <class Pins>
  void follow(Pins pins) {
    for (int g = 0; g < v_.groups(); ++g) pins.constrain(moving_[g]);
    for (Index left = min(size_ - 1, 32 + size_ / 2); left > 0 && pins.work < kMostPinWork;
         --left) {
      Vector direction = pins.direction();
      project(direction);
      const auto [length, blocker] = advance(direction);
      if (length == 1) break;
      moving_[v_.group(free_[blocker])][blocker] = 0;
      pins.shorten(1 - length);
      pins.pin(blocker, urgency_);
    }
    pin_work = pins.work;
  }

  // Projects x on the constraints: zero in the pinned variables, and a zero sum in each group.
  void project(Vector& x) const {
    PerGroup means{};
    for (int g = 0; g < v_.groups(); ++g) {
      const double* moves = moving_[g].data();
      means[g] = dot(x.data(), moves, size_) / max(dot(moves, moves, size_), 1.0);
    }
    const double* second = moving_[v_.groups() - 1].data();
    for (Index a = 0; a < size_; ++a)
      x[a] = moving_[0][a] * (x[a] - means[0]) + (v_.split ? second[a] * (x[a] - means[1]) : 0);
  }

  // Moves β along the direction for a length of 1, or to the first bound on the way. Returns the
  // length, and the variable that blocks it if it is under 1.
  std::pair<double, Index> advance(const Vector& direction) {
    for (Index a = 0; a < size_; ++a) {
      const double room_up = ceiling_[a] - beta[a], room_down = beta[a] - floor_[a];
      urgency_[a] = std::abs(direction[a]) / max(direction[a] > 0 ? room_up : room_down, 1e-300);
    }
    const Index blocker = std::max_element(urgency_.begin(), urgency_.end()) - urgency_.begin();
    const double limit = direction[blocker] > 0 ? ceiling_[blocker] : floor_[blocker];
    const double length = urgency_[blocker] > 1 ? (limit - beta[blocker]) / direction[blocker] : 1;
    for (Index a = 0; a < size_; ++a)
      beta[a] = min(max(beta[a] + length * direction[a], floor_[a]), ceiling_[a]);
    if (length < 1) beta[blocker] = limit;
    return {length, blocker};
  }

  const Variables& v_;
  const std::span<const Index> free_, columns_;
  const Index size_;
  Cholesky factor_;
  Vector floor_, ceiling_;
  // For each variable, the last direction's step divided by its distance to the bound ahead.
  Vector urgency_;
  // For each group, 1 for its variables that are not pinned, and otherwise 0.
  std::array<Vector, 2> moving_;
};

}  // namespace maxmargin
