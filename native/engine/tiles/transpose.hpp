// Transposes blocks of a matrix in registers.
#pragma once

#include "common/simd.hpp"

namespace maxmargin {

// Transposes a square of vectors in place. Each stage swaps blocks of `distance` lanes.
template <class T, int distance = kLanes<T> / 2>
[[gnu::always_inline]] inline void transpose(Vec<T> (&rows)[kLanes<T>]) {
  if constexpr (distance > 0) {
    [&]<int... lane>(std::integer_sequence<int, lane...>) __attribute__((always_inline)) {
#pragma GCC unroll 16
      for (int i = 0; i < kLanes<T>; ++i) {
        if (i & distance) continue;
        const Vec<T> a = rows[i], b = rows[i + distance];
        rows[i] = Vec<T>{(lane & distance ? b[lane & ~distance] : a[lane])...};
        rows[i + distance] = Vec<T>{(lane & distance ? b[lane] : a[lane | distance])...};
      }
    }(std::make_integer_sequence<int, kLanes<T>>{});
    transpose<T, distance / 2>(rows);
  }
}

// Writes to[j][i] = from[i][j] for a block of this many rows and columns. The rows of both lie
// `stride` apart, and the two blocks must not overlap.
template <class T>
void transpose(const T* from, Index rows, Index columns, Index stride, T* to) {
  constexpr int lanes = kLanes<T>;
  const Index whole_rows = rows / lanes * lanes, whole_columns = columns / lanes * lanes;
  for (Index left = 0; left < whole_columns; left += lanes)
    for (Index top = 0; top < whole_rows; top += lanes) {
      Vec<T> square[lanes];
#pragma GCC unroll 16
      for (int i = 0; i < lanes; ++i) square[i] = load(from + (top + i) * stride + left);
      transpose<T>(square);
#pragma GCC unroll 16
      for (int j = 0; j < lanes; ++j) store(to + (left + j) * stride + top, square[j]);
    }
  for (Index j = 0; j < columns; ++j)
    for (Index i = j < whole_columns ? whole_rows : 0; i < rows; ++i)
      to[j * stride + i] = from[i * stride + j];
}

}  // namespace maxmargin
