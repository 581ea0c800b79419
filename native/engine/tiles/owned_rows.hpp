// A kernel's rows, together with the NumPy arrays that they view.
#pragma once

#include "engine/bindings.hpp"
#include "engine/tiles/rows.hpp"

namespace maxmargin {

// The rare columns in CSR form: starts, columns and values.
using Rare = std::tuple<Indices, Indices, Doubles>;
// The integer levels, their step (dense = quantum × levels), and whether they fit in bytes.
using Levels = std::tuple<Array<const std::int16_t, 2>, double, bool>;

// A `Table` that keeps the arrays that it views alive.
struct OwnedTable {
  Table view;
  Array<const double, 2> dense;
  Doubles center, norms;
  std::optional<Rare> rare;
  std::optional<Levels> levels;
  Array<const std::uint64_t, 2> bits;

  // A table of binary features, each 0 or `quantum`.
  OwnedTable(Primitive primitive, Array<const std::uint64_t, 2> words, Index width, double quantum,
             Doubles squared_norms)
      : norms(squared_norms), bits(words) {
    view = {primitive, Index(bits.shape(0)), width, nullptr, nullptr, norms.data()};
    view.bits = bits.data();
    view.quantum = quantum;
    require(0 < width && width < kMostBits && Index(bits.shape(1)) == view.bit_words() &&
                Index(norms.size()) == view.size,
            "the bits or the norms do not match the table");
  }

  OwnedTable(Primitive primitive, Array<const double, 2> dense_part, Doubles center_row,
             Doubles squared_norms, std::optional<Rare> rare_part, std::optional<Levels> integers,
             bool skip_zeros, double guarded_above)
      : dense(dense_part),
        center(center_row),
        norms(squared_norms),
        rare(rare_part),
        levels(integers) {
    view = {primitive,    Index(dense.shape(0)), Index(dense.shape(1)),
            dense.data(), center.data(),         norms.data()};
    view.skip_zeros = skip_zeros && !levels;
    view.guarded_above = guarded_above;
    require(Index(center.size()) == view.width && Index(norms.size()) == view.size,
            "the center or the norms do not match the table");
    require(skip_zeros || primitive != Primitive::kExpandedManhattan,
            "the expanded Manhattan distance must skip zeros");
    if (rare) {
      const auto& [starts, columns, values] = *rare;
      require(Index(starts.size()) == view.size + 1 && columns.size() == values.size() &&
                  are_starts(starts, values.size()),
              "the rare columns do not match the table");
      view.rare_starts = starts.data();
      view.rare_columns = columns.data();
      view.rare_values = values.data();
    }
    if (levels) {
      const auto& [values, quantum, fit_bytes] = *levels;
      require(values.is_valid() && Index(values.shape(0)) == view.size &&
                  Index(values.shape(1)) == 2 * view.level_pairs(),
              "the levels do not match the table");
      view.levels = values.data();
      view.quantum = quantum;
      view.in_bytes = kByteProducts && fit_bytes;
    }
  }
};

struct OwnedRows : Rows {
  std::vector<OwnedTable> owners;

  OwnedRows(std::vector<OwnedTable> terms,
            const std::vector<std::tuple<Operation, int, int, double, double>>& program)
      : owners(std::move(terms)) {
    require(!owners.empty(), "a kernel needs a term");
    for (const OwnedTable& owner : owners) {
      tables.push_back(owner.view);
      require(owner.view.size == size(), "the terms differ in their number of rows");
    }
    for (const auto& [operation, x, y, a, b] : program) {
      require(0 <= min(x, y) && max(x, y) < registers(), "a step reads an unwritten register");
      steps.push_back({operation, x, y, a, b});
    }
  }
};

}  // namespace maxmargin
