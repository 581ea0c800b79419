// Dual coordinate descent on the multiclass problem
//
//   maximize  Σᵢ β[i, labelᵢ] − ½‖Xᵀβ‖²  with each row of β in the set of `project_on_simplex`.
//
// Crammer and Singer (2001), "On the algorithmic implementation of multiclass kernel-based vector
// machines".
#pragma once

#include "linear/descent.hpp"
#include "linear/matrix.hpp"

namespace maxmargin {

// Projects `point` in place on the set where Σβ = 0, β[label] ≤ cost and the other entries are ≤ 0.
inline void project_on_simplex(double* point, Index classes, Index label, double cost) {
  // β = min(bound, point + shift). The shift only grows as entries reach their bounds.
  const auto bound = [&](Index m) { return m == label ? cost : 0.0; };
  // No entry can end under −cost, which gives a first shift.
  double shift = -cost - *std::min_element(point, point + classes);
  for (Index before = classes + 1;;) {
    Index free = 0;
    double total = 0;
    for (Index m = 0; m < classes; ++m) {
      const bool is_free = point[m] + shift < bound(m);
      free += is_free;
      total += is_free ? point[m] : bound(m);
    }
    if (free == 0 || free >= before) break;
    shift = -total / free;
    before = free;
  }
  // The sum is made exact by the label's entry, or, at its bound, by scaling the others.
  double others = 0;
  for (Index m = 0; m < classes; ++m)
    if (m != label) others -= point[m] = min(point[m] + shift, 0.0);
  const bool capped = others > 0 && (others > cost || point[label] + shift >= cost);
  if (capped)
    for (Index m = 0; m < classes; ++m) point[m] *= cost / others;
  point[label] = capped ? cost : others;
}

// The loss of each row, by its class and its C.
struct Simplex {
  const Index* labels;
  const double* cost;
  Index classes;
};

// A step of one row's β along its gradient, projected on the feasible set. With many classes, most
// entries are zero and stay so, and these are left out of the projection.
class ProjectedStep {
 public:
  explicit ProjectedStep(const Simplex& loss)
      : classes(loss.classes), beta(loss.classes), loss_(loss) {}

  // The first `count` entries are the classes that take part, with the row's own class last. After
  // `take`, they are those that may have moved, with their new β.
  std::vector<Index> classes;
  std::vector<double> beta;
  Index count = 0;

  // Lets the row's own class take part, and each other class m for which is_chosen(m).
  template <class Chosen>
  void choose(Index i, Chosen&& is_chosen) {
    const Index label = loss_.labels[i], size = loss_.classes;
    Index *to = classes.data(), kept = 0;
    for (Index m = 0; m < size; ++m) to[kept] = m, kept += is_chosen(m) & (m != label);
    to[kept] = label, count = kept + 1;
  }

  // Returns the KKT violation: the gain of the best exchange, which raises an entry that is under
  // its bound and lowers another. `old` and `gradient` have an entry for every class.
  double measure(Index i, const double* old, const double* gradient) {
    const Index label = classes[count - 1];
    const bool has_room = old[label] < loss_.cost[i];
    double highest = has_room ? gradient[label] : -kInfinity;
    double lowest = gradient[label], lowest_at_bound = has_room ? kInfinity : lowest;
    Index under_bound = has_room;
    for (Index a = 0; a < count - 1; ++a) {
      const double slope = gradient[classes[a]];
      const bool is_under = old[classes[a]] < 0;
      under_bound += is_under, lowest = min(lowest, slope);
      highest = max(highest, slope - kExcluded[is_under]);
      lowest_at_bound = min(lowest_at_bound, slope + kExcluded[!is_under]);
    }
    highest_ = highest, lowest_ = lowest;
    return highest - (under_bound > 1 ? lowest : lowest_at_bound);
  }

  // Takes a step of this length, after `measure`.
  void take(Index i, const double* old, const double* gradient, double length) {
    // A zero entry can only fall if another, with a higher gradient, can rise.
    Index kept = 0;
    for (Index a = 0; a < count; ++a) {
      const Index m = classes[kept] = classes[a];
      beta[kept] = old[m] + length * (gradient[m] - lowest_);
      kept += (old[m] != 0) | (gradient[m] < highest_) | (a == count - 1);
    }
    count = kept;
    project_on_simplex(beta.data(), count, count - 1, loss_.cost[i]);
  }

 private:
  // By whether an entry counts, what keeps it out of a maximum. A branch would be mispredicted.
  static constexpr double kExcluded[2] = {kInfinity, 0};

  const Simplex loss_;
  double highest_ = 0, lowest_ = 0;
};

// One row's step. β has a row for each row of X, and w one for each feature.
//
// Dense rows work on a copy of w with a row for each class, so that a step reads and writes only
// the classes that it needs. w is up to date once the step is destroyed.
class SimplexStep {
 public:
  SimplexStep(const Rows& rows, const double* squared_norms, const Simplex& loss, double* beta,
              double* w)
      : rows_(rows), squared_norms_(squared_norms), loss_(loss), beta_(beta), w_(w) {
    if (rows.starts) return;
    by_class_.resize(k_ * d_);
    transpose([&](Index j) { return w_ + j * k_; }, d_, k_, by_class_.data());
  }
  SimplexStep(const SimplexStep&) = delete;

  ~SimplexStep() {
    if (!rows_.starts) transpose([&](Index m) { return &by_class_[m * d_]; }, k_, d_, w_);
  }

  // A step goes this many times its optimal length.
  double relaxation = 1;

  // Steps on all the classes of row i.
  double operator()(Index i) {
    projected_.choose(i, [](Index) { return true; });
    return step(i);
  }

  // Steps on the row's own class and those whose β is not zero. With many classes they are few, and
  // most of the work is to balance them. Adds the cost to `visits`, where a whole step counts 1.
  double on_support(Index i, double& visits) {
    projected_.choose(i, [old = beta_ + i * k_](Index m) { return old[m] != 0; });
    visits += work_with(projected_.count) / work_with(k_);
    return projected_.count > 1 ? step(i) : 0;
  }

  // Returns whether `on_support` can cost much less than a whole step. A sparse row scores
  // all classes at once.
  bool has_cheap_support() const { return !rows_.starts && 2 * work_with(3) < work_with(k_); }

 private:
  // Besides its products, a step takes as long as this many multiplications, and this many more
  // for each class.
  static constexpr double kStepWork = 300;
  static constexpr double kClassWork = 30;

  double work_with(Index classes) const { return kStepWork + classes * (kClassWork + d_); }

  // Steps on the chosen classes.
  double step(Index i) {
    const Row x = rows_[i];
    double *old = beta_ + i * k_, *gradient = gradient_.data();
    const auto each_class = [&](auto&& visit) {
      for (Index a = 0; a < projected_.count; ++a) visit(a, projected_.classes[a]);
    };
    if (rows_.starts) {
      x.times(w_, k_, gradient);
      for (Index m = 0; m < k_; ++m) gradient[m] = -gradient[m];
    } else {
      each_class([&](Index, Index m) { gradient[m] = -x.times(&by_class_[m * d_]); });
    }
    gradient[loss_.labels[i]] += 1;
    const double violation = projected_.measure(i, old, gradient);
    if (violation <= 0) return violation;

    // A longer step would gain nothing, and lose digits in the projection.
    projected_.take(i, old, gradient, min(relaxation / squared_norms_[i], 1e6 * loss_.cost[i]));
    std::fill(change_.begin(), change_.end(), 0.0);
    each_class([&](Index a, Index m) {
      change_[m] = projected_.beta[a] - std::exchange(old[m], projected_.beta[a]);
      if (!rows_.starts) x.add_to(&by_class_[m * d_], change_[m]);
    });
    if (rows_.starts) x.add_to(w_, k_, change_.data());
    return violation;
  }

  const Rows& rows_;
  const double* const squared_norms_;
  const Simplex loss_;
  double *const beta_, *const w_;
  const Index d_ = rows_.features, k_ = loss_.classes;
  Buffer<double> by_class_;
  ProjectedStep projected_{loss_};
  std::vector<double> gradient_ = std::vector<double>(k_), change_ = gradient_;
};

}  // namespace maxmargin
