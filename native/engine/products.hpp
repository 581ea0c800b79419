// Multiplies tiles by coefficients without storing them.
#pragma once

#include "engine/tiles.hpp"

namespace maxmargin {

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

// The last step from a tile's numbers to kernel values. Taking it while they are summed saves the
// commonest kernel a trip through memory.
struct Finished {
  template <class V>
  void operator()(V&) const {}
  template <class V>
  static V magnitude(V k) {
    return abs(k);
  }
};
template <class T>
struct Decaying {
  T rate;
  template <int vectors>
  [[gnu::always_inline]] void operator()(Vec<T> (&distances)[vectors]) const {
    for (Vec<T>& distance : distances) distance *= rate;
    exp2_bounded<T>(distances);
  }
  static Vec<T> magnitude(Vec<T> k) { return k; }
};

// Adds Σ coefficient × row to `count` targets from `at`. A null row was skipped.
template <int vectors, class T, class Last>
inline void add_run(const typename Coefficients<T>::Run& run, const T* const* rows, Index offset,
                    const Sums& sums, Index at, Index count, Last last) {
  constexpr int lanes = kLanes<T>, width = vectors * lanes;
  Vec<T> value[vectors] = {}, mass[vectors] = {};
  for (const auto& entry : run.entries) {
    if (!rows[entry.slot]) continue;
    Vec<T> k[vectors];
#pragma GCC unroll 4
    for (int v = 0; v < vectors; ++v) k[v] = load(rows[entry.slot] + offset + v * lanes);
    last(k);
#pragma GCC unroll 4
    for (int v = 0; v < vectors; ++v) {
      value[v] += entry.value * k[v];
      mass[v] += entry.weight * Last::magnitude(k[v]);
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
template <class T, class Last = Finished>
void add_batch(const std::vector<typename Coefficients<T>::Run>& runs, const T* const* rows,
               const Sums& sums, Index at, Index width, Last last = {}) {
  const Index count = min(width, sums.targets - at);
  for (const auto& run : runs) {
    if (width == kStrip<T>) {
      add_run<2>(run, rows, 0, sums, at, count, last);
    } else {
      for (Index t = 0; t < count; t += 4 * kLanes<T>)
        add_run<4>(run, rows, t, sums, at + t, count - t, last);
    }
  }
}

// sums += K(targets, sources) × coefficients for one tile.
template <class T, class Last = Finished>
void add_tile(const Coefficients<T>& coefficients, const Batch& batch, const T* tile, Index panel,
              const Sums& sums, Index at, Last last = {}) {
  const T* rows[kBatch] = {};
  for (int s = 0; s < batch.count; ++s) rows[batch.members[s] % kBatch] = tile + s * panel;
  add_batch<T>(coefficients.batches[batch.members[0] / kBatch], rows, sums, at, panel, last);
}

// sums += K(targets, sources) × coefficients. Returns the number of kernel values computed.
template <class T>
Index accumulate(const Sources<T>& sources, const Targets<T>& targets,
                 const Coefficients<T>& coefficients, const Sums& sums, int threads) {
  const std::vector<Step>& steps = targets.rows.steps;
  if (coefficients.columns == 1 && steps.size() == 1 && steps[0].operation == Operation::kDecay) {
    const Decaying<T> decay{T(steps[0].a * std::numbers::log2e)};
    return walk(sources, targets, threads, [&](Index, const Batch& batch, Index at, T* distances) {
      add_tile(coefficients, batch, distances, targets.panel, sums, at, decay);
    });
  }
  return walk(sources, targets, threads, [&](Index, const Batch& batch, Index at, T* registers) {
    add_tile(coefficients, batch, finish(targets, batch, registers), targets.panel, sums, at);
  });
}

// Gives the bits of `accumulate` for targets too few to fill a strip: they take the part of the
// sources, and the many rows that have the coefficients fill the vectors.
template <class T>
void accumulate_swapped(const Sources<T>& few, const Targets<T>& many,
                        const Coefficients<T>& coefficients, const Sums& sums, int threads) {
  Buffer<T> values(few.size() * many.size), tile(kBatch * kStrip<T>, 0);
  store_rows(few, many, threads, [&](Index t) { return &values[t * many.size]; });
  const T* rows[kBatch];
  for (int s = 0; s < kBatch; ++s) rows[s] = &tile[s * kStrip<T>];
  for (Index first = 0; first < many.size; first += kBatch) {
    for (Index t = 0; t < few.size(); ++t)
      for (Index s = 0; s < min<Index>(kBatch, many.size - first); ++s)
        tile[s * kStrip<T> + t] = values[t * many.size + first + s];
    add_batch<T>(coefficients.batches[first / kBatch], rows, sums, 0, kStrip<T>);
  }
}

// As `accumulate`, and also back += K(sources, targets) × the targets' own coefficients. As K is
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
  const auto use = [&](Index chunk, const Batch& batch, Index at, double* registers) {
    const double* tile = finish(targets, batch, registers);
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
  const Index computed = walk(sources, targets, threads, use);
  for (Index chunk = 0; chunk < targets.chunks(); ++chunk) {
    add_scaled(back.values, 1.0, values.data() + chunk * count, count);
    add_scaled(back.mass, 1.0, mass.data() + chunk * count, count);
  }
  return computed;
}

}  // namespace maxmargin
