// Python bindings for the kernel tiles and the kernel cache. What depends on the precision lives in
// the submodules float32 and float64.
#include "engine/smo/class_cache.hpp"
#include "engine/tiles/owned_rows.hpp"
#include "engine/tiles/preparation.hpp"

namespace maxmargin {
namespace {

Matrix matrix_of(const Array<const double, 2>& array) {
  return {array.data(), Index(array.shape(0)), Index(array.shape(1))};
}

// An output of a product: [column][target], or a plain vector for one column.
using Output = nb::ndarray<double, nb::c_contig, nb::device::cpu>;

// Checks the shapes of a product's coefficients and outputs, and returns a view of the outputs.
template <class T>
Sums sums_for(const Coefficients<T>& coefficients, Index sources, Index targets, Output& values,
              Output* mass) {
  require(coefficients.sources == sources && (!mass || values.size() == mass->size()) &&
              Index(values.size()) == coefficients.columns * targets,
          "the coefficients or the outputs have the wrong shape");
  return {values.data(), mass ? mass->data() : nullptr, targets};
}

template <class T>
void bind_tiles(nb::module_ module) {
  nb::class_<Sources<T>>(module, "Sources")
      .def(
          "__init__",
          [](Sources<T>* self, const OwnedRows& rows, Indices chosen, int threads) {
            new (self) Sources<T>(rows, checked(chosen, rows.size()), threads);
          },
          nb::keep_alive<1, 2>(), ReleaseGil());

  nb::class_<Coefficients<T>>(module, "Coefficients")
      .def("__init__",
           [](Coefficients<T>* self, Doubles column, Doubles scale) {
             require(column.size() == scale.size(), "each source needs a scale");
             new (self) Coefficients<T>(column.size(), 1);
             for (Index s = 0; s < self->sources; ++s) self->add(s, 0, column(s), scale(s));
           })
      .def("__init__",
           [](Coefficients<T>* self, Array<const double, 2> columns, Doubles scale) {
             require(columns.shape(1) == scale.size(), "each source needs a scale");
             new (self) Coefficients<T>(scale.size(), columns.shape(0));
             for (Index column = 0; column < self->columns; ++column)
               for (Index s = 0; s < self->sources; ++s)
                 if (const double value = columns(column, s)) self->add(s, column, value, scale(s));
           })
      .def("__init__", [](Coefficients<T>* self, Indices starts, Indices sources, Doubles values,
                          Doubles scale) {
        checked(sources, scale.size());
        require(starts.size() > 0 && sources.size() == values.size() &&
                    are_starts(starts, values.size()),
                "the coefficients are not in CSC form");
        new (self) Coefficients<T>(scale.size(), starts.size() - 1);
        for (Index column = 0; column < self->columns; ++column)
          for (Index e = starts(column); e < starts(column + 1); ++e)
            self->add(sources(e), column, values(e), scale(sources(e)));
      });

  nb::class_<Targets<T>>(module, "Targets")
      .def(
          "__init__",
          [](Targets<T>* self, const OwnedRows& rows, Indices chosen, double reach, int threads) {
            const Table& first = rows.tables[0];
            require(reach == kInfinity || !(first.levels || first.bits || first.has_rare()),
                    "only plain dense tiles can be skipped");
            new (self) Targets<T>(rows, checked(chosen, rows.size()), reach, threads);
          },
          nb::keep_alive<1, 2>(), ReleaseGil())
      .def(
          "store",
          [](const Targets<T>& self, const Sources<T>& sources, Array<T, 2> out, int threads) {
            require(self.rows.matches(sources.rows), "sources and targets are packed differently");
            require(Index(out.shape(0)) == sources.size() && Index(out.shape(1)) >= self.size,
                    "the output has the wrong shape");
            return store_rows(sources, self, threads, [&](Index s) { return &out(s, 0); });
          },
          "sources"_a, "out"_a.noconvert(), "threads"_a, ReleaseGil())
      .def(
          "store_gram",
          [](const Targets<T>& self, const Sources<T>& sources, Array<T, 2> out, int threads) {
            require(&self.rows == &sources.rows && self.size == sources.size(), "the rows differ");
            require(Index(out.shape(0)) == self.size && Index(out.shape(1)) >= self.size,
                    "the output has the wrong shape");
            store_gram(sources, self, threads, out.data(), out.shape(1));
          },
          "sources"_a, "out"_a.noconvert(), "threads"_a, ReleaseGil())
      .def(
          "accumulate",
          [](const Targets<T>& self, const Sources<T>& sources, const Coefficients<T>& coefficients,
             Output values, std::optional<Output> mass, int threads) {
            require(self.rows.matches(sources.rows), "sources and targets are packed differently");
            const Sums sums =
                sums_for(coefficients, sources.size(), self.size, values, mass ? &*mass : nullptr);
            return accumulate(sources, self, coefficients, sums, threads);
          },
          "sources"_a, "coefficients"_a, "values"_a.noconvert(), "mass"_a.noconvert().none(),
          "threads"_a, ReleaseGil());
}

template <class T>
void make_cache(RowCache<T>* self, Array<T, 2>& storage, const Doubles& diagonal, Index batch,
                typename RowCache<T>::Fill fill) {
  require(Index(storage.shape(1)) == round_up(diagonal.size(), kRowPadding) && batch > 1,
          "the cache's rows must be padded, and its batches hold several");
  new (self) RowCache<T>(storage.data(), storage.shape(0),
                         {diagonal.data(), diagonal.data() + diagonal.size()}, batch, fill);
}

// Returns an uninitialized, aligned array of `count` rows, each padded from `length`.
template <class T>
auto padded_rows(std::size_t count, std::size_t length) {
  length = round_up(length, kRowPadding);
  auto* kept = new Buffer<T>(max<std::size_t>(count * length, 1));
  nb::capsule owner(kept, [](void* p) noexcept { delete static_cast<Buffer<T>*>(p); });
  return nb::ndarray<nb::numpy, T, nb::ndim<2>>(kept->data(), {count, length}, owner);
}

// Binds the kernel cache. Its rows come from native tiles, from a Python callback, or from a matrix
// that is already filled.
template <class T>
void bind_cache(nb::module_ module) {
  module.def("padded_rows", padded_rows<T>);
  using Span = std::span<const Index>;
  nb::class_<RowCache<T>>(module, "RowCache")
      .def(
          "__init__",
          [](RowCache<T>* self, Array<T, 2> storage, Doubles diagonal, Index batch,
             const Targets<T>& targets, Indices rows, int threads) {
            checked(rows, targets.rows.size());
            require(Index(rows.size()) == targets.size && rows.size() == diagonal.size(),
                    "each target needs a row and a diagonal value");
            make_cache<T>(self, storage, diagonal, batch, [=, &targets](Span wanted, Span slots) {
              std::vector<Index> chosen;
              for (Index variable : wanted) chosen.push_back(rows(variable));
              store_rows(Sources<T>(targets.rows, chosen, threads), targets, threads,
                         [&](Index s) { return &storage(slots[s], 0); });
            });
          },
          "storage"_a.noconvert(), "diagonal"_a, "batch"_a, "targets"_a, "rows"_a, "threads"_a,
          nb::keep_alive<1, 5>())
      .def(
          "__init__",
          [](RowCache<T>* self, Array<T, 2> storage, Doubles diagonal, Index batch,
             nb::callable fill) {
            make_cache<T>(self, storage, diagonal, batch, [fill, storage](Span wanted, Span slots) {
              nb::gil_scoped_acquire gil;
              fill(to_numpy<Index>({wanted.begin(), wanted.end()}),
                   to_numpy<Index>({slots.begin(), slots.end()}));
            });
          },
          "storage"_a.noconvert(), "diagonal"_a, "batch"_a, "fill"_a)
      .def(
          "__init__",
          [](RowCache<T>* self, Array<T, 2> matrix, Doubles diagonal) {
            require(matrix.shape(0) == diagonal.size(), "the matrix must be square");
            // Nothing is ever filled, but the function keeps the matrix alive.
            make_cache<T>(self, matrix, diagonal, kGroup, [matrix](Span, Span) {});
            self->take_as_filled();
          },
          "matrix"_a.noconvert(), "diagonal"_a)
      .def("missing",
           [](const RowCache<T>& self, Indices variables) {
             return to_numpy(self.missing(checked(variables, self.size())));
           })
      .def(
          "gather",
          [](const RowCache<T>& self, Indices variables, Array<const T, 2> rest, Array<T, 2> out,
             int threads) {
            const auto chosen = checked(variables, self.size());
            const auto is_padded_square = [](const auto& matrix, std::size_t size) {
              return matrix.shape(0) == size &&
                     Index(matrix.shape(1)) == round_up(size, kRowPadding);
            };
            require(is_padded_square(out, chosen.size()) &&
                        is_padded_square(rest, self.missing(chosen).size()),
                    "each matrix needs one padded row for each of its variables");
            self.gather(chosen, rest.data(), out.data(), threads);
          },
          "variables"_a, "rest"_a.noconvert(), "out"_a.noconvert(), "threads"_a, ReleaseGil())
      .def_prop_ro("values_computed",
                   [](const RowCache<T>& self) { return self.rows_computed * self.size(); })
      .def(
          "accumulate",
          [](RowCache<T>& self, Indices variables, const Coefficients<T>& coefficients,
             Output values, Output mass, int threads) {
            require(Index(variables.size()) <= self.capacity(), "the cache is too small");
            const Sums sums = sums_for(coefficients, variables.size(), self.size(), values, &mass);
            self.accumulate(checked(variables, self.size()), coefficients, sums, threads);
          },
          "variables"_a, "coefficients"_a, "values"_a.noconvert(), "mass"_a.noconvert(),
          "threads"_a, ReleaseGil());
}

template <class T>
void bind_class_cache(nb::module_ module) {
  nb::class_<ClassCache<T>>(module, "ClassCache")
      .def(
          "__init__",
          [](ClassCache<T>* self, const OwnedRows& kernel, Indices edges, Indices rows,
             double bytes) {
            require(edges.size() > 1 && are_starts(edges, rows.size()) && bytes >= 0,
                    "the classes' arrays do not match");
            new (self) ClassCache<T>(kernel, {edges.data(), edges.size()},
                                     checked(rows, kernel.size()), bytes);
          },
          "kernel"_a, "edges"_a, "rows"_a, "bytes"_a, nb::keep_alive<1, 2>())
      .def("is_pair", [](const ClassCache<T>& self, Indices rows) {
        return rows.size() > 0 && self.pair_of(checked(rows, self.kernel().size()));
      });
  nb::class_<PairCache<T>, RowCache<T>>(module, "PairCache")
      .def(
          "__init__",
          [](PairCache<T>* self, Index capacity, Doubles diagonal, ClassCache<T>& classes,
             Indices rows, int threads) {
            require(rows.size() > 0 && rows.size() == diagonal.size() && capacity > 0,
                    "each row needs a diagonal value, and the cache some room");
            auto storage = classes.take_storage(capacity * round_up(rows.size(), kRowPadding));
            new (self) PairCache<T>(std::move(storage), capacity,
                                    {diagonal.data(), diagonal.data() + diagonal.size()}, classes,
                                    checked(rows, classes.kernel().size()), threads);
          },
          "capacity"_a, "diagonal"_a, "classes"_a, "rows"_a, "threads"_a, nb::keep_alive<1, 4>())
      .def_ro("values_computed", &PairCache<T>::values_computed);
}

// Checks the arguments of `accumulate_both_ways`, and calls it.
Index both_ways(const Targets<double>& targets, const Sources<double>& sources,
                const Coefficients<double>& coefficients, Output values, Output mass, Doubles own,
                Doubles own_scale, Output back_values, Output back_mass, int threads) {
  require(targets.rows.matches(sources.rows), "sources and targets are packed differently");
  require(Index(own.size()) == targets.size && own_scale.size() == own.size() &&
              Index(back_values.size()) == sources.size() && back_mass.size() == back_values.size(),
          "the transposed product's arrays have the wrong shape");
  const Sums sums = sums_for(coefficients, sources.size(), targets.size, values, &mass);
  const Sums back{back_values.data(), back_mass.data(), sources.size()};
  return accumulate_both_ways(sources, targets, coefficients, sums, own.data(), own_scale.data(),
                              back, threads);
}

// A model's centers and coefficients, packed to score one or two new rows at a time.
struct FewAtATime {
  const Targets<double>& centers;
  Indices starts;
  std::vector<std::int32_t> sources;
  Doubles values;

  FewAtATime(const Targets<double>& packed, Indices column_starts, Indices rows,
             Doubles coefficients)
      : centers(packed), starts(column_starts), values(coefficients) {
    require(starts.size() > 0 && rows.size() == values.size() && !centers.skips() &&
                are_starts(starts, values.size()),
            "the coefficients are not in CSC form");
    for (Index row : checked(rows, min<Index>(centers.size, INT32_MAX))) sources.push_back(row);
  }

  void sums(const Sources<double>& few, Array<double, 2> out, int threads) const {
    require(centers.rows.matches(few.rows), "sources and targets are packed differently");
    require(out.shape(0) + 1 == starts.size() && Index(out.shape(1)) == few.size(),
            "the output has the wrong shape");
    const Columns columns{{starts.data(), starts.size()}, sources.data(), values.data()};
    accumulate_swapped(few, centers, columns, out.data(), threads);
  }
};

template <class Value>
void bind_bits(nb::module_& module) {
  module.def(
      "pack_bits",
      [](Array<const Value, 2> values, Value one, Array<std::uint64_t, 2> bits, Array<double> ones,
         int threads) {
        const MatrixOf<Value> matrix{values.data(), Index(values.shape(0)), Index(values.shape(1))};
        require(bits.shape(0) == values.shape(0) && ones.size() == values.shape(0) &&
                    Index(bits.shape(1)) == ceil_div(matrix.width, 64),
                "the bits do not match the table");
        return pack_bits(matrix, one, bits.data(), ones.data(), threads);
      },
      "values"_a.noconvert(), "one"_a, "bits"_a.noconvert(), "ones"_a.noconvert(), "threads"_a,
      ReleaseGil());
}

void bind_preparation(nb::module_& module) {
  bind_bits<std::uint8_t>(module);
  bind_bits<double>(module);
  module.def("squared_distances", [](Array<const double, 2> dense, Doubles center, int threads) {
    require(center.size() == dense.shape(1), "the center does not match the table");
    return to_numpy(
        without_gil([&] { return squared_distances(matrix_of(dense), center.data(), threads); }));
  });
  module.def("most_departures", [](Array<const double, 2> dense, Doubles center) {
    require(center.size() == dense.shape(1), "the center does not match the table");
    return without_gil([&] { return most_departures(matrix_of(dense), center.data()); });
  });
  module.def(
      "weighted_moments",
      [](Array<const double, 2> dense, Doubles weight, int threads) {
        require(dense.size() > 0 && weight.size() == dense.shape(0),
                "the weights do not match the table");
        return weighted_moments(matrix_of(dense), weight.data(), threads);
      },
      ReleaseGil());
  module.def("means_of_filled", [](Array<const double, 2> dense) {
    return to_numpy(means_of_filled(matrix_of(dense)));
  });
  module.def(
      "quantize",
      [](Array<const double, 2> dense, double quantum, Array<std::int16_t, 2> levels, int threads) {
        require(levels.shape(0) == dense.shape(0) && dense.shape(1) > 0 &&
                    Index(levels.shape(1)) == round_up(dense.shape(1), 2),
                "the levels do not match the table");
        return quantize(matrix_of(dense), quantum, levels.data(), threads);
      },
      "dense"_a, "quantum"_a, "levels"_a.noconvert(), "threads"_a, ReleaseGil());
}

template <class T>
void bind_precision(nb::module_ module) {
  bind_tiles<T>(module);
  bind_cache<T>(module);
  bind_class_cache<T>(module);
}

}  // namespace

void bind_kernels(nb::module_& module) {
  module.attr("FEATURE_RUN") = kFeatureRun;
  module.attr("MOST_BITS") = kMostBits;
  module.attr("BATCH") = kBatch;
  module.attr("DISTANCE_LOSS") = kDistanceLoss;
  module.attr("DOT_LOSS") = kDotLoss;

  nb::enum_<Primitive>(module, "Primitive")
      .value("dot", Primitive::kDot)
      .value("squared_distance", Primitive::kSquaredDistance)
      .value("expanded_distance", Primitive::kExpandedDistance)
      .value("manhattan", Primitive::kManhattan)
      .value("expanded_manhattan", Primitive::kExpandedManhattan)
      .value("chi_squared", Primitive::kChiSquared)
      .value("minimum", Primitive::kMinimum);
  nb::enum_<Operation>(module, "Operation")
      .value("affine", Operation::kAffine)
      .value("decay", Operation::kDecay)
      .value("exp", Operation::kExp)
      .value("tanh", Operation::kTanh)
      .value("sqrt", Operation::kSqrt)
      .value("power", Operation::kPower)
      .value("real_power", Operation::kRealPower)
      .value("add", Operation::kAdd)
      .value("multiply", Operation::kMultiply)
      .value("ratio", Operation::kRatio);

  nb::class_<OwnedTable>(module, "Table")
      .def(nb::init<Primitive, Array<const double, 2>, Doubles, Doubles, std::optional<Rare>,
                    std::optional<Levels>, bool, double>(),
           "primitive"_a, "dense"_a, "center"_a, "norms"_a, "rare"_a.none(), "levels"_a.none(),
           "skip_zeros"_a, "guarded_above"_a)
      .def(nb::init<Primitive, Array<const std::uint64_t, 2>, Index, double, Doubles>(),
           "primitive"_a, "bits"_a, "width"_a, "quantum"_a, "norms"_a);
  nb::class_<OwnedRows>(module, "Rows")
      .def(nb::init<std::vector<OwnedTable>,
                    const std::vector<std::tuple<Operation, int, int, double, double>>&>())
      .def("diagonal", [](const OwnedRows& rows, Indices chosen) {
        return to_numpy(rows.diagonal(checked(chosen, rows.size())));
      });

  module.def("accumulate_both_ways", both_ways, "targets"_a, "sources"_a, "coefficients"_a,
             "values"_a.noconvert(), "mass"_a.noconvert(), "own"_a, "own_scale"_a,
             "back_values"_a.noconvert(), "back_mass"_a.noconvert(), "threads"_a, ReleaseGil());
  bind_preparation(module);
  bind_precision<float>(module.def_submodule("float32"));
  bind_precision<double>(module.def_submodule("float64"));
  nb::class_<FewAtATime>(module, "FewAtATime")
      .def(nb::init<const Targets<double>&, Indices, Indices, Doubles>(), nb::keep_alive<1, 2>())
      .def("sums", &FewAtATime::sums, "few"_a, "out"_a.noconvert(), "threads"_a, ReleaseGil());
}

}  // namespace maxmargin
