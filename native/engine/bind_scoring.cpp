// The inner loops of prediction that need no kernel: a product with w, and sums over class pairs.
#include "common/threads.hpp"
#include "engine/bindings.hpp"

namespace maxmargin {
namespace {

// Multiply-adds in one thread's task.
constexpr Index kTaskWork = 1 << 20;
// The rows, and the vectors of outputs, whose sums are in registers together.
constexpr int kRows = 4, kVectors = 2;
constexpr Index kStrip = kVectors * kLanes<double>;

// A matrix w with a column for each output, packed in strips of columns.
class Weights {
 public:
  explicit Weights(nb::ndarray<const double, nb::ndim<2>, nb::device::cpu> w)
      : width_(w.shape(0)), outputs_(w.shape(1)), strips_(width_ * round_up(outputs_, kStrip), 0) {
    for (Index c = 0; c < outputs_; ++c)
      for (Index k = 0; k < width_; ++k)
        strips_[(c / kStrip * width_ + k) * kStrip + c % kStrip] = w(k, c);
  }

  // Writes X w to `out`. Each sum runs over the features in order, whatever its row's place in X.
  void times(Array<const double, 2> X, Array<double, 2> out, int threads) const {
    const Index rows = X.shape(0), step = round_up(kTaskWork / (strips_.size() + 1) + 32, kRows);
    require(Index(X.shape(1)) == width_ && Index(out.shape(0)) == rows &&
                Index(out.shape(1)) == outputs_,
            "the rows or the output do not match the weights");
    parallel_for(ceil_div(rows, step), threads, [&](Index task) {
      const Index end = min(rows, (task + 1) * step);
      for (Index first = 0; first < outputs_; first += kStrip) {
        Index row = task * step;
        for (; row + kRows <= end; row += kRows) block<kRows>(&X(row, 0), first, &out(row, 0));
        for (; row < end; ++row) block<1>(&X(row, 0), first, &out(row, 0));
      }
    });
  }

 private:
  // Computes the strip of outputs from `first`, for `count` rows.
  template <int count>
  void block(const double* x, Index first, double* out) const {
    const double* w = strips_.data() + first * width_;
    Vec<double> sums[count][kVectors] = {};
    for (Index k = 0; k < width_; ++k, w += kStrip)
#pragma GCC unroll 4
      for (int r = 0; r < count; ++r)
#pragma GCC unroll 2
        for (int v = 0; v < kVectors; ++v)
          sums[r][v] += x[r * width_ + k] * load(w + v * kLanes<double>);
#pragma GCC unroll 4
    for (int r = 0; r < count; ++r) {
      double strip[kStrip];
#pragma GCC unroll 2
      for (int v = 0; v < kVectors; ++v) store(strip + v * kLanes<double>, sums[r][v]);
      double* to = out + r * outputs_ + first;
      first + kStrip <= outputs_ ? std::copy_n(strip, kStrip, to)
                                 : std::copy_n(strip, outputs_ - first, to);
    }
  }

  const Index width_, outputs_;
  Buffer<double> strips_;  // [strip][feature][output]
};

// Adds each pair's row of `for_first` to the row of its first class in `firsts`, and likewise for
// its second class. The pairs are in the order (0, 1), (0, 2), …, (1, 2), ….
template <class Value, class Sum>
void add_by_class(const Value* __restrict for_first, const Value* __restrict for_second, Index k,
                  Index width, Sum* __restrict firsts, Sum* __restrict seconds) {
  for (Index i = 0; i < k; ++i) {
    if (width == 1) {  // a class's pairs are adjacent, and make the inner loop
      Sum total = 0;
      for (Index j = i + 1; j < k; ++j) total += *for_first++, seconds[j] += *for_second++;
      firsts[i] = total;
      continue;
    }
    for (Index j = i + 1; j < k; ++j, for_first += width, for_second += width)
      for (Index t = 0; t < width; ++t) {
        firsts[i * width + t] += for_first[t];
        seconds[j * width + t] += for_second[t];
      }
  }
}

// Binds the function that writes to each class's row of `out` the sum of what its pairs give it.
// `Given` is the type in NumPy, whose bytes are read as `Value`.
template <class Given, class Value, class Sum>
void bind_sum_by_class(nb::module_& module, const char* name) {
  using Pairs = Array<const Given, 2>;
  module.def(
      name,
      [](Pairs for_first, Pairs for_second, Array<Sum, 2> out) {
        const Index k = out.shape(0), width = out.shape(1);
        for (const Pairs* each : {&for_first, &for_second})
          require(Index(each->shape(0)) == k * (k - 1) / 2 && Index(each->shape(1)) == width,
                  "each pair of classes needs a row as long as the output's");
        std::vector<Sum> seconds(out.size());
        std::fill_n(out.data(), out.size(), 0);
        add_by_class(reinterpret_cast<const Value*>(for_first.data()),
                     reinterpret_cast<const Value*>(for_second.data()), k, width, out.data(),
                     seconds.data());
        for (std::size_t at = 0; at < seconds.size(); ++at) out.data()[at] += seconds[at];
      },
      "for_first"_a, "for_second"_a, "out"_a.noconvert(), ReleaseGil());
}

}  // namespace

void bind_scoring(nb::module_& module) {
  nb::class_<Weights>(module, "Weights")
      .def(nb::init<nb::ndarray<const double, nb::ndim<2>, nb::device::cpu>>())
      .def("times", &Weights::times, "X"_a, "out"_a.noconvert(), "threads"_a, ReleaseGil());
  bind_sum_by_class<bool, std::uint8_t, std::int32_t>(module, "count_by_class");
  bind_sum_by_class<double, double, double>(module, "sum_by_class");
}

}  // namespace maxmargin
