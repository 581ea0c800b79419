// Exact Shapley values of a kernel that is a product with one factor per player, a player being a
// group of columns. With the factors a of the explained row and b of a background row, player i
// gets
//
//   (aᵢ − bᵢ) ∫₀¹ Π_{k≠i} (t aₖ + (1 − t) bₖ) dt,
//
// by Owen (1972), "Multilinear extensions of games". The integral is taken by Gauss–Legendre
// quadrature. Each SIMD lane holds one center.
//
// A power sⁿ of a sum over players is n! times a Taylor coefficient of exp(u s), which is a
// product. So the factors may be truncated power series in some variables u, and the kernel is then
// a linear combination of the product's coefficients.
#pragma once

#include <algorithm>
#include <span>

#include "engine/tiles/functions.hpp"
#include "engine/tiles/rows.hpp"

namespace maxmargin::shapley {

using V = Vec<double>;
inline constexpr Index kWidth = kLanes<double>;

// A pairwise term of the kernel: a sum over columns, which are listed player by player.
struct Sum {
  Primitive primitive;
  // The sum's multiplier in the exponent.
  double rate;
  // `degree` is the highest power of the sum outside the exponent.
  Index degree, columns;
  // Each player's first column, and then the number of columns.
  const Index* starts;
  const double *rows, *background;
  // `centers` is [column][center]. `rest` is what the columns that no row uses add, for each
  // center.
  const double *centers, *rest;
};

// Gauss–Legendre rules on [0, 1], end to end: the rule with n nodes starts at n (n − 1) / 2. It is
// exact to rounding while the relative differences between a and b sum to at most reaches[n − 1].
struct Rules {
  std::span<const double> nodes, weights, reaches;
};

struct Game {
  std::vector<Sum> sums;
  Index players, rows, background, centers;
  // Each background row's weight.
  const double* weights;
  // The weight of each monomial in u, with the last sum's power running fastest.
  std::span<const double> monomial_weights;
  Rules rules;
};

// Computes Shapley values for one vector of centers at a time. With `series` a factor is a power
// series, and otherwise a single vector.
template <bool series>
class Evaluator {
 public:
  explicit Evaluator(const Game& game)
      : game_(game),
        own_(span_of(game.players)),
        others_(span_of(game.players * game.background)),
        prefixes_(span_of((game.players + 1) * game.rules.reaches.size())),
        suffixes_(span_of(game.rules.reaches.size())),
        scratch_(span_of(4)),
        rest_(span_of(1)),
        values_(game.players),
        differing_(game.players) {
    for (Index i = 0; series && i < size(); ++i)
      for (Index j = 0; i + j < size(); ++j)
        if (fits(i, j)) products_.push_back({i, j});
  }

  // Moves to the centers from `first` on, and computes the background's factors for them.
  void start(Index first) {
    first_ = first;
    exponentiate(rest_.data(), [&](const Sum& sum) { return load(sum.rest + first); });
    for (Index r = 0; r < game_.background; ++r)
      fill(&Sum::background, r, &others_[span_of(r * game_.players)]);
  }

  // Returns each player's Shapley value for this row, summed over the weighted background rows.
  std::span<const V> values(Index row) {
    fill(&Sum::rows, row, own_.data());
    std::fill(values_.begin(), values_.end(), V{});
    for (Index r = 0; r < game_.background; ++r)
      add_against(&others_[span_of(r * game_.players)], game_.weights[r]);
    return values_;
  }

 private:
  Index size() const { return series ? Index(game_.monomial_weights.size()) : 1; }
  Index span_of(Index factors) const { return factors * size(); }

  // Returns whether the product of monomials i and j is within every sum's degree.
  bool fits(Index i, Index j) const {
    for (auto sum = game_.sums.rbegin(); sum != game_.sums.rend(); ++sum) {
      const Index radix = sum->degree + 1;
      if (i % radix + j % radix >= radix) return false;
      i /= radix, j /= radix;
    }
    return true;
  }

  // Multiplies two truncated series. `out` may be `a`: each coefficient of a is read before any
  // lower one is written to.
  void multiply(const V* a, const V* b, V* out) const {
    if constexpr (series) {
      V factor{};
      Index last = -1;
      for (auto pair = products_.rbegin(); pair != products_.rend(); ++pair) {
        const auto [i, j] = *pair;
        if (i != last) factor = a[i], last = i;
        out[i + j] = j ? out[i + j] + factor * b[j] : factor * b[0];
      }
    } else {
      *out = *a * *b;
    }
  }

  // Writes the series of exp(Σ (rate + u) s), where value_of(sum) gives each sum's value s.
  template <class Value>
  void exponentiate(V* factor, Value value_of) const {
    V exponent{};
    Index filled = 1;
    factor[0] = splat(1.0);
    for (auto sum = game_.sums.rbegin(); sum != game_.sums.rend(); ++sum) {
      const V value = value_of(*sum);
      if (sum->rate != 0) exponent += sum->rate * value;
      for (Index at = filled; at < filled * (sum->degree + 1); ++at)
        factor[at] = factor[at - filled] * value / double(at / filled);
      filled *= sum->degree + 1;
    }
    const V scale = exp2<double>(exponent * std::numbers::log2e);
    for (Index at = 0; at < size(); ++at) factor[at] *= scale;
  }

  // Writes each player's factor for one row of `table`, which is the rows or the background.
  void fill(const double* Sum::* table, Index row, V* factors) const {
    for (Index player = 0; player < game_.players; ++player)
      exponentiate(factors + span_of(player), [&](const Sum& sum) {
        return with_summand(sum.primitive, [&]<Primitive primitive>() {
          V total{};
          for (Index k = sum.starts[player]; k < sum.starts[player + 1]; ++k)
            total += summand<primitive>(splat((sum.*table)[row * sum.columns + k]),
                                        load(sum.centers + k * game_.centers + first_));
          return total;
        });
      });
  }

  // Adds the Shapley values against one background row, whose factors are `other`. Prefix and
  // suffix products give each player's product over all the others.
  void add_against(const V* other, double weight) {
    V *common = scratch_.data(), *mixed = common + size(), *both = mixed + size(),
      *integral = both + size();
    for (Index at = 0; at < size(); ++at) common[at] = weight * rest_[at];
    Index count = 0;
    V spread{};
    for (Index player = 0; player < game_.players; ++player) {
      const V *a = &own_[span_of(player)], *b = other + span_of(player);
      if (std::memcmp(a, b, size() * sizeof(V)) == 0) {
        multiply(common, a, common);
      } else {
        differing_[count++] = player;
        if (!series && game_.players > kAlwaysExact)
          spread += abs(*a - *b) / max(max(*a, *b), splat(1e-300));
      }
    }
    const auto& [all_nodes, all_weights, reaches] = game_.rules;
    Index nodes = min<Index>((count + 1) / 2, reaches.size());
    if (!series && game_.players > kAlwaysExact)
      nodes = min<Index>(nodes, std::lower_bound(reaches.begin(), reaches.end(), max_of(spread)) -
                                    reaches.begin() + 1);
    const double *t = &all_nodes[nodes * (nodes - 1) / 2],
                 *w = &all_weights[nodes * (nodes - 1) / 2];

    const auto mix = [&](const V* a, const V* b, Index node, V& one) {
      V* to = series ? mixed : &one;
      for (Index at = 0; at < size(); ++at) to[at] = b[at] + t[node] * (a[at] - b[at]);
      return to;
    };
    for (Index node = 0; node < nodes; ++node)
      for (Index at = 0; at < size(); ++at) {
        prefixes_[span_of(node) + at] = common[at];
        suffixes_[span_of(node) + at] = splat(at ? 0.0 : w[node]);
      }
    V* prefix = prefixes_.data();
    for (Index i = 0; i + 1 < count; ++i, prefix += span_of(nodes)) {
      const Factor a(&own_[span_of(differing_[i])]), b(other + span_of(differing_[i]));
      for (Index node = 0; node < nodes; ++node) {
        V one;
        multiply(prefix + span_of(node), mix(a, b, node, one), prefix + span_of(nodes + node));
      }
    }
    for (Index i = count; i-- > 0; prefix -= span_of(i ? nodes : 0)) {
      const Factor a(&own_[span_of(differing_[i])]), b(other + span_of(differing_[i]));
      V plain{};
      if (series) std::fill_n(integral, size(), V{});
      for (Index node = 0; node < nodes; ++node) {
        V one, *suffix = &suffixes_[span_of(node)];
        if constexpr (series) {
          multiply(prefix + span_of(node), suffix, both);
          for (Index at = 0; at < size(); ++at) integral[at] += both[at];
        } else {
          plain += prefix[node] * *suffix;
        }
        multiply(suffix, mix(a, b, node, one), suffix);
      }
      if constexpr (series) {
        for (const auto& [j, k] : products_)
          plain += game_.monomial_weights[j + k] * integral[j] * (a[k] - b[k]);
      } else {
        plain *= game_.monomial_weights[0] * (a[0] - b[0]);
      }
      values_[differing_[i]] += plain;
    }
  }

  // Points to a factor. A single vector is copied, so that it stays in a register.
  struct Factor {
    explicit Factor(const V* factor) : first(*factor), all(factor) {}
    operator const V*() const { return series ? all : &first; }
    V first;
    const V* all;
  };

  // With up to this many players, choosing a shorter rule would cost more than it saves.
  static constexpr Index kAlwaysExact = 16;

  const Game& game_;
  Index first_ = 0;
  std::vector<std::pair<Index, Index>> products_;
  Buffer<V> own_, others_, prefixes_, suffixes_, scratch_, rest_, values_;
  std::vector<Index> differing_;
};

}  // namespace maxmargin::shapley
