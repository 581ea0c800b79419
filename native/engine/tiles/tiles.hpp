// Computes the kernel matrix K(sources, targets) one tile at a time, and stores it or hands it on.
//
// A tile is a batch of up to 24 sources against a panel of targets, small enough for the
// processor's cache. Its pairwise terms come first (primitives.hpp), and then the kernel's
// elementwise program (program.hpp). A chunk is the run of panels that makes one thread's task.
#pragma once

#include <numeric>

#include "engine/tiles/cancellation.hpp"
#include "engine/tiles/primitives.hpp"

namespace maxmargin {

// Work of fewer multiply-adds than this is not worth waking threads for.
inline constexpr Index kParallelWork = 400'000;

// Estimates the multiply-adds in one kernel value.
inline Index cost_of(const Rows& rows) {
  Index cost = 16;
  for (const Table& table : rows.tables) cost += table.bits ? table.width / 32 : table.width;
  return cost;
}

template <class T>
int threads_for(const Sources<T>& sources, const Targets<T>& targets, int threads) {
  return sources.size() * targets.size * cost_of(targets.rows) < kParallelWork ? 1 : threads;
}

// Adds the rare columns' overlaps to a tile of `count` sources. The rows of `overlaps` lie `span`
// apart.
template <class T>
void add_rare(const Table& table, int count, Index panel, const T* overlaps, Index span, T* out) {
  // Cancellation must not leave a distance below zero.
  const Vec<T> least = splat(T(table.primitive == Primitive::kDot ? -kInfinity : 0));
  for (int s = 0; s < count; ++s, out += panel, overlaps += span)
    for (Index t = 0; t < panel; t += kLanes<T>)
      store(out + t, max(least, load(out + t) + load(overlaps + t)));
}

// Recomputes the values of one term's tile that lost digits to cancellation.
inline void recompute_cancelled(const Sources<double>& sources, const Targets<double>& targets,
                                Index term, const Batch& batch, Index first_target,
                                const double* overlaps, Index span, double* out) {
  const Table &own = sources.rows.tables[term], &other = targets.rows.tables[term];
  if (!other.is_guarded() && !(other.has_rare() && other.is_direct_distance())) return;
  const auto rows = std::span(targets.numbers)
                        .subspan(first_target, min(targets.panel, targets.size - first_target));
  for (int s = 0; s < batch.count; ++s, out += targets.panel) {
    const Index row = sources.chosen[batch[s]];
    if (!other.is_guarded())
      recompute_distances(own, row, other, rows, overlaps + s * span, out);
    else if (other.is_distance())
      recompute_outliers(own, row, other, rows, out);
    else
      recompute_dots(own, row, other, rows, targets.terms[term].longest, out);
  }
}

// Writes a batch's overlaps in the rare columns with the `span` targets of a chunk, as
// [term][source][target].
template <class T>
void find_overlaps(const Sources<T>& sources, const Targets<T>& targets, const Batch& batch,
                   Index chunk, Index span, T* overlaps) {
  for (std::size_t term = 0; term < targets.terms.size(); ++term) {
    const Table& table = sources.rows.tables[term];
    for (int s = 0; table.has_rare() && s < batch.count; ++s) {
      T* out = overlaps + (term * kBatch + s) * span;
      std::fill_n(out, span, T(0));
      add_overlaps(table, sources.chosen[batch.members[s]], targets.terms[term].rare[chunk], out);
    }
  }
}

// Returns whether a term is a distance between the same zeros and ones of which an earlier term is
// the dot product, as in Tanimoto's kernel.
inline bool follows_from(const Table& term, const Table& earlier) {
  return term.bits && term.bits == earlier.bits && term.quantum == 1 && term.is_distance() &&
         !earlier.is_distance();
}

// Computes a tile's terms into its first registers. `overlaps` points at the tile's first target in
// the output of `find_overlaps`.
template <class T>
void compute_terms(const Sources<T>& sources, const Targets<T>& targets, const Batch& batch,
                   Index first_target, const T* overlaps, Index span, T* registers) {
  const Index panel = targets.panel;
  for (std::size_t term = 0; term < targets.terms.size(); ++term) {
    const Table& table = sources.rows.tables[term];
    T* out = registers + term * kBatch * panel;
    const TermTile<T> tile{
        table, sources, sources.terms[term], targets.terms[term], batch, first_target, panel, out};
    if (term > 0 && follows_from(table, sources.rows.tables[term - 1]))
      tile.differences_from(out - kBatch * panel);
    else
      tile.compute();
    const T* own = table.has_rare() ? overlaps + term * kBatch * span : nullptr;
    if (own) add_rare(table, batch.count, panel, own, span, out);
    if constexpr (std::is_same_v<T, double>)
      recompute_cancelled(sources, targets, term, batch, first_target, own, span, out);
  }
}

// Calls use(batch, first_target, registers) for each tile of one chunk, with the terms computed and
// the program still to run. Each target meets the sources in ascending order, and each source the
// targets. Given `clusters`, it skips sources that are out of reach. With `upper`, it skips tiles
// below the diagonal. Returns the number of kernel values computed.
template <class T, class Use>
Index walk_chunk(const Sources<T>& sources, const Targets<T>& targets,
                 const std::vector<Cluster<T>>& clusters, Index chunk, bool upper, Use use) {
  const Rows& rows = sources.rows;
  const bool skip = !clusters.empty();
  const bool rare = rows.any(&Table::has_rare);
  const bool sparse = rows.any(&Table::skip_zeros) || rows.any(&Table::bits);
  const Index panel = targets.panel, begin = chunk * targets.chunk;
  const Index span = round_up(min(targets.chunk, targets.size - begin), panel);
  // The targets that stay while the sources pass by. Sparse sources are small and read a panel out
  // of order, so it should stay in the L1 cache. Overlaps and boxes are found for a whole chunk.
  const Index stretch = sparse && !rare && !skip ? panel : span;
  Buffer<T> registers(rows.registers() * kBatch * panel);
  Buffer<T> overlaps(rare ? rows.tables.size() * kBatch * span : 0);

  Index computed = 0;
  for (Index from = 0; from < span; from += stretch) {
    const Index needed = upper ? min(sources.size(), begin + from + stretch) : sources.size();
    for (Index first = 0; first < needed; first += kBatch) {
      if (skip && !targets.chunk_boxes.within(targets.reach, chunk, clusters[first / kBatch]).count)
        continue;
      Batch all;
      all.count = min<Index>(kBatch, sources.size() - first);
      std::iota(all.members, all.members + kBatch, first);
      if (rare) find_overlaps(sources, targets, all, chunk, span, overlaps.data());
      for (Index at = from; at < from + stretch; at += panel) {
        if (upper && begin + at + panel <= first) continue;
        const Batch& batch = skip ? targets.panel_boxes.within(targets.reach, (begin + at) / panel,
                                                               clusters[first / kBatch])
                                  : all;
        if (batch.count == 0) continue;
        compute_terms(sources, targets, batch, begin + at, rare ? &overlaps[at] : nullptr, span,
                      registers.data());
        use(batch, begin + at, registers.data());
        computed += batch.count * panel;
      }
    }
  }
  return computed;
}

// Calls use(chunk, batch, first_target, registers) for every tile, with the chunks in parallel.
// Returns the number of kernel values computed.
template <class T, class Use>
Index walk(const Sources<T>& sources, const Targets<T>& targets, int threads, Use use,
           bool upper = false) {
  const auto clusters = targets.skips() ? sources.clusters(threads) : std::vector<Cluster<T>>{};
  std::atomic<Index> computed = 0;
  parallel_for(targets.chunks(), threads_for(sources, targets, threads), [&](Index task) {
    const Index chunk = upper ? targets.chunks() - 1 - task : task;  // the longest first
    computed += walk_chunk(
        sources, targets, clusters, chunk, upper,
        [&](const Batch& batch, Index at, T* registers) { use(chunk, batch, at, registers); });
  });
  return computed;
}

// Runs the elementwise program on a tile's terms, and returns its kernel values, [source][target].
template <class T>
T* finish(const Targets<T>& targets, const Batch& batch, T* registers) {
  return targets.rows.run(registers, kBatch * targets.panel, batch.count * targets.panel);
}

// Writes the kernel row of each source s to row_of(s). Skipped values are zero.
template <class T, class RowOf>
Index store_rows(const Sources<T>& sources, const Targets<T>& targets, int threads, RowOf row_of,
                 bool upper = false) {
  if (targets.skips())
    parallel_for(ceil_div(sources.size(), kBatch), threads, [&](Index batch) {
      for (Index s = batch * kBatch; s < min(sources.size(), (batch + 1) * kBatch); ++s)
        std::fill_n(row_of(s), targets.size, T(0));
    });
  return walk(
      sources, targets, threads,
      [&](Index, const Batch& batch, Index at, T* registers) {
        const Index count = min(targets.panel, targets.size - at);
        // Stores that miss the cache wait one after another, and prefetches do not.
        for (int s = 0; s < batch.count; ++s)
          for (Index t = 0; t < count; t += 64 / sizeof(T))
            __builtin_prefetch(row_of(batch.members[s]) + at + t, 1, 2);
        const T* tile = finish(targets, batch, registers);
        for (int s = 0; s < batch.count; ++s, tile += targets.panel) {
          T* to = row_of(batch.members[s]) + at;
          if (count < kPanel<T>)
            std::copy_n(tile, count, to);
          else
            for (Index t = 0; t < kPanel<T>; t += kLanes<T>) store(to + t, load(tile + t));
        }
      },
      upper);
}

// Copies a square matrix's upper triangle to its lower one.
template <class T>
void mirror(T* out, Index size, Index stride, int threads) {
  constexpr Index kBand = 32;
  parallel_for(ceil_div(size, kBand), size * size < kParallelWork / 2 ? 1 : threads,
               [&](Index band) {
                 const Index top = band * kBand, bottom = min(top + kBand, size);
                 for (Index left = 0; left < top; left += kBand)
                   transpose(out + left * stride + top, kBand, bottom - top, stride,
                             out + top * stride + left);
                 for (Index i = top; i < bottom; ++i)
                   for (Index j = top; j < i; ++j) out[i * stride + j] = out[j * stride + i];
               });
}

// Writes the Gram matrix, for sources and targets that are the same rows.
template <class T>
void store_gram(const Sources<T>& sources, const Targets<T>& targets, int threads, T* out,
                Index stride) {
  // From this many multiply-adds, copying a value across the diagonal is faster than computing it.
  constexpr Index kWorthMirroring = 64;
  const bool mirrors = cost_of(targets.rows) >= kWorthMirroring && !targets.skips();
  store_rows(sources, targets, threads, [&](Index s) { return out + s * stride; }, mirrors);
  if (mirrors) mirror(out, targets.size, stride, threads);
}

}  // namespace maxmargin
