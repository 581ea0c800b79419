// An inverted index, for the products of sparse rows in their rare columns.
#pragma once

#include <bit>

#include "engine/tiles/rows.hpp"

namespace maxmargin {

// A hash table from each rare column to the targets of one chunk that are non-zero in it.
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

  // Calls visit(i, postings) for each of the columns in turn. Buckets and then postings are
  // prefetched for a run of columns, since one look-up after another would wait for memory twice.
  template <class Visit>
  void for_each_list(std::span<const Index> columns, Visit visit) const {
    constexpr Index kRun = 32;
    for (Index first = 0, count = columns.size(); first < count; first += kRun) {
      const Index end = min(first + kRun, count);
      for (Index i = first; i < end; ++i) __builtin_prefetch(&buckets_[home_of(columns[i])]);
      struct {
        Index i;
        const Bucket* bucket;
      } found[kRun];
      Index kept = 0;
      for (Index i = first; i < end; ++i) {
        const Bucket& bucket = buckets_[locate(columns[i])];
        __builtin_prefetch(postings_.data() + bucket.begin);
        found[kept] = {i, &bucket};
        kept += bucket.end > bucket.begin;
      }
      for (const auto [i, bucket] : std::span(found, kept))
        visit(i, std::span(postings_.data() + bucket->begin, bucket->end - bucket->begin));
    }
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

  std::size_t home_of(Index column) const {
    return (std::uint64_t(column) * 0x9E3779B97F4A7C15u >> 32) & (buckets_.size() - 1);
  }

  // Returns the column's bucket, or the empty one where it would go, by linear probing.
  std::size_t locate(Index column) const {
    const std::size_t mask = buckets_.size() - 1;
    std::size_t at = home_of(column);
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

}  // namespace maxmargin
