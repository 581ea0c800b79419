// The subsequence kernel's dynamic program, with one string against a vector of others.
#include <numeric>

#include "common/threads.hpp"
#include "engine/bindings.hpp"

namespace maxmargin {
namespace {

using Codes = Array<const std::uint32_t>;
using String = std::span<const std::uint32_t>;
using V = Vec<double>;
constexpr int kWidth = kLanes<double>;

std::vector<String> split(const Codes& codes, const Indices& starts) {
  const auto ends = checked(starts, codes.size() + 1);
  require(!ends.empty() && std::ranges::is_sorted(ends), "the strings' starts must not decrease");
  std::vector<String> strings;
  for (std::size_t i = 1; i < ends.size(); ++i)
    strings.emplace_back(codes.data() + ends[i - 1], codes.data() + ends[i]);
  return strings;
}

// One string in each lane. Shorter ones are padded with a character that matches nothing.
class Panel {
 public:
  Panel(std::span<const String> strings, Index length, double decay)
      : length_(length), decay_(decay) {
    for (const String& string : strings) size_ = std::max<Index>(size_, string.size());
    characters_.assign(size_ * kWidth, -1);
    for (std::size_t lane = 0; lane < strings.size(); ++lane)
      for (std::size_t j = 0; j < strings[lane].size(); ++j)
        characters_[j * kWidth + lane] = strings[lane][j];
  }

  // Entry j of level l sums over the matches of length l between the part of s read so far and
  // the first j characters of the lane's string, each decayed up to the ends of the two parts.
  V against(String s) {
    V total{};
    if (length_ > std::min<Index>(size_, s.size())) return total;
    const Index stride = (size_ + 1) * kWidth;
    levels_.assign(length_ * stride, 0);
    std::fill_n(levels_.begin(), stride, 1);
    const double decay = decay_, both = decay * decay;
    for (const std::uint32_t code : s) {
      const V character = splat<double>(code);
      const auto extended = [&](const double* shorter, Index j) {
        const V matches = both * load(shorter + j * kWidth);
        return load(characters_.data() + j * kWidth) == character ? matches : V{};
      };
      // From the top down, so that the level below does not yet count this character.
      double* level = levels_.data() + (length_ - 1) * stride;
      for (Index j = 0; j < size_; ++j) total += extended(level, j);
      for (; level != levels_.data(); level -= stride) {
        V ending_here{};
        for (Index j = 0; j < size_; ++j) {
          ending_here = decay * ending_here + extended(level - stride, j);
          double* entry = level + (j + 1) * kWidth;
          store(entry, decay * load(entry) + ending_here);
        }
      }
    }
    return total;
  }

 private:
  Index length_, size_ = 0;
  double decay_;
  Buffer<double> characters_, levels_;
};

void subsequences(Codes left_codes, Indices left_starts, Codes right_codes, Indices right_starts,
                  Index length, double decay, Array<double, 2> out, int threads) {
  const auto left = split(left_codes, left_starts), right = split(right_codes, right_starts);
  require(length > 0, "a subsequence has at least one character");
  require(out.shape(0) == left.size() && out.shape(1) == right.size(),
          "the output needs a value for each pair of strings");
  // Strings of like length share a panel, which wastes the least on padding.
  const Index rows = left.size(), columns = right.size();
  std::vector<Index> order(columns);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater{}, [&](Index j) { return right[j].size(); });

  constexpr Index kRowsPerTask = 16;
  const Index bands = ceil_div(rows, kRowsPerTask);
  parallel_for(ceil_div(columns, kWidth) * bands, threads, [&](Index task) {
    const Index first = task / bands * kWidth, top = task % bands * kRowsPerTask;
    std::vector<String> strings;
    for (Index j = first; j < std::min(first + kWidth, columns); ++j)
      strings.push_back(right[order[j]]);
    Panel panel(strings, length, decay);
    for (Index i = top; i < std::min(top + kRowsPerTask, rows); ++i) {
      const V values = panel.against(left[i]);
      for (std::size_t lane = 0; lane < strings.size(); ++lane)
        out(i, order[first + lane]) = values[lane];
    }
  });
}

void own_subsequences(Codes codes, Indices starts, Index length, double decay, Array<double> out) {
  const auto strings = split(codes, starts);
  require(length > 0, "a subsequence has at least one character");
  require(out.size() == strings.size(), "the output needs a value for each string");
  for (std::size_t i = 0; i < strings.size(); ++i)
    out(i) = Panel({&strings[i], 1}, length, decay).against(strings[i])[0];
}

}  // namespace

void bind_strings(nb::module_& module) {
  module.def("subsequences", subsequences, "left_codes"_a, "left_starts"_a, "right_codes"_a,
             "right_starts"_a, "length"_a, "decay"_a, "out"_a.noconvert(), "threads"_a,
             ReleaseGil());
  module.def("own_subsequences", own_subsequences, "codes"_a, "starts"_a, "length"_a, "decay"_a,
             "out"_a.noconvert(), ReleaseGil());
}

}  // namespace maxmargin
