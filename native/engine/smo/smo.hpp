// Sequential minimal optimization (SMO) on one working set, with the other variables held fixed.
//
// variables.hpp states the problem. Each iteration takes the variable i with the largest up
// gradient, pairs it with the j in the low set that maximizes the second-order gain
//
//   (up_i − low_j)² / (K_ii + K_jj − 2 K_ij),
//
// and moves β_i up and β_j down by the same length. Any ridge is added to K_ii and K_jj. When that
// converges slowly, a Newton step moves all the free variables at once (newton.hpp).
//
// working_set.hpp chooses the working set and has the test for shrinking, and kernel_cache.hpp has
// the kernel cache. The outer loop is in Python, in solvers/smo/block_smo.py.
//
// Platt (1998), "Sequential minimal optimization: a fast algorithm for training support vector
// machines". Fan, Chen and Lin (2005), "Working set selection using second order information for
// training support vector machines".
#pragma once

#include "engine/smo/kernel_cache.hpp"
#include "engine/smo/kkt_report.hpp"
#include "engine/smo/newton.hpp"
#include "engine/smo/working_set.hpp"

namespace maxmargin {

// The `RowCache::batch` of a kernel whose values are cheap: the fewest rows that keep a tile busy.
inline constexpr Index kCheapBatch = 4;

// The working set's kernel matrix: either given whole, or computed on demand by a kernel cache that
// has room for all its rows.
template <class T>
struct Gram {
  const T* values = nullptr;
  Index stride = 0;
  RowCache<T>* cache = nullptr;
  // The number of rows, if it is not that of the variables.
  Index size = 0;
  // If `values` has no padding, a padded copy of its last row.
  const T* last_row = nullptr;

  const T* row(Index i) const {
    return cache ? cache->row(i) : last_row && i == size - 1 ? last_row : values + i * stride;
  }
  // Makes sure that these distinct rows can be read.
  void fetch(std::span<const Index> rows) const {
    if (cache) cache->fetch(rows);
  }
  double diagonal(Index i) const { return cache ? cache->diagonal[i] : row(i)[i]; }
};

// The stopping criteria and settings of one solve.
struct Goal {
  // The KKT violation at which to stop.
  double violation;
  // The limit on SMO iterations and Newton steps together.
  Index max_steps;
  // A larger |β| shows that the problem is unbounded.
  double largest_beta;
  // Over-relaxation: each iteration goes this many times the optimal length. Any factor under 2
  // still raises the objective.
  double relaxation;
  // Whether to end with an exact solve on the free variables.
  bool polish;
  // The threads that a Newton step may use.
  int threads;
};

// The schedule of Newton steps. It is kept from one solve to the next, since a Newton step may cost
// more than a whole solve by SMO.
struct NewtonSchedule {
  // The range of `time_ratio`.
  static constexpr double kMinTimeRatio = 2;
  static constexpr double kMaxTimeRatio = 12;

  // SMO iterations since the last Newton step.
  Index waited = 0;
  // A Newton step may take this many times as long as the SMO iterations before it.
  double time_ratio = kMinTimeRatio;
  // In the last Newton step, the work of pinning variables divided by that of the factorization.
  double pinning_ratio = 1;
  // The last Newton step's `needed_jitter`.
  double jitter = 0;

  // Gives Newton steps more time if the last one gained faster than SMO, and less otherwise.
  void learn(bool newton_was_faster) {
    time_ratio = std::clamp(newton_was_faster ? 2 * time_ratio : time_ratio / 2, kMinTimeRatio,
                            kMaxTimeRatio);
  }
};

// Solves the dual problem on a working set, changing β in place. It works on its own copy of the
// residuals, less the ridge's part and in the precision T, and leaves the caller's as they were.
//
// The matrix may have half as many rows as there are variables. Row k then serves the first
// group's variable k and the second group's variable k + half, which share their residual: they are
// α and α* of ν-regression. The solver's own arrays have an entry for each column of the kernel.
template <class T>
class SmoSolver {
 public:
  // SMO iterations and Newton steps so far.
  Index steps = 0;
  // The increase in the objective.
  double gain = 0;

  SmoSolver(const Variables& variables, const Gram<T>& gram, NewtonSchedule& schedule)
      : v_(variables),
        gram_(gram),
        schedule_(schedule),
        columns_(gram.size ? gram.size : v_.size),
        padded_(round_up(columns_, lanes)),
        storage_((2 + 2 * v_.groups()) * padded_, 0),
        residual_(storage_.data()),
        diagonal_(residual_ + padded_) {
    for (int g = 0; g < v_.groups(); ++g) {
      up_offsets_[g] = diagonal_ + (1 + 2 * g) * padded_,
      low_offsets_[g] = up_offsets_[g] + padded_;
      std::fill_n(up_offsets_[g], padded_, -kInfinity);
      std::fill_n(low_offsets_[g], padded_, kInfinity);
    }
    PerGroup up{-kInfinity, -kInfinity}, low{kInfinity, kInfinity};
    for (Index i = 0; i < v_.size; ++i) {
      const int g = v_.group(i);
      up[g] = max(v_.up_gradient(i), up[g]);
      low[g] = min(v_.low_gradient(i), low[g]);
      begin_[g] = min(begin_[g], column(i) / lanes * lanes), end_[g] = column(i) + 1;
      set(i, v_.beta[i]);
    }
    // Only differences within a group matter, and small numbers keep more digits in float32.
    for (int g = 0; g < v_.groups(); ++g)
      if (std::isfinite(up[g] + low[g])) centers_[g] = (up[g] + low[g]) / 2;
    if (columns_ < v_.size) centers_.fill((centers_[0] + centers_[1]) / 2);
    for (Index k = 0; k < columns_; ++k) {
      residual_[k] = v_.gradient(k) - centers_[v_.group(k)];
      diagonal_[k] = gram_.diagonal(k) + v_.ridge(k);
    }
  }

  // Iterates until the goal is met, the steps run out, no step makes progress, or β diverges.
  void solve(const Goal& goal) {
    iterate(goal);
    if (goal.polish && may_step(goal)) {
      if (const auto free = free_variables(); 1 < free.size() && free.size() <= kLargestPolish) {
        newton(free, goal.threads);
        iterate(goal);
      }
    }
    snap_to_bounds(goal);
  }

  // The main loop: runs of SMO iterations, and a Newton step whenever `schedule_` says one is due.
  void iterate(const Goal& goal) {
    double due = kNewtonInterval, gain_per_step = 0;
    while (may_step(goal)) {
      const Index before = steps;
      const double gain_before = gain;
      for (int g = 0; g < v_.groups(); ++g)
        smo_iterations(g, goal, v_.split ? kIterationsPerGroup : kNewtonInterval);
      if (steps == before) return;
      gain_per_step += kLatestWeight * ((gain - gain_before) / (steps - before) - gain_per_step);
      schedule_.waited += steps - before;
      if (schedule_.waited < due || !may_step(goal)) continue;
      const auto free = free_variables();
      due = (newton_cost(free.size()) + kPatience * free.size()) / schedule_.time_ratio;
      due = max<double>(due, kNewtonInterval);
      if (schedule_.waited < due) continue;
      const double gain_by_smo = gain;
      newton(free, goal.threads);
      schedule_.learn(gain - gain_by_smo > gain_per_step * newton_cost(free.size()));
      due = kNewtonInterval;
      for (Index i : free) diverged_ |= std::abs(v_.beta[i]) > goal.largest_beta;
    }
  }

  bool may_step(const Goal& goal) const { return steps < goal.max_steps && !diverged_; }

  // Returns the KKT violation, in the worse group.
  T violation() const { return v_.split ? max(violation(0), violation(1)) : violation(0); }

  // Estimates the multiplier of a group's sum, to within the violation.
  double multiplier(int group) const {
    const auto [max_up, min_low] = gradient_extremes(group);
    return centers_[group] + finite_midpoint(max_up, min_low);
  }

 private:
  static constexpr int lanes = kLanes<T>;
  // The fewest SMO iterations between two Newton steps.
  static constexpr Index kNewtonInterval = 50;
  // With two groups, SMO switches between them after this many iterations.
  static constexpr Index kIterationsPerGroup = 10;
  // The weight of the latest interval in the moving average of the gain per SMO iteration.
  static constexpr double kLatestWeight = 0.25;
  // Typical sizes of a processor's caches. An SMO iteration mostly waits for its two kernel rows.
  static constexpr Index kL2Bytes = 1 << 20;
  static constexpr Index kL3Bytes = 1 << 23;
  // SMO solves a well-conditioned problem in about this many iterations per free variable, so they
  // are added to the cost that a Newton step must wait for.
  static constexpr double kPatience = 6;
  // The fixed cost of a Newton step, in processor cycles.
  static constexpr double kNewtonCycles = 5000;
  // The most free variables for which the final exact solve is done.
  static constexpr std::size_t kLargestPolish = 256;
  static constexpr T kEpsilon = std::numeric_limits<T>::epsilon();

  struct Best {
    T value;
    Index index;
  };

  // Finds the first index of the largest value, in a sequence offered one vector at a time.
  class ArgMax {
   public:
    void offer(Vec<T> values) {
      where_ = values > best_ ? next_ : where_;
      best_ = max(values, best_);
      next_ += lanes;
    }
    Best result() const {
      const T best = max_of(best_);
      return {best, min_of(best_ == best ? where_ : next_)};
    }

   private:
    Vec<T> best_ = splat(T(-kInfinity));
    Bits<T> next_ = lane_numbers<T>(), where_{};
  };

  // Returns a variable's column of the kernel matrix.
  Index column(Index i) const { return i < columns_ ? i : i - columns_; }
  // Returns the group's variable in this column.
  Index variable(int group, Index k) const { return k + group * (v_.size - columns_); }

  // Estimates the time of a Newton step on `free` variables, in units of one SMO iteration.
  double newton_cost(double free) const {
    const double vectors = padded_ / lanes,
                 tile_work = free * free * free / 6 * (1 + schedule_.pinning_ratio);
    const Index bytes = padded_ * padded_ * sizeof(T);
    const double cycles_per_vector = bytes <= kL2Bytes ? 7 : bytes <= kL3Bytes ? 20 : 40;
    const double newton = kNewtonCycles + tile_work / kLanes<double> + 6 * free * free;
    // A Newton step reads one kernel row per variable, and an SMO iteration reads two.
    return free / 2 + newton / (100 + cycles_per_vector * vectors);
  }

  // Runs up to `count` SMO iterations within one group. The pass that updates the residuals also
  // finds the next iteration's first variable.
  void smo_iterations(int group, const Goal& goal, Index count) {
    const T* up = up_offsets_[group];
    const T* low = low_offsets_[group];
    T* residual = residual_;
    const Index padded = padded_;
    ArgMax first;
    for (Index k = 0; k < padded; k += lanes) first.offer(load(residual + k) + load(up + k));
    for (Best top = first.result(); count > 0 && may_step(goal); --count) {
      if (!(top.value > -kInfinity)) return;
      const Index a = top.index;
      // Do not compute a kernel row only to find that the group has converged.
      if (gram_.cache && !gram_.cache->holds(a) && violation(group) <= goal.violation) return;
      if (gram_.cache && gram_.cache->fill_whole) consider_whole_matrix();
      const T* row_i = row(group, a);
      const auto [b, excess] = select_second_variable(group, a, row_i, top.value);
      const T noise = 4 * kEpsilon * (std::abs(top.value) + T(v_.epsilon));
      if (!(excess > max<double>(goal.violation, noise))) return;
      const T* row_j = row(group, b);
      const Index i = variable(group, a), j = variable(group, b);
      const T length = update_pair(i, j, top.value - (residual[b] + low[b]), row_i[b], goal);
      if (length == 0) return;
      diverged_ |= max(std::abs(v_.beta[i]), std::abs(v_.beta[j])) > goal.largest_beta;
      ++steps;
      if (v_.smoothing > 0)
        residual[a] -= length * v_.ridge(i), residual[b] += length * v_.ridge(j);
      ArgMax next;
      for (Index k = 0; k < padded; k += lanes) {
        const Vec<T> r = load(residual + k) - length * (load(row_i + k) - load(row_j + k));
        store(residual + k, r);
        next.offer(r + load(up + k));
      }
      top = next.result();
    }
  }

  // Second-order working-set selection: returns the column of the low set that gains most when
  // paired with column a, and the group's KKT violation.
  std::pair<Index, T> select_second_variable(int group, Index a, const T* row_i, T up_i) const {
    const T* low = low_offsets_[group];
    const T k_ii = diagonal_[a];
    const Vec<T> tau = splat(least_curvature(k_ii));
    ArgMax best;
    Vec<T> max_excess = splat(T(-kInfinity));
    for (Index k = begin_[group]; k < end_[group]; k += lanes) {
      const Vec<T> excess = up_i - (load(&residual_[k]) + load(low + k));
      const Vec<T> curvature = k_ii + load(&diagonal_[k]) - 2 * load(row_i + k);
      max_excess = max(excess, max_excess);
      best.offer(excess * abs(excess) / max(curvature, tau));
    }
    const Best found = best.result();
    return {begin_[group] + found.index, found.value > 0 ? max_of(max_excess) : 0};
  }

  // Returns the floor on a pair's curvature, LIBSVM's τ. Duplicate rows and indefinite kernels have
  // no positive curvature, and their step then goes to a bound.
  static T least_curvature(T scale) {
    return kEpsilon * std::abs(scale) + std::sqrt(std::numeric_limits<T>::min());
  }

  // Raises β_i and lowers β_j by the same length, clipped to the box, and returns that length.
  // `excess` is up_i − low_j, and `cross` is K_ij.
  double update_pair(Index i, Index j, double excess, double cross, const Goal& goal) {
    const T k_ii = diagonal_[column(i)], k_jj = diagonal_[column(j)];
    const double curvature = max<double>(double(k_ii) + k_jj - 2 * cross, least_curvature(k_ii));
    const double old_i = v_.beta[i], old_j = v_.beta[j], top = v_.ceiling(i), bottom = v_.floor(j);
    const double length =
        min(goal.relaxation * excess / curvature, min(top - old_i, old_j - bottom));
    set(i, length == top - old_i ? top : min(top, old_i + length));
    set(j, length == old_j - bottom ? bottom : max(bottom, old_j - length));
    if (v_.beta[i] == old_i && v_.beta[j] == old_j) return 0;
    gain += length * (excess - length * curvature / 2);
    return length;
  }

  // Computes a Newton step on the free variables, and takes it if it raises the objective.
  void newton(const std::vector<Index>& free, int threads) {
    schedule_.waited = 0;
    if (free.size() < 2) return;
    std::vector<const T*> rows;
    std::vector<Index> columns;
    std::vector<double> gradient;
    rows.reserve(free.size()), columns.reserve(free.size()), gradient.reserve(free.size());
    for (Index i : free) columns.push_back(column(i));
    // The rows of one fetch must be distinct.
    const Index half = std::lower_bound(free.begin(), free.end(), columns_) - free.begin();
    gram_.fetch(std::span(columns).first(half));
    gram_.fetch(std::span(columns).subspan(half));
    for (Index i : free) {
      rows.push_back(gram_.row(column(i)));
      gradient.push_back(double(residual_[column(i)]) + up_offsets_[v_.group(i)][column(i)]);
    }
    const NewtonStep step(v_, free, std::span<const T* const>(rows), columns, gradient,
                          schedule_.jitter, threads);
    const double m = free.size();
    schedule_.jitter = step.needed_jitter;
    schedule_.pinning_ratio = step.pin_work / (m * m * m / 6);
    ++steps;

    // Rounding or an indefinite kernel can spoil the step, so check the sums and the gain.
    if (!step.keeps_the_sums()) return;
    Buffer<double> change(columns_, 0);
    constexpr Index kChunk = 512;
    parallel_for(ceil_div(columns_, kChunk), m < kChunk ? 1 : threads, [&](Index chunk) {
      const Index first = chunk * kChunk, count = min(kChunk, columns_ - first);
      for (std::size_t a = 0; a < free.size(); ++a)
        add_scaled(&change[first], step.beta[a] - v_.beta[free[a]], rows[a] + first, count);
    });
    for (std::size_t a = 0; a < free.size(); ++a)
      change[columns[a]] += v_.ridge(free[a]) * (step.beta[a] - v_.beta[free[a]]);
    double improvement = 0;
    for (std::size_t a = 0; a < free.size(); ++a)
      improvement += (step.beta[a] - v_.beta[free[a]]) * (gradient[a] - change[columns[a]] / 2);
    if (!(improvement > 0)) return;
    gain += improvement;
    for (Index k = 0; k < columns_; ++k) residual_[k] -= change[k];
    for (std::size_t a = 0; a < free.size(); ++a) set(free[a], step.beta[a]);
  }

  // Moves variables that are within rounding of a bound onto it, so that they do not count as free.
  void snap_to_bounds(const Goal& goal) {
    double largest = 0;
    for (Index i = 0; i < v_.size; ++i) largest = max(largest, std::abs(v_.beta[i]));
    for (Index i = 0; i < v_.size; ++i) {
      if (!v_.is_free(i)) continue;
      const double harmless = 1e-3 * goal.violation / std::abs(diagonal_[column(i)]);
      const double snap_distance = min(1e-13 * min(largest, v_.upper[i] - v_.lower[i]), harmless);
      for (double end : {v_.floor(i), v_.ceiling(i)})
        if (std::abs(v_.beta[i] - end) <= snap_distance) set(i, end);
    }
  }

  std::vector<Index> free_variables() const {
    std::vector<Index> free(v_.size);
    Index count = 0;
    for (Index i = 0; i < v_.size; ++i) free[count] = i, count += v_.is_free(i);
    free.resize(count);
    return free;
  }

  // Sets β_i, and updates its membership of the up and low sets.
  [[gnu::always_inline]] void set(Index i, double beta) {
    v_.beta[i] = beta;
    up_offsets_[v_.group(i)][column(i)] = up_offset(beta, v_.upper[i], v_.epsilon);
    low_offsets_[v_.group(i)][column(i)] = low_offset(beta, v_.lower[i], v_.epsilon);
  }

  // Returns the group's largest up gradient and least low gradient.
  std::pair<T, T> gradient_extremes(int group) const {
    Vec<T> max_up = splat(T(-kInfinity)), min_low = splat(T(kInfinity));
    for (Index k = begin_[group]; k < end_[group]; k += lanes) {
      max_up = max(load(&residual_[k]) + load(&up_offsets_[group][k]), max_up);
      min_low = min(load(&residual_[k]) + load(&low_offsets_[group][k]), min_low);
    }
    return {max_of(max_up), min_of(min_low)};
  }

  T violation(int group) const {
    const auto [max_up, min_low] = gradient_extremes(group);
    return max_up - min_low;
  }

  // Returns row i of the kernel matrix, for a variable of group g.
  const T* row(int g, Index i) {
    if (gram_.cache && !gram_.cache->holds(i)) fetch_with_likeliest(g, i);
    return gram_.row(i);
  }

  // Fetches all rows at once if a regression will need most of them, which shows early: most rows
  // stay outside the tube. In classification nearly all start inside the margin, whatever follows.
  void consider_whole_matrix() {
    // The fraction of the rows that are computed on demand before the question is asked.
    constexpr double kTrial = 0.08;
    // With more of them computed, it is too late to compute them again.
    constexpr double kLatest = 0.3;
    // The fraction of the rows that must then be support vectors or outside the tube.
    constexpr double kMostlySupport = 0.8;
    RowCache<T>& cache = *gram_.cache;
    if (cache.rows_computed < kTrial * columns_) return;
    const double level = multiplier(0) - centers_[0];
    Index count = 0;
    for (Index i = 0; i < columns_; ++i)
      count += v_.lower[i] < 0 && v_.upper[i] > 0 &&
               (v_.beta[i] != 0 || std::abs(residual_[i] - level) > v_.epsilon);
    if (count >= kMostlySupport * columns_ && cache.rows_computed < kLatest * columns_)
      cache.fetch_whole();
    cache.fill_whole = nullptr;
  }

  // Fetches row i. A tile computes several rows as fast as one, so it also fetches the rows of the
  // worst violators, which SMO is likely to ask for next.
  [[gnu::noinline]] void fetch_with_likeliest(int g, Index i) {
    const Index batch = gram_.cache->batch;
    if (batch == 1) return gram_.fetch({&i, 1});
    const auto [max_up, min_low] = gradient_extremes(g);
    // The more support vectors there are, the more rows will be needed, and large batches run
    // faster.
    const Index support_count =
        std::count_if(v_.beta, v_.beta + v_.size, [](double b) { return b != 0; });
    // Where a fetch is cheap, a wrong guess costs more than it saves.
    const bool is_cheap = batch <= kCheapBatch;
    const Index batches = support_count / ((is_cheap ? 24 : 12) * batch);
    TopK likeliest(batch * std::clamp<Index>(batches, 1, 16) - 1);
    likeliest.threshold = (max_up - min_low) * (is_cheap ? 0.6 : 0.25);
    const T *const residual = residual_, *const up = up_offsets_[g], *const low = low_offsets_[g];
    for (Index first = begin_[g], end = end_[g]; first < end; first += lanes) {
      const Vec<T> r = load(residual + first);
      const Vec<T> priority = max(r + load(up + first) - min_low, max_up - r - load(low + first));
      const auto matters = priority > T(likeliest.threshold);
      if (!fold(matters, std::bit_or<>{})[0]) continue;
      for (Index lane = 0, k = first; lane < lanes; ++lane, ++k)
        if (matters[lane] && k < end && k != i && !gram_.cache->holds(k))
          likeliest.offer(priority[lane], k);
    }
    std::vector<Index> wanted{i};
    for (const auto& entry : likeliest.ranked()) wanted.push_back(entry.second);
    gram_.fetch(wanted);
  }

  const Variables v_;
  const Gram<T> gram_;
  NewtonSchedule& schedule_;
  const Index columns_, padded_;
  // The memory of the residuals, the diagonal and the offsets.
  Buffer<T> storage_;
  T *const residual_, *const diagonal_;
  // For each group, what was subtracted from its residuals.
  PerGroup centers_{};
  // For each group, the range of its columns, from the start of a vector.
  std::array<Index, 2> begin_{padded_, padded_}, end_{};
  // For each group, what to add to the residuals to get the up and low gradients. The offsets are
  // infinite outside the group, and outside the up or low set.
  std::array<T*, 2> up_offsets_{}, low_offsets_{};
  bool diverged_ = false;
};

}  // namespace maxmargin
