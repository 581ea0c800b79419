// What the class pairs of a batch share, between threads too: each class's packed rows, and the
// kernel values within each class.
//
// A pair's matrix is [[A, B], [Bᵀ, D]]. A and D lie within one class, and serve every pair of that
// class. A value has the same bits whoever computes it, so the order of the pairs does not matter.
#pragma once

#include <optional>

#include "engine/tiles/tiles.hpp"

namespace maxmargin {

class ClassCache {
 public:
  using Span = std::span<const Index>;
  // The numbers of two classes.
  using Pair = std::array<Index, 2>;

  // Class c has the rows from edges[c] to edges[c + 1]. Values are kept as they are first computed,
  // until they fill `bytes`.
  ClassCache(const Rows& kernel, Span edges, Span rows, double bytes)
      : kernel_(kernel),
        classes_(edges.size() - 1),
        class_of_(kernel.size()),
        kept_(kernel.size()) {
    double values = 0;
    for (std::size_t c = 0; c < classes_.size(); ++c) {
      classes_[c].rows.assign(rows.begin() + edges[c], rows.begin() + edges[c + 1]);
      for (Index row : classes_[c].rows) class_of_[row] = c;
      values += double(size_of(c)) * size_of(c);
    }
    storage_.resize(min(values, bytes / sizeof(double)));
  }

  const Rows& kernel() const { return kernel_; }

  // Returns the two classes, if these rows are one whole class and then another.
  std::optional<Pair> pair_of(Span own) const {
    const Pair pair{class_of_[own.front()], class_of_[own.back()]};
    const auto &first = classes_[pair[0]].rows, &second = classes_[pair[1]].rows;
    const bool is_pair = own.size() == first.size() + second.size() &&
                         std::equal(first.begin(), first.end(), own.begin()) &&
                         std::equal(second.begin(), second.end(), own.begin() + first.size());
    return is_pair ? std::optional(pair) : std::nullopt;
  }

  // Writes the pair's kernel row of each row chosen[s] to row_of(s). Returns how many values it
  // computed.
  template <class RowOf>
  Index store_pair_rows(Pair pair, Span chosen, int threads, RowOf row_of) {
    const Index split = size_of(pair[0]);
    return store_against(pair[0], chosen, threads, row_of) +
           store_against(pair[1], chosen, threads, [&](Index s) { return row_of(s) + split; });
  }

  // Writes the pair's whole matrix, and computes B once for both of its places. Returns how many
  // values it computed.
  Index store_pair_gram(Pair pair, int threads, double* out, Index stride) {
    const Span first = classes_[pair[0]].rows, second = classes_[pair[1]].rows;
    const Index split = first.size();
    double* const below = out + split * stride;
    Index computed =
        store_pair_rows(pair, first, threads, [&](Index s) { return out + s * stride; });
    transpose(out + split, split, second.size(), stride, below);
    return computed + store_against(pair[1], second, threads,
                                    [&](Index s) { return below + s * stride + split; });
  }

  // Records how many of a solved pair's rows are support vectors.
  void record(Index size, Index support) { surplus_ += support - Index(kMostlySupport * size); }

  // Returns whether `store_pair_gram` should beat rows on demand, judging by the pairs so far.
  // Those depend on the threads' timing, so both ways must give the same bits.
  bool prefers_whole() const {
    return surplus_ > 0 && std::ranges::none_of(kernel_.tables, may_be_asymmetric);
  }

 private:
  // With this fraction of support vectors, rows on demand cost as much as the whole matrix.
  static constexpr double kMostlySupport = 0.4;

  struct Class {
    std::vector<Index> rows;
    std::mutex packing;
    std::optional<Targets<double>> targets;
  };

  // A row's values within its class. The thread that claims it writes them, and then sets `values`.
  struct Kept {
    std::atomic<bool> is_claimed = false;
    std::atomic<const double*> values = nullptr;
  };

  // Returns whether a term may round differently for (x, y) and (y, x). See cancellation.hpp.
  static bool may_be_asymmetric(const Table& table) {
    return table.is_guarded() || (table.has_rare() && table.primitive != Primitive::kDot &&
                                  table.primitive != Primitive::kExpandedDistance);
  }

  // Writes the transpose of a block, one cache line of its columns at a time.
  static void transpose(const double* from, Index rows, Index columns, Index stride, double* to) {
    constexpr Index kLine = 8;
    for (Index left = 0; left < columns; left += kLine)
      for (Index top = 0; top < rows; top += kLine)
        for (Index j = left; j < min(left + kLine, columns); ++j)
          for (Index i = top, end = min(top + kLine, rows); i < end; ++i)
            to[j * stride + i] = from[i * stride + j];
  }

  Index size_of(Index c) const { return classes_[c].rows.size(); }

  const Targets<double>& targets_of(Index c, int threads) {
    Class& own = classes_[c];
    std::lock_guard lock(own.packing);
    if (!own.targets) own.targets.emplace(kernel_, own.rows, kInfinity, threads);
    return *own.targets;
  }

  // Writes K(chosen[s], class c) to row_of(s). Returns how many values it computed.
  template <class RowOf>
  Index store_against(Index c, Span chosen, int threads, RowOf row_of) {
    const Index size = size_of(c);
    std::vector<Index> due;
    std::vector<double*> places;
    due.reserve(chosen.size()), places.reserve(chosen.size());
    for (std::size_t s = 0; s < chosen.size(); ++s) {
      const Index row = chosen[s];
      if (const double* values = class_of_[row] == c ? kept_[row].values.load() : nullptr)
        std::copy_n(values, size, row_of(s));
      else
        due.push_back(row), places.push_back(row_of(s));
    }
    if (due.empty()) return 0;
    store_rows(Sources<double>(kernel_, due, threads), targets_of(c, threads), threads,
               [&](Index s) { return places[s]; });
    for (std::size_t s = 0; s < due.size(); ++s)
      if (class_of_[due[s]] == c) keep(kept_[due[s]], places[s], size);
    return due.size() * size;
  }

  // Keeps a copy of a row's values, unless another thread does or there is no room.
  void keep(Kept& kept, const double* values, Index size) {
    if (kept.is_claimed.exchange(true)) return;
    const Index at = used_.fetch_add(size);
    if (at + size > Index(storage_.size())) return;
    std::copy_n(values, size, &storage_[at]);
    kept.values = &storage_[at];
  }

  const Rows& kernel_;
  std::vector<Class> classes_;
  // These two have an entry for each of the kernel's rows.
  std::vector<Index> class_of_;
  std::vector<Kept> kept_;
  // Filled from the front, so that memory is touched only as it is needed.
  Buffer<double> storage_;
  std::atomic<Index> used_ = 0;
  // The support vectors so far, beyond the fraction `kMostlySupport` of the rows.
  std::atomic<Index> surplus_ = 0;
};

}  // namespace maxmargin
