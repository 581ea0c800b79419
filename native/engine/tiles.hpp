// Walks the tiles of K(sources, targets), to store them or to multiply them by coefficients.
#pragma once

#include <numeric>

#include "engine/primitives.hpp"

namespace maxmargin {

// Waking threads pays from about this many multiply-adds.
inline constexpr Index kParallelWork = 400'000;

template <class T>
int threads_for(const Sources<T>& sources, const Targets<T>& targets, int threads) {
  Index cost = 16;
  for (const Table& table : targets.rows.tables) cost += table.width;
  return sources.size() * targets.size * cost < kParallelWork ? 1 : threads;
}

// Calls use(batch, first_target, tile) for the tiles of one chunk, sources in ascending order.
// Returns the number of kernel values computed.
template <class T, class Use>
Index walk_chunk(const Sources<T>& sources, const Targets<T>& targets, Index chunk, bool skip,
                 Use use) {
  const Rows& rows = sources.rows;
  const Index panel = targets.panel, begin = chunk * targets.chunk;
  const Index span = round_up(min(targets.chunk, targets.size - begin), panel);
  const Index terms = rows.tables.size(), stride = kBatch * panel;
  const bool rare = std::ranges::any_of(rows.tables, &Table::has_rare);
  Buffer<T> registers(rows.registers() * stride), overlaps(rare ? terms * kBatch * span : 0);

  const auto within_reach = [&](const Batch& batch, const Boxes<T>& boxes, Index box) {
    Batch near;
    for (int s = 0; s < batch.count; ++s) {
      const T* point = sources.terms[0].dense.data() + batch.members[s] * rows.tables[0].width;
      near.members[near.count] = batch.members[s];
      near.count += boxes.squared_distance(box, point) <= targets.reach;
    }
    return near;
  };

  Index computed = 0;
  for (Index first = 0; first < sources.size(); first += kBatch) {
    Batch all;
    all.count = min<Index>(kBatch, sources.size() - first);
    std::iota(all.members, all.members + kBatch, first);
    if (skip) all = within_reach(all, targets.chunk_boxes, chunk);
    for (Index term = 0; term < terms; ++term) {
      if (!rows.tables[term].has_rare()) continue;
      for (int s = 0; s < all.count; ++s) {
        T* out = overlaps.data() + (term * kBatch + s) * span;
        std::fill_n(out, span, T(0));
        add_overlaps(rows.tables[term], sources.chosen[all.members[s]],
                     targets.terms[term].rare[chunk], out);
      }
    }
    for (Index at = 0; at < span && all.count > 0; at += panel) {
      const Batch& batch =
          skip ? within_reach(all, targets.panel_boxes, (begin + at) / panel) : all;
      if (batch.count == 0) continue;
      for (Index term = 0; term < terms; ++term) {
        T* out = registers.data() + term * stride;
        TermTile<T>{rows.tables[term],
                    sources,
                    sources.terms[term],
                    targets.terms[term],
                    batch,
                    begin + at,
                    panel,
                    out}
            .compute();
        if (!rows.tables[term].has_rare()) continue;
        for (int s = 0; s < batch.count; ++s)
          add_scaled(out + s * panel, T(1), &overlaps[(term * kBatch + s) * span + at], panel);
      }
      use(batch, begin + at, rows.run(registers.data(), stride, batch.count * panel));
      computed += batch.count * panel;
    }
  }
  return computed;
}

// Writes the row of source s to row_of(s).
template <class T, class RowOf>
void store_rows(const Sources<T>& sources, const Targets<T>& targets, int threads, RowOf row_of) {
  parallel_for(targets.chunks(), threads_for(sources, targets, threads), [&](Index chunk) {
    walk_chunk(sources, targets, chunk, false, [&](const Batch& batch, Index at, const T* tile) {
      const Index count = min(targets.panel, targets.size - at);
      for (int s = 0; s < batch.count; ++s)
        std::copy_n(tile + s * targets.panel, count, row_of(batch.members[s]) + at);
    });
  });
}

// A sparse matrix of coefficients, sources by columns, cut into the batches of the tiles.
template <class T>
struct Coefficients {
  struct Entry {
    int slot;  // the source's place in its batch
    T value;
    T weight;  // of |K| in the mass, from which the rounding error is bounded
  };
  struct Run {
    Index column;
    std::vector<Entry> entries;
  };

  Index sources, columns;
  std::vector<std::vector<Run>> batches;

  Coefficients(Index source_count, Index column_count)
      : sources(source_count), columns(column_count), batches(ceil_div(sources, kBatch)) {}

  // Call column by column.
  void add(Index source, Index column, double value, double scale) {
    auto& runs = batches[source / kBatch];
    if (runs.empty() || runs.back().column != column) runs.push_back({column, {}});
    runs.back().entries.push_back({int(source % kBatch), T(value), T(std::abs(value) * scale)});
  }
};

// Where products go: both are [column][target], in float64 whatever the tiles' precision.
struct Sums {
  double* values;
  double* mass;
  Index targets;
};

// Adds Σ coefficient × row to `count` targets from `at`. A null row was skipped.
template <int vectors, class T>
inline void add_run(const typename Coefficients<T>::Run& run, const T* const* rows, Index offset,
                    const Sums& sums, Index at, Index count) {
  constexpr int lanes = kLanes<T>, width = vectors * lanes;
  Vec<T> value[vectors] = {}, mass[vectors] = {};
  for (const auto& entry : run.entries) {
    if (!rows[entry.slot]) continue;
#pragma GCC unroll 4
    for (int v = 0; v < vectors; ++v) {
      const Vec<T> k = load(rows[entry.slot] + offset + v * lanes);
      value[v] += entry.value * k;
      mass[v] += entry.weight * abs(k);
    }
  }
  alignas(64) T values[width], masses[width];
#pragma GCC unroll 4
  for (int v = 0; v < vectors; ++v) {
    store(values + v * lanes, value[v]);
    store(masses + v * lanes, mass[v]);
  }
  const auto flush = [&](Index size) {
    add_scaled(sums.values + run.column * sums.targets + at, 1.0, values, size);
    add_scaled(sums.mass + run.column * sums.targets + at, 1.0, masses, size);
  };
  count >= width ? flush(width) : flush(count);
}

// rows[slot] points at the kernel values of `width` targets from `at`.
template <class T>
void add_batch(const std::vector<typename Coefficients<T>::Run>& runs, const T* const* rows,
               const Sums& sums, Index at, Index width) {
  const Index count = min(width, sums.targets - at);
  for (const auto& run : runs) {
    if (width == kStrip<T>) {
      add_run<2>(run, rows, 0, sums, at, count);
    } else {
      for (Index t = 0; t < count; t += 4 * kLanes<T>)
        add_run<4>(run, rows, t, sums, at + t, count - t);
    }
  }
}

// sums += K(targets, sources) × coefficients for one tile.
template <class T>
void add_tile(const Coefficients<T>& coefficients, const Batch& batch, const T* tile, Index panel,
              const Sums& sums, Index at) {
  const T* rows[kBatch] = {};
  for (int s = 0; s < batch.count; ++s) rows[batch.members[s] % kBatch] = tile + s * panel;
  add_batch<T>(coefficients.batches[batch.members[0] / kBatch], rows, sums, at, panel);
}

// sums += K(targets, sources) × coefficients. Returns the number of kernel values computed.
template <class T>
Index accumulate(const Sources<T>& sources, const Targets<T>& targets,
                 const Coefficients<T>& coefficients, const Sums& sums, int threads) {
  std::atomic<Index> computed = 0;
  const auto use = [&](const Batch& batch, Index at, const T* tile) {
    add_tile(coefficients, batch, tile, targets.panel, sums, at);
  };
  parallel_for(targets.chunks(), threads_for(sources, targets, threads), [&](Index chunk) {
    computed += walk_chunk(sources, targets, chunk, targets.skips(), use);
  });
  return computed;
}

// The same, and also back += K(sources, targets) × the targets' own coefficients. As K is
// symmetric, half of its tiles then give a whole product.
inline Index accumulate_both_ways(const Sources<double>& sources, const Targets<double>& targets,
                                  const Coefficients<double>& coefficients, const Sums& sums,
                                  const double* own, const double* own_scale, const Sums& back,
                                  int threads) {
  constexpr int lanes = kLanes<double>;
  const Index panel = targets.panel, count = sources.size();
  Buffer<double> value(round_up(targets.size, panel), 0), weight(value);
  for (Index t = 0; t < targets.size; ++t) {
    value[t] = own[t];
    weight[t] = std::abs(own[t]) * own_scale[t];
  }
  // Each chunk has sums of its own, so that they are added in a fixed order.
  Buffer<double> values(targets.chunks() * count, 0), mass(values);
  std::atomic<Index> computed = 0;
  parallel_for(targets.chunks(), threads_for(sources, targets, threads), [&](Index chunk) {
    const auto use = [&](const Batch& batch, Index at, const double* tile) {
      add_tile(coefficients, batch, tile, panel, sums, at);
      for (int s = 0; s < batch.count; ++s) {
        Vec<double> sum{}, size{};
        for (Index t = 0; t < panel; t += lanes) {
          const Vec<double> k = load(tile + s * panel + t);
          sum += load(&value[at + t]) * k;
          size += load(&weight[at + t]) * abs(k);
        }
        values[chunk * count + batch.members[s]] += sum_of(sum);
        mass[chunk * count + batch.members[s]] += sum_of(size);
      }
    };
    computed += walk_chunk(sources, targets, chunk, targets.skips(), use);
  });
  for (Index chunk = 0; chunk < targets.chunks(); ++chunk) {
    add_scaled(back.values, 1.0, values.data() + chunk * count, count);
    add_scaled(back.mass, 1.0, mass.data() + chunk * count, count);
  }
  return computed;
}

}  // namespace maxmargin
