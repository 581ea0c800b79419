// Python bindings for the exact Shapley values of shapley.hpp.
#include "engine/bindings.hpp"
#include "engine/shapley.hpp"

namespace maxmargin {
namespace {

using Array2d = Array<const double, 2>;
// The fields of a `shapley::Sum`: primitive, rate, degree, starts, rows, background, centers, rest.
using GivenSum = std::tuple<Primitive, double, Index, Indices, Array2d, Array2d, Array2d, Doubles>;

std::span<const double> span_of(const Doubles& values) { return {values.data(), values.size()}; }

// Checks the arrays from Python, and returns a game that views them.
shapley::Game game_of(const std::vector<GivenSum>& sums, const Doubles& background_weights,
                      const Doubles& monomial_weights, const std::array<Doubles, 3>& rules,
                      Index rows, Index players) {
  const auto& [nodes, weights, reaches] = rules;
  require(!sums.empty() && reaches.size() > 0 && nodes.size() == weights.size() &&
              nodes.size() == reaches.size() * (reaches.size() + 1) / 2,
          "a game needs a sum, and a rule for each number of nodes");
  shapley::Game game{{},
                     players,
                     rows,
                     Index(background_weights.size()),
                     Index(std::get<7>(sums[0]).size()),
                     background_weights.data(),
                     span_of(monomial_weights),
                     {span_of(nodes), span_of(weights), span_of(reaches)}};
  double monomials = 1;
  for (const auto& [primitive, rate, degree, starts, X, background, centers, rest] : sums) {
    const Index columns = X.shape(1);
    require(degree >= 0 && Index(starts.size()) == players + 1 && are_starts(starts, columns) &&
                Index(X.shape(0)) == rows && Index(background.shape(0)) == game.background &&
                Index(background.shape(1)) == columns && Index(centers.shape(0)) == columns &&
                Index(centers.shape(1)) == game.centers && Index(rest.size()) == game.centers,
            "a sum's arrays do not match");
    game.sums.push_back({primitive, rate, degree, columns, starts.data(), X.data(),
                         background.data(), centers.data(), rest.data()});
    monomials *= degree + 1;
  }
  require(monomials == monomial_weights.size() && game.centers % shapley::kWidth == 0,
          "the reading needs each monomial, and the centers need padding");
  return game;
}

// Adds each center's Shapley values, times its coefficients, to out[row][output][player]. The
// coefficients are in CSR form, with a row for each center.
template <bool series>
void add_values(const shapley::Game& game, const Index* starts, const Index* outputs,
                const double* coefficients, Array<double, 3>& out) {
  shapley::Evaluator<series> evaluator(game);
  for (Index first = 0; first < game.centers; first += shapley::kWidth) {
    evaluator.start(first);
    for (Index row = 0; row < game.rows; ++row) {
      const auto values = evaluator.values(row);
      for (Index lane = 0; lane < shapley::kWidth; ++lane)
        for (Index at = starts[first + lane]; at < starts[first + lane + 1]; ++at)
          for (Index k = 0; k < game.players; ++k)
            out(row, outputs[at], k) += coefficients[at] * values[k][lane];
    }
  }
}

}  // namespace

void bind_shapley(nb::module_& module) {
  module.attr("SHAPLEY_LANES") = shapley::kWidth;
  module.def(
      "add_shapley_values",
      [](const std::vector<GivenSum>& sums, Doubles background_weights, Doubles monomial_weights,
         std::array<Doubles, 3> rules, Indices starts, Indices outputs, Doubles coefficients,
         Array<double, 3> out) {
        const auto game =
            game_of(sums, background_weights, monomial_weights, rules, out.shape(0), out.shape(2));
        require(Index(starts.size()) == game.centers + 1 && outputs.size() == coefficients.size() &&
                    are_starts(starts, outputs.size()),
                "the coefficients are not in CSR form");
        checked(outputs, out.shape(1));
        (monomial_weights.size() > 1
             ? add_values<true>
             : add_values<false>)(game, starts.data(), outputs.data(), coefficients.data(), out);
      },
      "sums"_a, "weights"_a, "reading"_a, "rules"_a, "starts"_a, "outputs"_a, "coefficients"_a,
      "out"_a.noconvert(), ReleaseGil());
}

}  // namespace maxmargin
