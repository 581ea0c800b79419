// Single passes over a dense table that decide how its tiles are computed.
#pragma once

#include <algorithm>
#include <numeric>

#include "common/threads.hpp"

namespace maxmargin {

struct Matrix {
  const double* values;
  Index rows, width;

  const double* operator[](Index row) const { return values + row * width; }
};

template <class Visit>
void for_each_row(const Matrix& matrix, int threads, Visit visit) {
  const Index step = ceil_div(1 << 17, matrix.width + 1);
  parallel_for(ceil_div(matrix.rows, step), threads, [&](Index part) {
    for (Index row = part * step; row < min(matrix.rows, (part + 1) * step); ++row) visit(row);
  });
}

inline std::vector<double> squared_distances(const Matrix& matrix, const double* centre,
                                             int threads) {
  constexpr int lanes = kLanes<double>;
  std::vector<double> result(matrix.rows);
  for_each_row(matrix, threads, [&](Index row) {
    const double* x = matrix[row];
    Vec<double> sum{};
    Index k = 0;
    for (; k + lanes <= matrix.width; k += lanes) {
      const Vec<double> gap = load(x + k) - load(centre + k);
      sum += gap * gap;
    }
    double total = sum_of(sum);
    for (; k < matrix.width; ++k) total += (x[k] - centre[k]) * (x[k] - centre[k]);
    result[row] = total;
  });
  return result;
}

// Writes values / quantum to rows of even length. False unless each is a 16-bit integer, to
// within the rounding of float64.
inline bool quantise(const Matrix& matrix, double quantum, std::int16_t* levels, int threads) {
  constexpr double kSlack = 4 * std::numeric_limits<double>::epsilon(), kMost = 32767;
  std::atomic<bool> exact = true;
  const Index stride = round_up(matrix.width, 2);
  for_each_row(matrix, threads, [&, per_quantum = 1 / quantum](Index row) {
    const double* __restrict x = matrix[row];
    std::int16_t* __restrict out = levels + row * stride;
    out[stride - 1] = 0;
    Index misses = 0;
    for (Index k = 0, width = matrix.width; k < width; ++k) {
      const double ratio = x[k] * per_quantum;
      const int level = int(min(max(ratio + std::copysign(0.5, ratio), -kMost), kMost));
      misses += !(std::abs(ratio - level) <= kSlack * std::abs(ratio));
      out[k] = std::int16_t(level);
    }
    if (misses) exact = false;
  });
  return exact;
}

// Orders rows as the leaves of a k-d tree, so that runs of them lie in small boxes.
inline void order_by_locality(const Matrix& matrix, Index* rows, Index count) {
  constexpr Index kLeaf = 32, kSample = 128;
  if (count <= kLeaf || matrix.width == 0) return;
  const Index step = ceil_div(count, kSample), sampled = ceil_div(count, step);
  std::vector<double> mean(matrix.width), spread(matrix.width);
  for (Index i = 0; i < count; i += step)
    add_scaled(mean.data(), 1.0 / sampled, matrix[rows[i]], matrix.width);
  for (Index i = 0; i < count; i += step)
    for (Index k = 0; k < matrix.width; ++k)
      spread[k] += (matrix[rows[i]][k] - mean[k]) * (matrix[rows[i]][k] - mean[k]);
  const Index axis = std::ranges::max_element(spread) - spread.begin();

  // Cutting at the mean parts the two values of an indicator, which the median would not.
  Index cut;
  {
    std::vector<std::pair<double, Index>> keyed(count);
    for (Index i = 0; i < count; ++i) keyed[i] = {matrix[rows[i]][axis], rows[i]};
    cut = std::ranges::count_if(keyed, [&](auto key) { return key.first < mean[axis]; });
    const Index unit = count > 4 * kLeaf ? 2 * kLeaf : kLeaf;
    cut = std::clamp(cut, count / 64, count - count / 64);  // bounds the depth
    cut = std::clamp((cut + unit / 2) / unit * unit, unit, (count - 1) / unit * unit);
    std::ranges::nth_element(keyed, keyed.begin() + cut);
    for (Index i = 0; i < count; ++i) rows[i] = keyed[i].second;
  }
  order_by_locality(matrix, rows, cut);
  order_by_locality(matrix, rows + cut, count - cut);
}

}  // namespace maxmargin
