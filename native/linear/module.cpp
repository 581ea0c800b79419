// The `linear` extension module: the inner loops of the linear solvers, which keep w explicitly.
// Arrays with several columns arrive flattened by rows.
#include "common/arrays.hpp"
#include "linear/l1_problem.hpp"
#include "linear/l2_problem.hpp"
#include "linear/multiclass_problem.hpp"
#include "linear/scores.hpp"

namespace maxmargin {
namespace {

using namespace nb::literals;
using In = Array<const double>;
using Out = Array<double>;
using Array2d = Array<const double, 2>;
using Out2d = Array<double, 2>;

// Returns a NumPy array that takes over the buffer's memory.
template <class T>
nb::ndarray<nb::numpy, T, nb::ndim<1>> to_numpy(Buffer<T> values) {
  auto* kept = new Buffer<T>(std::move(values));
  nb::capsule owner(kept, [](void* p) noexcept { delete static_cast<Buffer<T>*>(p); });
  return {kept->data(), {kept->size()}, owner};
}
using maxmargin::to_numpy;

template <class... Arrays>
void require_size(Index size, const Arrays&... arrays) {
  require(((Index(arrays.size()) == size) && ...), "an array has the wrong size");
}

// Returns the CSR arrays of [X, constant]. A zero constant is left out. size_of(i) counts the
// entries of row i, and write(i, values, columns) stores them.
template <class Size, class Write>
nb::tuple compressed(const Rows& X, double constant, int threads, Size&& size_of, Write&& write) {
  const Index extra = constant != 0, parts = X.parts(0);
  std::vector<Index> starts(X.count + 1);
  Buffer<double> values;
  Buffer<Column> columns;
  {
    nb::gil_scoped_release released;
    X.in_parts(parts, threads, [&](Index, Index i) { starts[i + 1] = size_of(i) + extra; });
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    values.resize(starts.back()), columns.resize(starts.back());
    X.in_parts(parts, threads, [&](Index, Index i) {
      write(i, values.data() + starts[i], columns.data() + starts[i]);
      if (extra) values[starts[i + 1] - 1] = constant, columns[starts[i + 1] - 1] = X.features;
    });
  }
  return nb::make_tuple(to_numpy(std::move(values)), to_numpy(std::move(columns)),
                        to_numpy(std::move(starts)));
}

template <class T>
nb::tuple compress(Array<const T, 2> dense, double constant, int threads) {
  const Rows shape{nullptr, nullptr, nullptr, Index(dense.shape(0)), Index(dense.shape(1))};
  const auto size_of = [&](Index i) {
    Column count = 0;
    const T* x = &dense(i, 0);
    for (Index j = 0; j < shape.features; ++j) count += x[j] != 0;
    return count;
  };
  return compressed(shape, constant, threads, size_of, [&](Index i, double* values, Column* at) {
    for_each_nonzero(&dense(i, 0), shape.features, [&](Index j, T x) { *values++ = x, *at++ = j; });
  });
}

nb::tuple with_constant(const Rows& rows, double constant, int threads) {
  require(rows.starts, "the rows must be sparse");
  const auto size_of = [&](Index i) { return rows[i].size; };
  return compressed(rows, constant, threads, size_of, [&](Index i, double* values, Column* at) {
    const Row x = rows[i];
    std::copy_n(x.values, x.size, values), std::copy_n(x.columns, x.size, at);
  });
}

// Adds the rows to the first columns of `dense`.
void expand(const Rows& rows, Out2d dense) {
  require(Index(dense.shape(0)) == rows.count && Index(dense.shape(1)) >= rows.features,
          "an array has the wrong size");
  for (Index i = 0; i < rows.count; ++i) rows[i].add_to(&dense(i, 0), 1.0);
}

// Writes scores = X w, for a w of `width` columns.
void times(const Rows& rows, In w, Index width, Out scores, int threads) {
  require_size(rows.features * width, w);
  require_size(rows.count * width, scores);
  rows.in_parts(rows.parts(0, width), threads, [&](Index, Index i) {
    if (rows.chosen && i + 2 < rows.count) rows[i + 2].prefetch();
    rows[i].times(w.data(), width, &scores(i * width));
  });
}

// Writes scores = X coefᵀ, for an X in C or Fortran order.
template <class T>
void dense_scores(nb::ndarray<const T, nb::ndim<2>, nb::any_contig, nb::device::cpu> X,
                  Array2d coef, Out2d scores, int threads) {
  // The rows of a parallel task. A shorter run of a column would be slow to fetch.
  constexpr Index kTaskRows = 1024;
  const Index n = X.shape(0), d = X.shape(1), outputs = coef.shape(0);
  require_size(outputs * d, coef);
  require_size(n * outputs, scores);
  const DenseScorer scorer(coef.data(), outputs, d);
  parallel_for(ceil_div(n, kTaskRows), threads, [&](Index task) {
    const Index first = task * kTaskRows, count = min(kTaskRows, n - first);
    if (n > 1 && d > 1 && X.stride(0) == 1) {
      scorer.score_columns(X.data() + first, n, count, &scores(first, 0));
    } else {
      scorer.score_rows(X.data() + first * d, count, &scores(first, 0));
    }
  });
}

// Returns a view of the chosen rows.
Rows among(const Rows& rows, Array<const Index> chosen) {
  require(!rows.chosen && chosen.size() > 0, "choose some rows, once");
  for (std::size_t k = 0; k < chosen.size(); ++k)
    require(0 <= chosen(k) && chosen(k) < rows.count, "no such row");
  return rows.among(chosen.data(), chosen.size());
}

// Writes w = Xᵀβ for dense rows, by compensated summation (Knuth's two-sum).
void compensated_transposed_times(const Rows& rows, In beta, Out w) {
  require(!rows.starts, "the rows must be dense");
  require_size(rows.count, beta);
  require_size(rows.features, w);
  std::vector<double> sums(rows.features), errors(rows.features);
  for (Index i = 0; i < rows.count; ++i) {
    const double* __restrict x = rows[i].values, factor = beta(i);
    double* __restrict sum = sums.data(), * __restrict error = errors.data();
    for (Index j = 0, width = rows.features; j < width; ++j) {
      const double term = factor * x[j], total = sum[j] + term, taken = total - sum[j];
      error[j] += (sum[j] - (total - taken)) + (term - taken);
      sum[j] = total;
    }
  }
  for (Index j = 0; j < rows.features; ++j) w(j) = sums[j] + errors[j];
}

// Writes w = Xᵀβ, for a β of `width` columns.
void transposed_times(const Rows& rows, In beta, Index width, Out w, int threads) {
  require_size(rows.count * width, beta);
  require_size(rows.features * width, w);
  rows.sum(w.data(), w.size(), threads,
           [&](Index i, double* sum) { rows[i].add_to(sum, width, &beta(i * width)); });
}

// Writes the lower triangle of Xᵀ diag(weights) X, for sparse rows.
void lower_gram(const Rows& rows, In weights, Out gram, int threads) {
  require(rows.starts, "a dense Gram matrix is left to BLAS");
  require_size(rows.count, weights);
  require_size(rows.features * rows.features, gram);
  rows.sum(gram.data(), gram.size(), threads, [&](Index i, double* sum) {
    add_outer_product(rows[i], weights(i), sum, rows.features);
  });
}

// Writes the diagonal of Xᵀ diag(weights) X.
void gram_diagonal(const Rows& rows, In weights, Out diagonal, int threads) {
  require_size(rows.count, weights);
  require_size(rows.features, diagonal);
  rows.sum(diagonal.data(), rows.features, threads, [&](Index i, double* sum) {
    if (const double weight = weights(i))
      rows[i].for_each([&](Index j, double x) { sum[j] += weight * x * x; });
  });
}

void squared_norms(const Rows& rows, Out norms) {
  require_size(rows.count, norms);
  for (Index i = 0; i < rows.count; ++i) norms(i) = rows[i].squared_norm();
}

// Runs one pass of dual coordinate descent, and returns the KKT violation.
auto sweep_box(const Rows& rows, In norms, In target, In lower, In upper, In ridge, double epsilon,
               Out beta, Out w, Sweeps& sweeps) {
  require(sweeps.size == rows.count, "the sweeps are for other rows");
  require_size(rows.count, norms, target, lower, upper, ridge, beta);
  require_size(rows.features, w);
  return sweeps.pass(rows, BoxStep{rows, norms.data(), target.data(), lower.data(), upper.data(),
                                   ridge.data(), epsilon, beta.data(), w.data()});
}

// Runs one pass of dual coordinate descent on a problem in which each of one or two groups of β
// must reach its entry of `sums`, and has an intercept in its scores. Returns the KKT violation.
double sweep_box_with_sums(const Rows& rows, In norms, In target, In lower, In upper, In ridge,
                           double epsilon, In sums, double intercept_rate, Out beta, Out w,
                           Out intercepts, Sweeps& sweeps) {
  const Index groups = sums.size();
  require(sweeps.size == rows.count, "the sweeps are for other rows");
  require(groups == 1 || groups == 2, "there must be one or two groups");
  require_size(rows.count, norms, target, lower, upper, ridge, beta);
  require_size(rows.features, w);
  require_size(groups, intercepts);
  BoxStep step{rows,         norms.data(), target.data(), lower.data(), upper.data(),
               ridge.data(), epsilon,      beta.data(),   w.data(),     intercept_rate};
  step.is_split = groups == 2;
  std::copy_n(intercepts.data(), groups, step.intercepts);
  // The method of multipliers: after each sweep, what a sum misses by moves its intercept once
  // more.
  const double violation = sweeps.pass(rows, step, [&] {
    double totals[2] = {};
    for (Index i = 0; i < rows.count; ++i) totals[step.group_of(i)] += beta(i);
    for (Index g = 0; g < groups; ++g) step.intercepts[g] += intercept_rate * (totals[g] - sums(g));
  });
  std::copy_n(step.intercepts, groups, intercepts.data());
  return violation;
}

// Runs one pass on Crammer and Singer's problem, and returns the KKT violation.
auto sweep_simplex(const Rows& rows, In norms, In cost, Array<const Index> labels, Index classes,
                   Out beta, Out w, Sweeps& sweeps) {
  require(sweeps.size == rows.count, "the sweeps are for other rows");
  require_size(rows.count, norms, cost, labels);
  require_size(rows.count * classes, beta);
  require_size(rows.features * classes, w);
  const Simplex loss{labels.data(), cost.data(), classes};
  return sweeps.pass(rows, SimplexStep(rows, norms.data(), loss, beta.data(), w.data()));
}

void write_bounds(const Bounds& bounds, double* to) {
  std::ranges::copy(std::array{bounds.steps, bounds.violation, bounds.primal, bounds.dual}, to);
}

// Solves a batch of small problems, with one problem to a thread. Each array has a row for each
// problem, and w must be zero. A row of `results` receives the fields of `Bounds`.
void solve_boxes(const SharedData& data, const Budget& budget, Array2d target, Array2d cost,
                 Array2d lower, Array2d upper, double epsilon, bool smooth, bool is_l1, Out2d w,
                 Out2d beta, Out2d results, int threads) {
  const Index count = results.shape(0);
  require(smooth || !is_l1, "the L1 penalty needs a squared loss");
  require_size(count * data.rows.count, target, cost, lower, upper, beta);
  require_size(count * data.rows.features, w);
  require_size(count * 4, results);
  parallel_for(count, threads, [&](Index p) {
    const Box box{&target(p, 0), &cost(p, 0), &lower(p, 0), &upper(p, 0), epsilon, smooth};
    write_bounds(is_l1 ? L1Problem(data, box, budget, &w(p, 0)).solve(&beta(p, 0))
                       : L2Problem(data, box, budget, &w(p, 0)).solve(&beta(p, 0)),
                 &results(p, 0));
  });
}

// Solves a small problem of Crammer and Singer. w and β have a column for each class, and must be
// zero.
void solve_simplex(const SharedData& data, const Budget& budget, Array<const Index> labels, In cost,
                   Out2d w, Out2d beta, Out results) {
  const Simplex loss{labels.data(), cost.data(), Index(w.shape(1))};
  require_size(data.rows.count, labels, cost);
  require_size(data.rows.count * loss.classes, beta);
  require_size(data.rows.features * loss.classes, w);
  require_size(4, results);
  write_bounds(MulticlassProblem(data, loss, budget, w.data(), beta.data()).solve(),
               results.data());
}

// Applies `project_on_simplex` to each row of `points`.
void project(Array<double, 2> points, Array<const Index> labels, In cost) {
  require_size(points.shape(0), labels, cost);
  for (std::size_t i = 0; i < points.shape(0); ++i)
    project_on_simplex(&points(i, 0), points.shape(1), labels(i), cost(i));
}

void define(nb::module_& module) {
  const auto in_place = [](const char* name) { return nb::arg(name).noconvert(); };

  // The types that dense data may have, as in `as_native` of _arrays.py.
  const auto for_types = [](auto&& define) {
    define(double{}), define(float{}), define(std::uint8_t{});
  };

  // A view: the caller keeps the arrays alive.
  nb::class_<Rows>(module, "Rows", nb::is_final())
      .def_static(
          "dense",
          [](Array<const double, 2> X) {
            return Rows{X.data(), nullptr, nullptr, Index(X.shape(0)), Index(X.shape(1))};
          },
          in_place("X"))
      .def_static(
          "sparse",
          [](In values, Array<const Column> columns, Array<const Index> starts, Index features) {
            return Rows{values.data(), columns.data(), starts.data(), Index(starts.size()) - 1,
                        features};
          },
          in_place("values"), in_place("columns"), in_place("starts"), "features"_a)
      .def("times", times, "w"_a, "width"_a, in_place("scores"), "threads"_a, ReleaseGil())
      .def("transposed_times", transposed_times, "beta"_a, "width"_a, in_place("w"), "threads"_a,
           ReleaseGil())
      .def("chain_of_sum", &Rows::chain_of_sum, "size"_a)
      .def("among", among, in_place("chosen"))
      .def("compensated_transposed_times", compensated_transposed_times, "beta"_a, in_place("w"),
           ReleaseGil())
      .def("lower_gram", lower_gram, "weights"_a, in_place("gram"), "threads"_a, ReleaseGil())
      .def("gram_diagonal", gram_diagonal, "weights"_a, in_place("diagonal"), "threads"_a,
           ReleaseGil())
      .def("squared_norms", squared_norms, in_place("norms"), ReleaseGil())
      .def("sweep_box", sweep_box, "norms"_a, "target"_a, "lower"_a, "upper"_a, "ridge"_a,
           "epsilon"_a, in_place("beta"), in_place("w"), "sweeps"_a, ReleaseGil())
      .def("sweep_box_with_sums", sweep_box_with_sums, "norms"_a, "target"_a, "lower"_a, "upper"_a,
           "ridge"_a, "epsilon"_a, "sums"_a, "intercept_rate"_a, in_place("beta"), in_place("w"),
           in_place("intercepts"), "sweeps"_a, ReleaseGil())
      .def("sweep_simplex", sweep_simplex, "norms"_a, "cost"_a, "labels"_a, "classes"_a,
           in_place("beta"), in_place("w"), "sweeps"_a, ReleaseGil())
      .def("expand", expand, in_place("dense"), ReleaseGil())
      .def("with_constant", with_constant, "constant"_a, "threads"_a);
  nb::class_<Sweeps>(module, "Sweeps").def(nb::init<Index, double, std::uint64_t>());
  nb::class_<Budget>(module, "Budget")
      .def(nb::init<Index, Index, Index, Index, double, double, bool, double, double,
                    std::uint64_t>());
  // The caller keeps the rows' arrays and the norms alive.
  nb::class_<SharedData>(module, "SmallProblems")
      .def(
          "__init__",
          [](SharedData* self, const Rows& rows, In column_norms) {
            require_size(rows.features, column_norms);
            new (self) SharedData(rows, column_norms.data());
          },
          "rows"_a, in_place("column_norms"))
      .def("solve_boxes", solve_boxes, "budget"_a, "target"_a, "cost"_a, "lower"_a, "upper"_a,
           "epsilon"_a, "smooth"_a, "is_l1"_a, in_place("w"), in_place("beta"), in_place("results"),
           "threads"_a, ReleaseGil())
      .def("solve_simplex", solve_simplex, "budget"_a, "labels"_a, "cost"_a, in_place("w"),
           in_place("beta"), in_place("results"), ReleaseGil());
  module.def(
      "drop_empty_columns",
      [](Array<Column> columns, Index width) {
        return to_numpy(drop_empty_columns(columns.data(), columns.size(), width));
      },
      in_place("columns"), "width"_a);
  for_types([&]<class T>(T) {
    module.def("dense_scores", dense_scores<T>, in_place("X"), "coef"_a, in_place("scores"),
               "threads"_a, ReleaseGil());
    module.def("compress", compress<T>, in_place("X"), "constant"_a, "threads"_a);
  });
  module.def("project", project, in_place("points"), "labels"_a, "cost"_a, ReleaseGil());
}

}  // namespace
}  // namespace maxmargin

MAXMARGIN_DEFINE_MODULE(MAXMARGIN_MODULE, module) { maxmargin::define(module); }
