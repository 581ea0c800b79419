// A = UᵀU for the Newton step. LAPACK's result depends on its thread count, and ours may not.
#pragma once

#include "common/threads.hpp"

namespace maxmargin {

class Cholesky {
 public:
  explicit Cholesky(Index size)
      : size_(size),
        stride_(round_up(size, kTile) + kTile),
        values_(round_up(size, kRows) * stride_, 0) {}

  // Fill the upper triangle before calling factor().
  double* operator[](Index row) { return values_.data() + row * stride_; }
  const double* operator[](Index row) const { return values_.data() + row * stride_; }

  // False if the matrix is not positive definite to working precision.
  bool factor() {
    auto& u = *this;
    for (Index top = 0; top < size_; top += kPanelRows) {
      const Index bottom = min(size_, top + kPanelRows);
      // A column of tiles at a time, so that the finished rows above it are read from the cache.
      for (Index column = top / kTile * kTile; column < size_; column += kTile)
        for (Index row = top; row < min(bottom, column + kTile); row += kRows)
          eliminate(row, column, 0, top);
      for (Index row = top; row < bottom; row += kRows) {
        for (Index column = row / kTile * kTile; column < size_; column += kTile)
          eliminate(row, column, top, row);
        for (Index i = row; i < min(size_, row + kRows); ++i) {
          for (Index k = row; k < i; ++k) add_scaled(u[i] + i, -u[k][i], u[k] + i, size_ - i);
          if (!(u[i][i] > 0)) return false;
          const double scale = 1 / std::sqrt(u[i][i]);
          for (Index j = i; j < size_; ++j) u[i][j] *= scale;
        }
      }
    }
    return true;
  }

  // x ← U⁻ᵀ x
  void forward(double* x) const {
    for (Index i = 0; i < size_; ++i) {
      if (x[i] == 0) continue;
      x[i] /= (*this)[i][i];
      add_scaled(x + i + 1, -x[i], (*this)[i] + i + 1, size_ - i - 1);
    }
  }

  // x ← U⁻¹ x
  void backward(double* x) const {
    for (Index i = size_ - 1; i >= 0; --i)
      x[i] = (x[i] - dot((*this)[i] + i + 1, x + i + 1, size_ - i - 1)) / (*this)[i][i];
  }

 private:
  static constexpr Index kLane = kLanes<double>, kRows = 4, kTile = 3 * kLane, kPanelRows = 48;

  // Subtracts from one tile the contributions of the finished rows from `begin` to `end`.
  void eliminate(Index row, Index column, Index begin, Index end) {
    auto& u = *this;
    Vec<double> sums[kRows][3] = {};
    for (Index k = begin; k < end; ++k) {
      const double* finished = u[k];
#pragma GCC unroll 4
      for (int i = 0; i < kRows; ++i)
#pragma GCC unroll 3
        for (int v = 0; v < 3; ++v)
          sums[i][v] += finished[row + i] * load(finished + column + v * kLane);
    }
#pragma GCC unroll 4
    for (int i = 0; i < kRows; ++i)
#pragma GCC unroll 3
      for (int v = 0; v < 3; ++v) {
        double* to = u[row + i] + column + v * kLane;
        store(to, load(to) - sums[i][v]);
      }
  }

  Index size_, stride_;
  Buffer<double> values_;
};

}  // namespace maxmargin
