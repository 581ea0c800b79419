// Reads a model from a ν-classification whose optimum has no positive margin, and so no scale.
//
// The batched solver calls it, and so does optim/fallback.py for every other solver.
//
// Take the positive rows by rising score and the negative rows by falling score, and match their
// weights. With the best intercept and the margin ρ, a match whose scores differ by d has the loss
// max(0, 2 − d / ρ). So the best margin is half the d at which the sum of weight × d turns
// positive.
#pragma once

#include <optional>
#include <vector>

#include "engine/smo/variables.hpp"

namespace maxmargin {

// The constant model with the least hinge loss, and the weight of the rows that it gets wrong.
struct BestConstant {
  double intercept, mistakes;
};

inline BestConstant best_constant(const Variables& v) {
  PerGroup weights{};
  for (Index i = 0; i < v.size; ++i) weights[v.group(i)] += v.upper[i] - v.lower[i];
  return {weights[0] > weights[1] ? 1.0 : -1.0, min(weights[0], weights[1])};
}

// Returns the groups' multipliers, b − ρ and b + ρ, whose model has the least hinge loss. Returns
// nothing if that model may be no better than a constant, given each residual's error.
template <class Error>
std::optional<PerGroup> best_multipliers(const Variables& v, Error error_of) {
  // For each class, the rows' scores in its own favor, at their worst, and their weights.
  std::array<std::vector<std::pair<double, double>>, 2> rows;
  for (Index i = 0; i < v.size; ++i)
    rows[v.group(i)].emplace_back((v.group(i) ? 1 : -1) * v.residual[i] - error_of(i),
                                  v.upper[i] - v.lower[i]);
  const auto is_nan = [](const auto& row) { return std::isnan(row.first); };
  if (std::ranges::any_of(rows[0], is_nan) || std::ranges::any_of(rows[1], is_nan)) return {};
  for (auto& own : rows) std::sort(own.begin(), own.end());
  if (rows[0].empty() || rows[1].empty()) return {};

  auto positive = rows[0].begin(), negative = rows[1].begin();
  PerGroup left{positive->second, negative->second};
  for (double sum = 0;;) {
    const double weight = min(left[0], left[1]);
    if ((sum += weight * (positive->first + negative->first)) > 0) break;
    if ((left[0] -= weight) == 0) {
      if (++positive == rows[0].end()) return {};
      left[0] = positive->second;
    }
    if ((left[1] -= weight) == 0) {
      if (++negative == rows[1].end()) return {};
      left[1] = negative->second;
    }
  }
  const double intercept = (negative->first - positive->first) / 2;
  double mistakes = 0;
  for (int g = 0; g < 2; ++g)
    for (const auto& [score, weight] : rows[g])
      mistakes += score + (g ? -intercept : intercept) > 0 ? 0 : weight;
  if (mistakes > best_constant(v).mistakes) return {};
  return PerGroup{-positive->first, negative->first};
}

}  // namespace maxmargin
