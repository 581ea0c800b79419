// What the class pairs of a fit share, between threads too: each class's packed rows, and the
// kernel values within each class.
//
// A pair's matrix is [[A, B], [Bᵀ, D]]. A and D lie within one class, and serve every pair of that
// class. A value has the same bits whoever computes it, so the order of the pairs does not matter.
#pragma once

#include <deque>
#include <optional>
#include <shared_mutex>

#include "engine/smo/kernel_cache.hpp"

namespace maxmargin {

template <class T>
class ClassCache {
 public:
  using Span = std::span<const Index>;
  // The numbers of two classes.
  using Pair = std::array<Index, 2>;

  // Class c has the rows from edges[c] to edges[c + 1]. Values are kept as they are first computed,
  // and the oldest go once they fill `bytes`.
  ClassCache(const Rows& kernel, Span edges, Span rows, double bytes)
      : kernel_(kernel),
        classes_(edges.size() - 1),
        class_of_(kernel.size()),
        kept_(kernel.size()),
        room_(bytes / sizeof(T)) {
    Index values = 0, longest = 0;
    for (std::size_t c = 0; c < classes_.size(); ++c) {
      classes_[c].rows.assign(rows.begin() + edges[c], rows.begin() + edges[c + 1]);
      for (Index row : classes_[c].rows) class_of_[row] = c;
      values += size_of(c) * size_of(c);
      longest = max(longest, size_of(c));
    }
    block_size_ =
        max(longest, Index(min<double>(room_, min<Index>(values, kBlockBytes / sizeof(T)))));
  }

  const Rows& kernel() const { return kernel_; }

  // Returns the two classes, if these rows are one whole class and then another.
  std::optional<Pair> pair_of(Span own) const {
    const Pair pair{class_of_[own.front()], class_of_[own.back()]};
    const auto &first = classes_[pair[0]].rows, &second = classes_[pair[1]].rows;
    const bool is_pair = own.size() == first.size() + second.size() &&
                         std::equal(first.begin(), first.end(), own.begin()) &&
                         std::equal(second.begin(), second.end(), own.begin() + first.size());
    return is_pair ? std::optional(pair) : std::nullopt;
  }

  // Writes the pair's kernel row of each row chosen[s] to row_of(s). Returns how many values it
  // computed.
  template <class RowOf>
  Index store_pair_rows(Pair pair, Span chosen, int threads, RowOf row_of) {
    const Index split = size_of(pair[0]);
    return store_against(pair[0], chosen, threads, row_of) +
           store_against(pair[1], chosen, threads, [&](Index s) { return row_of(s) + split; });
  }

  // Writes the pair's whole matrix, and computes B once for both of its places. Returns how many
  // values it computed.
  Index store_pair_gram(Pair pair, int threads, T* out, Index stride) {
    const Span first = classes_[pair[0]].rows, second = classes_[pair[1]].rows;
    const Index split = first.size();
    T* const below = out + split * stride;
    Index computed =
        store_pair_rows(pair, first, threads, [&](Index s) { return out + s * stride; });
    transpose(out + split, split, second.size(), stride, below);
    return computed + store_against(pair[1], second, threads,
                                    [&](Index s) { return below + s * stride + split; });
  }

  // The memory of a pair's own cache. It passes from pair to pair, which saves the page faults of
  // new memory.
  struct PairStorage {
    Buffer<T> values;
    // How many of the values have been in use. The blocks leave room for these.
    Index touched = 0;
  };

  PairStorage take_storage(Index values) {
    std::unique_lock lock(keeping_);
    while (!spares_.empty()) {
      PairStorage spare = std::move(spares_.back());
      spares_.pop_back();
      if (Index(spare.values.size()) >= values) return spare;
      room_ += spare.touched;
    }
    return {Buffer<T>(values)};
  }

  void give_back(PairStorage storage) {
    std::unique_lock lock(keeping_);
    spares_.push_back(std::move(storage));
  }

  // Makes room for a pair to use the first `values` of its storage.
  void touch(PairStorage& storage, Index values) {
    if (values <= storage.touched) return;
    std::unique_lock lock(keeping_);
    room_ -= values - std::exchange(storage.touched, values);
    evict(0);
  }

  // Records how many of a solved pair's rows are support vectors.
  void record(Index size, Index support) { surplus_ += support - Index(kMostlySupport * size); }

  // Returns whether `store_pair_gram` should beat rows on demand, judging by the pairs so far.
  // Those depend on the threads' timing, so both ways must give the same bits.
  bool prefers_whole() const {
    return surplus_ > 0 && std::ranges::none_of(kernel_.tables, may_be_asymmetric);
  }

 private:
  // With this fraction of support vectors, rows on demand cost as much as the whole matrix.
  static constexpr double kMostlySupport = 0.4;

  // Values are stored and evicted in blocks of a huge page.
  static constexpr Index kBlockBytes = 2 << 20;

  struct Class {
    std::vector<Index> rows;
    std::mutex packing;
    std::optional<Targets<T>> targets;
  };

  struct Block {
    Buffer<T> values;
    Index used = 0;
    std::vector<Index> rows = {};
  };

  // Returns whether a term may round differently for (x, y) and (y, x). See cancellation.hpp.
  static bool may_be_asymmetric(const Table& table) {
    return table.is_guarded() || (table.has_rare() && table.primitive != Primitive::kDot &&
                                  table.primitive != Primitive::kExpandedDistance);
  }

  Index size_of(Index c) const { return classes_[c].rows.size(); }

  const Targets<T>& targets_of(Index c, int threads) {
    Class& own = classes_[c];
    std::lock_guard lock(own.packing);
    if (!own.targets) own.targets.emplace(kernel_, own.rows, kInfinity, threads);
    return *own.targets;
  }

  // Writes K(chosen[s], class c) to row_of(s). Returns how many values it computed.
  template <class RowOf>
  Index store_against(Index c, Span chosen, int threads, RowOf row_of) {
    const Index size = size_of(c);
    std::vector<Index> due;
    std::vector<T*> places;
    due.reserve(chosen.size()), places.reserve(chosen.size());
    std::shared_lock reading(keeping_);
    for (std::size_t s = 0; s < chosen.size(); ++s) {
      const Index row = chosen[s];
      if (class_of_[row] == c && kept_[row])
        std::copy_n(kept_[row], size, row_of(s));
      else
        due.push_back(row), places.push_back(row_of(s));
    }
    reading.unlock();
    if (due.empty()) return 0;
    store_rows(Sources<T>(kernel_, due, threads), targets_of(c, threads), threads,
               [&](Index s) { return places[s]; });
    for (std::size_t s = 0; s < due.size(); ++s)
      if (class_of_[due[s]] == c) keep(due[s], places[s], size);
    return due.size() * size;
  }

  // Keeps a copy of a row's values, unless another thread did or there is no room.
  void keep(Index row, const T* values, Index size) {
    std::unique_lock lock(keeping_);
    if (kept_[row]) return;
    if (blocks_.empty() || blocks_.back().used + size > block_size_) {
      if (!evict(block_size_)) return;
      blocks_.push_back({Buffer<T>(block_size_)});
    }
    Block& block = blocks_.back();
    T* const to = block.values.data() + std::exchange(block.used, block.used + size);
    std::copy_n(values, size, to);
    block.rows.push_back(row);
    kept_[row] = to;
  }

  // Drops the oldest blocks until this many more values fit, and returns whether they do.
  bool evict(Index values) {
    const auto fits = [&] { return Index(blocks_.size()) * block_size_ + values <= room_; };
    for (; !blocks_.empty() && !fits(); blocks_.pop_front())
      for (Index row : blocks_.front().rows) kept_[row] = nullptr;
    return fits();
  }

  const Rows& kernel_;
  std::vector<Class> classes_;
  // The class of each of the kernel's rows.
  std::vector<Index> class_of_;
  Index block_size_;
  // It guards the next four.
  std::shared_mutex keeping_;
  // Each row's values within its class, or null.
  std::vector<const T*> kept_;
  std::deque<Block> blocks_;
  std::vector<PairStorage> spares_;
  // How many values the blocks may hold.
  double room_;
  // The support vectors so far, beyond the fraction `kMostlySupport` of the rows.
  std::atomic<Index> surplus_ = 0;
};

// The kernel cache of one large pair. The class cache fills it, and gives up the memory that it
// uses.
template <class T>
class PairCache : public RowCache<T> {
 public:
  using Span = std::span<const Index>;
  using Storage = typename ClassCache<T>::PairStorage;

  // It counts no value that was copied from the class cache.
  Index values_computed = 0;

  // `storage` is from `classes.take_storage`, for `capacity` padded rows.
  PairCache(Storage storage, Index capacity, std::vector<double> diagonal, ClassCache<T>& classes,
            Span rows, int threads)
      : RowCache<T>(storage.values.data(), capacity, std::move(diagonal), kGroup,
                    [this](Span wanted, Span slots) { fill(wanted, slots); }),
        storage_(std::move(storage)),
        classes_(classes),
        rows_(rows.begin(), rows.end()),
        pair_(classes.pair_of(rows).value()),
        threads_(threads) {}
  PairCache(const PairCache&) = delete;
  ~PairCache() { classes_.give_back(std::move(storage_)); }

 private:
  void fill(Span wanted, Span slots) {
    const Index stride = round_up(rows_.size(), kRowPadding);
    classes_.touch(storage_, (std::ranges::max(slots) + 1) * stride);
    std::vector<Index> chosen;
    for (Index variable : wanted) chosen.push_back(rows_[variable]);
    values_computed += classes_.store_pair_rows(
        pair_, chosen, threads_, [&](Index s) { return &storage_.values[slots[s] * stride]; });
  }

  Storage storage_;
  ClassCache<T>& classes_;
  const std::vector<Index> rows_;
  const typename ClassCache<T>::Pair pair_;
  const int threads_;
};

}  // namespace maxmargin
