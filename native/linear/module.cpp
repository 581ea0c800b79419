// The inner loops of the solvers that keep w. Arrays of several columns arrive flattened.
#include <nanobind/stl/pair.h>

#include "common/arrays.hpp"
#include "linear/descent.hpp"

namespace maxmargin {
namespace {

using namespace nb::literals;
using In = Array<const double>;
using Out = Array<double>;

template <class... Arrays>
void require_size(Index size, const Arrays&... arrays) {
  require(((Index(arrays.size()) == size) && ...), "an array has the wrong size");
}

// Fills the CSR arrays of [dense, constant], whose `starts` are known. A zero constant is left out.
void compress(Array<const double, 2> dense, double constant, Array<const Index> starts, Out values,
              Array<Column> columns, int threads) {
  const Rows rows{dense.data(), nullptr, nullptr, Index(dense.shape(0)), Index(dense.shape(1))};
  require_size(rows.count + 1, starts);
  require_size(starts(rows.count), values, columns);
  rows.in_parts(rows.parts(0), threads, [&](Index, Index i) {
    Index at = starts(i);
    const Index end = starts(i + 1);
    const auto put = [&](Index j, double x) {
      if (at == end) return;
      values(at) = x;
      columns(at) = j;
      at += x != 0;
    };
    rows[i].for_each(put);
    put(rows.features, constant);
  });
}

void times(const Rows& rows, In w, Index width, Out scores, int threads) {
  require_size(rows.features * width, w);
  require_size(rows.count * width, scores);
  rows.in_parts(rows.parts(0), threads,
                [&](Index, Index i) { rows[i].times(w.data(), width, &scores(i * width)); });
}

void transposed_times(const Rows& rows, In beta, Index width, Out w, int threads) {
  require_size(rows.count * width, beta);
  require_size(rows.features * width, w);
  rows.sum(w.data(), w.size(), threads,
           [&](Index i, double* sum) { rows[i].add_to(sum, width, &beta(i * width)); });
}

void lower_gram(const Rows& rows, In weights, Out gram, int threads) {
  require(rows.starts, "a dense Gram matrix is left to BLAS");
  require_size(rows.count, weights);
  require_size(rows.features * rows.features, gram);
  rows.sum(gram.data(), gram.size(), threads, [&](Index i, double* sum) {
    add_outer_product(rows[i], weights(i), sum, rows.features);
  });
}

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
  for (Index i = 0; i < rows.count; ++i)
    norms(i) = dot(rows[i].values, rows[i].values, rows[i].size);
}

auto sweep_box(const Rows& rows, In norms, In target, In lower, In upper, In ridge, double epsilon,
               Out beta, Out w, Array<Index> active, std::uint64_t seed, double hold) {
  require_size(rows.count, norms, target, lower, upper, ridge, beta);
  require_size(rows.features, w);
  return sweep(rows, active.data(), active.size(), seed, hold,
               BoxStep{rows, norms.data(), target.data(), lower.data(), upper.data(), ridge.data(),
                       epsilon, beta.data(), w.data()});
}

auto sweep_simplex(const Rows& rows, In norms, In cost, Array<const Index> labels, Index classes,
                   Out beta, Out w, Array<Index> active, std::uint64_t seed, double hold) {
  require_size(rows.count, norms, cost, labels);
  require_size(rows.count * classes, beta);
  require_size(rows.features * classes, w);
  return sweep(
      rows, active.data(), active.size(), seed, hold,
      SimplexStep{rows, norms.data(), cost.data(), labels.data(), classes, beta.data(), w.data()});
}

void project(Array<double, 2> points, Array<const Index> labels, In cost) {
  require_size(points.shape(0), labels, cost);
  for (std::size_t i = 0; i < points.shape(0); ++i)
    project_on_simplex(&points(i, 0), points.shape(1), labels(i), cost(i));
}

void define(nb::module_& module) {
  const auto in_place = [](const char* name) { return nb::arg(name).noconvert(); };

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
      .def("lower_gram", lower_gram, "weights"_a, in_place("gram"), "threads"_a, ReleaseGil())
      .def("gram_diagonal", gram_diagonal, "weights"_a, in_place("diagonal"), "threads"_a,
           ReleaseGil())
      .def("squared_norms", squared_norms, in_place("norms"), ReleaseGil())
      .def("sweep_box", sweep_box, "norms"_a, "target"_a, "lower"_a, "upper"_a, "ridge"_a,
           "epsilon"_a, in_place("beta"), in_place("w"), in_place("active"), "seed"_a, "hold"_a,
           ReleaseGil())
      .def("sweep_simplex", sweep_simplex, "norms"_a, "cost"_a, "labels"_a, "classes"_a,
           in_place("beta"), in_place("w"), in_place("active"), "seed"_a, "hold"_a, ReleaseGil());
  module.def("compress", compress, "dense"_a, "constant"_a, "starts"_a, in_place("values"),
             in_place("columns"), "threads"_a, ReleaseGil());
  module.def("project", project, in_place("points"), "labels"_a, "cost"_a, ReleaseGil());
}

}  // namespace
}  // namespace maxmargin

MAXMARGIN_DEFINE_MODULE(MAXMARGIN_MODULE, module) { maxmargin::define(module); }
