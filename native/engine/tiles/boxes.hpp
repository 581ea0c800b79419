// Bounding boxes of groups of targets. A tile is skipped if its sources are so far from the box
// that a Gaussian kernel's values are negligible.
#pragma once

#include "engine/tiles/rows.hpp"

namespace maxmargin {

// The sources that are in registers together. Six sources by two vectors of targets fill the
// sixteen registers of AVX2.
inline constexpr int kGroup = 6;
// The most sources in one tile.
inline constexpr int kBatch = 4 * kGroup;

// The sources of a tile, by position in their `Sources`.
struct Batch {
  Index members[kBatch];
  int count = 0;

  // Returns member i. Past the end it repeats the last, so that loops can take whole groups.
  Index operator[](int i) const { return members[min(i, count - 1)]; }
};

// A batch of sources, arranged so that all their distances from a box are computed at once.
// Neighbors agree in many features, such as indicators, and those are measured once for the whole
// batch.
template <class T>
struct Cluster {
  static constexpr Index kSlots = round_up(kBatch, kLanes<T>);

  Index first = 0;
  int count = 0;
  Buffer<T> common, is_common;  // by feature
  std::vector<Index> varying;
  Buffer<T> values;  // [varying feature][source]

  Cluster() = default;
  // `sources` points at the batch's own rows.
  Cluster(const T* sources, Index width, Index first_source, int source_count)
      : first(first_source),
        count(source_count),
        common(round_up(width, kLanes<T>), 0),
        is_common(common) {
    varying.reserve(width);
    values.reserve(width * kSlots);
    for (Index k = 0; k < width; ++k) {
      const auto value = [&](Index s) { return sources[min<Index>(s, count - 1) * width + k]; };
      bool same = true;
      for (Index s = 1; s < count && same; ++s) same = value(s) == value(0);
      common[k] = value(0);
      is_common[k] = same;
      if (same) continue;
      varying.push_back(k);
      values.resize(varying.size() * kSlots);
      T* to = &values[values.size() - kSlots];
      for (Index s = 0; s < kSlots; ++s) to[s] = value(s);
    }
  }
};

// Axis-aligned boxes.
template <class T>
class Boxes {
 public:
  void resize(Index count, Index width) {
    stride_ = round_up(width, lanes);
    low_.assign(count * stride_, std::numeric_limits<T>::max());
    high_.assign(count * stride_, std::numeric_limits<T>::lowest());
  }

  // Grows a box to contain the point, which must be padded with zeros to whole vectors.
  void include(Index box, const T* point) {
    for (Index k = 0, at = box * stride_; k < stride_; k += lanes, at += lanes) {
      store(&low_[at], min(load(&low_[at]), load(point + k)));
      store(&high_[at], max(load(&high_[at]), load(point + k)));
    }
  }

  std::array<const T*, 2> corners(Index box) const {
    return {low_.data() + box * stride_, high_.data() + box * stride_};
  }

  // Returns the sources whose squared distance from the box is at most `reach`.
  Batch within(T reach, Index box, const Cluster<T>& cluster) const {
    const auto [low, high] = corners(box);
    const auto outside = [](Vec<T> x, Vec<T> lo, Vec<T> hi) { return x - min(max(x, lo), hi); };
    Vec<T> common{};
    for (Index k = 0; k < stride_; k += lanes) {
      const Vec<T> gap = outside(load(&cluster.common[k]), load(low + k), load(high + k));
      common += gap * load(&cluster.is_common[k]) * gap;
    }
    Batch near;
    const T left = reach - sum_of(common);
    if (left < 0) return near;
    constexpr int vectors = Cluster<T>::kSlots / lanes;
    Vec<T> sums[vectors] = {};
    const T* values = cluster.values.data();
    for (Index k : cluster.varying)
      for (int v = 0; v < vectors; ++v, values += lanes) {
        const Vec<T> gap = outside(load(values), splat(low[k]), splat(high[k]));
        sums[v] += gap * gap;
      }
    Vec<T> nearest = sums[0];
    for (int v = 1; v < vectors; ++v) nearest = min(nearest, sums[v]);
    if (min_of(nearest) > left) return near;
    T distances[Cluster<T>::kSlots];
    for (int v = 0; v < vectors; ++v) store(distances + v * lanes, sums[v]);
    for (int s = 0; s < cluster.count; ++s) {
      near.members[near.count] = cluster.first + s;
      near.count += distances[s] <= left;
    }
    return near;
  }

 private:
  static constexpr int lanes = kLanes<T>;
  Index stride_ = 0;
  Buffer<T> low_, high_;
};

}  // namespace maxmargin
