// Solves one small problem of a batch by SMO, and computes its KKT report.
#pragma once

#include "common/duality_gap.hpp"
#include "engine/smo/kkt_report.hpp"
#include "engine/smo/lost_margin.hpp"
#include "engine/smo/smo.hpp"

namespace maxmargin {

// The bound on the rounding of sums of kernel values. See `Rounding` in tiles/rounding.py.
struct Rounding {
  const double* scale;
  double floor;
  const double* spread;  // or null
  // As in `KernelRows`. It moves the model's scores, but not the residuals.
  double asymmetry;
};

// One problem's result. solvers/smo/batched.py reads the fields in this order.
struct ProblemResult {
  KKTReport report;
  InterceptCosts intercept_costs;
  double iterations;
  // Σβ, ‖β‖₁, the same norm once each row's variables are added up, and the most that ‖β‖₁ can be.
  double sum, l1, net_l1, total_bound;
  // Whether ν left no margin. The report is then of the fallback model, which is the intercept
  // alone if the violation is infinite.
  double has_no_margin = 0;
};

// The settings of a solve that `Goal` does not hold.
struct BatchSettings {
  // If the start misses the goal's violation, SMO goes on to this fraction of it.
  double violation_fraction;
  // The fit's tolerance.
  double tol;
  // The gap at which to stop, or infinity for a rough solve. `gap_is_closed` in
  // optim/certificate.py decides the status.
  double relative_gap;
  // Whether the costs of rounding the intercept are wanted.
  bool is_shifted;
};

// A problem of any kind, whose whole kernel matrix fits in memory. It is the `Terms` of its own
// report.
class SmallKernelProblem {
 public:
  static constexpr bool precise = true;
  const Kind kind;
  const double epsilon;
  double largest_target = 0, largest_diagonal = 0;

  // β must be feasible. `rows` gives the index of each of the matrix's rows in the arrays of
  // `rounding`. In ν-regression each has two variables, as `SmoSolver` describes.
  SmallKernelProblem(Kind problem_kind, const Variables& variables, double* residual,
                     const double* target, std::span<const Index> rows, const Gram<double>& gram,
                     const Rounding& rounding)
      : kind(problem_kind),
        epsilon(variables.epsilon),
        v_(variables),
        residual_(residual),
        target_(target),
        rows_(rows),
        gram_{gram.values, gram.stride, gram.cache, Index(rows.size()), gram.last_row},
        rounding_(rounding),
        error_(round_up(v_.size, kLanes<double>)),
        padded_residual_(round_up(gram_.size, kLanes<double>)),
        carry_(padded_residual_) {
    for (Index i = 0; i < gram_.size; ++i) {
      largest_target = max(std::abs(target[i]), largest_target);
      largest_diagonal = max(std::abs(gram.diagonal(i)), largest_diagonal);
    }
  }

  // Runs SMO, and again to a smaller violation if the duality gap is still open. The goal's
  // violation is in the units of the model.
  ProblemResult solve(Goal goal, const BatchSettings& settings) {
    // Beyond this, the rounding of β swamps the target: a hard margin has no solution.
    if (is_hard(kind)) goal.largest_beta = 1e16 * largest_target / max(largest_diagonal, 1e-100);
    recompute_residuals();
    NewtonSchedule schedule;
    SmoSolver<double> solver(v_, gram_, schedule);
    const bool is_certified = settings.relative_gap < kInfinity;
    bool is_due = solver.violation() > goal.violation * unit(solver);
    goal.violation *= settings.violation_fraction;
    for (int attempt = 1;; ++attempt, goal.violation /= 10, is_due = true) {
      if (is_due) {
        if (attempt == 1 && is_certified && gram_.size <= kLargestEarlyPolish)
          try_early_polish(solver, goal);
        if (attempt > 1 || solver.steps == 0 || solver.violation() > goal.violation * unit(solver))
          solver.solve(in_own_units(solver, goal));
        recompute_residuals();
      }
      const KKTReport state = assess(*this, settings.tol);
      const bool is_open =
          is_certified && (state.violation > settings.tol ||
                           relative_gap(state.primal, state.dual) > settings.relative_gap);
      if (is_certified && has_no_margin(state)) {
        ProblemResult found = result(fallback(state, settings.tol), solver.steps, settings);
        found.has_no_margin = 1;
        return found;
      }
      if (!is_open || std::isnan(state.primal) || !solver.may_step(goal) || attempt == kAttempts)
        return result(state, solver.steps, settings);
    }
  }

  std::array<Extremes, 2> extremes() const {
    const Extremes first = maxmargin::extremes(v_, error_.data(), 0);
    return {first, v_.split ? maxmargin::extremes(v_, error_.data(), 1) : first};
  }

  Totals totals(PerGroup intercepts) const {
    return maxmargin::totals(v_, target_, error_.data(), intercepts);
  }

 private:
  // Each attempt aims at a tenth of the last one's violation. A gap that is still open after this
  // many is left to the general solver.
  static constexpr int kAttempts = 4;
  // A smaller margin, as a fraction of the largest that a score could be, is lost in rounding.
  static constexpr double kLeastMargin = 1e-12;

  // A violation within this multiple of the residuals' error leaves no margin to be found.
  static constexpr double kNoiseFloor = 32;
  // Up to this many rows, the final exact solve costs less than SMO's last digits.
  static constexpr Index kLargestEarlyPolish = 128;
  // At this violation SMO has usually found which variables are free.
  static constexpr double kSettledViolation = 0.05;

  // Runs SMO only roughly, and then the final exact solve, which usually lands on the optimum.
  void try_early_polish(SmoSolver<double>& solver, Goal goal) const {
    if (goal.violation >= kSettledViolation) return;
    goal.violation = kSettledViolation;
    solver.solve(in_own_units(solver, goal));
  }

  // Returns whether ν-classification has converged to a margin that is negative, as an indefinite
  // kernel allows, or is lost in rounding.
  bool has_no_margin(const KKTReport& state) const {
    if (kind != Kind::kNuMargin || state.violation < kInfinity) return false;
    const auto [first, second] = extremes();
    const double violation = max(first.max_up - first.min_low, second.max_up - second.min_low);
    const double noise = max(first.free_error, second.free_error);
    return std::isfinite(state.primal) &&
           violation <= max(kNoiseFloor * noise, -kSettledViolation * state.margin);
  }

  // Returns the report of the best rescaled model, or else of the best constant.
  KKTReport fallback(KKTReport state, double tol) const {
    // A score counts only beyond this multiple of its error, since the model will round it anew.
    constexpr double kSafety = 1000;
    const double moved = rounding_.asymmetry * l1();
    const auto error_of = [&](Index i) { return kSafety * error_[i] + moved; };
    if (const auto multipliers = best_multipliers(v_, error_of)) {
      KKTReport scaled = assess(*this, tol, multipliers);
      scaled.violation = max(scaled.violation, scaled.misplacement);
      if (scaled.violation < kInfinity) return scaled;
    }
    // w = 0 and ρ = 0 have an objective of zero.
    state.intercept = best_constant(v_).intercept, state.margin = 1, state.primal = 0;
    return state;
  }

  ProblemResult result(const KKTReport& state, Index steps, const BatchSettings& settings) const {
    ProblemResult found{state, {}, double(steps), 0, l1(), 0, 0};
    if (settings.is_shifted) found.intercept_costs = intercept_costs(*this, state, settings.tol);
    found.sum = std::accumulate(v_.beta, v_.beta + v_.size, 0.0L);
    for (Index j = 0; j < gram_.size; ++j) found.net_l1 += std::abs(net(j));
    for (Index i = 0; i < v_.size; ++i) found.total_bound += max(v_.upper[i], -v_.lower[i]);
    return found;
  }

  double l1() const {
    double sum = 0;
    for (Index i = 0; i < v_.size; ++i) sum += std::abs(v_.beta[i]);
    return sum;
  }

  // Returns the sum of a row's variables.
  double net(Index j) const {
    return v_.beta[j] + (gram_.size < v_.size ? v_.beta[gram_.size + j] : 0);
  }

  // Estimates what the violation will be divided by: ν-classification's margin, and otherwise 1.
  double unit(const SmoSolver<double>& solver) const {
    return kind == Kind::kNuMargin ? (solver.multiplier(1) - solver.multiplier(0)) / 2 : 1;
  }

  // Returns the goal in the units of the problem. In ν-classification that takes SMO, until the
  // margin stands out from the violation.
  Goal in_own_units(SmoSolver<double>& solver, const Goal& goal) const {
    if (kind != Kind::kNuMargin) return goal;
    const double least = goal.violation * kLeastMargin * largest_diagonal * l1();
    for (Goal own = goal;;) {
      const double reached = solver.violation(), margin = std::abs(unit(solver));
      own.violation = max(goal.violation * margin, least);
      if (reached <= own.violation) return own;
      // The margin is known only to within the violation.
      if (margin < 2 * reached) own.violation = max(reached / 4, own.violation);
      const Index before = solver.steps;
      solver.iterate(own);
      if (solver.steps == before) return own;
    }
  }

  // Computes r = target − Kβ from scratch, and a bound on the rounding error of each entry.
  void recompute_residuals() {
    const Index count = gram_.size;
    std::vector<Index> support(count);
    Index found = 0;
    double total = 0, spread = 0;
    for (Index j = 0; j < count; ++j) {
      const double size = std::abs(net(j));
      support[found] = j, found += size != 0, total += size;
      if (rounding_.spread && size != 0) spread += size * rounding_.spread[rows_[j]];
    }
    support.resize(found);
    gram_.fetch(support);
    // The target is added last, since a large one would round each term at its own size.
    std::fill_n(padded_residual_.data(), count, 0.0);
    std::fill_n(carry_.data(), count, 0.0);
    std::fill_n(error_.data(), count, 0.0);
    std::size_t done = 0;
    for (; done + 4 <= support.size(); done += 4) subtract_rows<4>(&support[done]);
    for (; done < support.size(); ++done) subtract_rows<1>(&support[done]);
    for (Index i = 0; i < count; ++i) {
      padded_residual_[i] += target_[i];
      error_[i] = error_[i] * rounding_.scale[rows_[i]] + rounding_.floor * total +
                  kSpacing / 2 * std::abs(target_[i]);
      if (rounding_.spread) error_[i] += rounding_.spread[rows_[i]] * spread;
    }
    for (Index first = 0; first < v_.size; first += count)
      std::copy_n(padded_residual_.data(), count, residual_ + first);
    std::copy_n(error_.data(), v_.size - count, error_.data() + count);
  }

  // Subtracts a few kernel rows, times their coefficients, in one pass, and adds up their mass. The
  // sum is compensated by Kahan's method, since the roundings of repeated rows would add up.
  template <int few>
  void subtract_rows(const Index* which) {
    const double* row[few];
    double beta[few], weight[few];
    for (int k = 0; k < few; ++k) {
      row[k] = gram_.row(which[k]), beta[k] = net(which[k]);
      weight[k] = std::abs(beta[k]) * rounding_.scale[rows_[which[k]]];
    }
    double *const residual = padded_residual_.data(), *const carry = carry_.data(),
                  *const mass = error_.data();
    for (Index i = 0, count = gram_.size; i < count; i += kLanes<double>) {
      Vec<double> rest = load(carry + i), m = load(mass + i);
      for (int k = 0; k < few; ++k) {
        const Vec<double> values = load(row[k] + i);
        rest -= beta[k] * values, m += weight[k] * abs(values);
      }
      const Vec<double> before = load(residual + i), after = before + rest;
      store(residual + i, after), store(carry + i, rest - (after - before)), store(mass + i, m);
    }
  }

  const Variables v_;
  double* const residual_;
  const double* const target_;
  const std::span<const Index> rows_;
  const Gram<double> gram_;
  const Rounding& rounding_;
  // They have room for whole vectors. `carry_` is what rounding has kept from the residuals.
  std::vector<double> error_, padded_residual_, carry_;
};

}  // namespace maxmargin
