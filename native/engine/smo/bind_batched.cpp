// Solves a batch of small problems in one call from Python, with one problem to a thread.
#include <cstring>

#include "engine/smo/batch_kernel.hpp"
#include "engine/smo/batched.hpp"
#include "engine/tiles/owned_rows.hpp"

namespace maxmargin {
namespace {

using Span = std::span<const Index>;
using Grid = Array<const double, 2>;
using Clock = std::chrono::steady_clock;

// A kernel matrix, and each row's index in it.
using Known = std::tuple<StoredMatrix, Indices>;

// Holds the arrays of a `BatchKernel` and of its rounding bound.
struct BatchedSolver {
  const Rows* kernel;
  std::optional<Known> known;
  Doubles diagonal, scale;
  double floor;
  std::optional<Doubles> spread;
  double asymmetry;
  // One for each worker, kept because fresh pages are slow. So calls of `solve` must not overlap.
  std::vector<BatchKernel::Workspace> spaces = {};

  // Solves the problems in order from `begin` until `seconds` have passed, and returns the index of
  // the first one left unsolved, and the number of kernel values computed.
  //
  // The problems lie end to end: problem p has the variables from edges[p] to edges[p + 1]. Each
  // has several variants, which differ in their boxes and share their kernel values. The
  // two-dimensional arrays have a row per variant. A variant whose entry in `violations` is
  // infinite is skipped. `most_work` limits the steps times the variables. `classes` may be null.
  std::pair<Index, Index> solve(const std::string& kind_name, Indices edges, Indices rows,
                                Doubles target, double epsilon, double smoothing, Grid lower,
                                Grid upper, Array<double, 2> beta, Array<double, 2> residual,
                                Grid violations, Array<double, 3> results, double most_work,
                                double steps_per_variable, double max_steps,
                                double violation_fraction, double tol, double relative_gap,
                                bool is_shifted, ClassCache<double>* classes, Index begin,
                                double seconds, int threads) {
    const Index count = Index(edges.size()) - 1, variants = violations.shape(0);
    const Span all_rows = checked(rows, diagonal.size());
    const Kind kind = kind_named(kind_name);
    const Index variables_per_row = kind == Kind::kNuTube ? 2 : 1;
    const auto has_shape = [&](Index columns, const auto&... tables) {
      return ((Index(tables.shape(0)) == variants && Index(tables.shape(1)) == columns) && ...);
    };
    require(0 <= begin && begin < count && are_starts(edges, rows.size()) &&
                target.size() == rows.size() &&
                has_shape(rows.size(), lower, upper, beta, residual) &&
                has_shape(count, violations, results) &&
                results.shape(2) * sizeof(double) == sizeof(ProblemResult),
            "the problems' arrays do not match");
    require(!classes || &classes->kernel() == kernel, "the classes belong to another kernel");
    const Rounding rounding{scale.data(), floor, spread ? spread->data() : nullptr, asymmetry};
    const BatchKernel source{kernel, known ? &std::get<0>(*known) : nullptr,
                             known ? std::get<1>(*known).data() : nullptr, diagonal.data(),
                             classes};
    const auto until = Clock::now() + std::chrono::duration<double>(seconds);
    const int workers =
        rows.size() < kLeastParallelVariables ? 1 : min<Index>(threads, count - begin);
    if (Index(spaces.size()) < workers) spaces.resize(workers);
    std::atomic<Index> next = begin, values_computed = 0;
    parallel_for(workers, workers, [&](Index worker) {
      BatchKernel::Workspace& space = spaces[worker];
      for (Index p; (next == begin || Clock::now() < until) && (p = next++) < count;) {
        const Index first = edges(p), size = edges(p + 1) - first;
        require(size % variables_per_row == 0, "each row needs two variables");
        const Span own = all_rows.subspan(first, size / variables_per_row);
        const int own_threads = workers == 1 && source.is_worth_threads(own.size()) ? threads : 1;
        const Index steps =
            std::min({most_work / (size + kStepOverhead), steps_per_variable * size, max_steps});
        const Index computed =
            source.with_gram(own, space, own_threads, [&](const Gram<double>& gram) {
              for (Index v = 0; v < variants; ++v) {
                if (violations(v, p) == kInfinity) continue;
                const Variables variables{size,
                                          &residual(v, first),
                                          &beta(v, first),
                                          &lower(v, first),
                                          &upper(v, first),
                                          epsilon,
                                          is_split(kind),
                                          smoothing};
                const Goal goal{violations(v, p), steps, kInfinity, 1, true, own_threads};
                SmallKernelProblem problem(kind, variables, &residual(v, first), &target(first),
                                           own, gram, rounding);
                const ProblemResult found =
                    problem.solve(goal, {violation_fraction, tol, relative_gap, is_shifted});
                std::memcpy(&results(v, p, 0), &found, sizeof found);
              }
            });
        values_computed += computed;
        const double* const solved = &beta(0, first);
        if (classes) classes->record(size, size - std::count(solved, solved + size, 0.0));
      }
    });
    return {min(next.load(), count), values_computed};
  }

 private:
  // Below this many variables in all, a batch is solved before a second thread would wake.
  static constexpr std::size_t kLeastParallelVariables = 400;
  // The fixed cost of an SMO iteration is that of this many variables.
  static constexpr Index kStepOverhead = 64;
};

}  // namespace

void bind_batch(nb::module_& module) {
  nb::class_<BatchedSolver>(module, "BatchedSolver")
      .def(
          "__init__",
          [](BatchedSolver* self, const OwnedRows* kernel, std::optional<Known> known,
             Doubles diagonal, Doubles scale, double floor, std::optional<Doubles> spread,
             double asymmetry) {
            require(kernel || known, "there must be a kernel or its matrix");
            const std::size_t size = diagonal.size();
            require((!kernel || kernel->size() == Index(size)) && scale.size() == size &&
                        (!spread || spread->size() == size),
                    "each row needs a diagonal value and its rounding");
            if (known) {
              const auto& [gram, places] = *known;
              require(places.size() == size, "each row needs a place in the matrix");
              checked(places, gram.size());
            }
            new (self) BatchedSolver{kernel, known, diagonal, scale, floor, spread, asymmetry};
          },
          "kernel"_a.none(), "known"_a.none(), "diagonal"_a, "scale"_a, "floor"_a,
          "spread"_a.none(), "asymmetry"_a, nb::keep_alive<1, 2>())
      .def("solve", &BatchedSolver::solve, "kind"_a, "edges"_a, "rows"_a, "target"_a, "epsilon"_a,
           "smoothing"_a, "lower"_a, "upper"_a, "beta"_a.noconvert(), "residual"_a.noconvert(),
           "violations"_a, "results"_a.noconvert(), "most_work"_a, "steps_per_variable"_a,
           "max_steps"_a, "violation_fraction"_a, "tol"_a, "relative_gap"_a, "is_shifted"_a,
           "classes"_a.none(), "begin"_a, "seconds"_a, "threads"_a, ReleaseGil());
}

}  // namespace maxmargin
