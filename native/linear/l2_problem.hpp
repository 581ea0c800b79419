// A small problem with the L2 penalty and a `Box` loss:
//
//   minimize  ½‖w‖² + Σᵢ costᵢ lossᵢ(⟨xᵢ, w⟩).
//
// The methods are those that solvers/linear/ has for large problems: dual coordinate descent, and
// then Newton's method on the primal.
#pragma once

#include "linear/box_loss.hpp"
#include "linear/newton_system.hpp"
#include "linear/small_problem.hpp"

namespace maxmargin {

class L2Problem {
  using V = Vec<double>;
  static constexpr int lanes = kLanes<double>;

 public:
  // `w` must be zero, and receives the weights.
  L2Problem(const SharedData& data, const Box& box, const Budget& budget, double* w)
      : data_(data), budget_(budget), loss_(box, n_), w_(w) {}

  // Solves the problem as far as the budget allows, and writes its β.
  Bounds solve(double* beta) {
    BoxStep step{data_.rows,         data_.squared_norms(), loss_.target.data(),
                 loss_.lower.data(), loss_.upper.data(),    loss_.ridge.data(),
                 loss_.epsilon,      dual_.data(),          w_};
    descend(
        n_, budget_, bounds_, [&](Sweeps& sweeps) { return sweeps.pass(data_.rows, step); },
        [&] { return certify(); });
    if (bounds_.wants_newton(budget_)) newton();
    std::copy_n(dual_.begin(), n_, beta);
    return bounds_;
  }

 private:
  // Runs Newton's method from the current w, or from zero if that is better.
  void newton() {
    NewtonSystem system(data_, budget_.is_wide);
    data_.times(w_, scores_.data());
    if (const Values zeros = loss_.padded(); primal_within(0) > loss_.value(zeros))
      std::fill_n(w_, d_, 0.0), scores_ = zeros;
    change_ = beta_ = combined_ = curvature_ = loss_.padded();
    combination_ = negative_gradient_ = step_ = Values(d_, 0);
    take_newton_steps(
        !loss_.smooth, budget_, bounds_, [&](double sharpness) { smooth_around(sharpness); },
        [&] { return Remainder{newton_step(system), loss_.violation(scores_, dual_)}; },
        [&] { return certify(); });
  }

  // Centers the proximal term on the current β.
  void smooth_around(double sharpness) {
    if (!loss_.smooth) {
      // A large C says nothing of β's size where few rows are at their bound.
      const double size = largest(dual_.data(), n_), unit = largest(loss_.target.data(), n_);
      const double reach = size > 0 ? 10 * size : kInfinity;
      const double factor = sharpness / (unit > 0 ? unit : 1);
      for (Index i = 0; i < n_; ++i) loss_.rate[i] = factor * min(loss_.cost[i], reach);
      loss_.center = dual_;
    }
    loss_.respond(scores_, beta_);
  }

  // Brings `combination_` up to date with `beta_`.
  void combine() {
    if (data_.is_narrow()) return data_.transposed_times(beta_.data(), combination_.data());
    for (Index i = 0; i < n_; ++i)
      data_.rows[i].add_to(combination_.data(), beta_[i] - std::exchange(combined_[i], beta_[i]));
  }

  // Takes one Newton step on w with a line search, and returns an estimate of the error left in the
  // scores.
  double newton_step(NewtonSystem& system) {
    loss_.curvature(beta_, curvature_);
    combine();
    for (Index j = 0; j < d_; ++j) step_[j] = negative_gradient_[j] = combination_[j] - w_[j];
    if (!system.solve(curvature_.data(), step_.data())) return kInfinity;
    data_.times(step_.data(), change_.data());
    const double first_slope = -dot(negative_gradient_.data(), step_.data(), d_);
    const double squared_step = dot(step_.data(), step_.data(), d_);
    const double length = line_search(first_slope, kInfinity, [&](double trial) {
      return first_slope + trial * squared_step + loss_.growth(scores_, beta_, change_, trial);
    });
    add_scaled(w_, length, step_.data(), d_);

    V prediction_error{}, moved{};
    for (Index i = 0; i < n_; i += lanes) {
      const V change = load(&change_[i]), scores = load(&scores_[i]) + length * change;
      // The implied β carries the scores' rounding, which large features magnify. Its linear
      // prediction does not, and is the better β after a full step.
      const V beta = loss_.implied_beta(i, scores);
      const V dual =
          length == 1 ? loss_.clip(i, load(&beta_[i]) - load(&curvature_[i]) * change) : beta;
      prediction_error =
          max(prediction_error, abs(beta - dual) / max(load(&loss_.rate[i]), splat(1e-300)));
      store(&scores_[i], scores);
      store(&beta_[i], beta);
      store(&dual_[i], dual);
      moved = max(moved, abs(change));
    }
    return length == 1 ? min(max_of(moved), max_of(prediction_error))
                       : max(length, 1.0) * max_of(moved);
  }

  // Returns the largest primal objective for any scores within `error` of the current ones.
  double primal_within(double error) const {
    return dot(w_, w_, d_) / 2 + loss_.value(scores_, error);
  }

  // Returns whether the solution is optimal with its rounding counted, and if so records its
  // bounds. It mirrors `certify_l2` in solvers/linear/bounds.py, in float64.
  bool certify() {
    data_.times(w_, scores_.data());
    const double error = data_.score_error(w_), violation = loss_.violation(scores_, dual_, error);
    const double primal = primal_within(error), gain = loss_.gain(dual_);
    // Xᵀβ is about w, and takes longer to compute than all the rest.
    if (!bounds_.suffice(budget_, violation, primal, gain - dot(w_, w_, d_) / 2)) return false;
    const auto [penalty, drift] = data_.dual_weights(w_, dual_.data());
    return bounds_.accept(budget_, violation + drift, primal, gain - penalty);
  }

  const SharedData& data_;
  const Budget& budget_;
  const Index n_ = data_.rows.count, d_ = data_.rows.features;
  BoxLoss loss_;
  double* const w_;
  Bounds bounds_;
  Values scores_ = loss_.padded(), dual_ = scores_;
  // For Newton's method. `beta_` is the β that the scores imply, and `combination_` is Xᵀ
  // `combined_`.
  Values change_, beta_, combined_, curvature_, combination_, negative_gradient_, step_;
};

}  // namespace maxmargin
