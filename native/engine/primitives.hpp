// One pairwise term for a batch of sources against a panel of targets.
#pragma once

#include "engine/packing.hpp"

namespace maxmargin {

// Features summed in one go: their strip stays in the first cache, and rounding grows slowly.
inline constexpr Index kFeatureRun = 128;

template <class T>
struct TermTile {
  const Table& table;  // the sources'
  const Sources<T>& sources;
  const typename Sources<T>::Term& source;
  const typename Targets<T>::Term& target;
  const Batch& batch;
  Index first_target, panel;
  T* out;  // [source][target]

  void compute() const {
    if (table.is_binary()) return counted_products();
    if (table.levels) return exact_products();
    if (table.skip_zeros) return panel == kStrip<T> ? sparse_products<2>() : sparse_products<8>();
    if (table.primitive == Primitive::kExpandedDistance) return dense_sums<Primitive::kDot>();
    with_summand(table.primitive, [&]<Primitive p>() { dense_sums<p>(); });
  }

 private:
  static constexpr int lanes = kLanes<T>;

  T factor() const { return table.primitive == Primitive::kExpandedDistance ? -2 : 1; }

  template <Primitive primitive>
  void dense_sums() const {
    const Index width = table.width;
    const T scale = factor();
    for (Index run = 0; run == 0 || run < width; run += kFeatureRun) {
      const Index length = min(kFeatureRun, width - run);
      for (Index t = 0; t < panel; t += kStrip<T>) {
        const T* strip = target.strips.data() + (first_target + t) * width + run * kStrip<T>;
        const T* bases = target.bases.data() + first_target + t;
        for (int g = 0; g < batch.count; g += kGroup) {
          const T* x[kGroup];
          for (int s = 0; s < kGroup; ++s) x[s] = source.dense.data() + batch[g + s] * width + run;
          Vec<T> sums[kGroup][2] = {};
          for (Index k = 0; k < length; ++k) {
            const Vec<T> y0 = load(strip + k * kStrip<T>), y1 = load(strip + k * kStrip<T> + lanes);
#pragma GCC unroll 6
            for (int s = 0; s < kGroup; ++s) {
              sums[s][0] += summand<primitive>(splat(x[s][k]), y0);
              sums[s][1] += summand<primitive>(splat(x[s][k]), y1);
            }
          }
#pragma GCC unroll 6
          for (int s = 0; s < kGroup; ++s) {
            T* to = out + (g + s) * panel + t;
            const T* from = run == 0 ? bases : to;
            const T base = run == 0 ? source.bases[batch[g + s]] : 0;
            store(to, sums[s][0] * scale + (load(from) + base));
            store(to + lanes, sums[s][1] * scale + (load(from + lanes) + base));
          }
        }
      }
    }
  }

  template <int vectors>
  void sparse_products() const {
    const T* strips = target.strips.data() + first_target * table.width;
    const T* bases = target.bases.data() + first_target;
    const Index next_strip = table.width * kStrip<T>;
    const T scale = factor();
    for (int s = 0; s < batch.count; ++s) {
      const Index member = batch.members[s];
      Vec<T> sums[vectors] = {};
      for (Index e = source.starts[member]; e < source.starts[member + 1]; ++e) {
        const auto [column, value] = source.nonzeros[e];
        const T* y = strips + column * kStrip<T>;
#pragma GCC unroll 8
        for (int v = 0; v < vectors; ++v)
          sums[v] += value * load(y + v / 2 * next_strip + v % 2 * lanes);
      }
      const T base = source.bases[member];
#pragma GCC unroll 8
      for (int v = 0; v < vectors; ++v)
        store(out + (s * vectors + v) * lanes, sums[v] * scale + (load(bases + v * lanes) + base));
    }
  }

  void counted_products() const {
    constexpr int bytes = kLanes<std::uint8_t>, vectors = kPanel<T> / bytes;
    const std::uint8_t* flags = target.flags.data() + first_target * (table.width + 1);
    const bool distance = table.primitive != Primitive::kDot;
    alignas(64) std::uint8_t counts[kBatch * kPanel<T>];
    for (int s = 0; s < batch.count; ++s) {
      const Index begin = source.starts[batch.members[s]],
                  end = source.starts[batch.members[s] + 1];
      Vec<std::uint8_t> shared[vectors] = {};
#pragma GCC unroll 4
      for (Index e = begin; e < end; ++e)
        for (int v = 0; v < vectors; ++v)
          shared[v] += load(flags + source.nonzeros[e].column * kPanel<T> + v * bytes);
      for (int v = 0; v < vectors; ++v) {
        const auto ones =
            load(flags + table.width * kPanel<T> + v * bytes) + std::uint8_t(end - begin);
        store(counts + s * kPanel<T> + v * bytes,
              distance ? ones - shared[v] - shared[v] : shared[v]);
      }
    }
    const T unit = table.quantum * table.quantum;
    T* __restrict to = out;
    for (Index i = 0, size = batch.count * kPanel<T>; i < size; ++i) to[i] = unit * T(counts[i]);
  }

  // Each lane holds two 16-bit numbers; gives the sum of the two products.
  static Vec<std::int32_t> multiply_pairs(Vec<std::int32_t> a, Vec<std::int32_t> b) {
#ifdef MAXMARGIN_X86
    using Register = Vec<long long>;
    return Vec<std::int32_t>(MAXMARGIN_X86(madd_epi16)(Register(a), Register(b)));
#else
    return (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16);
#endif
  }

  // Twice the products an instruction of float32, and no rounding until the final scaling.
  void exact_products() const {
    constexpr Index strip_size = kStrip<std::int32_t>, half = strip_size / 2;
    const Index pairs = table.level_pairs();
    const T unit = table.quantum * table.quantum;
    const bool distance = table.primitive != Primitive::kDot;
    for (int g = 0; g < batch.count; g += kGroup) {
      const std::int16_t* x[kGroup];
      std::int32_t norms[kGroup];
      for (int s = 0; s < kGroup; ++s) {
        const Index row = sources.chosen[batch[g + s]];
        x[s] = table.levels + 2 * row * pairs;
        norms[s] = level_norm(table, row);
      }
      for (Index t = 0; t < panel; t += strip_size) {
        alignas(64) std::int32_t products[kGroup][strip_size];
        const std::int32_t* strip = target.level_strips.data() + (first_target + t) * pairs;
        Vec<std::int32_t> sums[kGroup][2] = {};
        for (Index k = 0; k < pairs; ++k) {
          const auto y0 = load(strip + k * strip_size), y1 = load(strip + k * strip_size + half);
#pragma GCC unroll 6
          for (int s = 0; s < kGroup; ++s) {
            std::int32_t pair;
            std::memcpy(&pair, x[s] + 2 * k, sizeof pair);
            sums[s][0] += multiply_pairs(splat(pair), y0);
            sums[s][1] += multiply_pairs(splat(pair), y1);
          }
        }
#pragma GCC unroll 6
        for (int s = 0; s < kGroup; ++s) {
          store(products[s], sums[s][0]);
          store(products[s] + half, sums[s][1]);
        }
        const std::int32_t* target_norms = target.level_norms.data() + first_target + t;
        for (int s = 0; s < kGroup; ++s)
          for (Index i = 0; i < strip_size; ++i)
            out[(g + s) * panel + t + i] =
                unit *
                T(distance ? norms[s] + target_norms[i] - 2 * products[s][i] : products[s][i]);
      }
    }
  }
};

// Adds to `out`, for each target in the index, what it shares with one row in rare columns.
template <class T>
void add_overlaps(const Table& table, Index row, const InvertedIndex<T>& index, T* out) {
  with_summand(table.primitive, [&]<Primitive p>() {
    for (Index e = table.rare_starts[row]; e < table.rare_starts[row + 1]; ++e) {
      const T x = table.rare_values[e];
      for (const auto [target, y] : index.find(table.rare_columns[e])) {
        if constexpr (p == Primitive::kDot || p == Primitive::kMinimum)
          out[target] += summand<p>(x, y);
        else if constexpr (p == Primitive::kSquaredDistance)
          out[target] -= 2 * x * y;
        else
          out[target] += summand<p>(x, y) - summand<p>(x, T(0)) - summand<p>(T(0), y);
      }
    }
  });
}

}  // namespace maxmargin
