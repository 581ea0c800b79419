// Exact packing of a matrix, column by column, for saved models. docs/formats.md has the layout.
//
// A number is handled as a word, the unsigned integer with its bits, so −0 and each NaN stay what
// they are. A column stores each word as a code of one width: its place in the column's dictionary,
// or else its own low bits or its float32. A sparse column has a bitmap of the words that are not
// zero, and codes for those only. Parquet stores its columns in much the same way.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <memory>
#include <numeric>
#include <span>
#include <utility>
#include <vector>

#include "common/arrays.hpp"

namespace maxmargin::packing {

static_assert(std::endian::native == std::endian::little, "words are copied as they lie in memory");

using Byte = std::uint8_t;
using Code = std::uint64_t;

// Unused bytes after the last column, so that any code can be moved by one access of 8 bytes.
constexpr Index kPadding = 8;
// The widest code that such an access holds at any offset in its first byte. The next width is 64.
constexpr int kWidestUnaligned = 56;
// The most words in a dictionary, whose size is stored in 16 bits.
constexpr Index kMostEntries = 65535;
// The fewest words in a loop that is to be vectorized.
constexpr Index kLeastLanes = 64;
// The rows that are unpacked together, so that they stay in the cache from column to column.
constexpr Index kRowsAtOnce = 128;

// The first four bytes of a packed column.
struct Header {
  Byte width;
  Byte is_sparse;
  std::uint16_t entries;
};

template <class T>
T read(const Byte* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

inline Index bytes_of(Index bits) { return ceil_div(bits, Index(8)); }

// Returns whether the float64 with these bits is zero or a normal float32. Subnormals and NaNs are
// left out, since a processor may convert them to other bits.
inline bool fits_float32(Code word) {
  const Code exponent = word << 1 >> 53;
  return (word << 1 == 0) | ((word << 35 == 0) & (exponent - (1023 - 126) <= 126 + 127));
}

// Appends codes to a stream of bits, lowest first. It overwrites up to 8 bytes beyond them.
class BitWriter {
 public:
  explicit BitWriter(Byte* start) : next_(start) {}

  void put(Code code, int width) {
    pending_ |= code << filled_;
    filled_ += width;
    std::memcpy(next_, &pending_, sizeof pending_);
    next_ += filled_ / 8;
    pending_ = filled_ == 64 ? 0 : pending_ >> (filled_ & ~7u);
    filled_ %= 8;
  }

  Byte* end() const { return next_ + (filled_ > 0); }

 private:
  Byte* next_;
  Code pending_ = 0;
  unsigned filled_ = 0;
};

// The smallest form of each column of a row-major matrix, which must outlive this object.
template <class Word>
class Packer {
 public:
  Packer(const Word* words, Index rows, Index columns, bool is_float64)
      : words_(words), rows_(rows), is_float64_(is_float64), columns_(columns) {
    require(rows > 0 && columns > 0, "there is nothing to pack");
    // Narrow rows are surveyed several at once, so that the inner loop is long enough to vectorize.
    const Index lanes = columns * ceil_div(kLeastLanes, columns), count = rows * columns;
    std::vector<Code> nonzeros(lanes), used_bits(lanes), too_fine(lanes);
    for (Index begin = 0; begin < count; begin += lanes)
      for (Index lane = 0, end = std::min(lanes, count - begin); lane < end; ++lane) {
        const Code word = words[begin + lane];
        nonzeros[lane] += word != 0;
        used_bits[lane] |= word;
        too_fine[lane] |= !fits_float32(word);
      }
    for (Index lane = columns; lane < lanes; ++lane) {
      nonzeros[lane % columns] += nonzeros[lane];
      used_bits[lane % columns] |= used_bits[lane];
      too_fine[lane % columns] |= too_fine[lane];
    }
    for (Index j = 0; j < columns; ++j) {
      const int own_width = is_float64 ? (too_fine[j] ? 64 : 32) : width_of(used_bits[j]);
      columns_[j] = smaller_layout(own_width, nonzeros[j], 0);
      try_dictionary(j, nonzeros[j]);
    }
  }

  Packer(Packer&&) = default;

  Index bytes() const {
    return std::accumulate(columns_.begin(), columns_.end(), kPadding,
                           [](Index sum, const Column& column) { return sum + column.bytes; });
  }

  // Writes the packed matrix to `out`, which must hold bytes() zeros.
  void write(Byte* out) const {
    for (Index j = 0; j < std::ssize(columns_); ++j) {
      const Column& column = columns_[j];
      const Header header = column.header;
      out = std::copy_n(reinterpret_cast<const Byte*>(&header), sizeof header, out);
      out = std::copy_n(reinterpret_cast<const Byte*>(column.dictionary.data()),
                        header.entries * sizeof(Word), out);
      if (header.entries) {
        const Word* entries = column.dictionary.data();
        const Code zero = std::find(entries, entries + header.entries, 0) - entries;
        out = write_codes(header, zero, out,
                          [codes = column.codes.get()](Index i) { return codes[i]; });
      } else if (is_float64_ && header.width == 32) {
        out = write_codes(header, 0, out, [&](Index i) {
          return std::bit_cast<std::uint32_t>(float(std::bit_cast<double>(Code(at(i, j)))));
        });
      } else {
        out = write_codes(header, 0, out, [&](Index i) { return at(i, j); });
      }
    }
  }

 private:
  struct Column {
    Header header{};
    Index bytes = 0;
    std::vector<Word> dictionary{};
    std::unique_ptr<std::uint16_t[]> codes{};
  };

  Word at(Index i, Index j) const { return words_[i * std::ssize(columns_) + j]; }

  static int width_of(Code largest) {
    const int width = std::bit_width(largest | 1);
    return width > kWidestUnaligned ? 64 : width;
  }

  // Returns the sparse or the dense column for codes of this width, without its contents.
  Column smaller_layout(int width, Index nonzeros, Index entries) const {
    const Index dense = bytes_of(rows_ * width),
                sparse = bytes_of(rows_) + bytes_of(nonzeros * width);
    return {{Byte(width), sparse < dense, std::uint16_t(entries)},
            Index(sizeof(Header) + entries * sizeof(Word)) + std::min(dense, sparse)};
  }

  // Gives column j a dictionary, in the order of first appearance, if that makes it smaller.
  void try_dictionary(Index j, Index nonzeros) {
    const Index most = std::min<Index>(kMostEntries, columns_[j].bytes / sizeof(Word));
    // By the birthday bound, this many draws from `most` words all differ once in 3,000 times.
    const Index patience = 4 * Index(std::sqrt(most)) + 1;
    const int hash_bits = std::bit_width(Code(2 * most + 1));
    // A hash table with linear probing. A slot holds a code plus 1, or 0 if it is free.
    std::vector<std::uint16_t> slots(Index(1) << hash_bits);
    std::unique_ptr<std::uint16_t[]> codes(new std::uint16_t[rows_]);
    const std::unique_ptr<Word[]> found(new Word[most]);
    Index size = 0;
    for (Index i = 0; i < rows_; ++i) {
      const Code word = at(i, j);
      Index slot = (word ^ word >> 32) * 0x9E3779B97F4A7C15 >> (64 - hash_bits);
      while (slots[slot] && found[slots[slot] - 1] != word) slot = (slot + 1) & (slots.size() - 1);
      if (!slots[slot]) [[unlikely]] {
        if (size == most || (size == patience && size == i)) return;
        found[size++] = word;
        slots[slot] = size;
      }
      codes[i] = slots[slot] - 1;
    }
    const Column coded = smaller_layout(width_of(size - 1), nonzeros, size);
    if (coded.bytes < columns_[j].bytes)
      columns_[j] = {coded.header, coded.bytes, {&found[0], &found[0] + size}, std::move(codes)};
  }

  // Writes a column's bitmap, if it has one, and its codes. `zero` is the code of the word 0.
  template <class CodeOf>
  Byte* write_codes(Header header, Code zero, Byte* out, CodeOf code_of) const {
    BitWriter bitmap(out);
    for (Index i = 0; header.is_sparse && i < rows_; ++i) bitmap.put(code_of(i) != zero, 1);
    BitWriter codes(bitmap.end());
    for (Index i = 0; i < rows_; ++i) {
      const Code code = code_of(i), is_stored = !header.is_sparse | (code != zero);
      codes.put(code * is_stored, header.width * is_stored);
    }
    return codes.end();
  }

  const Word* words_;
  Index rows_;
  bool is_float64_;
  std::vector<Column> columns_;
};

// Reads one packed column from untrusted bytes, some rows at a time.
template <class Word>
class ColumnReader {
 public:
  // Takes the column's bytes off the front of `rest`, which the padding must follow.
  ColumnReader(std::span<const Byte>& rest, Index rows) {
    const auto take = [&](Index bytes) {
      require(bytes <= std::ssize(rest), "a packed array is cut short");
      return std::exchange(rest, rest.subspan(bytes)).data();
    };
    header_ = read<Header>(take(sizeof(Header)));
    const int width = header_.width;
    require(0 < width && width <= 8 * int(sizeof(Word)) && header_.is_sparse <= 1 &&
                (width <= kWidestUnaligned || width == 64),
            "a packed column has a form that the format does not allow");
    dictionary_ = take(header_.entries * sizeof(Word));
    Index stored = rows;
    if (header_.is_sparse) {
      bitmap_ = take(bytes_of(rows));
      stored = std::accumulate(bitmap_, rest.data(), Index(0),
                               [](Index sum, Byte bits) { return sum + std::popcount(bits); });
    }
    codes_ = take(bytes_of(stored * width));
  }

  // Writes the word of each row i from `begin` to `end` to out[i * stride]. Rows must come in turn.
  void unpack(Index begin, Index end, bool is_float64, Word* out, Index stride) {
    const Header header = header_;
    const Byte *dictionary = dictionary_, *bitmap = bitmap_, *codes = codes_;
    const Code mask = ~Code(0) >> (64 - header.width);
    const auto fill = [&](auto word_of) {
      Code position = position_;
      for (Index i = begin; i < end; ++i) {
        const Code kept = header.is_sparse ? -Code(bitmap[i >> 3] >> (i & 7) & 1) : ~Code(0);
        const Code code = read<Code>(codes + position / 8) >> position % 8 & mask & kept;
        out[i * stride] = word_of(code) & kept;
        position += header.width & kept;
      }
      position_ = position;
    };
    if (header.entries) {
      fill([=](Code code) {
        require(code < header.entries, "a code is not in its column's dictionary");
        return read<Word>(dictionary + code * sizeof(Word));
      });
    } else if (is_float64 && header.width == 32) {
      fill([](Code code) {
        return std::bit_cast<Code>(double(std::bit_cast<float>(std::uint32_t(code))));
      });
    } else {
      fill([](Code code) { return code; });
    }
  }

 private:
  Header header_;
  const Byte *dictionary_, *bitmap_ = nullptr, *codes_;
  // The bits of `codes_` that have been read.
  Code position_ = 0;
};

// Fills a row-major matrix from what `Packer::write` wrote. Raises if the bytes are anything else.
template <class Word>
void unpack(std::span<const Byte> packed, Index rows, Index columns, bool is_float64, Word* out) {
  require(std::ssize(packed) >= kPadding, "a packed array is cut short");
  std::span<const Byte> rest = packed.first(packed.size() - kPadding);
  std::vector<ColumnReader<Word>> readers;
  for (Index j = 0; j < columns; ++j) readers.emplace_back(rest, rows);
  require(rest.empty(), "a packed array has bytes left over");
  for (Index begin = 0; begin < rows; begin += kRowsAtOnce)
    for (Index j = 0; j < columns; ++j)
      readers[j].unpack(begin, std::min(begin + kRowsAtOnce, rows), is_float64, out + j, columns);
}

}  // namespace maxmargin::packing
