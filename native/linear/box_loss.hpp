// The hinge and ε-insensitive losses and their squares, as `Box` in optim/losses.py defines them.
#pragma once

#include "linear/shared_data.hpp"

namespace maxmargin {

// The loss of each row, by its dual variable's target and bounds. `cost` is the row's C.
struct Box {
  const double *target, *cost, *lower, *upper;
  double epsilon;
  // Whether the loss is squared.
  bool smooth;
};

// A `Box` in whole vectors. Every array of one value per row must come from `padded`.
class BoxLoss {
  using V = Vec<double>;
  static constexpr int lanes = kLanes<double>;

 public:
  BoxLoss(const Box& box, Index rows)
      : size(rows),
        epsilon(box.epsilon),
        smooth(box.smooth),
        target(padded(box.target)),
        cost(padded(box.cost)),
        lower(padded(box.lower)),
        upper(padded(box.upper)) {
    for (Index i = 0; smooth && i < size; ++i) {
      ridge[i] = cost[i] > 0 ? 0.5 / cost[i] : 0;
      rate[i] = 2 * cost[i];
    }
  }

  const Index size;
  const double epsilon;
  const bool smooth;
  const Values target, cost, lower, upper;
  // The diagonal that a squared loss adds to X Xᵀ.
  Values ridge = padded();
  // The proximal term (β − center)² / 2 rate, which smooths the kinks. A squared loss has its own.
  Values center = padded(), rate = padded();

  // Returns a copy of one value per row, or zeros, padded to whole vectors.
  Values padded(const double* values = nullptr) const {
    Values column(round_up(size, lanes), 0);
    if (values) std::copy_n(values, size, column.begin());
    return column;
  }

  // The next two functions take the vector of rows from i.
  V clip(Index i, V beta) const { return min(max(beta, load(&lower[i])), load(&upper[i])); }

  // Returns the β that the smoothed loss implies at these scores.
  V implied_beta(Index i, V scores) const {
    const V slope = load(&rate[i]), width = epsilon * slope;
    const V point = (load(&target[i]) - scores) * slope + load(&center[i]);
    return clip(i, point - min(max(point, -width), width));
  }

  void respond(const Values& scores, Values& beta) const {
    for (Index i = 0; i < size; i += lanes) store(&beta[i], implied_beta(i, load(&scores[i])));
  }

  // Writes the second derivative of the smoothed loss, where it implies this β.
  void curvature(const Values& betas, Values& weights) const {
    for (Index i = 0; i < size; i += lanes) {
      const V beta = load(&betas[i]);
      const auto is_free = (load(&lower[i]) < beta) & (beta < load(&upper[i]));
      store(&weights[i], is_free & ((beta != 0) | (V{} == epsilon)) ? load(&rate[i]) : 0);
    }
  }

  // Returns how much the smoothed loss's slope along `change` grows over a step of this length.
  double growth(const Values& scores, const Values& beta, const Values& changes,
                double length) const {
    V total{};
    for (Index i = 0; i < size; i += lanes) {
      const V change = load(&changes[i]);
      total += (load(&beta[i]) - implied_beta(i, load(&scores[i]) + length * change)) * change;
    }
    return sum_of(total);
  }

  // Returns the largest KKT violation for any scores within `error` of these.
  double violation(const Values& scores, const Values& betas, double error = 0) const {
    const V width = splat(epsilon);
    V worst{};
    for (Index i = 0; i < size; i += lanes) {
      const V beta = load(&betas[i]);
      const V slope = load(&target[i]) - load(&scores[i]) - load(&ridge[i]) * beta;
      const V up = error + slope - (beta >= 0 ? width : -width);
      const V down = error - slope - (beta <= 0 ? width : -width);
      worst = max(worst, max(beta < load(&upper[i]) ? up : 0, beta > load(&lower[i]) ? down : 0));
    }
    return max_of(worst);
  }

  // Returns the largest total loss for any scores within `error` of these.
  double value(const Values& scores, double error = 0) const {
    V total{};
    for (Index i = 0; i < size; i += lanes) {
      const V residual = load(&target[i]) - load(&scores[i]);
      const V off = max(load(&upper[i]) > 0 ? error + residual : 0,
                        load(&lower[i]) < 0 ? error - residual : 0);
      const V miss = max(V{}, off - epsilon);
      total += load(&cost[i]) * (smooth ? miss * miss : miss);
    }
    return sum_of(total);
  }

  // Returns the dual objective at `scale` × β, without the penalty's term.
  double gain(const Values& betas, double scale = 1) const {
    V total{};
    for (Index i = 0; i < size; i += lanes) {
      const V beta = scale * load(&betas[i]);
      total += (load(&target[i]) - load(&ridge[i]) * beta / 2) * beta - epsilon * abs(beta);
    }
    return sum_of(total);
  }
};

}  // namespace maxmargin
