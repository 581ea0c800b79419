// Kernel values that lie in a NumPy array, which is read in place: a precomputed matrix, or what a
// Python function returned.
#pragma once

#include <algorithm>
#include <span>

#include "common/arrays.hpp"

namespace maxmargin {

// A view of a two-dimensional array with any strides.
template <class T>
struct Strided {
  const T* data;
  Index row_step, column_step;

  const T& operator()(Index row, Index column) const {
    return data[row * row_step + column * column_step];
  }
};

// An aligned array of float32 or float64, which this object keeps alive.
class AnyFloats {
 public:
  using Values = nb::ndarray<nb::ro, nb::ndim<2>, nb::device::cpu>;

  explicit AnyFloats(Values values)
      : values_(std::move(values)), is_float32_(values_.dtype() == nb::dtype<float>()) {
    require(is_float32_ || values_.dtype() == nb::dtype<double>(),
            "the matrix must hold float32 or float64");
  }

  Index rows() const { return values_.shape(0); }
  Index columns() const { return values_.shape(1); }

  // Returns work(view), for a `Strided` view of the array's own type.
  template <class Work>
  auto visit(Work work) const {
    return is_float32_ ? work(view<float>()) : work(view<double>());
  }

 private:
  template <class T>
  Strided<T> view() const {
    return {static_cast<const T*>(values_.data()), values_.stride(0), values_.stride(1)};
  }

  Values values_;
  bool is_float32_;
};

// The kernel matrix of some rows. If `averaged`, it is the mean of the array and its transpose.
class StoredMatrix {
 public:
  StoredMatrix(AnyFloats::Values values, bool averaged)
      : values_(std::move(values)), averaged_(averaged) {
    require(values_.rows() == values_.columns(), "the matrix must be square");
  }

  Index size() const { return values_.rows(); }

  // Whether each row of the matrix lies in order in the array.
  bool has_plain_rows() const {
    return !averaged_ && values_.visit([](const auto from) { return from.column_step == 1; });
  }

  // Returns the values if they are float64 and lie row after row with no gap, and otherwise null.
  const double* contiguous() const {
    return values_.visit([&]<class T>(const Strided<T> from) -> const double* {
      if constexpr (std::is_same_v<T, double>)
        if (has_plain_rows() && from.row_step == size()) return from.data;
      return nullptr;
    });
  }

  // to[j] = K(row, first + j), for j < count. The matrix must have plain rows.
  void copy(Index row, Index first, Index count, double* __restrict to) const {
    values_.visit([&](const auto from) { std::copy_n(&from(row, first), count, to); });
  }

  // to[j] = K(row, columns[j]).
  void gather(Index row, std::span<const Index> columns, double* __restrict to) const {
    values_.visit([&](const auto from) {
      const Index count = columns.size();
      if (averaged_) {
        for (Index j = 0; j < count; ++j)
          to[j] = 0.5 * from(row, columns[j]) + 0.5 * from(columns[j], row);
      } else if (from.column_step == 1) {
        const auto* values = &from(row, 0);
        for (Index j = 0; j < count; ++j) to[j] = values[columns[j]];
      } else {
        for (Index j = 0; j < count; ++j) to[j] = from(row, columns[j]);
      }
    });
  }

 private:
  AnyFloats values_;
  bool averaged_;
};

}  // namespace maxmargin
