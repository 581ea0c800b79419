// The cosines of random Fourier features. NumPy takes those of float64 one at a time.
#include "engine/bindings.hpp"
#include "engine/tiles/functions.hpp"

namespace maxmargin {
namespace {

// π as a sum. The first part has 33 bits, so its product with a count of half turns is exact.
constexpr double kPiHigh = 0x1.921fb544p+1, kPiLow = 0x1.0b4611a626331p-33;
// Up to this angle, that count has at most 20 bits.
constexpr double kLargestAngle = 0x1p20;
// The highest power in Taylor's series, whose next term at π / 2 is below the rounding.
constexpr int kDegree = 20;

// Returns cos x, to an absolute error of a few units in the last place of 1.
Vec<double> cosine(Vec<double> x) {
  const Vec<double> shifted = x * std::numbers::inv_pi + kRounder<double>;
  const Vec<double> half_turns = shifted - kRounder<double>;
  const Vec<double> rest = (x - half_turns * kPiHigh) - half_turns * kPiLow, square = rest * rest;
  Vec<double> series = splat(1.0);
#pragma GCC unroll 10
  for (int k = kDegree; k > 0; k -= 2) series = 1.0 - square * (1.0 / (k * (k - 1))) * series;
  Vec<double> result = (Bits<double>(shifted) & 1) != 0 ? -series : series;
  if (!(sum_of(abs(x)) <= kLargestAngle)) [[unlikely]]
    for (int lane = 0; lane < kLanes<double>; ++lane)
      if (!(std::abs(x[lane]) <= kLargestAngle)) result[lane] = std::cos(x[lane]);
  return result;
}

// Replaces each row x of `angles` by amplitude × cos(x + phases).
void cosines(Array<double, 2> angles, const Doubles& phases, double amplitude) {
  require(angles.shape(1) == phases.size(), "each column needs a phase");
  constexpr Index lanes = kLanes<double>;
  const Index width = phases.size(), whole = width - width % lanes;
  for (std::size_t at = 0; at < angles.shape(0); ++at) {
    double* row = angles.data() + at * width;
    for (Index j = 0; j < whole; j += lanes)
      store(row + j, amplitude * cosine(load(row + j) + load(phases.data() + j)));
    for (Index j = whole; j < width; ++j) row[j] = amplitude * std::cos(row[j] + phases(j));
  }
}

}  // namespace

void bind_fourier(nb::module_& module) {
  module.def("cosines", cosines, "angles"_a.noconvert(), "phases"_a, "amplitude"_a, ReleaseGil());
}

}  // namespace maxmargin
