// A small problem with the multiclass hinge of Crammer and Singer:
//
//   minimize  ½‖w‖² + Σᵢ costᵢ maxₘ ([m ≠ labelᵢ] + ⟨xᵢ, wₘ − w_labelᵢ⟩).
//
// As for `L2Problem`, dual coordinate descent comes first, and then Newton's method on the primal.
#pragma once

#include "linear/simplex_step.hpp"
#include "linear/small_problem.hpp"

namespace maxmargin {

class MulticlassProblem {
 public:
  // w and β have a column for each class. They must be zero, and receive the solution.
  MulticlassProblem(const SharedData& data, const Simplex& loss, const Budget& budget, double* w,
                    double* beta)
      : data_(data), loss_(loss), budget_(budget), w_(w), beta_(beta) {}

  // Solves the problem as far as the budget allows.
  Bounds solve() {
    const auto pass = [&](Sweeps& sweeps) {
      return sweeps.pass(data_.rows,
                         SimplexStep(data_.rows, data_.squared_norms(), loss_, beta_, w_));
    };
    descend(n_, budget_, bounds_, pass, [&] { return certify(); });
    if (bounds_.wants_newton(budget_)) newton();
    return bounds_;
  }

 private:
  // Runs Newton's method from the current w.
  void newton() {
    gradient_ = change_ = center_ = Values(n_ * k_), rate_ = Values(n_);
    combination_ = Values(d_ * k_, 0), trial_ = Values(2 * k_);
    for (Index i = 0; i < n_; ++i) {
      data_.rows[i].times(w_, k_, &gradient_[i * k_]);
      for (Index m = 0; m < k_; ++m)
        gradient_[i * k_ + m] = (m == loss_.labels[i]) - gradient_[i * k_ + m];
      data_.rows[i].add_to(combination_.data(), k_, beta_ + i * k_);
    }
    take_newton_steps(
        true, budget_, bounds_, [&](double sharpness) { smooth_around(sharpness); },
        [&] { return newton_step(); }, [&] { return certify(); });
  }

  // Centers the proximal term on the current β.
  void smooth_around(double sharpness) {
    // A large C says nothing of β's size where few rows are at their bound.
    const double size = largest(beta_, n_ * k_), reach = size > 0 ? 10 * size : kInfinity;
    std::copy_n(beta_, n_ * k_, center_.begin());
    for (Index i = 0; i < n_; ++i) {
      rate_[i] = sharpness * min(loss_.cost[i], reach);
      adopt(i, implied_beta(i, &gradient_[i * k_]));
    }
  }

  // Returns the β that the smoothed loss implies for row i at this gradient, until the next call.
  const double* implied_beta(Index i, const double* gradient) {
    const double* center = &center_[i * k_];
    projected_.choose(i, [](Index) { return true; });
    if (!(projected_.measure(i, center, gradient) > 0)) return center;
    projected_.take(i, center, gradient, rate_[i]);
    std::fill_n(trial_.begin(), k_, 0.0);
    for (Index a = 0; a < projected_.count; ++a) trial_[projected_.classes[a]] = projected_.beta[a];
    return trial_.data();
  }

  // Makes this row i's β, and keeps `combination_` up to date.
  void adopt(Index i, const double* beta) {
    double* change = &trial_[k_];
    for (Index m = 0; m < k_; ++m) change[m] = beta[m] - std::exchange(beta_[i * k_ + m], beta[m]);
    data_.rows[i].add_to(combination_.data(), k_, change);
  }

  // Lists the classes whose β is under its bound in row i.
  void find_free(Index i, std::vector<Index>& free) const {
    free.clear();
    for (Index m = 0; m < k_; ++m)
      if (beta_[i * k_ + m] < (m == loss_.labels[i] ? loss_.cost[i] : 0)) free.push_back(m);
  }

  // Solves Newton's system in place, and returns false if rounding has left it indefinite. Each row
  // adds rate × (I − mean) ⊗ x xᵀ over its free classes to the matrix, which is ordered by class.
  bool solve_system(Values& b) const {
    const Index size = d_ * k_;
    Values hessian(size * size, 0), by_class(size);
    std::vector<Index> free;
    for (Index i = 0; i < n_; ++i) {
      find_free(i, free);
      if (free.size() < 2) continue;
      const Row x = data_.rows[i];
      for (std::size_t a = 0; a < free.size(); ++a)
        for (std::size_t c = a; c < free.size(); ++c) {
          const double weight = rate_[i] * ((a == c) - 1.0 / free.size());
          double* block = &hessian[(free[a] * size + free[c]) * d_];
          x.for_each([&](Index j, double value) { x.add_to(block + j * size, weight * value); });
        }
    }
    Cholesky factor(size);
    if (!factor.factor([&](Index j, Index k) { return hessian[j * size + k] + (j == k); }))
      return false;
    transpose([&](Index j) { return &b[j * k_]; }, d_, k_, by_class.data());
    factor.solve(by_class.data());
    transpose([&](Index m) { return &by_class[m * d_]; }, k_, d_, b.data());
    return true;
  }

  // Takes one Newton step on w with a line search.
  Remainder newton_step() {
    Values downhill(d_ * k_);
    for (Index j = 0; j < d_ * k_; ++j) downhill[j] = combination_[j] - w_[j];
    Values step = downhill;
    if (!solve_system(step)) return {kInfinity, kInfinity};
    for (Index i = 0; i < n_; ++i) data_.rows[i].times(step.data(), k_, &change_[i * k_]);

    // A row whose β is the same after the full step has it after any shorter one too.
    std::vector<Index> moving(n_);
    std::iota(moving.begin(), moving.end(), 0);
    const double first_slope = -dot(downhill.data(), step.data(), d_ * k_);
    const double squared_step = dot(step.data(), step.data(), d_ * k_);
    const double length = line_search(first_slope, 1, [&](double trial) {
      double slope = first_slope + trial * squared_step;
      std::erase_if(moving, [&](Index i) {
        const double *old = beta_ + i * k_, *change = &change_[i * k_];
        double* gradient = &trial_[k_];
        for (Index m = 0; m < k_; ++m) gradient[m] = gradient_[i * k_ + m] - trial * change[m];
        const double* beta = implied_beta(i, gradient);
        if (std::equal(old, old + k_, beta)) return trial == 1;
        for (Index m = 0; m < k_; ++m) slope += (old[m] - beta[m]) * change[m];
        return false;
      });
      return slope;
    });
    add_scaled(w_, length, step.data(), d_ * k_);
    add_scaled(gradient_.data(), -length, change_.data(), n_ * k_);

    double prediction_error = 0;
    for (const Index i : moving) {
      const double* beta = implied_beta(i, &gradient_[i * k_]);
      if (length == 1) prediction_error = max(prediction_error, surprise(i, beta));
      adopt(i, beta);
    }
    double violation = 0;
    for (Index i = 0; i < n_; ++i) {
      if (std::equal(beta_ + i * k_, beta_ + (i + 1) * k_, &center_[i * k_])) continue;
      projected_.choose(i, [](Index) { return true; });
      violation = max(violation, projected_.measure(i, beta_ + i * k_, &gradient_[i * k_]));
    }
    const double moved = largest(change_.data(), n_ * k_);
    return {length == 1 ? min(moved, prediction_error) : moved, violation};
  }

  // Returns how far row i's new β is from its linear prediction, in the units of the scores.
  double surprise(Index i, const double* beta) {
    const double *old = beta_ + i * k_, *change = &change_[i * k_];
    double* miss = &trial_[k_];
    find_free(i, free_);
    double mean = 0;
    for (const Index m : free_) mean += change[m] / free_.size();
    for (Index m = 0; m < k_; ++m) miss[m] = beta[m] - old[m];
    for (const Index m : free_) miss[m] += rate_[i] * (change[m] - mean);
    return largest(miss, k_) / max(rate_[i], 1e-300);
  }

  // Returns whether the solution is optimal with its rounding counted, and if so records its
  // bounds. It mirrors `certify_l2` in solvers/linear/bounds.py, in float64.
  bool certify() {
    Values w(k_ * d_), beta(k_ * n_), scores(k_ * n_), errors(k_);
    transpose([&](Index j) { return w_ + j * k_; }, d_, k_, w.data());
    transpose([&](Index i) { return beta_ + i * k_; }, n_, k_, beta.data());
    double primal = dot(w_, w_, k_ * d_) / 2, dual = 0, violation = 0, drift = 0;
    for (Index m = 0; m < k_; ++m) {
      data_.times(&w[m * d_], &scores[m * n_]);
      errors[m] = data_.score_error(&w[m * d_]);
      const DualWeights weights = data_.dual_weights(&w[m * d_], &beta[m * n_]);
      dual -= weights.penalty, drift = max(drift, weights.drift);
    }
    for (Index i = 0; i < n_; ++i) {
      const Index label = loss_.labels[i];
      const auto gradient = [&](Index m) { return (m == label) - scores[m * n_ + i]; };
      // A class is compared with the lowest of the others.
      double lowest = kInfinity, second = kInfinity;
      for (Index m = 0; m < k_; ++m) {
        const double low = gradient(m) - errors[m];
        second = min(second, max(lowest, low)), lowest = min(lowest, low);
      }
      const auto lead = [&](Index m) {
        return gradient(m) + errors[m] - (gradient(m) - errors[m] == lowest ? second : lowest);
      };
      for (Index m = 0; m < k_; ++m)
        if (beta_[i * k_ + m] < (m == label ? loss_.cost[i] : 0))
          violation = max(violation, lead(m));
      primal += loss_.cost[i] * max(0.0, lead(label));
      dual += beta_[i * k_ + label];
    }
    return bounds_.accept(budget_, violation + drift, primal, dual);
  }

  const SharedData& data_;
  const Simplex loss_;
  const Budget& budget_;
  double *const w_, *const beta_;
  const Index n_ = data_.rows.count, d_ = data_.rows.features, k_ = loss_.classes;
  Bounds bounds_;
  // For Newton's method. `gradient_` is the dual's, `change_` is that of the scores in a full step,
  // `combination_` is Xᵀβ, and `trial_` has room for two rows of β.
  Values gradient_, change_, center_, rate_, combination_, trial_;
  ProjectedStep projected_{loss_};
  std::vector<Index> free_;
};

}  // namespace maxmargin
