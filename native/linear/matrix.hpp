// Copies of the data matrix in another form: transposed, scaled, compressed, or without its empty
// columns.
#pragma once

#include <bit>
#include <numeric>

#include "linear/rows.hpp"

namespace maxmargin {

// Writes the transpose of the matrix whose row i, of `width` values, starts at row(i).
template <class RowStart>
void transpose(RowStart&& row, Index count, Index width, double* __restrict to) {
  constexpr Index kBlock = 8;  // the values in a cache line
  for (Index first = 0; first < count; first += kBlock) {
    const Index height = min(kBlock, count - first);
    const double* from[kBlock];
    for (Index k = 0; k < height; ++k) from[k] = row(first + k);
    for (Index j = 0; j < width; ++j)
      for (Index k = 0; k < height; ++k) to[j * count + first + k] = from[k][j];
  }
}

// The transpose of a matrix, which owns its values. It is sparse if that matrix is.
class Transposed {
 public:
  explicit Transposed(const Rows& from) {
    if (from.starts) {
      sort_by_column(from);
    } else {
      values_.resize(from.count * from.features);
      transpose([&](Index i) { return from[i].values; }, from.count, from.features, values_.data());
    }
    rows = {values_.data(), from.starts ? columns_.data() : nullptr,
            from.starts ? starts_.data() : nullptr, from.features, from.count};
  }
  Transposed(const Transposed&) = delete;

  Rows rows;

 private:
  void sort_by_column(const Rows& from) {
    // Column j is counted at j + 2. Filling it then moves the entry j + 1 from its start to its
    // end.
    starts_.assign(from.features + 2, 0);
    for (Index i = 0; i < from.count; ++i)
      from[i].for_each([&](Index j, double) { ++starts_[j + 2]; });
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
    // A null array of columns would mark the rows as dense, so none is left empty.
    values_.resize(starts_.back() + 1), columns_.resize(starts_.back() + 1);
    for (Index i = 0; i < from.count; ++i)
      from[i].for_each([&](Index j, double x) {
        const Index at = starts_[j + 1]++;
        values_[at] = x, columns_[at] = i;
      });
  }

  Buffer<double> values_;
  Buffer<Column> columns_;
  Buffer<Index> starts_;
};

// The matrix X diag(√weights), which owns its values. Entries whose weight is zero are left out,
// and in a dense matrix their columns are.
class ScaledColumns {
 public:
  ScaledColumns(const Rows& from, const double* weights) : starts_(from.count + 1, 0) {
    Buffer<double> roots(from.features);
    for (Index j = 0; j < from.features; ++j) roots[j] = std::sqrt(weights[j]);
    Index room = 1, at = 0;
    for (Index i = 0; i < from.count; ++i) room += from[i].size;
    values_.resize(room), columns_.resize(from.starts ? room : 0);
    for (Index i = 0; i < from.count; starts_[++i] = at)
      from[i].for_each([&](Index j, double x) {
        values_[at] = roots[j] * x;
        if (from.starts) columns_[at] = j;
        at += roots[j] > 0;
      });
    rows = from.starts
               ? Rows{values_.data(), columns_.data(), starts_.data(), from.count, from.features}
               : Rows{values_.data(), nullptr, nullptr, from.count, starts_[1]};
  }
  ScaledColumns(const ScaledColumns&) = delete;

  Rows rows;

 private:
  Buffer<double> values_;
  Buffer<Column> columns_;
  Buffer<Index> starts_;
};

// Calls visit(j, x[j]) for each non-zero of a dense row. They are found 64 at a time, as the bits
// of a word, so that a zero costs no branch.
template <class T, class Visit>
void for_each_nonzero(const T* x, Index size, Visit&& visit) {
  // A product with this gathers the low bits of a word's eight bytes in its top byte.
  constexpr std::uint64_t kGather =
      std::endian::native == std::endian::little ? 0x0102040810204080 : 0x8040201008040201;
  Index first = 0;
  for (; first + 64 <= size; first += 64) {
    std::uint8_t is_set[64];
    for (int k = 0; k < 64; ++k) is_set[k] = x[first + k] != 0;
    std::uint64_t words[8], bits = 0;
    std::memcpy(words, is_set, sizeof words);
    for (int k = 0; k < 8; ++k) bits |= words[k] * kGather >> 56 << 8 * k;
    for (; bits; bits &= bits - 1) {
      const Index j = first + std::countr_zero(bits);
      visit(j, x[j]);
    }
  }
  for (; first < size; ++first)
    if (x[first] != 0) visit(first, x[first]);
}

// Renumbers the columns of sparse entries in place, in the same order but without the unused ones.
// Returns their former numbers. A bit stands for each of the `width` columns.
inline std::vector<Index> drop_empty_columns(Column* columns, Index entries, Index width) {
  std::vector<std::uint64_t> is_used(ceil_div(width, 64));
  for (Index k = 0; k < entries; ++k) is_used[columns[k] >> 6] |= 1ull << (columns[k] & 63);
  std::vector<Column> before(is_used.size() + 1);
  for (std::size_t word = 0; word < is_used.size(); ++word)
    before[word + 1] = before[word] + std::popcount(is_used[word]);
  for (Index k = 0; k < entries; ++k) {
    const Column word = columns[k] >> 6;
    columns[k] = before[word] + std::popcount(is_used[word] & ((1ull << (columns[k] & 63)) - 1));
  }
  std::vector<Index> used;
  used.reserve(before.back());
  for (std::size_t word = 0; word < is_used.size(); ++word)
    for (std::uint64_t bits = is_used[word]; bits; bits &= bits - 1)
      used.push_back(64 * word + std::countr_zero(bits));
  return used;
}

}  // namespace maxmargin
