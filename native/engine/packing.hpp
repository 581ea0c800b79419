// The two sides of a tile. Sources are read one number at a time, targets a vector at a time.
#pragma once

#include <algorithm>
#include <bit>

#include "common/threads.hpp"
#include "engine/rows.hpp"

namespace maxmargin {

// A strip is the targets that share registers in the dense loops; a panel is those of one tile.
template <class T>
inline constexpr Index kStrip = 2 * kLanes<T>;
template <class T>
inline constexpr Index kPanel = 4 * kStrip<T>;

inline std::int32_t level_norm(const Table& table, Index row) {
  return std::int32_t(std::llround(table.norms[row] / (table.quantum * table.quantum)));
}

template <class T>
struct Sources {
  struct NonZero {
    std::int32_t column;
    T value;
  };
  struct Term {
    Buffer<T> dense, bases;
    Buffer<NonZero> nonzeros;
    std::vector<Index> starts;
  };

  const Rows& rows;
  std::vector<Index> chosen;
  std::vector<Term> terms;

  Sources(const Rows& from, std::span<const Index> which)
      : rows(from), chosen(which.begin(), which.end()) {
    for (const Table& table : rows.tables) terms.push_back(pack(table));
  }

  Index size() const { return chosen.size(); }

 private:
  Term pack(const Table& table) const {
    Term term;
    if (table.levels) return term;  // read in place
    term.dense.resize(size() * table.width);
    for (Index s = 0; s < size(); ++s) {
      table.read(chosen[s], term.dense.data() + s * table.width);
      term.bases.push_back(table.base(chosen[s]));
    }
    if (!table.skip_zeros) return term;
    const Index zeros = std::count(term.dense.begin(), term.dense.end(), T(0));
    term.nonzeros.resize(term.dense.size() - zeros + 1);
    term.starts.push_back(0);
    for (Index s = 0, kept = 0; s < size(); ++s) {
      for (Index k = 0; k < table.width; ++k) {
        term.nonzeros[kept] = {std::int32_t(k), term.dense[s * table.width + k]};
        kept += term.nonzeros[kept].value != 0;
      }
      term.starts.push_back(kept);
    }
    return term;
  }
};

// For each rare column, the targets of one chunk that have it.
template <class T>
class InvertedIndex {
 public:
  struct Posting {
    std::int32_t target;
    T value;
  };

  void build(const Table& table, std::span<const Index> chosen) {
    Index entries = 0;
    for (Index row : chosen) entries += table.rare_starts[row + 1] - table.rare_starts[row];
    buckets_.assign(std::bit_ceil(std::size_t(entries / 4 + 16)), {});
    for_each_entry(table, chosen, [&](Index, Index column, double) { ++insert(column).end; });
    std::uint32_t next = 0;
    for (Bucket& bucket : buckets_) {
      bucket.begin = next;
      next += std::exchange(bucket.end, next);
    }
    postings_.resize(entries);
    for_each_entry(table, chosen, [&](Index target, Index column, double value) {
      postings_[buckets_[locate(column)].end++] = {std::int32_t(target), T(value)};
    });
  }

  std::span<const Posting> find(Index column) const {
    const Bucket& bucket = buckets_[locate(column)];
    return {postings_.data() + bucket.begin, bucket.end - bucket.begin};
  }

 private:
  static constexpr Index kEmpty = -1;
  struct Bucket {
    Index column = kEmpty;
    std::uint32_t begin = 0, end = 0;
  };

  template <class Visit>
  static void for_each_entry(const Table& table, std::span<const Index> chosen, Visit visit) {
    for (std::size_t t = 0; t < chosen.size(); ++t)
      for (Index e = table.rare_starts[chosen[t]]; e < table.rare_starts[chosen[t] + 1]; ++e)
        visit(t, table.rare_columns[e], table.rare_values[e]);
  }

  std::size_t locate(Index column) const {
    const std::size_t mask = buckets_.size() - 1;
    std::size_t at = (std::uint64_t(column) * 0x9E3779B97F4A7C15u >> 32) & mask;
    while (buckets_[at].column != column && buckets_[at].column != kEmpty) at = (at + 1) & mask;
    return at;
  }

  Bucket& insert(Index column) {
    if (2 * used_ >= buckets_.size())
      for (const Bucket& old : std::exchange(buckets_, std::vector<Bucket>(2 * buckets_.size())))
        if (old.column != kEmpty) buckets_[locate(old.column)] = old;
    Bucket& bucket = buckets_[locate(column)];
    used_ += std::exchange(bucket.column, column) == kEmpty;
    return bucket;
  }

  std::vector<Bucket> buckets_;
  std::size_t used_ = 0;
  Buffer<Posting> postings_;
};

// Axis-aligned boxes around groups of targets, for bounding a source's distance to all of them.
template <class T>
class Boxes {
 public:
  void resize(Index count, Index width) {
    width_ = width;
    low_.assign(count * width, kInfinity);
    high_.assign(count * width, -kInfinity);
  }

  void include(Index box, const T* point) {
    for (Index k = 0, at = box * width_; k < width_; ++k, ++at) {
      low_[at] = min(low_[at], point[k]);
      high_[at] = max(high_[at], point[k]);
    }
  }

  T squared_distance(Index box, const T* point) const {
    const T *low = low_.data() + box * width_, *high = high_.data() + box * width_;
    const auto outside = [](auto x, auto lo, auto hi) { return x - min(max(x, lo), hi); };
    Vec<T> sum{};
    Index k = 0;
    for (; k + kLanes<T> <= width_; k += kLanes<T>) {
      const Vec<T> gap = outside(load(point + k), load(low + k), load(high + k));
      sum += gap * gap;
    }
    T total = sum_of(sum);
    for (; k < width_; ++k) {
      const T gap = outside(point[k], low[k], high[k]);
      total += gap * gap;
    }
    return total;
  }

 private:
  Index width_ = 0;
  Buffer<T> low_, high_;
};

template <class T>
struct Targets {
  struct Term {
    Buffer<T> strips, bases;                         // [strip][feature][target]
    Buffer<std::int32_t> level_strips, level_norms;  // [strip][pair of features][target]
    std::vector<InvertedIndex<T>> rare;              // one for each chunk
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

  Targets(const Rows& from, std::span<const Index> chosen, double squared_reach, int threads)
      : rows(from),
        size(chosen.size()),
        panel(size <= kStrip<T> && !any(&Table::levels) ? kStrip<T> : kPanel<T>),
        chunk(any(&Table::rare_starts) ? 2048
              : size >= 16384          ? 512
                                       : 128),
        reach(squared_reach),
        terms(rows.tables.size()) {
    for (std::size_t t = 0; t < terms.size(); ++t) allocate(rows.tables[t], terms[t]);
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
  template <class Member>
  bool any(Member member) const {
    return std::ranges::any_of(rows.tables, [&](const Table& t) { return t.*member != nullptr; });
  }

  void allocate(const Table& table, Term& term) const {
    const Index padded = round_up(size, panel);
    if (table.levels) {
      term.level_strips.resize(padded * table.level_pairs());
      term.level_norms.resize(padded);
    } else {
      term.strips.resize(padded * table.width);
      term.bases.resize(padded);
    }
    if (table.has_rare()) term.rare.resize(chunks());
  }

  // Padding repeats the last row, so that its lanes hold ordinary numbers.
  void pack(const Table& table, Term& term, Index c, std::span<const Index> part) const {
    const Index count = part.size();
    for (Index i = 0, at = c * chunk; i < round_up(count, panel); ++i, ++at) {
      const Index row = part[min(i, count - 1)];
      if (table.levels) {
        constexpr Index strip = kStrip<std::int32_t>;
        const Index pairs = table.level_pairs();
        std::int32_t* to = term.level_strips.data() + at / strip * strip * pairs + at % strip;
        for (Index k = 0; k < pairs; ++k)
          std::memcpy(to + k * strip, table.levels + 2 * (row * pairs + k), sizeof *to);
        term.level_norms[at] = level_norm(table, row);
      } else {
        constexpr Index strip = kStrip<T>;
        table.read(row, term.strips.data() + at / strip * strip * table.width + at % strip, strip);
        term.bases[at] = table.base(row);
      }
    }
    if (table.has_rare()) term.rare[c].build(table, part);
  }

  void enclose(Index c, std::span<const Index> part) {
    Buffer<T> point(rows.tables[0].width);
    for (std::size_t i = 0; i < part.size(); ++i) {
      rows.tables[0].read(part[i], point.data());
      panel_boxes.include((c * chunk + i) / panel, point.data());
      chunk_boxes.include(c, point.data());
    }
  }
};

}  // namespace maxmargin
