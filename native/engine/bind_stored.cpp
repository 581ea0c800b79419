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

// The side of the tiles that are compared with their mirror images.
constexpr Index kSide = 64;

// Transposes a square block, by swapping its off-diagonal blocks of each size.
template <class T, int side = kLanes<T> / 2>
inline void transpose(Vec<T> (&rows)[kLanes<T>]) {
  constexpr int lanes = kLanes<T>;
  if constexpr (side > 0) {
#pragma GCC unroll 16
    for (int r = 0; r < lanes; ++r) {
      if (r & side) continue;
      const Vec<T> a = rows[r], b = rows[r | side];
      [&]<int... l>(std::integer_sequence<int, l...>) {
        rows[r] = __builtin_shufflevector(a, b, (l & side ? lanes + l - side : l)...);
        rows[r | side] = __builtin_shufflevector(a, b, (l & side ? lanes + l : l + side)...);
      }(std::make_integer_sequence<int, lanes>{});
    }
    transpose<T, side / 2>(rows);
  }
}

// Does what `survey` does for the rows from `top` to `bottom`, up to the diagonal.
template <class T>
std::pair<double, double> survey_strip(Strided<T> matrix, Index top, Index bottom) {
  constexpr Index lanes = kLanes<T>, line = 64 / sizeof(T);
  Vec<T> largest{}, asymmetry{};
  Vec<T> poison{};  // zero while all values are finite, and then NaN
  const auto see = [&](Vec<T> value, Vec<T> mirrored) {
    const Vec<T> gap = abs(value - mirrored);
    largest = max(largest, abs(value));
    asymmetry = max(asymmetry, gap);
    poison += gap * T(0);
  };
  const Index end = matrix.column_step == 1 ? bottom - bottom % lanes : top;
  for (Index left = 0; left < end && top < end; left += kSide) {
    // A tile's rows are too short for the hardware prefetcher, so the next tile is asked for.
    const Index next = left + 2 * kSide <= end ? left + kSide : left;
    for (Index i = 0; i < end - top; i += lanes)
      for (Index j = 0; j < min(kSide, end - left); j += lanes) {
        Vec<T> mirrored[lanes];
        for (Index l = 0; l < lanes; ++l) mirrored[l] = load(&matrix(left + j + l, top) + i);
        transpose<T>(mirrored);
        for (Index l = 0; l < lanes && j % line == 0; ++l) {
          __builtin_prefetch(&matrix(next + i + l, top) + min(j, end - top - 1), 0, 2);
          __builtin_prefetch(&matrix(top + i + l, next) + j, 0, 2);
        }
        for (Index l = 0; l < lanes; ++l) see(load(&matrix(top + i + l, left) + j), mirrored[l]);
      }
  }
  for (Index j = 0; j < bottom; ++j)
    for (Index i = max(end, j); i < bottom; ++i) see(splat(matrix(i, j)), splat(matrix(j, i)));
  return {max_of(largest) + sum_of(poison), max_of(asymmetry)};
}

// Returns the largest |K(i, j)| up to the diagonal, and the largest |K(i, j) − K(j, i)|. Both are
// NaN unless all values are finite. It makes one pass.
std::pair<double, double> survey(AnyFloats::Values values, int threads) {
  const AnyFloats matrix(std::move(values));
  const Index size = matrix.rows(), count = ceil_div(size, kSide);
  require(matrix.columns() == size, "the matrix must be square");
  std::vector<std::pair<double, double>> strips(count);
  without_gil([&] {
    parallel_for(count, threads_for(size * size, threads), [&](Index task) {
      const Index top = (count - 1 - task) * kSide;  // the longest strips first
      strips[task] =
          matrix.visit([&](auto view) { return survey_strip(view, top, min(top + kSide, size)); });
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

// Does what `store_block` does for K(rows, rows). Nearly every read misses the processor's cache,
// so it gathers one triangle and mirrors it.
void store_among(const StoredMatrix& matrix, Indices rows, Array<double, 2> out, int threads) {
  const Span own = checked(rows, matrix.size());
  const Index count = own.size(), stride = out.shape(1);
  require(Index(out.shape(0)) == count && stride >= count, "the output has the wrong shape");
  parallel_for(count, threads_for(count * count, threads),
               [&](Index a) { matrix.gather(own[a], own.subspan(a), &out(a, a)); });
  mirror(out.data(), count, stride, threads);
}

// Adds the product of the coefficients and some kernel rows to the sums. read(source, at, count,
// to) copies a source's values for `count` targets from `at`.
template <class Read>
void add_rows(const Coefficients<double>& coefficients, const Sums& sums, int threads, Read read) {
  constexpr Index kChunk = 1024;
  threads = threads_for(coefficients.sources * sums.targets, threads);
  parallel_for(ceil_div(sums.targets, kChunk), threads, [&](Index chunk) {
    const Index at = chunk * kChunk, count = min(kChunk, sums.targets - at);
    // The extra panel keeps the rows of the tile out of each other's cache sets.
    const Index width = round_up(count, kPanel<double>), stride = width + kPanel<double>;
    Buffer<double> tile(kBatch * stride);
    const double* rows[kBatch];
    for (Index s = 0; s < kBatch; ++s) {
      rows[s] = &tile[s * stride];
      std::fill_n(&tile[s * stride + count], width - count, 0.0);
    }
    for (Index first = 0; first < coefficients.sources; first += kBatch) {
      for (Index s = 0; s < min<Index>(kBatch, coefficients.sources - first); ++s)
        read(first + s, at, count, &tile[s * stride]);
      add_batch<double>(coefficients.batches[first / kBatch], rows, sums, at, width);
    }
  });
}

// An output of a product: [column][target], or a plain vector for one column.
using Output = nb::ndarray<double, nb::c_contig, nb::device::cpu>;

// Adds K(targets, sources) × coefficients to `values`, and its mass to `mass`. See `Sums`.
void add_product(const StoredMatrix& matrix, Indices sources, Indices targets,
                 const Coefficients<double>& coefficients, Output values, Output mass,
                 int threads) {
  // From one in this many columns, a gather touches most of a row's cache lines, and is slower than
  // reading them all in order.
  constexpr Index kSparsest = 8;
  const Span rows = checked(sources, matrix.size()), columns = checked(targets, matrix.size());
  const Index count = rows.size(), size = columns.size();
  require(coefficients.sources == count && values.size() == mass.size() &&
              Index(values.size()) == coefficients.columns * size,
          "the coefficients or the outputs have the wrong shape");
  if (!matrix.has_plain_rows() || kSparsest * size < matrix.size()) {
    return add_rows(coefficients, {values.data(), mass.data(), size}, threads,
                    [&](Index s, Index at, Index length, double* to) {
                      matrix.gather(rows[s], columns.subspan(at, length), to);
                    });
  }
  Buffer<double> all_values(coefficients.columns * matrix.size(), 0), all_mass(all_values);
  add_rows(
      coefficients, {all_values.data(), all_mass.data(), matrix.size()}, threads,
      [&](Index s, Index at, Index length, double* to) { matrix.copy(rows[s], at, length, to); });
  for (Index c = 0; c < coefficients.columns; ++c)
    for (Index t = 0; t < size; ++t) {
      values.data()[c * size + t] += all_values[c * matrix.size() + columns[t]];
      mass.data()[c * size + t] += all_mass[c * matrix.size() + columns[t]];
    }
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
    const Index count = kernel.rows(), work = count * (columns_.size() + values_.size() / kSamples);
    auto* out = new Buffer<double>(max<Index>(count * outputs(), 1));
    nb::capsule owner(out, [](void* p) noexcept { delete static_cast<Buffer<double>*>(p); });
    without_gil([&] {
      kernel.visit([&](auto view) {
        if (count == 1) return sum_one(view, out->data());
        parallel_for(ceil_div(count, kSamples), threads_for(work, threads), [&](Index group) {
          sum_group(view, group * kSamples, min(kSamples, count - group * kSamples), out->data());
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
  static constexpr Index kSamples = kVectors * kLanes<double>;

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
    const T* rows[kSamples];
    for (Index t = 0; t < kSamples; ++t) rows[t] = &kernel(first + min(t, count - 1), 0);
    Buffer<double> by_center(columns_.size() * kSamples);
    double* to = by_center.data();
    for (const Index column : columns_)
      for (const T* row : rows) *to++ = row[column * kernel.column_step];
    for (Index output = 0; output < outputs(); ++output) {
      Vec<double> sums[kVectors] = {};
      for (Index e = starts_[output]; e < starts_[output + 1]; ++e)
        for (int v = 0; v < kVectors; ++v)
          sums[v] += values_[e] * load(&by_center[centers_[e] * kSamples + v * lanes]);
      double each[kSamples];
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
      .def("store_gram", store_among, "rows"_a, "out"_a.noconvert(), "threads"_a, ReleaseGil())
      .def("accumulate", add_product, "sources"_a, "targets"_a, "coefficients"_a,
           "values"_a.noconvert(), "mass"_a.noconvert(), "threads"_a, ReleaseGil())
      .def("cache", cache_of, "rows"_a, "storage"_a.noconvert(), "diagonal"_a);
  nb::class_<ColumnWeights>(module, "ColumnWeights")
      .def(nb::init<Indices, Indices, Indices, Doubles>())
      .def("sums", &ColumnWeights::sums, "values"_a, "threads"_a);
}

}  // namespace maxmargin
