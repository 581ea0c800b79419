// The kernel that a batch of small problems shares, from which each takes its own matrix.
#pragma once

#include <optional>

#include "engine/smo/class_cache.hpp"
#include "engine/smo/smo.hpp"
#include "engine/stored_matrix.hpp"

namespace maxmargin {

// The values are read from `known` if there is such a matrix, and otherwise computed by `kernel`.
struct BatchKernel {
  using Span = std::span<const Index>;

  // Memory that a thread reuses from one problem to the next.
  struct Workspace {
    Buffer<double> values;
    std::vector<Index> columns;
  };

  const Rows* kernel;
  const StoredMatrix* known;
  // Each row's index in `known`.
  const Index* places;
  const double* diagonal;
  // What the problems share if they are class pairs, or null.
  ClassCache<double>* classes;

  // Returns whether a problem of this size repays more than one thread.
  bool is_worth_threads(Index size) const {
    return size * size * (kernel ? cost_of(*kernel) : kLookupCost) > kLeastParallelWork;
  }

  // Calls work(gram) with the kernel matrix of the rows `own`. Returns how many values it computed.
  template <class Work>
  Index with_gram(Span own, Workspace& space, int threads, Work work) const {
    const Index size = own.size();
    const bool is_whole = size <= kLargestWholeGram;
    if (!is_whole && is_all_of_known(own)) {
      // A vector may read on into the next row, and the last row has none.
      Buffer<double> last(round_up(size, kLanes<double>), 0);
      known->copy(size - 1, 0, size, last.data());
      work(Gram<double>{known->contiguous(), size, nullptr, size, last.data()});
      return 0;
    }
    const Index stride = round_up(size, is_whole ? kLanes<double> : kRowPadding);
    if (Index(space.values.size()) < size * stride) space.values = Buffer<double>(size * stride);
    double* const values = space.values.data();
    space.columns.resize(known ? size : 0);
    for (std::size_t i = 0; i < space.columns.size(); ++i) space.columns[i] = places[own[i]];
    const Span columns = space.columns;

    if (is_whole) {
      for (Index i = 1; i <= size; ++i) store(values + i * stride - kLanes<double>, Vec<double>{});
      if (known)
        gather(columns, values, stride);
      else
        store_gram(Sources<double>(*kernel, own, threads),
                   Targets<double>(*kernel, own, kInfinity, threads), threads, values, stride);
      work(Gram<double>{.values = values, .stride = stride});
      return known ? 0 : size * size;
    }
    const auto pair = classes && !known ? classes->pair_of(own) : std::nullopt;
    std::optional<Targets<double>> targets;
    Index computed = 0;
    if (!known && !pair) targets.emplace(*kernel, own, kInfinity, threads);
    const auto fill = [&](Span wanted, Span slots) {
      const auto row_of = [&](Index s) { return values + slots[s] * stride; };
      std::vector<Index> chosen;
      for (Index i : wanted) chosen.push_back(known ? columns[i] : own[i]);
      if (known)
        parallel_for(chosen.size(), chosen.size() < kLeastParallelRows ? 1 : threads,
                     [&](Index s) { known->gather(chosen[s], columns, row_of(s)); });
      else if (pair)
        computed += classes->store_pair_rows(*pair, chosen, threads, row_of);
      else
        store_rows(Sources<double>(*kernel, chosen, threads), *targets, threads, row_of);
    };
    std::vector<double> own_diagonal(size);
    for (Index i = 0; i < size; ++i) own_diagonal[i] = diagonal[own[i]];
    const Index batch = known ? 1 : is_costly(*kernel) ? kRowsAtOnce : kCheapBatch;
    RowCache<double> cache(values, size, std::move(own_diagonal), batch, fill);
    if (targets)
      cache.fill_whole = [&] {
        store_gram(Sources<double>(*kernel, own, threads), *targets, threads, values, stride);
      };
    if (pair && classes->prefers_whole()) {
      cache.fill_whole = [&] {
        computed = classes->store_pair_gram(*pair, threads, values, stride);
      };
      cache.fetch_whole();
    }
    work(Gram<double>{.cache = &cache});
    return targets ? size * cache.rows_computed : computed;
  }

 private:
  // From this many multiply-adds, a kernel value mostly waits for the targets to be read.
  static constexpr Index kCostlyValue = 64;
  // The rows of such a kernel that a tile computes in the time of one.
  static constexpr Index kRowsAtOnce = 6;
  // A problem of up to this size needs most of its kernel rows, so they are all computed at once.
  static constexpr Index kLargestWholeGram = 192;
  // Below this many multiply-adds, a kernel matrix is finished before a sleeping thread would wake.
  static constexpr Index kLeastParallelWork = 3'000'000;
  // Fewer rows are read from a matrix before a sleeping thread would wake.
  static constexpr std::size_t kLeastParallelRows = 64;
  // Reading a value from a matrix counts as this many multiply-adds.
  static constexpr Index kLookupCost = 16;
  // A known matrix of up to this many rows stays in the processor's cache.
  static constexpr Index kLargestCachedMatrix = 1024;

  static bool is_costly(const Rows& rows) {
    return cost_of(rows) >= kCostlyValue || rows.any(&Table::has_rare);
  }

  // Returns whether these rows' matrix is the known one as it lies, which then needs no copy.
  bool is_all_of_known(Span own) const {
    if (!known || known->size() != Index(own.size()) || !known->contiguous()) return false;
    for (Index i = 0; i < known->size(); ++i)
      if (places[own[i]] != i) return false;
    return true;
  }

  // Copies the known matrix among these of its rows.
  void gather(Span columns, double* to, Index stride) const {
    // In a large matrix, the rows of a pair's first class are still in the processor's cache from
    // the last pair, and the upper triangle reads little else.
    const bool mirrors = known->size() > kLargestCachedMatrix;
    for (std::size_t i = 0; i < columns.size(); ++i) {
      const Index from = mirrors ? i : 0;
      known->gather(columns[i], columns.subspan(from), to + i * stride + from);
    }
    if (mirrors) mirror(to, columns.size(), stride, 1);
  }
};

}  // namespace maxmargin
