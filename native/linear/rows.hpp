// The data matrix, dense or CSR, and its products. Each costs time in proportion to the non-zeros.
#pragma once

#include <algorithm>

#include "common/simd.hpp"
#include "common/threads.hpp"

namespace maxmargin {

using Column = std::int32_t;

// A multiplication in a sparse row takes as long as this many in a dense one.
inline constexpr double kSparseWork = 3;

// A view of one row, dense or sparse.
struct Row {
  const double* values;
  const Column* columns;  // Null in a dense row; otherwise ascending.
  Index size;

  template <class Visit>
  void for_each(Visit&& visit) const {
    if (columns) {
      for (Index k = 0; k < size; ++k) visit(Index{columns[k]}, values[k]);
    } else {
      for (Index k = 0; k < size; ++k) visit(k, values[k]);
    }
  }

  void prefetch() const {
    for (Index at = 0; at < min<Index>(size, 512); at += 8) {
      __builtin_prefetch(values + at);
      if (columns) __builtin_prefetch(columns + at);
    }
  }

  // Returns the time of a product with the row, in multiplications of a dense one.
  double work() const { return columns ? kSparseWork * size : size; }

  double squared_norm() const { return dot(values, values, size); }

  // Returns ⟨row, w⟩.
  double times(const double* w) const {
    return columns ? sparse_times(w, 1) : dot(values, w, size);
  }

  // Returns ⟨row, w⟩ for a sparse row, and a w whose entries lie `stride` apart.
  [[gnu::always_inline]] double sparse_times(const double* w, Index stride) const {
    double sums[4] = {};
    Index k = 0;
    for (; k + 4 <= size; k += 4)
      for (int lane = 0; lane < 4; ++lane)
        sums[lane] += values[k + lane] * w[columns[k + lane] * stride];
    for (; k < size; ++k) sums[0] += values[k] * w[columns[k] * stride];
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }

  // w += factor × row
  void add_to(double* __restrict w, double factor) const {
    if (factor == 0) return;
    if (!columns) return add_scaled(w, factor, values, size);
#pragma GCC unroll 4
    for (Index k = 0; k < size; ++k) w[columns[k]] += factor * values[k];
  }

  // The next two functions take a w of `width` columns, stored by rows.
  void times(const double* w, Index width, double* scores) const {
    if (width == 1) {
      *scores = times(w);
    } else if (constexpr Index lanes = kLanes<double>; width >= lanes) {
      for (Index first = 0; first < width; first += 4 * lanes) {
        // Vectors that would pass the end overlap the ones before instead.
        Index at[4];
        for (int v = 0; v < 4; ++v) at[v] = min(first + v * lanes, width - lanes);
        Vec<double> sums[4] = {};
        for_each([&](Index j, double x) {
          for (int v = 0; v < 4; ++v) sums[v] += x * load(w + j * width + at[v]);
        });
        for (int v = 0; v < 4; ++v) store(scores + at[v], sums[v]);
      }
    } else if (columns) {
      for (Index m = 0; m < width; ++m) scores[m] = sparse_times(w + m, width);
    } else {
      std::fill_n(scores, width, 0.0);
      for_each([&](Index j, double x) { add_scaled(scores, x, w + j * width, width); });
    }
  }

  void add_to(double* w, Index width, const double* factors) const {
    if (width == 1) {
      add_to(w, *factors);
    } else if (std::any_of(factors, factors + width, [](double f) { return f != 0; })) {
      for_each([&](Index j, double x) { add_scaled(w + j * width, x, factors, width); });
    }
  }
};

// A view of the data matrix X.
struct Rows {
  const double* values;
  const Column* columns;  // Null, with `starts`, in a dense matrix.
  const Index* starts;
  Index count;
  Index features;
  // If not null, the matrix has only these of the stored rows, and they are read in place.
  const Index* chosen = nullptr;

  Row operator[](Index i) const {
    if (chosen) i = chosen[i];
    if (!starts) return {values + i * features, nullptr, features};
    return {values + starts[i], columns + starts[i], starts[i + 1] - starts[i]};
  }

  // Returns the number of stored values. For chosen sparse rows it is a guess from the first.
  Index stored() const {
    return !starts  ? count * features
           : chosen ? count * (*this)[0].size
                    : starts[count] - starts[0];
  }

  double work() const { return starts ? kSparseWork * stored() : stored(); }

  // Returns a view of some rows. This matrix must not be such a view itself.
  Rows among(const Index* rows, Index size) const {
    return {values, columns, starts, size, features, rows};
  }

  // Returns how many parallel tasks to divide the rows into, if each costs `overhead` more
  // operations.
  Index parts(Index overhead, Index width = 1) const {
    return std::clamp<Index>(stored() * width / (100'000 + 8 * overhead), 1, 64);
  }

  // Calls visit(part, i) for each row i.
  template <class Visit>
  void in_parts(Index parts, int threads, Visit&& visit) const {
    parallel_for(parts, threads, [&](Index part) {
      for (Index i = count * part / parts, end = count * (part + 1) / parts; i < end; ++i)
        visit(part, i);
    });
  }

  // Returns the longest chain of additions in a `sum` of this size.
  Index chain_of_sum(Index size) const { return ceil_div(count, parts(size)) + parts(size) - 1; }

  // total = Σᵢ term i, where add(i, sum) adds that term. The order does not depend on `threads`.
  template <class Add>
  void sum(double* total, Index size, int threads, Add&& add) const {
    const Index pieces = parts(size), stride = round_up(size, 16);
    Buffer<double> partial((pieces - 1) * stride, 0.0);
    std::fill_n(total, size, 0.0);
    in_parts(pieces, threads,
             [&](Index part, Index i) { add(i, part ? &partial[(part - 1) * stride] : total); });
    for (Index part = 1; part < pieces; ++part)
      add_scaled(total, 1.0, &partial[(part - 1) * stride], size);
  }
};

// Adds weight · x xᵀ to the lower triangle of `gram`, for a sparse row x.
inline void add_outer_product(Row x, double weight, double* __restrict gram, Index features) {
  if (weight == 0) return;
  for (Index a = 0; a < x.size; ++a)
    Row{x.values, x.columns, a + 1}.add_to(gram + x.columns[a] * features, weight * x.values[a]);
}

}  // namespace maxmargin
