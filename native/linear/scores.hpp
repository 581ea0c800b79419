// The scores X coefᵀ of dense rows, read in their own type and order. Both orders add the same
// terms in the same sequence, so a row's score depends neither on the form of X nor on its other
// rows.
#pragma once

#include <algorithm>

#include "common/simd.hpp"

namespace maxmargin {

// A model's weights, with a row for each output.
//
// A score is summed in `kSums` parts, which take the features in turn as far as they fill whole
// vectors. The parts are added by halves, and the remaining features come last.
class DenseScorer {
 public:
  DenseScorer(const double* coef, Index outputs, Index features)
      : coef_(coef), outputs_(outputs), d_(features), whole_(features - features % lanes) {}

  // Writes the scores of `count` rows that lie one after another.
  template <class T>
  void score_rows(const T* X, Index count, double* scores) const {
    Buffer<double> widened(std::is_same_v<T, double> ? 0 : d_);
    for (Index i = 0; i < count; ++i, X += d_) {
      const double* x = widened.data();
      if constexpr (std::is_same_v<T, double>) {
        x = X;
      } else {
        std::copy_n(X, d_, widened.data());
      }
      for (Index m = 0; m < outputs_; ++m) *scores++ = score(x, coef_ + m * d_);
    }
  }

  // Writes the scores of `count` rows whose columns start `stride` apart.
  template <class T>
  void score_columns(const T* X, Index stride, Index count, double* scores) const {
    Buffer<double> sums(kSums * outputs_ * kBlock);
    for (Index first = 0; first < count; first += kBlock) {
      const Index height = min(kBlock, count - first);
      const auto add_column = [&](Index j, Index part) {
        const T* __restrict x = X + j * stride + first;
        for (Index m = 0; m < outputs_; ++m) {
          double* __restrict sum = &sums[(part * outputs_ + m) * kBlock];
          const double weight = coef_[m * d_ + j];
          for (Index i = 0; i < height; ++i) sum[i] = multiply_add<double>(x[i], weight, sum[i]);
        }
      };
      std::fill(sums.begin(), sums.end(), 0.0);
      for (Index part = 0; part < kSums; ++part)
        for (Index j = part; j < whole_; j += kSums) add_column(j, part);
      for (Index half = sums.size() / 2; half >= outputs_ * kBlock; half /= 2)
        add_scaled(sums.data(), 1.0, sums.data() + half, half);
      for (Index j = whole_; j < d_; ++j) add_column(j, 0);
      for (Index i = 0; i < height; ++i)
        for (Index m = 0; m < outputs_; ++m) *scores++ = sums[m * kBlock + i];
    }
  }

 private:
  static constexpr Index lanes = kLanes<double>, kSums = 4 * lanes;
  // The rows that are scored together from columns. One part of their sums stays in the cache.
  static constexpr Index kBlock = 256;

  double score(const double* x, const double* w) const {
    Vec<double> sums[4] = {};
    Index j = 0;
    for (; j + kSums <= whole_; j += kSums)
      for (int v = 0; v < 4; ++v) sums[v] += load(x + j + v * lanes) * load(w + j + v * lanes);
    for (int v = 0; v < 3; ++v)
      if (j < whole_) sums[v] += load(x + j) * load(w + j), j += lanes;
    double total = sum_of((sums[0] + sums[2]) + (sums[1] + sums[3]));
    for (; j < d_; ++j) total = multiply_add(x[j], w[j], total);
    return total;
  }

  const double* const coef_;
  const Index outputs_, d_, whole_;
};

}  // namespace maxmargin
