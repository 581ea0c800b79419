// Solves the systems (I + Xᵀ diag(weights) X) x = b of Newton's method.
#pragma once

#include "linear/shared_data.hpp"

namespace maxmargin {

class NewtonSystem {
 public:
  // If `is_wide`, it factorizes a matrix over the rows with positive weight, and otherwise one over
  // the features.
  NewtonSystem(const SharedData& data, bool is_wide) : data_(data) {
    if (!is_wide) gram_.emplace(data.rows);
  }

  // Overwrites b with the solution x. Returns false if rounding has left the matrix indefinite.
  bool solve(const double* weights, double* b) {
    if (!gram_) return solve_among_rows(weights, b);
    gram_->update(weights);
    Cholesky factor(gram_->size);
    if (!factor.factor([&](Index j, Index k) { return (*gram_)(j, k) + (j == k); })) return false;
    factor.solve(b);
    return true;
  }

 private:
  // Solves through X Xᵀ, by the Woodbury identity.
  bool solve_among_rows(const double* weights, double* b) const {
    const Rows& rows = data_.rows;
    const WeightedGram& row_gram = data_.row_gram();
    std::vector<Index> used;
    std::vector<double> y;
    for (Index i = 0; i < rows.count; ++i)
      if (weights[i] > 0) used.push_back(i), y.push_back(rows[i].times(b));
    Cholesky factor(used.size());
    const auto entry = [&](Index j, Index k) {
      return j > k ? 0 : row_gram(used[j], used[k]) + (j == k ? 1 / weights[used[j]] : 0);
    };
    if (!factor.factor(entry)) return false;
    factor.solve(y.data());
    for (std::size_t k = 0; k < used.size(); ++k) rows[used[k]].add_to(b, -y[k]);
    return true;
  }

  const SharedData& data_;
  std::optional<WeightedGram> gram_;
};

}  // namespace maxmargin
