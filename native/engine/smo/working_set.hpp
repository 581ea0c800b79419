// Working-set selection and the test for shrinking: two scans of all the variables.
//
// `select_working_set` takes the worst violators from the up and low sets, and `active_set` finds
// the variables that remain after shrinking. Both follow Joachims (1999), "Making large-scale SVM
// learning practical". The second-order choice of a pair within the working set is in smo.hpp.
#pragma once

#include <bit>
#include <span>

#include "common/threads.hpp"
#include "engine/smo/variables.hpp"

namespace maxmargin {

// Keeps the `count` highest scores offered, with their indices. Ties go to the lower index.
class TopK {
 public:
  // Only a score above this is kept.
  double threshold = -kInfinity;

  explicit TopK(Index count) : count_(count) { entries_.reserve(2 * count); }

  void offer(double score, Index index) {
    if (!(score > threshold)) return;
    entries_.emplace_back(-score, index);
    if (Index(entries_.size()) == 2 * count_) trim();
  }

  // Merges in the best scores of a later range of indices.
  void merge(TopK& later) {
    later.trim();
    entries_.insert(entries_.end(), later.entries_.begin(), later.entries_.end());
    trim();
  }

  // Returns pairs of the negated score and the index, best first.
  const std::vector<std::pair<double, Index>>& ranked() {
    trim();
    std::sort(entries_.begin(), entries_.end());
    return entries_;
  }

 private:
  void trim() {
    if (Index(entries_.size()) <= count_) return;
    std::nth_element(entries_.begin(), entries_.begin() + count_ - 1, entries_.end());
    entries_.resize(count_);
    threshold = -entries_.back().first;
  }

  Index count_;
  std::vector<std::pair<double, Index>> entries_;
};

// Offers variable i to the two sides of its group g, which are its up set and its low set.
// sides[2 g] ranks the up gradients, and sides[2 g + 1] the negated low gradients.
inline void offer(const Variables& v, Index i, std::vector<TopK>& sides) {
  sides[2 * v.group(i)].offer(v.up_gradient(i), i);
  sides[2 * v.group(i) + 1].offer(-v.low_gradient(i), i);
}

// Offers the variables from `begin` to `end`, comparing a vector of them at a time with the sides'
// thresholds.
inline void scan(const Variables& v, Index begin, Index end, std::vector<TopK>& sides) {
  constexpr int lanes = kLanes<double>;
  const int second = v.split ? 2 : 0;
  Index i = begin;
  for (; i + lanes <= end; i += lanes) {
    const auto [up, low] = v.one_sided_gradients(i);
    const auto upper = load(v.upper + i);
    const auto threshold = [&](int side) {
      return upper > 0 ? splat(sides[side].threshold) : splat(sides[second + side].threshold);
    };
    const auto matters = (up > threshold(0)) | (-low > threshold(1));
    if (fold(matters, std::bit_or<>{})[0])
      for (int lane = 0; lane < lanes; ++lane)
        if (matters[lane]) offer(v, i + lane, sides);
  }
  for (; i < end; ++i) offer(v, i, sides);
}

// Returns an empty TopK for each side, with a threshold that about twice `count` variables should
// pass, judging by a sample. Most offers are then refused at once. If too few pass, the working set
// is only a little smaller.
inline std::vector<TopK> sides_with_thresholds(const Variables& v, Index count) {
  constexpr Index kRank = 8;
  std::vector<TopK> sides(2 * v.groups(), TopK(count));
  if (count < 8 * kRank || v.size < 8 * count) return sides;
  std::vector<TopK> sample(sides.size(), TopK(kRank));
  for (Index i = 0; i < v.size; i += 2 * count / kRank + 1) offer(v, i, sample);
  for (std::size_t side = 0; side < sides.size(); ++side)
    if (const auto& rank = sample[side].ranked(); Index(rank.size()) == kRank)
      sides[side].threshold = std::nextafter(-rank.back().first, -kInfinity);
  return sides;
}

// A working set, and each group's largest up gradient and least low gradient.
struct Selection {
  std::vector<Index> working_set;  // ascending
  PerGroup max_up{-kInfinity, -kInfinity}, min_low{kInfinity, kInfinity};
};

// Selects a working set of about `size` variables: those in `kept`, and then the worst violators of
// each side in turn. The worst of each side is always included.
inline Selection select_working_set(const Variables& v, Index size, std::span<const Index> kept,
                                    int threads) {
  constexpr Index kPart = 1 << 13;
  const int side_count = 2 * v.groups();
  const std::vector<TopK> empty = sides_with_thresholds(v, ceil_div(size, side_count));
  // The result does not depend on how the variables are divided among threads.
  const Index part_count = std::clamp<Index>(v.size / kPart, 1, threads);
  std::vector<std::vector<TopK>> parts(part_count, empty);
  parallel_for(part_count, threads, [&](Index p) {
    scan(v, v.size * p / part_count, v.size * (p + 1) / part_count, parts[p]);
  });

  Selection result;
  // A bit for each variable, from which the working set is read in order without a sort.
  std::vector<std::uint64_t> taken(ceil_div(v.size, 64));
  Index taken_count = 0;
  const auto take = [&](Index i) {
    taken_count += !(taken[i / 64] >> i % 64 & 1);
    taken[i / 64] |= std::uint64_t{1} << i % 64;
  };
  for (Index i : kept) take(i);
  std::vector<std::vector<std::pair<double, Index>>> ranks;
  for (int side = 0; side < side_count; ++side) {
    for (Index p = 1; p < part_count; ++p) parts[0][side].merge(parts[p][side]);
    ranks.push_back(parts[0][side].ranked());
    if (ranks[side].empty()) continue;
    const double best = ranks[side][0].first;
    side % 2 ? result.min_low[side / 2] = best : result.max_up[side / 2] = -best;
  }
  for (Index place = 0; place < size && (place == 0 || taken_count < size); ++place)
    for (const auto& rank : ranks)
      if (place < Index(rank.size())) take(rank[place].second);
  result.working_set.reserve(taken_count);
  for (std::size_t word = 0; word < taken.size(); ++word)
    for (std::uint64_t bits = taken[word]; bits; bits &= bits - 1)
      result.working_set.push_back(64 * word + std::countr_zero(bits));
  return result;
}

// The test for shrinking. Returns the variables that may be part of a violating pair: those whose
// up gradient may be at least `low`, or whose low gradient may be at most `high`. `error` bounds
// the error of each residual, and may be null.
inline std::vector<Index> active_set(const Variables& v, const double* error, PerGroup low,
                                     PerGroup high) {
  std::vector<Index> found(v.size + 1);
  Index count = 0;
  const auto is_active = []<class V>(V up_gradient, V low_gradient, V slack, V least, V most) {
    return ((up_gradient > -kInfinity) & (up_gradient + slack >= least)) |
           ((low_gradient < kInfinity) & (low_gradient - slack <= most));
  };
  constexpr int lanes = kLanes<double>;
  Index i = 0;
  for (; i + lanes <= v.size; i += lanes) {
    const auto [ups, lows] = v.one_sided_gradients(i);
    const auto upper = load(v.upper + i);
    const auto of_group = [&](PerGroup ends) {
      return upper > 0 ? splat(ends[0]) : splat(ends[v.split]);
    };
    const auto in = is_active(ups, lows, error ? load(error + i) : Vec<double>{}, of_group(low),
                              of_group(high));
    for (int lane = 0; lane < lanes; ++lane) {
      found[count] = i + lane;
      count -= in[lane];
    }
  }
  for (; i < v.size; ++i) {
    found[count] = i;
    count += is_active(v.up_gradient(i), v.low_gradient(i), error ? error[i] : 0, low[v.group(i)],
                       high[v.group(i)]);
  }
  found.resize(count);
  return found;
}

}  // namespace maxmargin
