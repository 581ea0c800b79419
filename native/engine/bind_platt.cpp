// Platt scaling's inner loop: Newton's method with backtracking on each class pair's sigmoid.
// calibration/platt_scaling.py states the objective.
#include "engine/bindings.hpp"

namespace maxmargin {
namespace {

// Newton's method ends with the step that promises less than this log-likelihood for each row.
constexpr double kLastGain = 1e-6;
// The least slope, as log-odds at the largest score, or at 1 if that is larger. It is nearly flat,
// yet the probabilities still rank rows as the scores do.
constexpr double kLeastSlope = 1e-3;
// Only a safeguard: Newton's method takes about ten.
constexpr int kMostSteps = 100;
// Keeps the curvature positive where every probability has rounded to 0 or 1.
constexpr double kLeastCurvature = 1e-12;

// The positive class has the probability σ(slope × score + shift).
struct Sigmoid {
  double slope, shift;
};

class PlattProblem {
 public:
  PlattProblem(std::span<const double> scores, const double* targets, const double* weight,
               double ridge)
      : scores_(scores), targets_(targets), weight_(weight), ridge_(ridge), p_(scores.size()) {}

  Sigmoid solve() {
    double total = 0, positive = 0, largest = 1;
    for (std::size_t i = 0; i < scores_.size(); ++i) {
      total += weight_[i], positive += weight_[i] * targets_[i];
      largest = max(std::abs(scores_[i]), largest);
    }
    const double prior = positive / total, log_odds = std::log(prior / (1 - prior));
    std::fill(p_.begin(), p_.end(), prior);
    Sigmoid at{0, log_odds};
    double least = -total * (prior * std::log(prior) + (1 - prior) * std::log1p(-prior));
    for (int left = kMostSteps; left > 0; --left) {
      auto [step, gain] = newton_step(at);
      Sigmoid next;
      for (;; step.slope /= 2, step.shift /= 2, gain /= 2) {
        next = {at.slope + step.slope, at.shift + step.shift};
        if (!(kLastGain * total < gain && gain < kInfinity)) {
          left = 0;
          break;
        }
        if (const double value = loss(next); !(value > least)) {
          least = value;
          break;
        }
      }
      at = next;
    }
    return at.slope > kLeastSlope / largest ? at : Sigmoid{kLeastSlope / largest, log_odds};
  }

 private:
  // Returns the objective, and keeps each row's probability for `newton_step`.
  double loss(Sigmoid at) {
    double sum = ridge_ * at.slope * at.slope / 2;
    for (std::size_t i = 0; i < scores_.size(); ++i) {
      const double z = at.slope * scores_[i] + at.shift, odds = std::exp(-std::abs(z));
      p_[i] = (z > 0 ? 1 : odds) / (1 + odds);
      sum += weight_[i] * (max(z, 0.0) - targets_[i] * z + std::log(1 + odds));
    }
    return sum;
  }

  // Returns the Newton step, and the decrease of the loss that it predicts.
  std::pair<Sigmoid, double> newton_step(Sigmoid at) const {
    const auto curvature = [&](Index i) {
      return weight_[i] * (p_[i] * (1 - p_[i]) + kLeastCurvature);
    };
    // About this center the Hessian is diagonal, however far from zero the scores cluster.
    double shift_curvature = 0, center = 0;
    for (std::size_t i = 0; i < scores_.size(); ++i)
      shift_curvature += curvature(i), center += curvature(i) * scores_[i];
    center /= shift_curvature;
    double shift_descent = 0, slope_descent = -ridge_ * at.slope, slope_curvature = ridge_;
    for (std::size_t i = 0; i < scores_.size(); ++i) {
      const double misfit = weight_[i] * (targets_[i] - p_[i]), centered = scores_[i] - center;
      shift_descent += misfit, slope_descent += misfit * centered;
      slope_curvature += curvature(i) * centered * centered;
    }
    const double slope = slope_curvature > 0 ? slope_descent / slope_curvature : 0;
    const double shift = shift_descent / shift_curvature;
    return {{slope, shift - slope * center}, (slope * slope_descent + shift * shift_descent) / 2};
  }

  const std::span<const double> scores_;
  const double *const targets_, *const weight_;
  const double ridge_;
  std::vector<double> p_;
};

// Writes a row of slopes and a row of shifts, for pairs whose rows lie end to end.
void fit_sigmoids(Indices edges, Doubles scores, Doubles targets, Doubles weight, Doubles ridge,
                  Array<double, 2> out) {
  const Index count = ridge.size();
  require(Index(edges.size()) == count + 1 && are_starts(edges, scores.size()) &&
              targets.size() == scores.size() && weight.size() == scores.size() &&
              out.shape(0) == 2 && Index(out.shape(1)) == count,
          "the pairs' arrays do not match");
  for (Index pair = 0; pair < count; ++pair) {
    const Index first = edges(pair);
    const std::span own(scores.data() + first, edges(pair + 1) - first);
    const Sigmoid found =
        PlattProblem(own, targets.data() + first, weight.data() + first, ridge(pair)).solve();
    out(0, pair) = found.slope, out(1, pair) = found.shift;
  }
}

}  // namespace

void bind_platt(nb::module_& module) {
  module.def("fit_sigmoids", fit_sigmoids, "edges"_a, "scores"_a, "targets"_a, "weight"_a,
             "ridge"_a, "out"_a.noconvert(), ReleaseGil());
}

}  // namespace maxmargin
