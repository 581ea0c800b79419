// Solves a batch of small problems in one call from Python, with one problem to a thread.
#include <cstring>

#include "engine/smo/batched.hpp"
#include "engine/stored_matrix.hpp"
#include "engine/tiles/owned_rows.hpp"

namespace maxmargin {
namespace {

using Span = std::span<const Index>;
using Grid = Array<const double, 2>;
using Clock = std::chrono::steady_clock;

// A kernel matrix, and each row's index in it.
using Known = std::tuple<StoredMatrix, Indices>;

// The kernel that a batch of problems shares, with its diagonal and its rounding bound. Its values
// are read from `known` if there is such a matrix, and otherwise computed by `kernel`.
struct BatchedSolver {
  const Rows* kernel;
  std::optional<Known> known;
  Doubles diagonal, scale;
  double floor;
  std::optional<Doubles> spread;

  // Solves the problems in order from `begin` until `seconds` have passed, and returns the index of
  // the first one left unsolved.
  //
  // The problems lie end to end: problem p has the variables from edges[p] to edges[p + 1]. Each
  // has several variants, which differ in their boxes and share their kernel values. The
  // two-dimensional arrays have a row per variant. A variant whose entry in `violations` is
  // infinite is skipped.
  Index solve(const std::string& kind_name, Indices edges, Indices rows, Doubles target,
              double epsilon, double smoothing, Grid lower, Grid upper, Array<double, 2> beta,
              Array<double, 2> residual, Grid violations, Indices most_steps,
              Array<double, 3> results, double violation_fraction, double tol, double relative_gap,
              bool is_shifted, Index begin, double seconds, int threads) const {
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
                has_shape(count, violations, results) && Index(most_steps.size()) == count &&
                results.shape(2) * sizeof(double) == sizeof(ProblemResult),
            "the problems' arrays do not match");
    const Rounding rounding{scale.data(), floor, spread ? spread->data() : nullptr};
    const auto until = Clock::now() + std::chrono::duration<double>(seconds);
    const int workers =
        rows.size() < kLeastParallelVariables ? 1 : min<Index>(threads, count - begin);
    std::atomic<Index> next = begin;
    parallel_for(workers, workers, [&](Index) {
      Buffer<double> storage;
      for (Index p; (next == begin || Clock::now() < until) && (p = next++) < count;) {
        const Index first = edges(p), size = edges(p + 1) - first;
        require(size % variables_per_row == 0, "each row needs two variables");
        const Span own = all_rows.subspan(first, size / variables_per_row);
        const Index work = own.size() * own.size() * (kernel ? cost_of(*kernel) : kLookupCost);
        const int own_threads = workers == 1 && work > kLeastParallelWork ? threads : 1;
        with_cache(own, storage, own_threads, [&](RowCache<double>& cache) {
          for (Index v = 0; v < variants; ++v) {
            if (violations(v, p) == kInfinity) continue;
            const Variables variables{
                size,    &residual(v, first), &beta(v, first), &lower(v, first), &upper(v, first),
                epsilon, is_split(kind),      smoothing};
            const Goal goal{violations(v, p), most_steps(p), kInfinity, 1, true, own_threads};
            SmallKernelProblem problem(kind, variables, &residual(v, first), &target(first), own,
                                       cache, rounding);
            ProblemResult found =
                problem.solve(goal, {violation_fraction, tol, relative_gap, is_shifted});
            if (!known)
              found.kernel_values =
                  own.size() *
                  (Index(own.size()) > kLargestWholeGram ? cache.rows_computed : own.size());
            std::memcpy(&results(v, p, 0), &found, sizeof found);
          }
        });
      }
    });
    return min(next.load(), count);
  }

 private:
  // The kernel rows that a tile computes in the time of one.
  static constexpr Index kRowsAtOnce = 6;
  // A problem of up to this size needs most of its kernel rows, so they are all computed at once.
  static constexpr Index kLargestWholeGram = 192;
  // Below this many multiply-adds, a kernel matrix is finished before a sleeping thread would wake.
  static constexpr Index kLeastParallelWork = 3'000'000;
  // A known matrix of up to this many rows stays in the processor's cache.
  static constexpr Index kLargestCachedMatrix = 1024;
  // Reading a value from a matrix counts as this many multiply-adds.
  static constexpr Index kLookupCost = 16;
  // Below this many variables in all, a batch is solved before a second thread would wake.
  static constexpr std::size_t kLeastParallelVariables = 400;

  // Calls work(cache) with a kernel cache for the rows `own`, which is kept in `storage`.
  template <class Work>
  void with_cache(Span own, Buffer<double>& storage, int threads, Work work) const {
    const Index size = own.size(), stride = round_up(size, kRowPadding);
    if (Index(storage.size()) < size * stride) storage = Buffer<double>(size * stride);
    std::vector<double> own_diagonal(size);
    for (Index i = 0; i < size; ++i) own_diagonal[i] = diagonal(own[i]);
    const auto row_in = [&](Index slot) { return storage.data() + slot * stride; };
    std::vector<Index> columns;
    if (known) {
      columns.resize(size);
      for (Index i = 0; i < size; ++i) columns[i] = std::get<1>(*known)(own[i]);
    }
    const auto gather = [&](Index i, Index slot, Index from) {
      std::get<0>(*known).gather(columns[i], Span(columns).subspan(from), row_in(slot) + from);
    };
    if (size <= kLargestWholeGram) {
      if (known && std::get<0>(*known).size() <= kLargestCachedMatrix) {
        for (Index i = 0; i < size; ++i) gather(i, i, 0);
      } else if (known) {
        // The rows of a pair's first class are still in the processor's cache from the last pair,
        // and the upper triangle reads little else.
        for (Index i = 0; i < size; ++i) gather(i, i, i);
        mirror(storage.data(), size, stride, 1);
      } else {
        store_gram(Sources<double>(*kernel, own, threads),
                   Targets<double>(*kernel, own, kInfinity, threads), threads, storage.data(),
                   stride);
      }
      for (Index i = 0; i < size; ++i)
        std::fill(row_in(i) + size, row_in(i) + round_up(size, kLanes<double>), 0.0);
      RowCache<double> cache(storage.data(), size, std::move(own_diagonal), 1, nullptr);
      cache.take_as_filled();
      return work(cache);
    }
    if (known) {
      RowCache<double> cache(storage.data(), size, std::move(own_diagonal), 1,
                             [&](Span wanted, Span slots) {
                               for (std::size_t s = 0; s < wanted.size(); ++s)
                                 gather(wanted[s], slots[s], 0);
                             });
      return work(cache);
    }
    const Targets<double> targets(*kernel, own, kInfinity, threads);
    RowCache<double> cache(storage.data(), size, std::move(own_diagonal), kRowsAtOnce,
                           [&](Span wanted, Span slots) {
                             std::vector<Index> chosen;
                             for (Index variable : wanted) chosen.push_back(own[variable]);
                             store_rows(Sources<double>(*kernel, chosen, threads), targets, threads,
                                        [&](Index s) { return row_in(slots[s]); });
                           });
    work(cache);
  }
};

}  // namespace

void bind_batch(nb::module_& module) {
  nb::class_<BatchedSolver>(module, "BatchedSolver")
      .def(
          "__init__",
          [](BatchedSolver* self, const OwnedRows* kernel, std::optional<Known> known,
             Doubles diagonal, Doubles scale, double floor, std::optional<Doubles> spread) {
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
            new (self) BatchedSolver{kernel, known, diagonal, scale, floor, spread};
          },
          "kernel"_a.none(), "known"_a.none(), "diagonal"_a, "scale"_a, "floor"_a,
          "spread"_a.none(), nb::keep_alive<1, 2>())
      .def("solve", &BatchedSolver::solve, "kind"_a, "edges"_a, "rows"_a, "target"_a, "epsilon"_a,
           "smoothing"_a, "lower"_a, "upper"_a, "beta"_a.noconvert(), "residual"_a.noconvert(),
           "violations"_a, "most_steps"_a, "results"_a.noconvert(), "violation_fraction"_a, "tol"_a,
           "relative_gap"_a, "is_shifted"_a, "begin"_a, "seconds"_a, "threads"_a, ReleaseGil());
}

}  // namespace maxmargin
