// The gradient of weighted Manhattan distances, by which `compress` moves a Laplacian's centers.
#include "engine/bindings.hpp"

namespace maxmargin {
namespace {

// Returns Σᵢ weights[i] × sign(center − values[i]).
double signed_sum(double center, const double* values, const double* weights, Index size) {
  using V = Vec<double>;
  const V centers = splat(center);
  V below{}, above{};
  Index i = 0;
  for (; i + kLanes<double> <= size; i += kLanes<double>) {
    const V x = load(values + i), w = load(weights + i);
    below += x < centers ? w : V{};
    above += x > centers ? w : V{};
  }
  double total = sum_of(below - above);
  for (; i < size; ++i) total += weights[i] * ((values[i] < center) - (values[i] > center));
  return total;
}

}  // namespace

void bind_manhattan(nb::module_& module) {
  using Array2d = Array<const double, 2>;
  // Writes the gradient of Σᵢ weights[j][i] ‖centers[j] − xᵢ‖₁ to out[j]. The rows xᵢ are given as
  // columns[feature][i].
  module.def(
      "manhattan_gradient",
      [](Array2d centers, Array2d columns, Array2d weights, Array<double, 2> out) {
        const size_t count = centers.shape(0), width = centers.shape(1), rows = columns.shape(1);
        require(columns.shape(0) == width && weights.shape(0) == count &&
                    weights.shape(1) == rows && out.shape(0) == count && out.shape(1) == width,
                "the arrays do not match");
        for (size_t j = 0; j < count; ++j)
          for (size_t k = 0; k < width; ++k)
            out(j, k) = signed_sum(centers(j, k), columns.data() + k * rows,
                                   weights.data() + j * rows, rows);
      },
      "centers"_a, "columns"_a, "weights"_a, "out"_a.noconvert(), ReleaseGil());
}

}  // namespace maxmargin
