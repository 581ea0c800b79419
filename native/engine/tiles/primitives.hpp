// The inner loops that compute one pairwise term, for a batch of sources against a panel of
// targets.
#pragma once

#include "engine/tiles/packing.hpp"

namespace maxmargin {

// The features summed in one run, so that their strip stays in the L1 cache and rounding errors
// grow slowly.
inline constexpr Index kFeatureRun = 128;

// Up to this many features, a panel of targets takes at most half of the L1 cache.
inline constexpr Index kWidestNarrow = 2048 / kVectorBytes;

// Prefetches the strip of targets that is read next, evenly while the groups of a batch work
// through the present one. Left to the hardware, the first group would wait for memory and the
// others leave it idle.
class Prefetcher {
 public:
  Prefetcher(const void* next_strip, int sources)
      : address_(reinterpret_cast<std::uintptr_t>(next_strip)),
        stride_(kStrides[(sources - 1) / kGroup]) {}

  // Call once for each feature of each group.
  [[gnu::always_inline]] void step() {
    __builtin_prefetch(reinterpret_cast<const void*>(address_));
    address_ += stride_;
  }

 private:
  // A strip has two vectors for each feature. This is each group's part of them, in bytes.
  static constexpr int kStrides[kBatch / kGroup] = {2 * kVectorBytes, kVectorBytes,
                                                    2 * kVectorBytes / 3, kVectorBytes / 2};

  // Not a pointer, since it may run past the end of the strips.
  std::uintptr_t address_;
  int stride_;
};

// One term's tile. `compute` chooses the loop that suits the table's layout.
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
    if (table.bits) return table.is_distance() ? counted_ones<true>() : counted_ones<false>();
    if (table.levels)
      return table.in_bytes ? exact_products<kByteProducts>() : exact_products<false>();
    if (table.skip_zeros) return panel == kStrip<T> ? sparse_sums<2>() : sparse_sums<8>();
    const bool expanded = table.primitive == Primitive::kExpandedDistance;
    with_summand(expanded ? Primitive::kDot : table.primitive,
                 [&]<Primitive p>() { dense_sums<p>(); });
  }

  // Computes a distance between rows of zeros and ones from the tile of their dot products.
  void differences_from(const T* shared) const {
    const auto* ones = target.ones.data() + first_target;
    T own_ones[kPanel<T>];
    for (Index t = 0; t < kPanel<T>; ++t) own_ones[t] = std::int32_t(ones[t]);
    for (int s = 0; s < batch.count; ++s) {
      const T own = source.ones[batch.members[s]];
      for (Index t = 0, at = s * kPanel<T>; t < kPanel<T>; t += lanes, at += lanes)
        store(out + at, load(own_ones + t) + own - 2 * load(shared + at));
    }
  }

 private:
  static constexpr int lanes = kLanes<T>;

  // Calls visit<group>(g) for each group of the batch's sources, of which g is the first. The last
  // group may be smaller. Two or three sources take as long as four, as each sum waits for itself.
  template <class Visit>
  [[gnu::always_inline]] void for_each_group(Visit visit) const {
    int g = 0;
    for (; batch.count - g > 4; g += kGroup) visit.template operator()<kGroup>(g);
    if (batch.count - g > 1) visit.template operator()<4>(g);
    if (batch.count - g == 1) visit.template operator()<1>(g);
  }

  // Sums over all the dense columns. A narrow panel stays in the L1 cache, so each group of sources
  // crosses all of it. A wide one is taken one run of features and one strip at a time.
  template <Primitive primitive>
  void dense_sums() const {
    const Index width = table.width, rows = round_up(batch.count, kGroup);
    if (width <= kWidestNarrow)
      return for_each_group([&]<int group>(int g) { cross_panel<primitive, group>(g); });
    const T* x[kBatch];
    for (int s = 0; s < rows; ++s) {
      x[s] = source.dense.data() + batch[s] * width;
      for (Index t = 0; t < panel; t += lanes)
        store(out + s * panel + t, load(&target.bases[first_target + t]) + source.bases[batch[s]]);
    }
    const T* strips = target.strips.data() + first_target * width;
    for (Index run = 0; run < width; run += kFeatureRun) {
      const Index length = min(kFeatureRun, width - run);
      for (Index t = 0; t < panel; t += kStrip<T>) {
        const Index here = t * width + run * kStrip<T>;
        const Index next = t + kStrip<T> < panel  ? here + kStrip<T> * width
                           : run + length < width ? (run + length) * kStrip<T>
                                                  : panel * width;
        Prefetcher ahead(strips + next, batch.count);
        // Each strip of a panel prefetches its part of the sources' next run.
        constexpr Index part = kFeatureRun * kStrip<T> / kPanel<T>, line = 64 / sizeof(T);
        const Index later = min(length + t / kStrip<T> * part, width - run);
        for_each_group([&]<int group>(int g) {
          for (int s = g; s < g + group; ++s)
            for (Index k = 0; k < part; k += line) __builtin_prefetch(x[s] + later + k);
          add_run<primitive, group>(x + g, strips + here, length, out + g * panel + t, ahead);
        });
      }
      for (int s = 0; s < rows; ++s) x[s] += length;
    }
  }

  // Adds to `sums` the summands of `length` features, between the sources at `x` and one strip.
  // `ahead` is a prefetcher or nothing.
  template <Primitive primitive, int group>
  [[gnu::always_inline]] static void add_summands(const T* const* x, const T* strip, Index length,
                                                  Vec<T> (&sums)[group][2], auto&... ahead) {
#pragma GCC unroll 2
    for (Index k = 0; k < length; ++k, strip += kStrip<T>) {
      (ahead.step(), ...);
      const Vec<T> y0 = load(strip), y1 = load(strip + lanes);
#pragma GCC unroll 6
      for (int s = 0; s < group; ++s) {
        sums[s][0] += summand<primitive>(splat(x[s][k]), y0);
        sums[s][1] += summand<primitive>(splat(x[s][k]), y1);
      }
    }
  }

  // Adds one run of features to the sums at `to`, of a group of sources and one strip. Inlined, its
  // loop would run out of registers.
  template <Primitive primitive, int group>
  [[gnu::noinline]] void add_run(const T* const* x, const T* strip, Index length, T* to,
                                 Prefetcher& ahead) const {
    Vec<T> sums[group][2] = {};
    Prefetcher in_register = ahead;
    add_summands<primitive, group>(x, strip, length, sums, in_register);
    ahead = in_register;
    const Index stride = panel;
#pragma GCC unroll 6
    for (int s = 0; s < group; ++s, to += stride) {
      store(to, sums[s][0] + load(to));
      store(to + lanes, sums[s][1] + load(to + lanes));
    }
  }

  // Computes the term for `group` sources from g, and all the strips of a narrow panel.
  template <Primitive primitive, int group>
  [[gnu::noinline]] void cross_panel(int g) const {
    const Index width = table.width, stride = panel;
    const T* x[group];
    T own[group];
#pragma GCC unroll 6
    for (int s = 0; s < group; ++s) {
      x[s] = source.dense.data() + batch[g + s] * width;
      own[s] = source.bases[batch[g + s]];
    }
    const T* strips = target.strips.data() + first_target * width;
    const T* bases = target.bases.data() + first_target;
    T* to = out + g * stride;
    for (Index t = 0; t < stride; t += kStrip<T>) {
      Vec<T> sums[group][2] = {};
      add_summands<primitive, group>(x, strips + t * width, width, sums);
#pragma GCC unroll 2
      for (int v = 0; v < 2; ++v) {
        const Vec<T> base = load(bases + t + v * lanes);
#pragma GCC unroll 6
        for (int s = 0; s < group; ++s)
          store(to + s * stride + t + v * lanes, sums[s][v] + (base + own[s]));
      }
    }
  }

  template <int vectors>
  void sparse_sums() const {
    switch (table.primitive) {
      case Primitive::kExpandedManhattan:
        return sum_nonzeros<Primitive::kExpandedManhattan, vectors>();
      case Primitive::kMinimum:
        return sum_nonzeros<Primitive::kMinimum, vectors>();
      default:
        return sum_nonzeros<Primitive::kDot, vectors>();
    }
  }

  // Sums over each source's non-zeros alone, for a summand that is zero where the source is.
  template <Primitive primitive, int vectors>
  [[gnu::noinline]] void sum_nonzeros() const {
    const T* columns = target.strips.data() + first_target * table.width;
    const T* bases = target.bases.data() + first_target;
    const auto* lists = source.nonzeros.of.data();
    const T scale = table.factor();
    const std::span<const std::int32_t> used = source.used_columns;
    const bool has_next = (first_target + panel) * table.width < Index(target.strips.size());
    const T* next = has_next ? columns + panel * table.width : columns;
    T* to = out;
    for (const Index member : std::span(batch.members, batch.count)) {
      // The sources share out the prefetching of what they will read of the next panel.
      for (std::size_t i = member; i < used.size(); i += sources.size())
        for (Index t = 0; t < vectors * lanes; t += 64 / sizeof(T))
          __builtin_prefetch(next + Index{used[i]} * vectors * lanes + t, 0, 2);
      Vec<T> sums[vectors] = {};
      for (const auto& [column, value] : lists[member]) {
        const T* y = columns + Index{column} * vectors * lanes;
#pragma GCC unroll 8
        for (int v = 0; v < vectors; ++v)
          sums[v] += summand<primitive>(splat(value), load(y + v * lanes));
      }
      const T base = source.bases[member];
#pragma GCC unroll 8
      for (int v = 0; v < vectors; ++v, to += lanes)
        store(to, sums[v] * scale + (load(bases + v * lanes) + base));
    }
  }

  // Counts the ones that binary rows share, or for a distance the features in which they differ.
  template <bool distance>
  [[gnu::noinline]] void counted_ones() const {
    constexpr int vectors = kPanel<T> / lanes, byte_vectors = kPanel<T> / kVectorBytes;
    const std::uint8_t* nibbles = target.nibbles.data() + first_target * table.nibbles();
    const auto* ones = target.ones.data() + first_target;
    const bool is_square = table.primitive == Primitive::kDot ||
                           table.primitive == Primitive::kSquaredDistance ||
                           table.primitive == Primitive::kExpandedDistance;
    const T unit = is_square ? table.quantum * table.quantum : table.quantum;
    T* to = out;
    for (const Index member : std::span(batch.members, batch.count)) {
      // The counts go to the low bits of `kRounder`, whose subtraction then converts them to T.
      const Bits<T> start = Bits<T>(splat(kRounder<T>)) + (distance ? source.ones[member] : 0);
      Bits<T> counts[vectors];
#pragma GCC unroll 8
      for (int v = 0; v < vectors; ++v)
        counts[v] = distance ? start + load(ones + v * lanes) : start;
      auto left = source.nibbles.of[member];
      do {
        const auto run = left.first(min<std::size_t>(left.size(), kNibbleRun));
        Bytes shared[byte_vectors] = {};
#pragma GCC unroll 2
        for (const std::size_t entry : run)
          for (int v = 0; v < byte_vectors; ++v)
            shared[v] +=
                shared_ones(entry % 16, load(nibbles + entry / 16 * kPanel<T> + v * kVectorBytes));
#pragma GCC unroll 8
        for (int v = 0; v < vectors; ++v) {
          const Bits<T> both = widened<T>(shared, v);
          counts[v] = distance ? counts[v] - (both + both) : counts[v] + both;
        }
        left = left.subspan(run.size());
      } while (!left.empty());
#pragma GCC unroll 8
      for (int v = 0; v < vectors; ++v, to += lanes)
        store(to, unit * (Vec<T>(counts[v]) - kRounder<T>));
    }
  }

  // Adds to each lane of `sum` the dot product of that lane in x and y, read as two 16-bit numbers
  // or as four bytes.
  template <bool bytes>
  static Vec<std::int32_t> add_products(Vec<std::int32_t> sum, Vec<std::int32_t> x,
                                        Vec<std::int32_t> y) {
#ifdef MAXMARGIN_X86
    using Register = Vec<long long>;
#if defined(__AVX512VNNI__) && MAXMARGIN_VECTOR_BYTES == 64
    if constexpr (bytes)
      return Vec<std::int32_t>(_mm512_dpbusd_epi32(Register(sum), Register(y), Register(x)));
#endif
    return sum + Vec<std::int32_t>(MAXMARGIN_X86(madd_epi16)(Register(x), Register(y)));
#else
    return sum + (x << 16 >> 16) * (y << 16 >> 16) + (x >> 16) * (y >> 16);
#endif
  }

  // Multiplies integer levels. An instruction takes two or four times as many products as in
  // float32, and nothing is rounded until the end.
  template <bool bytes>
  void exact_products() const {
    constexpr Index strip_size = kStrip<std::int32_t>;
    const Index words = table.words();
    for (Index t = 0; t < panel; t += strip_size) {
      const std::int32_t* strip = target.level_strips.data() + (first_target + t) * words;
      Prefetcher ahead(strip + strip_size * words, batch.count);
      for_each_group([&]<int group>(int g) { multiply_levels<bytes, group>(g, t, strip, ahead); });
    }
  }

  // Computes the term for `group` sources from g, and the strip of targets from t.
  template <bool bytes, int group>
  [[gnu::always_inline]] void multiply_levels(int g, Index t, const std::int32_t* strip,
                                              Prefetcher& ahead) const {
    constexpr Index strip_size = kStrip<std::int32_t>, half = strip_size / 2;
    const Index words = table.words();
    const bool distance = table.primitive != Primitive::kDot;
    const std::uint8_t* x[group];
    std::uint32_t norms[group];
    for (int s = 0; s < group; ++s) {
      const Index row = sources.chosen[batch[g + s]];
      x[s] = bytes ? source.bytes.data() + 4 * words * batch[g + s]
                   : reinterpret_cast<const std::uint8_t*>(table.levels_of(row));
      norms[s] = distance ? level_norm(table, row) : 0;
    }
    Vec<std::int32_t> sums[group][2] = {};
    for (Index k = 0; k < words; ++k) {
      ahead.step();
      const auto y0 = load(strip + k * strip_size), y1 = load(strip + k * strip_size + half);
#pragma GCC unroll 6
      for (int s = 0; s < group; ++s) {
        std::int32_t word;
        std::memcpy(&word, x[s] + 4 * k, sizeof word);
        sums[s][0] = add_products<bytes>(sums[s][0], splat(word), y0);
        sums[s][1] = add_products<bytes>(sums[s][1], splat(word), y1);
      }
    }
    alignas(64) std::int32_t products[group][strip_size];
#pragma GCC unroll 6
    for (int s = 0; s < group; ++s) {
      store(products[s], sums[s][0]);
      store(products[s] + half, sums[s][1]);
    }
    const std::int32_t* bases = target.level_bases.data() + first_target + t;
    const T unit = table.quantum * table.quantum;
    const std::uint32_t times = distance ? -2 : 1;
    for (int s = 0; s < group; ++s)
      for (Index i = 0; i < strip_size; ++i)
        out[(g + s) * panel + t + i] =
            unit * T(std::int32_t(norms[s] + bases[i] + times * products[s][i]));
  }
};

// Adds to `out` the overlap of one row with each target in the index: the correction to
// `Table::base` from the rare columns in which both are non-zero.
template <class T>
void add_overlaps(const Table& table, Index row, const InvertedIndex<T>& index, T* out) {
  const Index first = table.rare_starts[row], count = table.rare_starts[row + 1] - first;
  const double* values = table.rare_values + first;
  with_summand(table.primitive, [&]<Primitive p>() {
    index.for_each_list(
        {table.rare_columns + first, std::size_t(count)}, [&](Index e, auto postings) {
          const T x = values[e];
          for (const auto& [target, y] : postings) {
            if constexpr (p == Primitive::kDot || p == Primitive::kMinimum)
              out[target] += summand<p>(x, y);
            else if constexpr (p == Primitive::kSquaredDistance)
              out[target] -= 2 * x * y;
            else if constexpr (p == Primitive::kManhattan)
              out[target] -= 2 * summand<Primitive::kExpandedManhattan>(x, y);
            else
              out[target] += summand<p>(x, y) - (summand<p>(x, T(0)) + summand<p>(T(0), y));
          }
        });
  });
}

}  // namespace maxmargin
