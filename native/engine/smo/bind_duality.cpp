// Python bindings for the KKT report of any backend, and for feasible points.
#include <bit>

#include "engine/bindings.hpp"
#include "engine/smo/feasible.hpp"
#include "engine/smo/kkt_report.hpp"
#include "engine/smo/lost_margin.hpp"

namespace maxmargin {
namespace {

// A struct of doubles as Python passes it: the values of its fields, in order.
template <class Struct>
using Fields = std::array<double, sizeof(Struct) / sizeof(double)>;

template <class Struct>
Struct from_fields(nb::handle values) {
  return std::bit_cast<Struct>(nb::cast<Fields<Struct>>(values));
}

// A view of a Python object that implements `GapTerms` of optim/backend.py.
struct PythonTerms {
  nb::handle terms;
  Kind kind = kind_named(nb::cast<std::string>(terms.attr("kind")));
  double epsilon = nb::cast<double>(terms.attr("epsilon"));
  double largest_target = nb::cast<double>(terms.attr("largest_target"));
  double largest_diagonal = nb::cast<double>(terms.attr("largest_diagonal"));
  bool precise = nb::cast<bool>(terms.attr("precise"));

  std::array<Extremes, 2> extremes() const {
    const nb::object groups = terms.attr("extremes")();
    return {from_fields<Extremes>(groups[0]), from_fields<Extremes>(groups[nb::len(groups) - 1])};
  }
  Totals totals(PerGroup intercepts) const {
    return from_fields<Totals>(terms.attr("totals")(nb::make_tuple(intercepts[0], intercepts[1])));
  }
};

// Makes β feasible in place, for problems that lie end to end. `sums` has a row for each group of
// variables, and a column for each problem.
void make_all_feasible(Indices edges, Doubles lower, Doubles upper, Array<double> beta,
                       Array<const double, 2> sums) {
  const Index groups = sums.shape(0), count = sums.shape(1);
  require(Index(edges.size()) == count + 1 && are_starts(edges, beta.size()) &&
              lower.size() == beta.size() && upper.size() == beta.size() &&
              (groups == 1 || groups == 2),
          "the problems' arrays do not match");
  for (Index p = 0; p < count; ++p) {
    const Index first = edges(p);
    make_feasible({edges(p + 1) - first, nullptr, beta.data() + first, lower.data() + first,
                   upper.data() + first, 0, groups == 2, 0},
                  {sums(0, p), sums(groups - 1, p)});
  }
}

// Returns the margin by which to divide a ν-classifier's scores, or nothing if none beats a
// constant.
std::optional<double> best_margin(Doubles lower, Doubles upper, Doubles residual, Doubles error) {
  const std::size_t size = residual.size();
  require(lower.size() == size && upper.size() == size && error.size() == size,
          "the problem's arrays do not match");
  const Variables v{Index(size), residual.data(), nullptr, lower.data(), upper.data(), 0, true, 0};
  const auto found = best_multipliers(v, [&](Index i) { return error(i); });
  return found ? std::optional(((*found)[1] - (*found)[0]) / 2) : std::nullopt;
}

}  // namespace

void bind_duality(nb::module_& module) {
  module.attr("ZERO_FRACTION") = kZeroFraction;
  module.def(
      "assess",
      [](nb::handle terms, double tol, std::optional<PerGroup> intercepts) {
        return std::bit_cast<Fields<KKTReport>>(assess(PythonTerms{terms}, tol, intercepts));
      },
      "terms"_a, "tol"_a, "intercepts"_a.none());
  module.def("intercept_costs", [](nb::handle terms, nb::handle report, double tol) {
    return intercept_costs(PythonTerms{terms}, from_fields<KKTReport>(report), tol);
  });
  module.def("best_margin", best_margin, "lower"_a, "upper"_a, "residual"_a, "error"_a);
  module.def("make_feasible", make_all_feasible, "edges"_a, "lower"_a, "upper"_a,
             "beta"_a.noconvert(), "sums"_a, ReleaseGil());
}

}  // namespace maxmargin
