// A Newton step on the free variables, which SMO alone approaches slowly when K is ill-conditioned.
//
// It maximises slopeᵀd − ½ dᵀ(K + ridge)d with each group's sum fixed. On reaching a bound it pins
// that variable and goes on with the rest. Where K is singular the tiny ridge makes the step long,
// so it follows the flat direction to a bound, as the simplex method would.
#pragma once

#include <optional>
#include <span>

#include "engine/cholesky.hpp"
#include "engine/variables.hpp"

namespace maxmargin {

class NewtonStep {
 public:
  // The new value of each free variable.
  std::vector<double> beta;
  Index pinned_count = 0;

  // `rows` are the free variables' rows of K; `slope` is the objective's gradient in them.
  template <class T>
  NewtonStep(const Variables& variables, std::span<const Index> free,
             std::span<const T* const> rows, std::vector<double> slope, Index most_pinned)
      : v_(variables), free_(free), size_(free.size()), factor_(size_), pinned_(size_) {
    for (Index i : free) beta.push_back(v_.beta[i]);
    const double noise = std::numeric_limits<T>::epsilon() * (2 + std::sqrt(size_));
    if (factorise(rows, noise) || factorise(rows, 100 * noise))
      follow(std::move(slope), most_pinned);
  }

 private:
  int group(Index a) const { return v_.group(free_[a]); }

  // Adding a constant within a group leaves the step unchanged, and keeps the sum's own direction
  // out of the null space, where it would cancel digits.
  template <class T>
  bool factorise(std::span<const T* const> rows, double ridge) {
    double constant = kInfinity;
    for (Index a = 0; a < size_; ++a)
      if (rows[a][free_[a]] > 0) constant = min<double>(constant, rows[a][free_[a]]);
    if (constant == kInfinity) return false;
    for (Index a = 0; a < size_; ++a) {
      for (Index b = a; b < size_; ++b)
        factor_[a][b] = rows[a][free_[b]] + (group(a) == group(b) ? constant : 0);
      factor_[a][a] *= 1 + ridge;
    }
    return factor_.factor();
  }

  // With z = Ud the objective is a plain distance from U⁻ᵀ slope, so that each constraint is a
  // projection and one factorisation serves the whole path.
  void follow(std::vector<double> z, Index most_pinned) {
    balance(z);
    factor_.forward(z.data());
    for (int g = 0; g < v_.groups(); ++g) {
      std::vector<double> members(size_);
      for (Index a = 0; a < size_; ++a) members[a] = group(a) == g;
      constrain(std::move(members), z);
    }
    while (pinned_count < min(most_pinned, size_ - 1)) {
      std::vector<double> direction = z;
      factor_.backward(direction.data());
      balance(direction);
      const auto [length, blocker] = advance(direction);
      if (!blocker) return;
      pinned_[*blocker] = true;
      ++pinned_count;
      for (double& entry : z) entry *= 1 - length;
      std::vector<double> unit(size_);
      unit[*blocker] = 1;
      constrain(std::move(unit), z);
    }
  }

  // Makes x zero where pinned, and of zero sum in each group.
  void balance(std::vector<double>& x) const {
    PerGroup sum{}, count{};
    for (Index a = 0; a < size_; ++a)
      if (!pinned_[a]) sum[group(a)] += x[a], count[group(a)] += 1;
    for (Index a = 0; a < size_; ++a)
      x[a] = pinned_[a] ? 0 : x[a] - sum[group(a)] / count[group(a)];
  }

  // Adds the constraint normalᵀd = 0, and projects z onto it.
  void constrain(std::vector<double> normal, std::vector<double>& z) {
    const auto reject = [&](std::vector<double>& x, const std::vector<double>& unit) {
      add_scaled(x.data(), -dot(x.data(), unit.data(), size_), unit.data(), size_);
    };
    factor_.forward(normal.data());
    double norm = dot(normal.data(), normal.data(), size_);
    // Gram–Schmidt needs a second pass when the first cancels most of the vector.
    for (int pass = 0; pass < 2; ++pass) {
      for (const auto& unit : basis_) reject(normal, unit);
      const double before = std::exchange(norm, dot(normal.data(), normal.data(), size_));
      if (norm > before / 100) break;
    }
    if (!(norm > 0)) return;
    for (double& entry : normal) entry /= std::sqrt(norm);
    reject(z, normal);
    basis_.push_back(std::move(normal));
  }

  // Moves along the direction for a length of 1, or to the first bound on the way.
  std::pair<double, std::optional<Index>> advance(const std::vector<double>& direction) {
    const auto limit = [&](Index a) {
      return direction[a] > 0 ? v_.ceiling(free_[a]) : v_.floor(free_[a]);
    };
    double length = 1;
    std::optional<Index> blocker;
    for (Index a = 0; a < size_; ++a)
      if (std::abs(limit(a) - beta[a]) < length * std::abs(direction[a])) {
        length = (limit(a) - beta[a]) / direction[a];
        blocker = a;
      }
    for (Index a = 0; a < size_; ++a)
      beta[a] =
          std::clamp(beta[a] + length * direction[a], v_.floor(free_[a]), v_.ceiling(free_[a]));
    if (blocker) beta[*blocker] = limit(*blocker);
    return {length, blocker};
  }

  const Variables& v_;
  const std::span<const Index> free_;
  const Index size_;
  Cholesky factor_;
  std::vector<char> pinned_;
  std::vector<std::vector<double>> basis_;
};

}  // namespace maxmargin
