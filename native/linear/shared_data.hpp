// What the small problems on one matrix have in common: its other forms, and the rounding of its
// products.
#pragma once

#include <optional>

#include "linear/matrix.hpp"
#include "linear/weighted_gram.hpp"

namespace maxmargin {

using Values = Buffer<double>;

// Returns the largest absolute value.
inline double largest(const double* values, Index count) {
  constexpr int lanes = kLanes<double>;
  Vec<double> most{};
  Index i = 0;
  for (; i + lanes <= count; i += lanes) most = max(most, abs(load(values + i)));
  for (; i < count; ++i) most[0] = max(most[0], std::abs(values[i]));
  return max_of(most);
}

// A vector, and a bound on the rounding error of each entry.
struct Rounded {
  Values values, errors;
};

// What a certificate under the penalty ½‖w‖² needs to know of Xᵀβ.
struct DualWeights {
  // An upper bound on ½‖Xᵀβ‖².
  double penalty;
  // The most that a score differs between w and Xᵀβ, beyond what rounding explains.
  double drift;
};

// Any thread may call any method. The bounds on rounding mirror those of solvers/linear/bounds.py.
class SharedData {
 public:
  SharedData(const Rows& rows, const double* column_norms)
      : rows(rows), column_norms_(column_norms), squared_norms_(rows.count) {
    for (Index i = 0; i < rows.count; ++i) squared_norms_[i] = rows[i].squared_norm();
  }

  const Rows rows;

  const double* squared_norms() const { return squared_norms_.data(); }

  // Returns Xᵀ, which the first caller computes.
  const Rows& columns() const {
    std::lock_guard lock(columns_mutex_);
    if (!transposed_) transposed_.emplace(rows);
    return transposed_->rows;
  }

  // Returns X Xᵀ, which the first caller computes.
  const WeightedGram& row_gram() const {
    std::lock_guard lock(gram_mutex_);
    if (!row_gram_) {
      WeightedGram gram(columns());
      gram.update(Values(rows.features, 1.0).data());
      row_gram_.emplace(std::move(gram));
    }
    return *row_gram_;
  }

  // scores = X w
  void times(const double* w, double* scores) const {
    is_narrow() ? combine(columns(), w, scores) : multiply(rows, w, scores);
  }

  // w = Xᵀβ
  void transposed_times(const double* beta, double* w) const {
    is_narrow() ? multiply(columns(), beta, w) : combine(rows, beta, w);
  }

  // Returns whether the rows are too short to fill the vector units, so that products go by column.
  bool is_narrow() const {
    return !rows.starts && rows.features <= kNarrow && rows.features < rows.count;
  }

  // Returns a bound on the rounding error of any entry of X w.
  double score_error(const double* w) const {
    double terms = 0;
    for (Index j = 0; j < rows.features; ++j) terms += column_norms_[j] * std::abs(w[j]);
    return summation_error(rows.features) * terms;
  }

  // Returns Xᵀβ with its rounding errors.
  Rounded bounded_combination(const double* beta) const {
    Rounded sum{Values(rows.features, 0), Values(rows.features, 0)};
    double* __restrict values = sum.values.data(), * __restrict errors = sum.errors.data();
    for (Index i = 0; i < rows.count; ++i)
      if (const double factor = beta[i])
        rows[i].for_each([=](Index j, double x) {
          values[j] += factor * x;
          errors[j] += std::abs(factor * x);
        });
    const double unit = summation_error(rows.count, rows.count);
    for (double& error : sum.errors) error *= unit;
    return sum;
  }

  // Compares w with Xᵀβ.
  DualWeights dual_weights(const double* w, const double* beta) const {
    auto [values, errors] = bounded_combination(beta);
    for (Index j = 0; j < rows.features; ++j) {
      const double excess = values[j] - w[j], size = std::abs(values[j]) + errors[j];
      values[j] = excess - min(max(excess, -errors[j]), errors[j]);
      errors[j] = size;
    }
    Values drifts(rows.count, 0);
    if (largest(values.data(), rows.features) > 0) times(values.data(), drifts.data());
    return {dot(errors.data(), errors.data(), rows.features) / 2,
            largest(drifts.data(), rows.count)};
  }

 private:
  // The most features of a narrow matrix.
  static constexpr Index kNarrow = 40;

  static double summation_error(Index terms, Index chain = 0) {
    return std::numeric_limits<double>::epsilon() * (4 + max(std::sqrt(terms), chain / 8.0));
  }

  // out = matrix × vector
  static void multiply(const Rows& matrix, const double* vector, double* out) {
    for (Index i = 0; i < matrix.count; ++i) out[i] = matrix[i].times(vector);
  }

  // out = matrixᵀ × factors
  static void combine(const Rows& matrix, const double* factors, double* out) {
    std::fill_n(out, matrix.features, 0.0);
    for (Index i = 0; i < matrix.count; ++i) matrix[i].add_to(out, factors[i]);
  }

  const double* const column_norms_;
  Values squared_norms_;
  mutable std::mutex columns_mutex_, gram_mutex_;
  mutable std::optional<Transposed> transposed_;
  mutable std::optional<WeightedGram> row_gram_;
};

}  // namespace maxmargin
