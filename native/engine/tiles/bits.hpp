// Binary features as packed bits, and the count of the ones that two rows share.
//
// The unit is a nibble, four features. The targets hold each nibble in a byte, so one byte shuffle
// looks up its shared ones for a whole vector of targets. A source's empty nibbles are skipped, so
// the time follows its ones while they are few, and a quarter of the width when they are many.
#pragma once

#ifdef __aarch64__
#include <arm_neon.h>
#endif

#include <array>
#include <bit>

#include "common/simd.hpp"

namespace maxmargin {

using Bytes = Vec<std::uint8_t>;

// The counts of this many nibbles add up to at most 252, and so fit in a byte.
inline constexpr Index kNibbleRun = 63;
// The most binary features. Their counts are then exact in the low bits of a float.
inline constexpr Index kMostBits = 1 << 21;

// Returns a mask whose bit k is the result of test(k), for up to 64 values of k.
template <class Test>
std::uint64_t mask_of(Index count, Test test) {
  std::uint8_t bytes[64] = {};
  for (Index k = 0; k < count; ++k) bytes[k] = test(k);
  std::uint64_t mask = 0;
  for (Index k = 0; k < count; k += 8) {
    std::uint64_t eight;
    std::memcpy(&eight, bytes + k, 8);
    mask |= (eight * 0x0102040810204080 >> 56) << k;  // gathers the low bits of eight bytes
  }
  return mask;
}

// Calls visit(position, nibble) for each nibble of the words that is not zero.
template <class Visit>
void for_each_nibble(const std::uint64_t* words, Index count, Visit visit) {
  for (Index w = 0; w < count; ++w) {
    const std::uint64_t word = words[w], pairs = word | word >> 1;
    for (auto filled = (pairs | pairs >> 2) & 0x1111111111111111; filled; filled &= filled - 1) {
      const int bit = std::countr_zero(filled);
      visit(16 * w + bit / 4, unsigned(word >> bit & 15));
    }
  }
}

// For each nibble, the ones that it shares with each of the sixteen, repeated to fill a vector.
alignas(64) inline constexpr auto kSharedOnes = [] {
  std::array<std::array<std::uint8_t, kVectorBytes>, 16> table{};
  for (unsigned nibble = 0; nibble < 16; ++nibble)
    for (unsigned other = 0; other < kVectorBytes; ++other)
      table[nibble][other] = std::popcount(nibble & other);
  return table;
}();

// Returns how many ones the nibble shares with the nibble in each byte of `others`.
inline Bytes shared_ones(unsigned nibble, Bytes others) {
#if defined(MAXMARGIN_X86) && defined(__SSSE3__)
  using Register = Vec<long long>;
  const Register table = Register(load(kSharedOnes[nibble].data()));
  return Bytes(MAXMARGIN_X86(shuffle_epi8)(table, Register(others)));
#elif defined(__aarch64__)
  return Bytes(vqtbl1q_u8(vld1q_u8(kSharedOnes[nibble].data()), uint8x16_t(others)));
#else
  const auto both = Vec<std::uint32_t>(others) & nibble * 0x01010101;
  const auto pairs = both - (both >> 1 & 0x05050505);
  return Bytes((pairs & 0x03030303) + (pairs >> 2 & 0x03030303));
#endif
}

// Returns where a panel keeps the byte of a target. The bytes of one lane of T belong to successive
// vectors of targets, so that `widened` needs no shuffle.
template <class T>
constexpr Index byte_of(Index target) {
  constexpr Index size = sizeof(T);
  const Index vector = target / kLanes<T>, lane = target % kLanes<T>;
  return vector / size * kVectorBytes + lane * size + vector % size;
}

// Returns the bytes of one vector of a panel's targets, as integers as wide as T.
template <class T>
[[gnu::always_inline]] inline Bits<T> widened(const Bytes* panel, int vector) {
  using Unsigned = Vec<std::make_unsigned_t<LaneOf<Bits<T>>>>;
  return Bits<T>(Unsigned(panel[vector / sizeof(T)]) >> 8 * (vector % sizeof(T)) & 255);
}

}  // namespace maxmargin
