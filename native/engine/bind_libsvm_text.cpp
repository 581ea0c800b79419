// Reads and writes the lines of LIBSVM text: a label, and then `index:value` pairs.
//
// A decimal with few digits converts by one floating-point operation on exact operands: Clinger
// (1990), "How to Read Floating Point Numbers Accurately". Python converts all others, whatever the
// locale, so `parse` holds the GIL. Left to Python alone, reading a file takes 2.5 times as long,
// and Apple's library has no `std::from_chars` for floats before macOS 26.
#include <nanobind/stl/string_view.h>

#include <charconv>

#include "engine/bindings.hpp"

namespace maxmargin {
namespace {

// The powers of ten that float64 holds exactly.
constexpr double kPowersOfTen[] = {1e0,  1e1,  1e2,  1e3,  1e4,  1e5,  1e6,  1e7,
                                   1e8,  1e9,  1e10, 1e11, 1e12, 1e13, 1e14, 1e15,
                                   1e16, 1e17, 1e18, 1e19, 1e20, 1e21, 1e22};
// A whole number below this is exact in float64, as is each step of reading its digits.
constexpr double kExactIntegers = 0x1p53;
// The significant digits of printf's %g.
constexpr int kShortDigits = 6;
// Python writes a number without an exponent from this size on.
constexpr double kLeastFixed = 1e-4;
// It uses an exponent again from this size on.
constexpr double kEndOfFixed = 1e16;
// Room for any integer, and for any float64 in those forms.
constexpr int kLongestNumber = 32;

// A position in text that ends with a zero byte. Each method moves past what it reads.
struct Cursor {
  const char* at;

  bool skip(char wanted) { return *at == wanted && ++at; }

  // Appends any digits to `whole`, and returns how many there were.
  Index digits(double& whole) {
    const char* start = at;
    for (; '0' <= *at && *at <= '9'; ++at) whole = 10 * whole + (*at - '0');
    return at - start;
  }

  // Reads a sign if there is one, and returns ±1.
  double sign() { return skip('+') || !skip('-') ? 1 : -1; }

  // Reads a number as a program writes one, or returns nothing.
  std::optional<double> number() {
    const char* start = at;
    const double side = sign();
    double whole = 0, exponent = 0;
    const Index before = digits(whole), decimals = skip('.') ? digits(whole) : 0;
    if (before + decimals == 0) return {};
    if (skip('e') || skip('E')) {
      const double direction = sign();
      if (!digits(exponent)) return {};
      exponent *= direction;
    }
    exponent -= decimals;
    if (whole < kExactIntegers && std::abs(exponent) < std::size(kPowersOfTen)) {
      const double power = kPowersOfTen[int(std::abs(exponent))];
      return side * (exponent < 0 ? whole / power : whole * power);
    }
    char* end;
    const double value = PyOS_string_to_double(start, &end, nullptr);
    if (PyErr_Occurred()) throw nb::python_error();
    return value;
  }
};

// Returns the labels, the start of each line's pairs, and their indices and values. Returns None if
// a line is malformed. The indices are floats, so that none can overflow.
nb::object parse(const nb::str& lines) {
  const auto text = nb::cast<std::string_view>(lines);
  std::vector<double> labels, indices, values;
  std::vector<Index> starts{0};
  Cursor cursor{text.data()};
  do {
    const auto label = cursor.number();
    if (!label) return nb::none();
    labels.push_back(*label);
    while (cursor.skip(' ') || cursor.skip('\t')) {
      if (*cursor.at == ' ' || *cursor.at == '\t') continue;
      cursor.skip('+');
      if (!cursor.digits(indices.emplace_back(0)) || !cursor.skip(':')) return nb::none();
      const auto value = cursor.number();
      if (!value) return nb::none();
      values.push_back(*value);
    }
    starts.push_back(values.size());
  } while (cursor.skip('\n'));
  if (cursor.at != text.data() + text.size()) return nb::none();
  return nb::make_tuple(to_numpy(std::move(labels)), to_numpy(std::move(starts)),
                        to_numpy(std::move(indices)), to_numpy(std::move(values)));
}

// Appends what `std::to_chars` writes for these arguments.
void append(std::string& out, auto... arguments) {
  char text[kLongestNumber];
  out.append(text, std::to_chars(text, std::end(text), arguments...).ptr - text);
}

// Appends the value as %g writes it, or if `exact` with the fewest digits that restore it.
void append_number(std::string& out, double value, bool exact) {
  using Form = std::chars_format;
  if (!exact) return append(out, value, Form::general, kShortDigits);
  const bool is_fixed = !value || (kLeastFixed <= std::abs(value) && std::abs(value) < kEndOfFixed);
  append(out, value, is_fixed ? Form::fixed : Form::scientific);
}

// Returns a line for each head: the head and its pairs, each followed by a space.
nb::bytes format(const std::vector<std::string>& heads, const Indices& starts,
                 const Indices& indices, const Doubles& values, bool exact) {
  require(starts.size() == heads.size() + 1 && indices.size() == values.size() &&
              are_starts(starts, values.size()),
          "the arrays do not describe a sparse matrix");
  std::string out;
  for (std::size_t row = 0; row < heads.size(); ++row) {
    out += heads[row];
    for (Index at = starts(row); at < starts(row + 1); ++at) {
      append(out += ' ', indices(at));
      append_number(out += ':', values(at), exact);
    }
    out += " \n";
  }
  return nb::bytes(out.data(), out.size());
}

}  // namespace

void bind_libsvm_text(nb::module_& module) {
  module.def("parse_libsvm", parse, "lines"_a);
  module.def("format_libsvm", format, "heads"_a, "starts"_a, "indices"_a, "values"_a, "exact"_a);
}

}  // namespace maxmargin
