// Single passes over a dense table that decide how its tiles are computed.
#pragma once

#include <algorithm>
#include <numeric>
#include <utility>

#include "common/threads.hpp"
#include "engine/tiles/bits.hpp"
#include "engine/tiles/primitives.hpp"

namespace maxmargin {

// A view of a dense row-major matrix.
template <class Value>
struct MatrixOf {
  const Value* values;
  Index rows, width;

  const Value* operator[](Index row) const { return values + row * width; }
};
using Matrix = MatrixOf<double>;

template <class Value, class Visit>
void for_each_row(const MatrixOf<Value>& matrix, int threads, Visit visit) {
  const Index step = ceil_div(1 << 17, matrix.width + 1);
  parallel_for(ceil_div(matrix.rows, step), threads, [&](Index part) {
    for (Index row = part * step; row < min(matrix.rows, (part + 1) * step); ++row) visit(row);
  });
}

// Returns each row's squared distance from `center`. Like the tiles, it sums in runs, so that
// rounding errors grow slowly.
inline std::vector<double> squared_distances(const Matrix& matrix, const double* center,
                                             int threads) {
  constexpr Index lanes = kLanes<double>;
  const Index whole = matrix.width / lanes * lanes;
  std::vector<double> result(matrix.rows);
  for_each_row(matrix, threads, [&](Index row) {
    const double* x = matrix[row];
    double total = 0;
    Index k = 0;
    while (k < whole) {
      Vec<double> sum{};
      for (const Index end = min(k + kFeatureRun, whole); k < end; k += lanes) {
        const Vec<double> gap = load(x + k) - load(center + k);
        sum += gap * gap;
      }
      total += sum_of(sum);
    }
    for (; k < matrix.width; ++k) total += (x[k] - center[k]) * (x[k] - center[k]);
    result[row] = total;
  });
  return result;
}

// Returns the most columns in which any row differs from `center`.
inline Index most_departures(const Matrix& matrix, const double* center) {
  Index most = 0;
  for (Index row = 0; row < matrix.rows; ++row) {
    Index count = 0;
    for (Index k = 0; k < matrix.width; ++k) count += matrix[row][k] != center[k];
    most = max(most, count);
  }
  return most;
}

// Returns the mean and the variance of all entries, where a row of weight k counts k times. Each
// mean is taken relative to one of its own terms, so that a constant's is exact.
inline std::pair<double, double> weighted_moments(const Matrix& matrix, const double* weight,
                                                  int threads) {
  constexpr int lanes = kLanes<double>;
  std::vector<double> means(matrix.rows);
  for_each_row(matrix, threads, [&](Index row) {
    const double* x = matrix[row];
    Vec<double> sum{};
    Index k = 0;
    for (; k + lanes <= matrix.width; k += lanes) sum += load(x + k) - x[0];
    double total = sum_of(sum);
    for (; k < matrix.width; ++k) total += x[k] - x[0];
    means[row] = x[0] + total / matrix.width;
  });
  const long double whole = std::accumulate(weight, weight + matrix.rows, 0.0L);
  const auto average = [&](const std::vector<double>& values, double origin) {
    long double sum = 0;
    for (Index row = 0; row < matrix.rows; ++row)
      sum += weight[row] / whole * (static_cast<long double>(values[row]) - origin);
    return double(origin + sum);
  };
  const Index heaviest = std::max_element(weight, weight + matrix.rows) - weight;
  const std::vector<double> center(matrix.width, average(means, means[heaviest]));
  return {center[0], average(squared_distances(matrix, center.data(), threads), 0) / matrix.width};
}

// Returns the mean of each column that is mostly non-zero, and zero for the others.
inline std::vector<double> means_of_filled(const Matrix& matrix) {
  std::vector<double> sums(matrix.width), filled(matrix.width);
  for (Index row = 0; row < matrix.rows; ++row)
    for (Index k = 0; k < matrix.width; ++k) {
      sums[k] += matrix[row][k];
      filled[k] += matrix[row][k] != 0 ? 1.0 : 0.0;
    }
  for (Index k = 0; k < matrix.width; ++k)
    sums[k] = 2 * filled[k] > matrix.rows ? sums[k] / matrix.rows : 0.0;
  return sums;
}

// Writes values / quantum to `levels`, in rows padded to an even length. Returns whether each is a
// 16-bit integer, to within the rounding of float64.
inline bool quantize(const Matrix& matrix, double quantum, std::int16_t* levels, int threads) {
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

// Packs each row into words of bits, and counts its ones. Returns whether every value is 0 or
// `one`.
template <class Value>
bool pack_bits(const MatrixOf<Value>& matrix, Value one, std::uint64_t* bits, double* ones,
               int threads) {
  const Index width = matrix.width, words = ceil_div(width, 64);
  std::atomic<bool> is_binary = true;
  const auto pack = [&](Index row) {
    if (!is_binary) return;
    Index count = 0;
    bool has_other = false;
    const auto pack_word = [&](Index word, Index size) {
      const Value* x = matrix[row] + 64 * word;
      std::conditional_t<sizeof(Value) == 1, std::uint8_t, Index> others = 0;
      for (Index k = 0; k < size; ++k) others += (x[k] != 0) & (x[k] != one);
      has_other |= others != 0;
      count += std::popcount(bits[row * words + word] =
                                 mask_of(size, [x](Index k) { return x[k] != 0; }));
    };
    for (Index word = 0; word < width / 64; ++word) pack_word(word, 64);
    if (width % 64) pack_word(words - 1, width % 64);
    ones[row] = count;
    if (has_other) is_binary = false;
  };
  // Most other data show it in their first row, before any thread is woken.
  if (matrix.rows) pack(0);
  if (is_binary) for_each_row(matrix, threads, pack);
  return is_binary;
}

}  // namespace maxmargin
