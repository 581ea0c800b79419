// A kernel bound to data: one table of features for each pairwise term, and the program.
#pragma once

#include <algorithm>
#include <functional>
#include <span>

#include "engine/tiles/bits.hpp"
#include "engine/tiles/program.hpp"

namespace maxmargin {

// The pairwise terms. Each is a sum over the features.
enum class Primitive {
  kDot,
  kSquaredDistance,
  kExpandedDistance,  // ‖x‖² + ‖y‖² − 2⟨x, y⟩: faster than differences, but it cancels digits
  kManhattan,
  kChiSquared,
  kMinimum,
  kExpandedManhattan,  // ‖x‖₁ + ‖y‖₁ − 2 Σ overlap(x, y), which can skip zeros and cancels too
};

// Returns one feature's contribution to a term.
template <Primitive primitive, class V>
inline V summand(V x, V y) {
  if constexpr (primitive == Primitive::kDot) return x * y;
  if constexpr (primitive == Primitive::kSquaredDistance) return (x - y) * (x - y);
  if constexpr (primitive == Primitive::kManhattan) return abs(x - y);
  if constexpr (primitive == Primitive::kChiSquared)
    return x + y > 0 ? (x - y) * (x - y) / (x + y) : V{};
  if constexpr (primitive == Primitive::kMinimum) return min(x, y);
  // The overlap is the length that the intervals from 0 to x and from 0 to y have in common.
  if constexpr (primitive == Primitive::kExpandedManhattan)
    return abs(min(max(y, min(x, V{})), max(x, V{})));
}

// Calls visit.operator()<primitive>() with the primitive as a compile-time constant. An expanded
// distance counts as the plain one.
template <class Visit>
inline auto with_summand(Primitive primitive, Visit visit) {
  switch (primitive) {
    case Primitive::kDot:
      return visit.template operator()<Primitive::kDot>();
    case Primitive::kManhattan:
    case Primitive::kExpandedManhattan:
      return visit.template operator()<Primitive::kManhattan>();
    case Primitive::kChiSquared:
      return visit.template operator()<Primitive::kChiSquared>();
    case Primitive::kMinimum:
      return visit.template operator()<Primitive::kMinimum>();
    default:
      return visit.template operator()<Primitive::kSquaredDistance>();
  }
}

// Whether one instruction multiplies four pairs of bytes in each lane, and sums them exactly.
#if defined(__AVX512VNNI__) && MAXMARGIN_VECTOR_BYTES == 64
inline constexpr bool kByteProducts = true;
#else
inline constexpr bool kByteProducts = false;
#endif

// Views of one term's features. Frequent columns are dense and rare ones are in CSR form.
struct Table {
  Primitive primitive;
  Index size, width;
  const double* dense;   // null if there are bits
  const double* center;  // subtracted from each dense row
  const double* norms;   // ‖x − center‖², over all columns
  const Index* rare_starts = nullptr;
  const Index* rare_columns = nullptr;
  const double* rare_values = nullptr;
  // Whether to skip the dense columns in which a source equals the center.
  bool skip_zeros = false;
  // The dense columns as integers, or null. If given, dense = quantum × levels, and products are
  // exact.
  const std::int16_t* levels = nullptr;
  double quantum = 0;
  // Whether the levels lie from 0 to 255, and are multiplied as bytes.
  bool in_bytes = false;
  // All the columns as packed bits, or null. If given, the features are quantum × bits, and the
  // term follows exactly from counts of ones.
  const std::uint64_t* bits = nullptr;
  // A dot product is checked for cancellation where ‖x‖ ‖y‖ is above this. An expanded distance is
  // recomputed where ‖x − center‖² and ‖y − center‖² both are.
  double guarded_above = kInfinity;

  bool is_guarded() const { return guarded_above < kInfinity; }
  // Whether the term is a distance summed from differences, which can cancel only in the rare
  // columns.
  bool is_direct_distance() const {
    return primitive == Primitive::kSquaredDistance || primitive == Primitive::kManhattan ||
           primitive == Primitive::kChiSquared;
  }
  bool has_rare() const { return rare_starts != nullptr; }
  bool is_distance() const {
    return primitive != Primitive::kDot && primitive != Primitive::kMinimum;
  }
  // Returns the factor on the sum of the summands: −2 in an expanded distance.
  double factor() const {
    return primitive == Primitive::kExpandedDistance || primitive == Primitive::kExpandedManhattan
               ? -2
               : 1;
  }
  Index bit_words() const { return ceil_div(width, 64); }
  const std::uint64_t* bits_of(Index row) const { return bits + row * bit_words(); }
  Index nibbles() const { return ceil_div(width, 4); }
  // Levels go in pairs, so their rows are padded to an even length.
  Index level_pairs() const { return ceil_div(width, 2); }
  const std::int16_t* levels_of(Index row) const { return levels + 2 * row * level_pairs(); }
  // Returns the number of 32-bit words that hold a row's levels.
  Index words() const { return ceil_div(width, in_bytes ? 4 : 2); }

  // Prefetches a row a little after chosen[at], since chosen rows lie far apart in memory. Unless
  // it is inlined, GCC takes it for a function without effect, and drops the call.
  [[gnu::always_inline]] void prefetch(std::span<const Index> chosen, Index at) const {
    constexpr Index kLine = 64, kMostBytes = 16 * kLine;
    const Index bytes = bits ? 8 * bit_words() : levels ? 4 * level_pairs() : 8 * width;
    const Index ahead = at + (bytes <= 4 * kLine ? 12 : 4);
    if (ahead >= Index(chosen.size()) || bytes == 0) return;
    const void* all = dense;
    if (levels) all = levels;
    if (bits) all = bits;
    const char* row = static_cast<const char*>(all) + chosen[ahead] * bytes;
    __builtin_prefetch(norms + chosen[ahead]);
    for (Index k = 0; k < min(bytes, kMostBytes); k += kLine) __builtin_prefetch(row + k);
    __builtin_prefetch(row + bytes - 1);
  }

  // Writes a row's dense columns, less the center.
  template <class T>
  void read(Index row, T* __restrict out) const {
    const double* from = dense + row * width;
    for (Index k = 0; k < width; ++k) out[k] = from[k] - center[k];
  }

  // Calls visit(column, value less the center) for each dense column of a row where that is not 0.
  template <class Visit>
  void for_each_nonzero(Index row, Visit visit) const {
    for (Index first = 0; first < width; first += 64) {
      const double *x = dense + row * width + first, *origin = center + first;
      const auto differs = [&](Index k) { return x[k] != origin[k]; };
      for (auto mask = mask_of(min<Index>(64, width - first), differs); mask; mask &= mask - 1) {
        const int k = std::countr_zero(mask);
        visit(first + k, x[k] - origin[k]);
      }
    }
  }

  // Returns what a row adds to the term whatever the other row is: its norm in an expanded
  // distance, and otherwise its rare columns summed against zeros. `add_overlaps` corrects for the
  // columns that both rows have. `dense_length` is the L1 norm of the dense columns, if the term is
  // the expanded Manhattan distance.
  double base(Index row, double dense_length = 0) const {
    if (primitive == Primitive::kExpandedDistance) return norms[row];
    double total = primitive == Primitive::kExpandedManhattan ? dense_length : 0;
    if (!has_rare()) return total;
    return with_summand(primitive, [&]<Primitive p>() {
      for (Index e = rare_starts[row]; e < rare_starts[row + 1]; ++e)
        total += summand<p>(rare_values[e], 0.0);
      return total;
    });
  }

  // Returns the term's value between a row and itself.
  double against_itself(Index row) const {
    if (primitive == Primitive::kDot) return norms[row];
    if (primitive != Primitive::kMinimum) return 0;
    if (bits) return norms[row] / quantum;
    double total = 0;
    for (Index k = 0; k < width; ++k) total += dense[row * width + k];
    if (has_rare())
      for (Index e = rare_starts[row]; e < rare_starts[row + 1]; ++e) total += rare_values[e];
    return total;
  }
};

struct Rows {
  std::vector<Table> tables;
  std::vector<Step> steps;

  Index size() const { return tables.front().size; }
  Index registers() const { return tables.size() + steps.size(); }
  // Returns whether this member is set, or returns true, for any table.
  template <class Member>
  bool any(Member member) const {
    return std::any_of(tables.begin(), tables.end(), std::mem_fn(member));
  }

  // Runs the program on registers that lie `stride` apart, and returns the last.
  template <class T>
  T* run(T* first, Index stride, Index count) const {
    T* out = first + tables.size() * stride;
    for (const Step& step : steps) {
      run_step(step, first + step.x * stride, first + step.y * stride, out, count);
      out += stride;
    }
    return out - stride;
  }

  // K(x, x) for each of the chosen rows.
  std::vector<double> diagonal(std::span<const Index> chosen) const {
    const Index count = chosen.size(), stride = round_up(count, 2 * kLanes<double>);
    Buffer<double> values(registers() * stride, 0);
    for (std::size_t term = 0; term < tables.size(); ++term)
      for (Index i = 0; i < count; ++i)
        values[term * stride + i] = tables[term].against_itself(chosen[i]);
    const double* result = run(values.data(), stride, stride);
    return {result, result + count};
  }

  // Whether the two have the same layout, so that one can give a tile's sources and the other its
  // targets.
  bool matches(const Rows& other) const {
    if (tables.size() != other.tables.size()) return false;
    for (std::size_t term = 0; term < tables.size(); ++term) {
      const Table &a = tables[term], &b = other.tables[term];
      if (a.primitive != b.primitive || a.width != b.width || a.has_rare() != b.has_rare() ||
          !a.levels != !b.levels || !a.bits != !b.bits || a.quantum != b.quantum ||
          a.in_bytes != b.in_bytes || a.skip_zeros != b.skip_zeros)
        return false;
    }
    return true;
  }
};

}  // namespace maxmargin
