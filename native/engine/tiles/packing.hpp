// Packs rows for the two sides of a tile. The inner loops read sources one number at a time, and
// targets one vector at a time.
#pragma once

#include <algorithm>
#include <bit>

#include "common/threads.hpp"
#include "engine/tiles/boxes.hpp"
#include "engine/tiles/inverted_index.hpp"
#include "engine/tiles/transpose.hpp"

namespace maxmargin {

// The targets that are in registers together in the dense loops.
template <class T>
inline constexpr Index kStrip = 2 * kLanes<T>;
// The targets in one tile.
template <class T>
inline constexpr Index kPanel = 4 * kStrip<T>;

// Returns the squared norm of a row's integer levels, or the count of its ones.
inline std::int32_t level_norm(const Table& table, Index row) {
  return std::int32_t(table.norms[row] / (table.quantum * table.quantum) + 0.5);
}

// The byte instruction multiplies an unsigned factor by a signed one, so this is subtracted from
// the sources' levels.
inline constexpr int kByteShift = 128;

// Writes a row's levels less `shift` as bytes, and returns the sum of the levels.
inline std::uint32_t write_bytes(const Table& table, Index row, int shift,
                                 std::uint8_t* __restrict to) {
  const std::int16_t* __restrict from = table.levels_of(row);
  std::uint32_t sum = 0;
  for (Index k = 0, width = table.width; k < width; ++k) {
    to[k] = std::uint8_t(from[k] - shift);
    sum += from[k];
  }
  std::fill(to + table.width, to + 4 * table.words(), 0);
  return sum;
}

// Chosen rows, packed one after another in the precision T, with a copy for each pairwise term.
template <class T>
struct Sources {
  struct NonZero {
    std::int32_t column;
    T value;
  };
  template <class Item>
  struct Lists {
    std::vector<std::span<const Item>> of;  // by source
    std::vector<Buffer<Item>> store;        // by part

    void resize(Index sources, Index parts) { of.resize(sources), store.resize(parts); }
  };
  struct Term {
    Buffer<T> dense, bases;  // the first times `Table::factor`
    Buffer<std::uint8_t> bytes;
    Lists<NonZero> nonzeros;
    // The columns that have a non-zero, if they are worth prefetching.
    std::vector<std::int32_t> used_columns;
    Lists<std::uint32_t> nibbles;  // each is 16 × its position + its value
    Buffer<std::int32_t> ones;
  };

  const Rows& rows;
  std::vector<Index> chosen;
  std::vector<Term> terms;

  Sources(const Rows& from, std::span<const Index> which, int threads)
      : rows(from), chosen(which.begin(), which.end()), terms(rows.tables.size()) {
    for (std::size_t t = 0; t < terms.size(); ++t) allocate(rows.tables[t], terms[t]);
    parallel_for(parts(), threads, [&](Index part) {
      for (std::size_t t = 0; t < terms.size(); ++t) pack(rows.tables[t], terms[t], part);
    });
    for (std::size_t t = 0; t < terms.size(); ++t) list_used_columns(rows.tables[t], terms[t]);
  }
  Sources(const Sources&) = delete;

  Index size() const { return chosen.size(); }

  // Returns a `Cluster` for each batch, in the first term's features.
  std::vector<Cluster<T>> clusters(int threads) const {
    std::vector<Cluster<T>> all(ceil_div(size(), kBatch));
    const Index width = rows.tables[0].width;
    parallel_for(parts(), threads, [&](Index part) {
      Buffer<T> points(kBatch * width);
      for (Index first = part * kPart; first < end_of(part); first += kBatch) {
        const int count = min<Index>(kBatch, size() - first);
        for (int s = 0; s < count; ++s) {
          rows.tables[0].prefetch(chosen, first + s);
          rows.tables[0].read(chosen[first + s], points.data() + s * width);
        }
        all[first / kBatch] = Cluster<T>(points.data(), width, first, count);
      }
    });
    return all;
  }

 private:
  // Sources in one thread's task.
  static constexpr Index kPart = 4 * kBatch;

  Index parts() const { return ceil_div(size(), kPart); }
  Index end_of(Index part) const { return min(size(), (part + 1) * kPart); }

  void allocate(const Table& table, Term& term) const {
    if (table.bits) {
      term.nibbles.resize(size(), parts());
      term.ones.resize(size());
    } else if (table.levels) {  // 16-bit levels are read in place
      if (table.in_bytes) term.bytes.resize(size() * 4 * table.words());
    } else {
      term.bases.resize(size());
      if (table.skip_zeros)
        term.nonzeros.resize(size(), parts());
      else
        term.dense.resize(size() * table.width);
    }
  }

  void pack(const Table& table, Term& term, Index part) const {
    if (table.bits) return list_nibbles(table, term, part);
    if (table.skip_zeros) return list_nonzeros(table, term, part);
    const T factor = table.factor();
    for (Index s = part * kPart; s < end_of(part); ++s) {
      if (table.in_bytes)
        write_bytes(table, chosen[s], kByteShift, term.bytes.data() + s * 4 * table.words());
      if (table.levels) continue;
      table.prefetch(chosen, s);
      T* row = term.dense.data() + s * table.width;
      table.read(chosen[s], row);
      for (Index k = 0, width = table.width; k < width; ++k) row[k] *= factor;
      term.bases[s] = table.base(chosen[s]);
    }
  }

  void list_nonzeros(const Table& table, Term& term, Index part) const {
    auto& store = term.nonzeros.store[part];
    store.resize((end_of(part) - part * kPart) * table.width);
    NonZero* next = store.data();
    for (Index s = part * kPart; s < end_of(part); ++s) {
      const NonZero* first = next;
      double length = 0;
      table.prefetch(chosen, s);
      table.for_each_nonzero(chosen[s], [&](Index column, double value) {
        *next++ = {std::int32_t(column), T(value)};
        length += std::abs(value);
      });
      term.nonzeros.of[s] = {first, next};
      term.bases[s] = table.base(chosen[s], length);
    }
  }

  void list_used_columns(const Table& table, Term& term) const {
    // In a narrower panel nearly all are used, and the hardware prefetches them.
    constexpr Index kLeastWidth = 64;
    if (!table.skip_zeros || table.width < kLeastWidth) return;
    std::vector<std::uint8_t> is_used(table.width);
    for (const auto nonzeros : term.nonzeros.of)
      for (const NonZero& each : nonzeros) is_used[each.column] = true;
    for (Index k = 0; k < table.width; ++k)
      if (is_used[k]) term.used_columns.push_back(k);
  }

  void list_nibbles(const Table& table, Term& term, Index part) const {
    Index most = 0;
    for (Index s = part * kPart; s < end_of(part); ++s)
      most += min<Index>(term.ones[s] = level_norm(table, chosen[s]), table.nibbles());
    auto& store = term.nibbles.store[part];
    store.resize(most);
    std::uint32_t* next = store.data();
    for (Index s = part * kPart; s < end_of(part); ++s) {
      const std::uint32_t* first = next;
      for_each_nibble(table.bits_of(chosen[s]), table.bit_words(),
                      [&](Index position, unsigned nibble) { *next++ = 16 * position + nibble; });
      term.nibbles.of[s] = {first, next};
    }
  }
};

// Chosen rows, transposed into strips in the precision T, with a copy for each pairwise term.
template <class T>
struct Targets {
  struct Term {
    // [strip][feature][target]. Where zeros are skipped, a strip is a whole panel.
    Buffer<T> strips, bases;
    Buffer<std::int32_t> level_strips, level_bases;  // [strip][word][target]
    Buffer<std::uint8_t> nibbles;                    // [panel][position][byte_of(target)]
    Buffer<LaneOf<Bits<T>>> ones;
    std::vector<InvertedIndex<T>> rare;  // one for each chunk
    double longest = 0;                  // of the rows, where dot products are guarded
  };

  const Rows& rows;
  const Index size;
  // Targets in a tile: a full panel, or one strip when there are so few.
  const Index panel;
  // Targets in one thread's task. An inverted index needs many to repay its look-ups.
  const Index chunk;
  // Sources farther than this from a panel, in the first term's squared distance, are skipped.
  const T reach;
  std::vector<Term> terms;
  Boxes<T> panel_boxes, chunk_boxes;
  // The targets' row numbers, kept only if values may have to be recomputed.
  std::vector<Index> numbers;

  Targets(const Rows& from, std::span<const Index> chosen, double squared_reach, int threads)
      : rows(from),
        size(chosen.size()),
        panel(size <= kStrip<T> && !rows.any(&Table::levels) && !rows.any(&Table::bits)
                  ? kStrip<T>
                  : kPanel<T>),
        chunk(rows.any(&Table::rare_starts) ? 2048
              : size >= 16384               ? 512
              : size > 512                  ? 128
                                            : kPanel<T>),
        reach(squared_reach),
        terms(rows.tables.size()) {
    for (std::size_t t = 0; t < terms.size(); ++t) allocate(rows.tables[t], terms[t]);
    if (std::is_same_v<T, double>) prepare_recomputing(chosen);
    if (skips()) {
      panel_boxes.resize(ceil_div(size, panel), rows.tables[0].width);
      chunk_boxes.resize(chunks(), rows.tables[0].width);
    }
    parallel_for(chunks(), threads, [&](Index c) {
      const auto part = chosen.subspan(c * chunk, min(chunk, size - c * chunk));
      for (std::size_t t = 0; t < terms.size(); ++t) pack(rows.tables[t], terms[t], c, part);
      if (skips()) enclose(c, part);
    });
  }

  Index chunks() const { return ceil_div(size, chunk); }
  bool skips() const { return reach < kInfinity; }

 private:
  void allocate(const Table& table, Term& term) const {
    const Index padded = round_up(size, panel);
    if (table.bits) {
      term.nibbles.resize(padded * table.nibbles());
      term.ones.resize(padded);
    } else if (table.levels) {
      term.level_strips.resize(padded * table.words());
      term.level_bases.resize(padded);
    } else {
      term.strips.resize(padded * table.width);
      term.bases.resize(padded);
    }
    if (table.has_rare()) term.rare.resize(chunks());
  }

  // Records what cancellation.hpp needs in order to recompute values.
  void prepare_recomputing(std::span<const Index> chosen) {
    for (std::size_t t = 0; t < terms.size(); ++t) {
      const Table& table = rows.tables[t];
      if (table.has_rare() || table.is_guarded()) numbers.assign(chosen.begin(), chosen.end());
      if (!table.is_guarded()) continue;
      for (Index row : chosen)
        terms[t].longest = max(terms[t].longest, std::sqrt(table.norms[row]));
    }
  }

  // Packs the rows of chunk c. Padding repeats the last row, so that its lanes hold ordinary
  // numbers.
  void pack(const Table& table, Term& term, Index c, std::span<const Index> part) const {
    const Index count = part.size();
    Buffer<std::uint8_t> bytes(table.in_bytes ? 4 * table.words() : 0);
    for (Index i = 0, at = c * chunk; i < round_up(count, panel); ++i, ++at) {
      const Index row = part[min(i, count - 1)];
      table.prefetch(part, i);
      if (table.bits) {
        scatter_nibbles(table, term, row, at);
      } else if (table.skip_zeros) {
        scatter_nonzeros(table, term, row, at);
      } else if (table.levels) {
        constexpr Index strip = kStrip<std::int32_t>;
        const Index words = table.words();
        // This is what kByteShift takes from each product. Any overflow wraps around, and cancels.
        const std::uint32_t lost =
            table.in_bytes ? kByteShift * write_bytes(table, row, 0, bytes.data()) : 0;
        const auto* from = table.in_bytes
                               ? bytes.data()
                               : reinterpret_cast<const std::uint8_t*>(table.levels_of(row));
        std::int32_t* to = term.level_strips.data() + at / strip * strip * words + at % strip;
        for (Index k = 0; k < words; ++k) std::memcpy(to + k * strip, from + 4 * k, sizeof *to);
        term.level_bases[at] =
            table.primitive == Primitive::kDot ? lost : level_norm(table, row) - 2 * lost;
      } else {
        if ((i + 1) % kLanes<T> == 0) transpose_rows(table, term, part, i, at);
        term.bases[at] = table.base(row);
      }
    }
    if (table.has_rare()) term.rare[c].build(table, part);
  }

  // Writes one vector's worth of rows, up to part[last], as the targets up to `at`.
  void transpose_rows(const Table& table, Term& term, std::span<const Index> part, Index last,
                      Index at) const {
    constexpr int lanes = kLanes<T>;
    constexpr Index strip = kStrip<T>;
    const Index width = table.width;
    const double *x[lanes], *center = table.center;
    for (int i = 0; i < lanes; ++i)
      x[i] = table.dense + part[min<Index>(last + 1 - lanes + i, part.size() - 1)] * width;
    T* to = term.strips.data() + at / strip * strip * width + (at + 1 - lanes) % strip;
    Index k = 0;
    for (; k + lanes <= width; k += lanes) {
      Vec<T> square[lanes];
#pragma GCC unroll 16
      for (int i = 0; i < lanes; ++i) square[i] = difference(x[i] + k, center + k);
      transpose<T>(square);
#pragma GCC unroll 16
      for (int j = 0; j < lanes; ++j) store(to + (k + j) * strip, square[j]);
    }
    for (; k < width; ++k)
      for (int i = 0; i < lanes; ++i) to[k * strip + i] = x[i][k] - center[k];
  }

  // Returns a − b, rounded to T.
  [[gnu::always_inline]] static Vec<T> difference(const double* a, const double* b) {
    typedef double Wide __attribute__((vector_size(8 * kLanes<T>), aligned(8)));
    return __builtin_convertvector(
        *reinterpret_cast<const Wide*>(a) - *reinterpret_cast<const Wide*>(b), Vec<T>);
  }

  // The next two write a row as target `at`. The first target of a panel clears it.
  void scatter_nibbles(const Table& table, Term& term, Index row, Index at) const {
    const Index place = at % kPanel<T>;
    std::uint8_t* to = term.nibbles.data() + (at - place) * table.nibbles();
    if (place == 0) std::fill_n(to, kPanel<T> * table.nibbles(), 0);
    to += byte_of<T>(place);
    for_each_nibble(table.bits_of(row), table.bit_words(),
                    [to](Index position, unsigned nibble) { to[position * kPanel<T>] = nibble; });
    term.ones[at] = level_norm(table, row);
  }

  void scatter_nonzeros(const Table& table, Term& term, Index row, Index at) const {
    const Index place = at & (panel - 1);
    T* to = term.strips.data() + (at - place) * table.width;
    if (place == 0) std::fill_n(to, panel * table.width, T(0));
    double length = 0;
    table.for_each_nonzero(row, [&](Index column, double value) {
      to[column * panel + place] = value;
      length += std::abs(value);
    });
    term.bases[at] = table.base(row, length);
  }

  // Computes the bounding boxes of chunk c and of its panels.
  void enclose(Index c, std::span<const Index> part) {
    Buffer<T> point(round_up(rows.tables[0].width, kLanes<T>), 0);
    for (Index first = 0, count = part.size(); first < count; first += panel) {
      const Index box = (c * chunk + first) / panel;
      for (Index row : part.subspan(first, min(panel, count - first))) {
        rows.tables[0].read(row, point.data());
        panel_boxes.include(box, point.data());
      }
      for (const T* corner : panel_boxes.corners(box)) chunk_boxes.include(c, corner);
    }
  }
};

}  // namespace maxmargin
