// Finds the values of a float64 tile that lost digits to cancellation, and recomputes them from the
// two rows alone. Whether a pair is recomputed depends on no other row.
#pragma once

#include <numeric>

#include "engine/tiles/rows.hpp"

namespace maxmargin {

// A distance is recomputed if what was subtracted from it is over this many times the result.
inline constexpr double kDistanceLoss = 16;
// A guarded dot product is recomputed if ‖x‖ ‖y‖ is over this many times its magnitude.
inline constexpr double kDotLoss = 1024;

// Calls visit(x, y) for each column in which either row has a value.
template <class Visit>
void for_each_column(const Table& a, Index i, const Table& b, Index j, Visit visit) {
  for (Index k = 0; k < a.width; ++k) visit(a.dense[i * a.width + k], b.dense[j * b.width + k]);
  if (!a.has_rare()) return;
  const Index a_end = a.rare_starts[i + 1], b_end = b.rare_starts[j + 1];
  for (Index e = a.rare_starts[i], f = b.rare_starts[j]; e < a_end || f < b_end;) {
    const bool in_a = f == b_end || (e < a_end && a.rare_columns[e] <= b.rare_columns[f]);
    const bool in_b = e == a_end || (f < b_end && b.rare_columns[f] <= a.rare_columns[e]);
    visit(in_a ? a.rare_values[e++] : 0.0, in_b ? b.rare_values[f++] : 0.0);
  }
}

// A sum without rounding error, kept as parts whose digits do not overlap. Shewchuk (1997),
// "Adaptive precision floating-point arithmetic and fast robust geometric predicates".
class ExactSum {
 public:
  void add(double x) {
    std::size_t kept = 0;
    for (double part : parts_) {
      const double sum = x + part, taken = sum - x, lost = (x - (sum - taken)) + (part - taken);
      if (lost != 0) parts_[kept++] = lost;
      x = sum;
    }
    parts_.resize(kept);
    parts_.push_back(x);
  }
  double rounded() const { return std::accumulate(parts_.begin(), parts_.end(), 0.0); }

 private:
  std::vector<double> parts_;
};

// Returns the dot product of row i of `a` and row j of `b`, rounded only at the end.
inline double exact_dot(const Table& a, Index i, const Table& b, Index j) {
  ExactSum sum;
  for_each_column(a, i, b, j, [&](double x, double y) {
    // Volatile, or the compiler would fuse the product with the additions that follow.
    const volatile double product = x * y;
    if (product == 0) return;
    sum.add(product);
    sum.add(std::fma(x, y, -product));
  });
  return sum.rounded();
}

// Returns the distance between row i of `a` and row j of `b`, summed column by column.
inline double direct_distance(const Table& a, Index i, const Table& b, Index j) {
  return with_summand(a.primitive, [&]<Primitive p>() {
    double total = 0;
    for_each_column(a, i, b, j, [&](double x, double y) { total += summand<p>(x, y); });
    return total;
  });
}

// Recomputes the distances that cancelled, among the `values` of row i of `a` against these rows of
// `b`. Their rare columns were first summed against zeros, and then corrected by the `overlaps`.
inline void recompute_distances(const Table& a, Index i, const Table& b,
                                std::span<const Index> rows, const double* overlaps,
                                double* values) {
  const auto has_cancelled = [&](std::size_t t) {
    return kDistanceLoss * values[t] < -overlaps[t];
  };
  Index count = 0;
  for (std::size_t t = 0; t < rows.size(); ++t) count += has_cancelled(t);
  for (std::size_t t = 0; count && t < rows.size(); ++t)
    if (has_cancelled(t)) values[t] = direct_distance(a, i, b, rows[t]);
}

// Recomputes the expanded distances between rows that both lie far from the center.
inline void recompute_outliers(const Table& a, Index i, const Table& b, std::span<const Index> rows,
                               double* values) {
  if (a.norms[i] <= a.guarded_above) return;
  for (std::size_t t = 0; t < rows.size(); ++t)
    if (b.norms[rows[t]] > a.guarded_above) values[t] = direct_distance(a, i, b, rows[t]);
}

// Recomputes the dot products that cancelled. `longest` bounds the lengths of the rows in `b`.
inline void recompute_dots(const Table& a, Index i, const Table& b, std::span<const Index> rows,
                           double longest, double* values) {
  const double length = std::sqrt(a.norms[i]);
  if (length * longest <= a.guarded_above) return;
  for (std::size_t t = 0; t < rows.size(); ++t) {
    const double size = length * std::sqrt(b.norms[rows[t]]);
    if (size > a.guarded_above && size > kDotLoss * std::abs(values[t]))
      values[t] = exact_dot(a, i, b, rows[t]);
  }
}

}  // namespace maxmargin
