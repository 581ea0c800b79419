// The Cholesky factorization A = UᵀU, for Newton steps and pairwise coupling. LAPACK is not used
// because its result depends on the number of threads, and ours must not.
#pragma once

#include "common/threads.hpp"

namespace maxmargin {

// Matrices are cut into strips of this many columns, each stored row after row.
inline constexpr Index kStripWidth = 3 * kLanes<double>;

// A few rows of a strip, as many as fit in the vector registers.
struct StripTile {
  static constexpr int kLane = kLanes<double>, kRows = kLane;
  static_assert(kStripWidth % kRows == 0, "a tile must not straddle two strips");
  Vec<double> rows[kRows][3];

  template <class Visit>
  [[gnu::always_inline]] static void each(Visit visit) {
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i)
#pragma GCC unroll 3
      for (int v = 0; v < 3; ++v) visit(i, v, i * kStripWidth + v * kLane);
  }
  [[gnu::always_inline]] explicit StripTile(const double* from) {
    each([&](int i, int v, Index at) { rows[i][v] = load(from + at); });
  }
  [[gnu::always_inline]] void store_to(double* to) const {
    each([&](int i, int v, Index at) { store(to + at, rows[i][v]); });
  }

  // Row i gains sign × Σₖ factors[k × k_step + i × i_step] × (row k of the strip).
  template <int sign>
  [[gnu::always_inline]] void add(const double* factors, Index k_step, Index i_step,
                                  const double* strip, Index count) {
    for (Index k = 0; k < count; ++k, factors += k_step, strip += kStripWidth) {
      const Vec<double> row[] = {load(strip), load(strip + kLane), load(strip + 2 * kLane)};
      each([&](int i, int v, Index) {
        const Vec<double> term = factors[i * i_step] * row[v];
        rows[i][v] = sign > 0 ? rows[i][v] + term : rows[i][v] - term;
      });
    }
  }
};

// The upper triangle of a symmetric matrix, stored in strips. Each strip holds the whole of its
// square block on the diagonal.
class Triangle {
 public:
  explicit Triangle(Index size) : size(size), values_(start_of(strips())) {}

  Index size;

  Index strips() const { return ceil_div(size, kStripWidth); }
  // Returns the number of rows of strip s that tiles read.
  Index height(Index s) const { return min((s + 1) * kStripWidth, round_up(size, kTileRows)); }
  double* strip(Index s) { return values_.data() + start_of(s); }
  const double* strip(Index s) const { return values_.data() + start_of(s); }
  double& operator()(Index row, Index column) {
    return strip(column / kStripWidth)[row * kStripWidth + column % kStripWidth];
  }
  double operator()(Index row, Index column) const {
    return const_cast<Triangle&>(*this)(row, column);
  }

  // Sets one strip from entry(row, column). Past the matrix's end it holds zeros.
  template <class Entry>
  void fill(Index s, Entry&& entry) {
    const Index first = s * kStripWidth, width = min(kStripWidth, size - first);
    double* to = strip(s);
    if (width < kStripWidth) std::fill_n(to, height(s) * kStripWidth, 0.0);
    for (Index row = 0; row < first + width; ++row, to += kStripWidth)
      for (Index j = 0; j < width; ++j) to[j] = entry(row, first + j);
  }

  // Adds sign × PᵀP, for `count` rows of P whose strips lie `stride` apart.
  template <int sign>
  void add_square(const double* packed, Index stride, Index count) {
    for (Index s = 0; s < strips(); ++s)
      for (Index row = 0; row < height(s); row += kTileRows) {
        StripTile tile(strip(s) + row * kStripWidth);
        const double* factors = packed + row / kStripWidth * stride + row % kStripWidth;
        tile.add<sign>(factors, kStripWidth, 1, packed + s * stride, count);
        tile.store_to(strip(s) + row * kStripWidth);
      }
  }

 protected:
  static constexpr Index kTileRows = StripTile::kRows;

 private:
  static Index start_of(Index s) { return s * (s + 1) / 2 * kStripWidth * kStripWidth; }

  Buffer<double> values_;
};

class Cholesky : public Triangle {
 public:
  using Triangle::Triangle;

  // Factorizes the matrix of entry(row, column), of which only the upper triangle matters. Returns
  // false if it is not positive definite to working precision.
  template <class Entry>
  bool factor(Entry&& entry, int threads = 1) {
    inverse_diagonal_.assign(strips() * kStripWidth, 0.0);
    std::atomic<Index> finished = 0;
    std::atomic<bool> failed = false;
    // Threads take the strips in order. Each solves against an earlier strip as soon as it is done.
    parallel_for(strips(), size < kLeastParallel ? 1 : threads, [&](Index s) {
      fill(s, entry);
      for (Index above = 0; above < s && !failed; ++above) {
        while (finished <= above && !failed) std::this_thread::yield();
        if (!failed) forward_rows(strip(s), 0, above * kStripWidth, (above + 1) * kStripWidth);
      }
      failed || !factor_square(s) ? void(failed = true) : void(++finished);
    });
    return !failed;
  }

  // x ← U⁻ᵀ x
  void forward(double* x) const {
    constexpr int lanes = kLanes<double>;
    const Index from = std::find_if(x, x + size, [](double each) { return each != 0; }) - x;
    for (Index s = from / kStripWidth; s < strips(); ++s) {
      const Index first = s * kStripWidth, width = min(kStripWidth, size - first);
      const double* u = strip(s);
      Vec<double> sums[3] = {};
      for (Index k = from; k < first; ++k)
        for (int v = 0; v < 3; ++v) sums[v] += x[k] * load(u + k * kStripWidth + v * lanes);
      for (Index j = 0; j < width; ++j) {
        const Index row = first + j;
        x[row] = (x[row] - sums[j / lanes][j % lanes]) * inverse_diagonal_[row];
        for (int v = 0; v < 3; ++v) sums[v] += x[row] * load(u + row * kStripWidth + v * lanes);
      }
    }
  }

  // x ← U⁻¹ x
  void backward(double* x) const {
    constexpr int lanes = kLanes<double>;
    for (Index s = strips() - 1; s >= 0; --s) {
      const Index first = s * kStripWidth;
      alignas(64) double solved[kStripWidth] = {};
      const auto dot_with_solved = [&](const double* u) {
        return sum_of(load(u) * load(solved) + load(u + lanes) * load(solved + lanes) +
                      load(u + 2 * lanes) * load(solved + 2 * lanes));
      };
      const double* u = strip(s);
      for (Index row = min(size, first + kStripWidth) - 1; row >= first; --row)
        solved[row - first] = x[row] =
            (x[row] - dot_with_solved(u + row * kStripWidth)) * inverse_diagonal_[row];
      for (Index row = 0; row < first; ++row) x[row] -= dot_with_solved(u + row * kStripWidth);
    }
  }

  // x ← A⁻¹ x
  void solve(double* x) const {
    forward(x);
    backward(x);
  }

  // The rows that a strip of right-hand sides must have.
  Index padded_size() const { return round_up(size, kTileRows); }

  // Solves A X = B in place, for a strip of right-hand sides that is zero above the row `from`.
  // Only the rows of X from `wanted` on are computed.
  void solve_strip(double* b, Index from, Index wanted = 0) const {
    from -= from % kTileRows;
    forward_rows(b, from, from, padded_size());
    for (Index row = padded_size() - kTileRows; row + kTileRows > wanted; row -= kTileRows) {
      StripTile tile(b + row * kStripWidth);
      for (Index k = row + kTileRows, end; k < size; k = end) {
        end = min(size, (k / kStripWidth + 1) * kStripWidth);
        // Each strip is read upwards in short pieces, which the hardware does not prefetch.
        const double* above = at(max<Index>(row - kTileRows, 0), k);
        for (Index i = 0; i < kTileRows * kStripWidth; i += 8) __builtin_prefetch(above + i, 0, 2);
        tile.add<-1>(at(row, k), 1, kStripWidth, b + k * kStripWidth, end - k);
      }
      const double* u = at(row, row);
#pragma GCC unroll 8
      for (int i = kTileRows - 1; i >= 0; --i) {
        for (auto& x : tile.rows[i]) x *= inverse_diagonal_[row + i];
#pragma GCC unroll 8
        for (int j = 0; j < i; ++j)
          for (int v = 0; v < 3; ++v) tile.rows[j][v] -= u[j * kStripWidth + i] * tile.rows[i][v];
      }
      tile.store_to(b + row * kStripWidth);
    }
  }

 private:
  // A smaller matrix is factorized on one thread, which is faster than sharing the work.
  static constexpr Index kLeastParallel = 160;

  const double* at(Index row, Index column) const {
    return strip(column / kStripWidth) + row * kStripWidth + column % kStripWidth;
  }

  // Runs forward substitution on the rows from `begin` to `end` of the strip b, which is zero above
  // the row `from`.
  void forward_rows(double* b, Index from, Index begin, Index end) const {
    for (Index row = begin; row < end; row += kTileRows) {
      StripTile tile(b + row * kStripWidth);
      tile.add<-1>(at(from, row), kStripWidth, 1, b + from * kStripWidth, row - from);
      const double* u = at(row, row);
#pragma GCC unroll 8
      for (int i = 0; i < kTileRows; ++i) {
        for (auto& x : tile.rows[i]) x *= inverse_diagonal_[row + i];
#pragma GCC unroll 8
        for (int j = i + 1; j < kTileRows; ++j)
          for (int v = 0; v < 3; ++v) tile.rows[j][v] -= u[i * kStripWidth + j] * tile.rows[i][v];
      }
      tile.store_to(b + row * kStripWidth);
    }
  }

  // Factorizes the diagonal block of strip s, once the rows above it are solved. Returns false at a
  // pivot that is not positive.
  bool factor_square(Index s) {
    const Index first = s * kStripWidth, end = min(size, first + kStripWidth);
    double* u = strip(s);
    for (Index top = first; top < end; top += kTileRows) {
      StripTile tile(u + top * kStripWidth);
      tile.add<-1>(u + top - first, kStripWidth, 1, u, top);
      tile.store_to(u + top * kStripWidth);
      for (Index i = top; i < min(end, top + kTileRows); ++i) {
        double* row = u + i * kStripWidth;
        for (Index k = top; k < i; ++k)
          add_scaled(row, -u[k * kStripWidth + i - first], u + k * kStripWidth, kStripWidth);
        if (!(row[i - first] > 0)) return false;
        const double scale = inverse_diagonal_[i] = 1 / std::sqrt(row[i - first]);
        for (Index j = 0; j < kStripWidth; ++j) row[j] = first + j < i ? 0 : row[j] * scale;
      }
    }
    return true;
  }

  std::vector<double> inverse_diagonal_;
};

}  // namespace maxmargin
