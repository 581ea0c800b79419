// What is done with stored kernel values, and its Python bindings: the check of a matrix, its
// blocks and products for the solver, and the scores of new samples.
#include "engine/bindings.hpp"
#include "engine/smo/kernel_cache.hpp"
#include "engine/stored_matrix.hpp"

namespace maxmargin {
namespace {

using Span = std::span<const Index>;

// Below this many values, a pass over them is finished before a sleeping thread would wake.
constexpr Index kLeastParallelValues = 100'000;

int threads_for(Index values, int threads) { return values < kLeastParallelValues ? 1 : threads; }

// The largest |K(i, j)| and |K(i, j) − K(j, i)| of the values seen, in each lane.
template <class T>
struct Extent {
  Vec<T> largest{}, asymmetry{};
  // Zero while all values are finite, and then NaN.
  Vec<T> poison{};

  void see(Vec<T> value, Vec<T> mirrored) {
    largest = max(largest, max(abs(value), abs(mirrored)));
    asymmetry = max(asymmetry, abs(value - mirrored));
    poison += value * T(0) + mirrored * T(0);
  }
};

// Compares the rows from `top` to `bottom` with their mirror images, up to the diagonal. Returns
// the largest absolute value and the largest asymmetry, or NaN if a value is not finite.
//
// The mirror images are a few cache lines from each of many rows, which are asked for in advance.
template <class T>
std::pair<double, double> survey_strip(Strided<T> matrix, Index top, Index bottom) {
  constexpr Index lanes = kLanes<T>, line = 64 / sizeof(T), width = 2 * line;
  Extent<T> extent;
  Index left = 0;
  if (matrix.column_step == 1) {
    for (; left + width <= bottom; left += width)
      for (Index i = top; i < bottom; ++i) {
        const Index ahead = min(left + width + (i - top) % width, bottom - 1);
        const Index across = min(i - (i - top) % width + (i - top) % 2 * line, bottom - 1);
        __builtin_prefetch(&matrix(ahead, across));
        __builtin_prefetch(&matrix(ahead, min(across ^ line, bottom - 1)));
        __builtin_prefetch(&matrix(i, min(left + width, bottom - 1)));
        __builtin_prefetch(&matrix(i, min(left + width + line, bottom - 1)));
        for (Index j = left; j < left + width; j += lanes) {
          Vec<T> mirrored;
          for (Index lane = 0; lane < lanes; ++lane) mirrored[lane] = matrix(j + lane, i);
          extent.see(load(&matrix(i, j)), mirrored);
        }
      }
  }
  for (Index i = top; i < bottom; ++i)
    for (Index j = left; j <= i; ++j) extent.see(splat(matrix(i, j)), splat(matrix(j, i)));
  return {max_of(extent.largest) + sum_of(extent.poison), max_of(extent.asymmetry)};
}

// Returns the largest |K(i, j)|, which is NaN unless all values are finite, and the largest
// |K(i, j) − K(j, i)|. It makes one pass.
std::pair<double, double> survey(AnyFloats::Values values, int threads) {
  constexpr Index kStripRows = 128;
  const AnyFloats matrix(std::move(values));
  const Index size = matrix.rows(), count = ceil_div(size, kStripRows);
  require(matrix.columns() == size, "the matrix must be square");
  std::vector<std::pair<double, double>> strips(count);
  without_gil([&] {
    parallel_for(count, threads_for(size * size, threads), [&](Index task) {
      const Index top = (count - 1 - task) * kStripRows;  // the longest strips first
      strips[task] = matrix.visit(
          [&](auto view) { return survey_strip(view, top, min(top + kStripRows, size)); });
    });
  });
  double largest = 0, asymmetry = 0;
  for (const auto& [value, gap] : strips) {
    if (std::isnan(value)) return {value, value};
    largest = max(largest, value);
    asymmetry = max(asymmetry, gap);
  }
  return {largest, asymmetry};
}

// Writes K(sources, targets) to the first columns of `out`.
void store_block(const StoredMatrix& matrix, Indices sources, Indices targets, Array<double, 2> out,
                 int threads) {
  const Span rows = checked(sources, matrix.size()), columns = checked(targets, matrix.size());
  require(out.shape(0) == rows.size() && out.shape(1) >= columns.size(),
          "the output has the wrong shape");
  parallel_for(rows.size(), threads_for(rows.size() * columns.size(), threads),
               [&](Index s) { matrix.gather(rows[s], columns, out.data() + s * out.shape(1)); });
}

// An output of a product: [column][target], or a plain vector for one column.
using Output = nb::ndarray<double, nb::c_contig, nb::device::cpu>;

// Adds K(targets, sources) × coefficients to `values`, and its mass to `mass`. See `Sums`.
void add_product(const StoredMatrix& matrix, Indices sources, Indices targets,
                 const Coefficients<double>& coefficients, Output values, Output mass,
                 int threads) {
  constexpr Index kChunk = 1024;
  const Span rows = checked(sources, matrix.size()), columns = checked(targets, matrix.size());
  const Index count = rows.size(), size = columns.size();
  require(coefficients.sources == count && values.size() == mass.size() &&
              Index(values.size()) == coefficients.columns * size,
          "the coefficients or the outputs have the wrong shape");
  const Sums sums{values.data(), mass.data(), size};
  parallel_for(ceil_div(size, kChunk), threads_for(count * size, threads), [&](Index chunk) {
    const Span part = columns.subspan(chunk * kChunk, min(kChunk, size - chunk * kChunk));
    // The extra panel keeps the rows of the tile out of each other's cache sets.
    const Index width = round_up(part.size(), kPanel<double>), stride = width + kPanel<double>;
    Buffer<double> tile(kBatch * stride);
    const double* gathered[kBatch];
    for (Index s = 0; s < kBatch; ++s) {
      gathered[s] = &tile[s * stride];
      std::fill_n(&tile[s * stride + part.size()], width - part.size(), 0.0);
    }
    for (Index first = 0; first < count; first += kBatch) {
      for (Index s = 0; s < min<Index>(kBatch, count - first); ++s)
        matrix.gather(rows[first + s], part, &tile[s * stride]);
      add_batch<double>(coefficients.batches[first / kBatch], gathered, sums, chunk * kChunk,
                        width);
    }
  });
}

// Returns a kernel cache of K(rows, rows), which gathers each row when it is first asked for.
RowCache<double>* cache_of(const StoredMatrix& matrix, Indices rows, Array<double, 2> storage,
                           Doubles diagonal) {
  const Span own = checked(rows, matrix.size());
  require(
      diagonal.size() == own.size() && Index(storage.shape(1)) == round_up(own.size(), kRowPadding),
      "each row needs a diagonal value, and the cache's rows must be padded");
  const auto fill = [matrix, rows, own, storage](Span wanted, Span slots) {
    for (std::size_t k = 0; k < wanted.size(); ++k)
      matrix.gather(own[wanted[k]], own, &storage(slots[k], 0));
  };
  return new RowCache<double>(storage.data(), storage.shape(0),
                              {diagonal.data(), diagonal.data() + diagonal.size()}, 2, fill);
}

// A model's coefficients, packed to score samples whose kernel values are at hand.
class ColumnWeights {
 public:
  // The coefficients are in CSC form, centers by outputs. A sample's kernel value with center s is
  // in its column `columns[s]`.
  ColumnWeights(Indices columns, Indices starts, Indices centers, Doubles values) {
    require(
        starts.size() > 0 && centers.size() == values.size() && are_starts(starts, values.size()),
        "the coefficients are not in CSC form");
    for (Index column : checked(columns, INT32_MAX)) {
      columns_.push_back(column);
      width_ = max(width_, column + 1);
    }
    const Span used = checked(centers, columns.size());
    starts_.assign(starts.data(), starts.data() + starts.size());
    centers_.assign(used.begin(), used.end());
    values_.assign(values.data(), values.data() + values.size());
  }

  // Returns the weighted sums, with a row for each sample. Each is added up in the order of the
  // coefficients, whatever the other samples.
  auto sums(AnyFloats::Values values, int threads) const {
    const AnyFloats kernel(std::move(values));
    require(kernel.columns() >= width_, "the matrix has too few columns");
    const Index count = kernel.rows(), work = count * (columns_.size() + values_.size() / kGroup);
    auto* out = new Buffer<double>(max<Index>(count * outputs(), 1));
    nb::capsule owner(out, [](void* p) noexcept { delete static_cast<Buffer<double>*>(p); });
    without_gil([&] {
      kernel.visit([&](auto view) {
        if (count == 1) return sum_one(view, out->data());
        parallel_for(ceil_div(count, kGroup), threads_for(work, threads), [&](Index group) {
          sum_group(view, group * kGroup, min(kGroup, count - group * kGroup), out->data());
        });
      });
    });
    return nb::ndarray<nb::numpy, double, nb::ndim<2>>(
        out->data(), {std::size_t(count), std::size_t(outputs())}, owner);
  }

 private:
  // The vectors of samples that are summed side by side.
  static constexpr Index kVectors = 64 / kVectorBytes;
  // The samples that fill them.
  static constexpr Index kGroup = kVectors * kLanes<double>;

  Index outputs() const { return starts_.size() - 1; }

  template <class T>
  void sum_one(Strided<T> kernel, double* out) const {
    for (Index output = 0; output < outputs(); ++output) {
      double sum = 0;
      for (Index e = starts_[output]; e < starts_[output + 1]; ++e)
        sum = multiply_add<double>(values_[e], kernel(0, columns_[centers_[e]]), sum);
      out[output] = sum;
    }
  }

  template <class T>
  void sum_group(Strided<T> kernel, Index first, Index count, double* out) const {
    constexpr int lanes = kLanes<double>;
    const T* rows[kGroup];
    for (Index t = 0; t < kGroup; ++t) rows[t] = &kernel(first + min(t, count - 1), 0);
    Buffer<double> by_center(columns_.size() * kGroup);
    double* to = by_center.data();
    for (const Index column : columns_)
      for (const T* row : rows) *to++ = row[column * kernel.column_step];
    for (Index output = 0; output < outputs(); ++output) {
      Vec<double> sums[kVectors] = {};
      for (Index e = starts_[output]; e < starts_[output + 1]; ++e)
        for (int v = 0; v < kVectors; ++v)
          sums[v] += values_[e] * load(&by_center[centers_[e] * kGroup + v * lanes]);
      double each[kGroup];
      for (int v = 0; v < kVectors; ++v) store(each + v * lanes, sums[v]);
      for (Index t = 0; t < count; ++t) out[(first + t) * outputs() + output] = each[t];
    }
  }

  Index width_ = 0;
  std::vector<Index> starts_;
  std::vector<std::int32_t> columns_, centers_;
  std::vector<double> values_;
};

}  // namespace

void bind_stored(nb::module_& module) {
  module.def("survey", survey, "values"_a, "threads"_a);
  nb::class_<StoredMatrix>(module, "StoredMatrix")
      .def(nb::init<AnyFloats::Values, bool>(), "values"_a, "averaged"_a = false)
      .def("store", store_block, "sources"_a, "targets"_a, "out"_a.noconvert(), "threads"_a,
           ReleaseGil())
      .def("accumulate", add_product, "sources"_a, "targets"_a, "coefficients"_a,
           "values"_a.noconvert(), "mass"_a.noconvert(), "threads"_a, ReleaseGil())
      .def("cache", cache_of, "rows"_a, "storage"_a.noconvert(), "diagonal"_a);
  nb::class_<ColumnWeights>(module, "ColumnWeights")
      .def(nb::init<Indices, Indices, Indices, Doubles>())
      .def("sums", &ColumnWeights::sums, "values"_a, "threads"_a);
}

}  // namespace maxmargin
