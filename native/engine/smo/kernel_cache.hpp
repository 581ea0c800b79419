// The kernel cache: rows of the kernel matrix are computed on demand, and the least recently used
// are evicted when the cache is full.
#pragma once

#include "engine/tiles/products.hpp"

namespace maxmargin {

// Rows are padded to a multiple of this, so that any build's loops can read whole vectors.
inline constexpr Index kRowPadding = 64;

// Holds up to `capacity` padded rows in storage that the caller owns. A slot is one row's place.
template <class T>
class RowCache {
 public:
  // Computes the kernel row of variables[k] into slots[k], for each k.
  using Fill = std::function<void(std::span<const Index> variables, std::span<const Index> slots)>;

  const std::vector<double> diagonal;
  // How many rows are worth computing in one call.
  const Index batch;
  Index rows_computed = 0;
  // If set, it computes all rows into the slots of their own numbers, faster than `Fill` would.
  std::function<void()> fill_whole;

  RowCache(T* storage, Index capacity, std::vector<double> diagonal_values, Index batch_size,
           Fill fill)
      : diagonal(std::move(diagonal_values)),
        batch(batch_size),
        storage_(storage),
        stride_(round_up(size(), kRowPadding)),
        fill_(std::move(fill)),
        slot_of_(size(), kAbsent),
        variable_in_(capacity, kAbsent),
        last_used_(capacity, 0) {}

  // Marks every row as cached, for storage that already holds them all in order.
  void take_as_filled() {
    std::iota(slot_of_.begin(), slot_of_.end(), 0);
    variable_in_ = slot_of_;
  }

  // Caches every row by `fill_whole`. Rows that were cached before move.
  void fetch_whole() {
    std::exchange(fill_whole, nullptr)();
    for (Index i = 0; i < size(); ++i) pad(i);
    take_as_filled();
    rows_computed += size();
  }

  Index size() const { return diagonal.size(); }
  Index capacity() const { return variable_in_.size(); }
  bool holds(Index variable) const { return slot_of_[variable] != kAbsent; }
  const T* row(Index variable) const { return storage_ + slot_of_[variable] * stride_; }

  // Makes sure that these variables' rows are cached. They must be distinct, and no more than the
  // capacity.
  void fetch(std::span<const Index> variables) {
    ++clock_;
    std::vector<Index> missing;
    for (Index variable : variables) {
      if (holds(variable))
        last_used_[slot_of_[variable]] = clock_;
      else
        missing.push_back(variable);
    }
    if (missing.empty()) return;
    const std::vector<Index> slots = vacate(missing.size());
    fill_(missing, slots);
    for (std::size_t i = 0; i < slots.size(); ++i) {
      pad(slots[i]);
      slot_of_[missing[i]] = slots[i];
      variable_in_[slots[i]] = missing[i];
      last_used_[slots[i]] = clock_;
    }
    rows_computed += missing.size();
  }

  // sums += K(all, variables) × coefficients.
  void accumulate(std::span<const Index> variables, const Coefficients<T>& coefficients,
                  const Sums& sums, int threads) {
    fetch(variables);
    constexpr Index chunk = 1024, line = 64 / sizeof(T);
    const Index sources = variables.size();
    if (sources * size() < kParallelWork) threads = 1;
    parallel_for(ceil_div(size(), chunk), threads, [&](Index c) {
      const Index begin = c * chunk, end = min(size(), begin + chunk);
      for (Index first = 0; first < sources; first += kBatch) {
        const Index count = min<Index>(kBatch, sources - first);
        const T* rows[kBatch];
        for (Index s = 0; s < count; ++s) rows[s] = row(variables[first + s]) + begin;
        // The hardware cannot prefetch this many rows at once. So the next batch is prefetched
        // here, one row after another, at the pace at which this one is read.
        Index next = first + kBatch, ahead = begin;
        for (Index at = begin; at < end; at += kPanel<T>) {
          for (Index s = 0; s < count && next < sources; ++s) {
            for (Index t = 0; t < kPanel<T>; t += line)
              __builtin_prefetch(row(variables[next]) + ahead + t, 0, 2);
            if ((ahead += kPanel<T>) >= end) ahead = begin, ++next;
          }
          add_batch<T>(coefficients.batches[first / kBatch], rows, sums, at, kPanel<T>);
          for (Index s = 0; s < count; ++s) rows[s] += kPanel<T>;
        }
      }
    });
  }

  // Returns the positions in `variables` of those whose rows are not cached.
  std::vector<Index> missing(std::span<const Index> variables) const {
    std::vector<Index> positions;
    for (std::size_t a = 0; a < variables.size(); ++a)
      if (!holds(variables[a])) positions.push_back(a);
    return positions;
  }

  // Writes K(variables, variables) to padded rows. By symmetry, a value is known if either of its
  // rows is cached. `rest` has the others: the padded matrix among the missing variables.
  void gather(std::span<const Index> variables, const T* rest, T* out, int threads) const {
    const Index count = variables.size(), stride = round_up(count, kRowPadding);
    const std::vector<Index> absent = missing(variables);
    const Index absent_count = absent.size(), rest_stride = round_up(absent_count, kRowPadding);
    // Nearly every read misses the processor's cache, so gather the upper triangle and mirror it.
    parallel_for(count, threads, [&](Index a) {
      T* to = out + a * stride;
      const Index earlier = std::lower_bound(absent.begin(), absent.end(), a) - absent.begin();
      std::fill(to + count, to + stride, T(0));
      if (!holds(variables[a])) {
        for (Index b = earlier; b < absent_count; ++b)
          to[absent[b]] = rest[earlier * rest_stride + b];
        return;
      }
      const T* from = row(variables[a]);
      for (Index b = 0; b < earlier; ++b) out[absent[b] * stride + a] = from[variables[absent[b]]];
      for (Index b = a; b < count; ++b) to[b] = from[variables[b]];
    });
    mirror(out, count, stride, threads);
  }

 private:
  static constexpr Index kAbsent = -1;

  void pad(Index slot) { std::fill_n(storage_ + slot * stride_ + size(), stride_ - size(), T(0)); }

  // Frees `count` slots and returns them, evicting the least recently used rows. Unused slots come
  // first and in order, so that memory is touched only as it is needed.
  std::vector<Index> vacate(Index count) {
    const bool room = rows_computed + count <= capacity();
    std::vector<Index> slots(room ? count : capacity());
    std::iota(slots.begin(), slots.end(), room ? rows_computed : 0);
    if (room) return slots;
    const auto key = [&](Index slot) { return std::pair(last_used_[slot], slot); };
    std::partial_sort(slots.begin(), slots.begin() + count, slots.end(),
                      [&](Index a, Index b) { return key(a) < key(b); });
    slots.resize(count);
    for (Index slot : slots)
      if (variable_in_[slot] != kAbsent)
        slot_of_[std::exchange(variable_in_[slot], kAbsent)] = kAbsent;
    return slots;
  }

  T* const storage_;
  const Index stride_;
  const Fill fill_;
  std::vector<Index> slot_of_, variable_in_, last_used_;
  Index clock_ = 0;
};

}  // namespace maxmargin
