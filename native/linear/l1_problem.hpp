// A small problem with the L1 penalty and a squared `Box` loss:
//
//   minimize  ‖w‖₁ + Σᵢ costᵢ lossᵢ(⟨xᵢ, w⟩).
//
// The method is that of solvers/linear/proximal_newton.py: proximal Newton on a working set.
#pragma once

#include "linear/box_loss.hpp"
#include "linear/lasso.hpp"
#include "linear/small_problem.hpp"

namespace maxmargin {

class L1Problem {
 public:
  // `w` must be zero, and receives the weights.
  L1Problem(const SharedData& data, const Box& box, const Budget& budget, double* w)
      : data_(data), budget_(budget), loss_(box, n_), w_(w) {}

  // Solves the problem as far as the budget allows, and writes its β.
  Bounds solve(double* beta) {
    const double last_step = bounds_.last_newton_step(budget_);
    double lowest = kInfinity, best = kInfinity, length = 1;
    // Continuation in C: the costs count as `fraction` of their values.
    double fraction = 1;
    for (int idle = 0; idle < kPatience; ++bounds_.steps) {
      double violation = correlate();
      if (bounds_.steps == 0 && n_ < kFewRowsPerFeature * d_) {
        fraction = min(1.0, kStageFactor / (violation + 1));
        violation = scale_costs(fraction);
      } else if (fraction < 1 && violation <= kStageViolation) {
        fraction = min(1.0, kStageFactor * fraction);
        violation = scale_costs(fraction), best = lowest = kInfinity;
      }
      if (fraction == 1 && violation <= budget_.tol && certify()) break;
      if (bounds_.steps >= last_step || work_ > budget_.most_work) break;
      const double objective = penalty() + fraction * loss_.value(scores_);
      idle = violation < 0.9 * best || objective < lowest * (1 - 1e-10) ? 0 : idle + 1;
      best = min(best, violation), lowest = min(lowest, objective);
      choose_working_set(length);
      if (working_set_.empty()) break;
      length = take_step(solve_model(max(kModelAccuracy * violation, budget_.tol / 4)));
    }
    std::copy_n(beta_.begin(), n_, beta);
    return bounds_;
  }

 private:
  // The method gives up after this many steps in a row that achieve nothing.
  static constexpr int kPatience = 4;
  // With fewer rows than this for each feature, the classes may be nearly separable. Each step
  // would then run into a few new rows and stop, so C rises to its value in stages.
  static constexpr double kFewRowsPerFeature = 2;
  // C grows by this factor from one stage to the next.
  static constexpr double kStageFactor = 6;
  // A stage ends under this violation.
  static constexpr double kStageViolation = 1;
  // The quadratic model is solved to this fraction of the violation.
  static constexpr double kModelAccuracy = 0.05;
  // Up to this many features are all in the working set, whose Hessian then only needs updates.
  static constexpr Index kFewFeatures = 128;
  // After a full step the working set may double, or take in this many features if that is more.
  static constexpr Index kLeastNewcomers = 32;
  // The Hessian is computed at once if that costs at most this many passes over the working set.
  static constexpr double kCheapPasses = 10;
  // The most passes over the working set in one step.
  static constexpr double kMostPasses = 100;
  // This fraction of the Hessian's diagonal keeps rounding from moving w where columns are
  // dependent.
  static constexpr double kDamping = 1e-9;

  double penalty() const {
    double total = 0;
    for (const Index j : working_set_) total += std::abs(w_[j]);
    return total;
  }

  // Computes β and Xᵀβ from the scores, and returns the KKT violation.
  double correlate() {
    loss_.respond(scores_, beta_);
    data_.transposed_times(beta_.data(), correlation_.data());
    work_ += data_.rows.work();
    return measure_violations();
  }

  double measure_violations() {
    for (Index j = 0; j < d_; ++j) violations_[j] = subgradient_violation(w_[j], correlation_[j]);
    return largest(violations_.data(), d_);
  }

  // Lets the costs count as this fraction of their values, and returns the KKT violation.
  double scale_costs(double fraction) {
    for (Index i = 0; i < n_; ++i) loss_.rate[i] = 2 * fraction * loss_.cost[i];
    return correlate();
  }

  // Chooses the support and the worst violators, given the length of the last step.
  void choose_working_set(double length) {
    std::vector<Index> chosen, outside;
    for (Index j = 0; j < d_; ++j) {
      if (w_[j] != 0 || d_ <= kFewFeatures) {
        chosen.push_back(j);
      } else if (violations_[j] > 0) {
        outside.push_back(j);
      }
    }
    // After a short step, most new features would only have to leave again.
    const Index room = max<Index>(kLeastNewcomers, chosen.size()) / (length > 0.9 ? 1 : 2);
    const auto last = outside.begin() + min<Index>(room, outside.size());
    std::nth_element(outside.begin(), last, outside.end(), [&](Index a, Index b) {
      return std::pair(-violations_[a], a) < std::pair(-violations_[b], b);
    });
    chosen.insert(chosen.end(), outside.begin(), last);
    std::sort(chosen.begin(), chosen.end());
    if (gram_ && std::ranges::includes(working_set_, chosen)) return;
    working_set_ = std::move(chosen);
    gram_.reset();
  }

  // Returns the columns of the working set, as rows.
  Rows chosen_columns() const {
    return data_.columns().among(working_set_.data(), working_set_.size());
  }

  // Returns the working set's weights that minimize the quadratic model, to a violation of `goal`.
  Values solve_model(double goal) {
    const Index size = working_set_.size();
    const Rows columns = chosen_columns();
    Values start(size), correlation(size);
    double pass_work = 1;
    for (Index a = 0; a < size; ++a) {
      start[a] = w_[working_set_[a]], correlation[a] = correlation_[working_set_[a]];
      pass_work += 2 * columns[a].work();
    }
    Lasso lasso(std::move(start), std::move(correlation), goal);
    loss_.curvature(beta_, curvature_);

    const double gram_work = pass_work * (columns.starts ? pass_work / (24 * n_) : size / 20.0);
    const double direct_work = gram_work + double(size) * size * (20 + size / 10.0);
    const double passes = direct_work / pass_work;
    const bool is_affordable = direct_work < budget_.most_work / 8;
    if (is_affordable && (gram_ || descent_failed_ || passes <= kCheapPasses)) {
      if (!gram_) gram_.emplace(size == d_ ? data_.rows : part_.emplace(columns).rows);
      gram_->update(curvature_.data());
      lasso.solve_directly(*gram_, kDamping);
      work_ += gram_work;
    } else {
      const double most = min(min(passes, kMostPasses), budget_.most_work / pass_work / 8 + 1);
      descent_failed_ = !lasso.solve_by_columns(columns, curvature_, most) && most == passes;
    }
    work_ += lasso.work;
    return std::move(lasso.v);
  }

  // Moves the working set's weights toward v, and returns the fraction of the way that they went. A
  // full step is preferred, since it puts entries at exactly zero.
  double take_step(const Values& v) {
    const Rows columns = chosen_columns();
    std::fill(change_.begin(), change_.end(), 0.0);
    double first_slope = 0;
    for (Index a = 0; a < columns.count; ++a) {
      const Index j = working_set_[a];
      const double step = v[a] - w_[j];
      columns[a].add_to(change_.data(), step);
      first_slope += (std::copysign(1.0, w_[j] == 0 ? step : w_[j]) - correlation_[j]) * step;
    }
    const double length = line_search(first_slope, 1, [&](double trial) {
      double slope = first_slope + loss_.growth(scores_, beta_, change_, trial);
      for (Index a = 0; a < columns.count; ++a) {
        const double old = w_[working_set_[a]], step = v[a] - old;
        if (old * (old + trial * step) < 0) slope += 2 * std::abs(step);
      }
      return slope;
    });
    for (Index a = 0; a < columns.count; ++a)
      w_[working_set_[a]] += length * (v[a] - w_[working_set_[a]]);
    add_scaled(scores_.data(), length, change_.data(), n_);
    return length;
  }

  // Returns whether the solution is optimal with its rounding counted, and if so records its
  // bounds. It mirrors `certify_l1` in solvers/linear/bounds.py, in float64.
  bool certify() {
    data_.times(w_, scores_.data());
    const auto [correlation, errors] = data_.bounded_combination(beta_.data());
    const double error = data_.score_error(w_);
    // The dual needs ‖Xᵀβ‖∞ ≤ 1, so β is divided by `reach`.
    double violation = loss_.violation(scores_, beta_, error), reach = 1;
    for (Index j = 0; j < d_; ++j) {
      violation = max(violation, max(subgradient_violation(w_[j], correlation[j] + errors[j]),
                                     subgradient_violation(w_[j], correlation[j] - errors[j])));
      reach = max(reach, std::abs(correlation[j]) + errors[j]);
    }
    return std::isfinite(reach + error) &&
           bounds_.accept(budget_, violation, penalty() + loss_.value(scores_, error),
                          loss_.gain(beta_, 1 / reach));
  }

  const SharedData& data_;
  const Budget& budget_;
  const Index n_ = data_.rows.count, d_ = data_.rows.features;
  BoxLoss loss_;
  double* const w_;
  Bounds bounds_;
  double work_ = 0;
  Values scores_ = loss_.padded(), beta_ = scores_, change_ = scores_, curvature_ = scores_;
  // `correlation_` is Xᵀβ.
  Values correlation_ = Values(d_, 0), violations_ = correlation_;
  // Ascending features, which include the support.
  std::vector<Index> working_set_;
  // X in the working set's columns, and the Hessian there.
  std::optional<Transposed> part_;
  std::optional<WeightedGram> gram_;
  bool descent_failed_ = false;
};

}  // namespace maxmargin
