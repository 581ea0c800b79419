// Products of the kernel matrix with coefficients, computed tile by tile without storing the
// matrix.
#pragma once

#include "engine/tiles/tiles.hpp"

namespace maxmargin {

// A sparse matrix of coefficients, sources by columns, grouped by the batches of the tiles.
template <class T>
struct Coefficients {
  struct Entry {
    int slot;  // the source's place in its batch
    T value;
    T weight;  // |value| × the source's scale, which multiplies |K| in `Sums::mass`
  };
  // A column, and its number of entries in one batch.
  struct Run {
    std::int32_t column, count;
  };
  // A batch's runs, column by column, and their entries end to end.
  struct Part {
    std::vector<Run> runs;
    std::vector<Entry> entries;

    // Calls visit(column, entries) for each run.
    template <class Visit>
    void for_each(Visit visit) const {
      const Entry* next = entries.data();
      for (const auto [column, count] : runs)
        visit(Index{column}, std::span(std::exchange(next, next + count), count));
    }
  };

  Index sources, columns;
  std::vector<Part> batches;

  Coefficients(Index source_count, Index column_count)
      : sources(source_count), columns(column_count), batches(ceil_div(sources, kBatch)) {}

  // Appends an entry. Entries must be added column by column.
  void add(Index source, Index column, double value, double scale) {
    auto& [runs, entries] = batches[source / kBatch];
    if (runs.empty() || runs.back().column != column) runs.push_back({std::int32_t(column), 0});
    ++runs.back().count;
    entries.push_back({int(source % kBatch), T(value), T(std::abs(value) * scale)});
  }
};

// The outputs of a product, both [column][target] and in float64 whatever the tiles' precision.
// `values` is Σ c K. `mass` is Σ scale |c K|, from which tiles/rounding.py bounds the rounding
// error. It is null if no bound is wanted.
struct Sums {
  double* values;
  double* mass;
  Index targets;
};

// Adds Σ coefficient × row to one column of the sums, for `count` targets from `at`. A null row
// belongs to a skipped source.
template <int vectors, bool has_mass, class T>
inline void add_run(Index column, std::span<const typename Coefficients<T>::Entry> entries,
                    const T* const* rows, Index offset, const Sums& sums, Index at, Index count) {
  constexpr int lanes = kLanes<T>, width = vectors * lanes;
  Vec<T> value[vectors] = {}, mass[vectors] = {};
  for (const auto& entry : entries) {
    if (!rows[entry.slot]) continue;
#pragma GCC unroll 8
    for (int v = 0; v < vectors; ++v) {
      const Vec<T> k = load(rows[entry.slot] + offset + v * lanes);
      value[v] += entry.value * k;
      // In float32 only the Gaussian has weights that are not zero, and its values are positive.
      if constexpr (has_mass) mass[v] += entry.weight * (std::is_same_v<T, float> ? k : abs(k));
    }
  }
  alignas(64) T values[width], masses[width];
#pragma GCC unroll 8
  for (int v = 0; v < vectors; ++v) {
    store(values + v * lanes, value[v]);
    store(masses + v * lanes, mass[v]);
  }
  const auto flush = [&](Index size) {
    add_scaled(sums.values + column * sums.targets + at, 1.0, values, size);
    if constexpr (has_mass) add_scaled(sums.mass + column * sums.targets + at, 1.0, masses, size);
  };
  count >= width ? flush(width) : flush(count);
}

// Adds one batch's products to the sums. rows[slot] points at a source's kernel values with `width`
// targets from `at`. Inlined, its loop would run out of registers.
template <class T, bool has_mass = true>
[[gnu::noinline]] void add_batch(const typename Coefficients<T>::Part& part, const T* const* rows,
                                 const Sums& sums, Index at, Index width) {
  const Index count = min(width, sums.targets - at);
  // Eight sums fit the registers, and are enough to hide the latency of their additions.
  constexpr int vectors = has_mass ? 4 : 8;
  part.for_each([&](Index column, auto entries) {
    if (width == kStrip<T>) {
      add_run<2, has_mass>(column, entries, rows, 0, sums, at, count);
    } else {
      for (Index t = 0; t < count; t += vectors * kLanes<T>)
        add_run<vectors, has_mass>(column, entries, rows, t, sums, at + t, count - t);
    }
  });
}

// sums += K(targets, sources) × coefficients for one tile.
template <class T>
void add_tile(const Coefficients<T>& coefficients, const Batch& batch, const T* tile, Index panel,
              const Sums& sums, Index at) {
  const Index number = batch.members[0] / kBatch;
  const T* rows[kBatch];
  if (batch.count == kBatch) {
    for (int s = 0; s < kBatch; ++s) rows[s] = tile + s * panel;
  } else {
    std::fill_n(rows, kBatch, nullptr);
    for (int s = 0; s < batch.count; ++s)
      rows[batch.members[s] - number * kBatch] = tile + s * panel;
  }
  const auto add = sums.mass ? &add_batch<T, true> : &add_batch<T, false>;
  add(coefficients.batches[number], rows, sums, at, panel);
}

// sums += K(targets, sources) × coefficients. Returns the number of kernel values computed.
template <class T>
Index accumulate(const Sources<T>& sources, const Targets<T>& targets,
                 const Coefficients<T>& coefficients, const Sums& sums, int threads) {
  return walk(sources, targets, threads, [&](Index, const Batch& batch, Index at, T* registers) {
    add_tile(coefficients, batch, finish(targets, batch, registers), targets.panel, sums, at);
  });
}

// Coefficients in CSC form, with each column's sources in ascending order.
struct Columns {
  std::span<const Index> starts;
  const std::int32_t* sources;
  const double* values;
};

// Computes the same bits as `accumulate`, for targets too few to fill a strip. The roles are
// swapped: the few are packed as sources, and the many rows that have the coefficients fill the
// vectors. It does not compute the mass.
inline void accumulate_swapped(const Sources<double>& few, const Targets<double>& many,
                               const Columns& coefficients, double* sums, int threads) {
  Buffer<double> kernel(few.size() * many.size);
  store_rows(few, many, threads, [&](Index t) { return &kernel[t * many.size]; });
  // Clang 15 lets no lambda capture a structured binding.
  const auto starts = coefficients.starts;
  const std::int32_t* sources = coefficients.sources;
  const double* values = coefficients.values;
  const Index columns = starts.size() - 1, parts = ceil_div(starts.back() + 1, kParallelWork / 16);
  parallel_for(parts, threads, [&](Index part) {
    for (Index column = columns * part / parts; column < columns * (part + 1) / parts; ++column)
      for (Index t = 0; t < few.size(); ++t) {
        const double* row = &kernel[t * many.size];
        double total = 0;
        for (Index e = starts[column], end = starts[column + 1]; e < end;) {
          const Index next_batch = (sources[e] / kBatch + 1) * kBatch;
          double run = 0;
          for (; e < end && sources[e] < next_batch; ++e)
            run = multiply_add(values[e], row[sources[e]], run);
          total += run;
        }
        sums[column * few.size() + t] = total;
      }
  });
}

// Zeroes the part of a tile that lies below the diagonal of K, and halves the diagonal.
inline void keep_upper_half(const Batch& batch, Index at, Index panel, double* tile) {
  for (int s = 0; s < batch.count; ++s, tile += panel) {
    const Index diagonal = batch.members[s] - at;
    if (diagonal < 0) continue;
    std::fill_n(tile, min(diagonal, panel), 0.0);
    if (diagonal < panel) tile[diagonal] /= 2;
  }
}

// Does what `accumulate` does, and also back += K(sources, targets) × `own`, the targets' own
// coefficients. Since K is symmetric, half of its tiles then give a whole product. If `back` is
// `sums`, the sources must be the targets, and their matrix counts once.
inline Index accumulate_both_ways(const Sources<double>& sources, const Targets<double>& targets,
                                  const Coefficients<double>& coefficients, const Sums& sums,
                                  const double* own, const double* own_scale, const Sums& back,
                                  int threads) {
  constexpr int lanes = kLanes<double>;
  const Index panel = targets.panel, count = sources.size();
  const bool is_square = back.values == sums.values;
  Buffer<double> value(round_up(targets.size, panel), 0), weight(value);
  for (Index t = 0; t < targets.size; ++t) {
    value[t] = own[t];
    weight[t] = std::abs(own[t]) * own_scale[t];
  }
  // Each chunk has sums of its own, so that they are added in a fixed order.
  Buffer<double> values(targets.chunks() * count, 0), mass(values);
  const auto use = [&](Index chunk, const Batch& batch, Index at, double* registers) {
    double* tile = finish(targets, batch, registers);
    if (is_square) keep_upper_half(batch, at, panel, tile);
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
  const Index computed = walk(sources, targets, threads, use, is_square);
  for (Index chunk = 0; chunk < targets.chunks(); ++chunk) {
    add_scaled(back.values, 1.0, values.data() + chunk * count, count);
    add_scaled(back.mass, 1.0, mass.data() + chunk * count, count);
  }
  return computed;
}

}  // namespace maxmargin
