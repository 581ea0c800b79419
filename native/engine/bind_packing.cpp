// Python bindings for the packing of a saved model's arrays, with an overload for each word size.
#include "engine/bindings.hpp"
#include "engine/packing.hpp"

namespace maxmargin {
namespace {

using packing::Byte;

template <class Word>
void bind_words(nb::module_& module, const char* name) {
  using Packer = packing::Packer<Word>;
  nb::class_<Packer>(module, name)
      .def_prop_ro("nbytes", &Packer::bytes)
      .def("packed", [](const Packer& packer) {
        std::vector<Byte> out(packer.bytes());
        without_gil([&] { packer.write(out.data()); });
        return to_numpy(std::move(out));
      });
  module.def(
      "packer",
      [](Array<const Word, 2> words, bool is_float64) {
        return Packer(words.data(), words.shape(0), words.shape(1), is_float64);
      },
      "words"_a.noconvert(), "is_float64"_a, nb::keep_alive<0, 1>(), ReleaseGil());
  module.def(
      "unpack",
      [](Array<const Byte> packed, bool is_float64, Array<Word, 2> out) {
        packing::unpack(std::span(packed.data(), packed.size()), out.shape(0), out.shape(1),
                        is_float64, out.data());
      },
      "packed"_a, "is_float64"_a, "out"_a.noconvert(), ReleaseGil());
}

}  // namespace

void bind_packing(nb::module_& module) {
  bind_words<std::uint64_t>(module, "Packer64");
  bind_words<std::uint32_t>(module, "Packer32");
  bind_words<std::uint16_t>(module, "Packer16");
  bind_words<std::uint8_t>(module, "Packer8");
}

}  // namespace maxmargin
