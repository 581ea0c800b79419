// The matrix Xᵀ diag(weights) X. Few weights change from one Newton step to the next, so it is
// updated in place of being rebuilt.
#pragma once

#include "common/cholesky.hpp"
#include "linear/rows.hpp"

namespace maxmargin {

class WeightedGram : public Triangle {
 public:
  // All weights are zero at first.
  explicit WeightedGram(const Rows& rows)
      : Triangle(rows.features), rows_(rows), summed_(rows.count, 0.0), changed_(rows.count) {
    clear();
  }

  // Brings the matrix up to date. It adds only the changes, if fewer weights changed than are
  // positive.
  void update(const double* weights) {
    Index used = 0;
    for (Index i = 0; i < rows_.count; ++i) used += weights[i] > 0;
    if (find_changes(weights) > used) {
      clear();
      std::fill(summed_.begin(), summed_.end(), 0.0);
      find_changes(weights);
    }
    add_changes<1>(weights);
    add_changes<-1>(weights);
    std::copy_n(weights, rows_.count, summed_.begin());
  }

  // Returns an entry from either side of the diagonal.
  double symmetric(Index j, Index k) const { return (*this)(min(j, k), max(j, k)); }

 private:
  // The dense rows that are packed for one update of the matrix.
  static constexpr Index kRowsAtOnce = 64;

  void clear() {
    for (Index s = 0; s < strips(); ++s) std::fill_n(strip(s), height(s) * kStripWidth, 0.0);
  }

  // Lists the rows whose weight has changed, and returns their number.
  Index find_changes(const double* weights) {
    Index count = 0;
    for (Index i = 0; i < rows_.count; ++i) changed_[count] = i, count += weights[i] != summed_[i];
    return changes_ = count;
  }

  // Applies the changes of weight that have this sign.
  template <int sign>
  void add_changes(const double* weights) {
    constexpr Index stride = kRowsAtOnce * kStripWidth;
    Index count = 0;
    for (Index c = 0; c < changes_; ++c) {
      const Index i = changed_[c];
      const double change = sign * (weights[i] - summed_[i]);
      if (!(change > 0)) continue;
      const Row x = rows_[i];
      if (x.columns) {
        add_sparse(x, sign * change);
        continue;
      }
      if (packed_.empty()) packed_.assign(strips() * stride, 0);
      const double root = std::sqrt(change);
      Index j = 0, at = count * kStripWidth;
      for (; j + kStripWidth <= x.size; j += kStripWidth, at += stride)
        for (Index k = 0; k < kStripWidth; k += kLanes<double>)
          store(&packed_[at + k], root * load(x.values + j + k));
      for (; j < x.size; ++j) packed_[at++] = root * x.values[j];
      if (++count == kRowsAtOnce) add_square<sign>(packed_.data(), stride, std::exchange(count, 0));
    }
    if (count) add_square<sign>(packed_.data(), stride, count);
  }

  void add_sparse(const Row& x, double weight) {
    for (Index b = 0; b < x.size; ++b) {
      double* column = &(*this)(0, x.columns[b]);
      const double factor = weight * x.values[b];
      for (Index a = 0; a <= b; ++a) column[x.columns[a] * kStripWidth] += factor * x.values[a];
    }
  }

  const Rows rows_;
  // The weights that the matrix holds.
  Buffer<double> summed_;
  Buffer<Index> changed_;
  Index changes_ = 0;
  Buffer<double> packed_;
};

}  // namespace maxmargin
