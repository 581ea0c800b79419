// The `engine` extension module: kernel tiles, SMO, ARD, pairwise coupling, Shapley values, string
// kernels, Fourier features, LIBSVM text and the packing of saved arrays. It is built once for each
// instruction set.
#include "engine/bindings.hpp"

namespace maxmargin {
void bind_ard(nb::module_& module);
void bind_batch(nb::module_& module);
void bind_coupling(nb::module_& module);
void bind_duality(nb::module_& module);
void bind_fourier(nb::module_& module);
void bind_libsvm_text(nb::module_& module);
void bind_locality(nb::module_& module);
void bind_packing(nb::module_& module);
void bind_platt(nb::module_& module);
void bind_scoring(nb::module_& module);
void bind_manhattan(nb::module_& module);
void bind_shapley(nb::module_& module);
void bind_stored(nb::module_& module);
void bind_strings(nb::module_& module);
}  // namespace maxmargin

MAXMARGIN_DEFINE_MODULE(MAXMARGIN_MODULE, module) {
  // Models may outlive the interpreter's last collection, which is no leak.
  nanobind::set_leak_warnings(false);
  maxmargin::bind_kernels(module);
  maxmargin::bind_locality(module);
  maxmargin::bind_stored(module);
  maxmargin::bind_solver(module);
  maxmargin::bind_scoring(module);
  maxmargin::bind_duality(module);
  maxmargin::bind_batch(module);
  maxmargin::bind_ard(module);
  maxmargin::bind_manhattan(module);
  maxmargin::bind_platt(module);
  maxmargin::bind_coupling(module);
  maxmargin::bind_packing(module);
  maxmargin::bind_shapley(module);
  maxmargin::bind_strings(module);
  maxmargin::bind_fourier(module);
  maxmargin::bind_libsvm_text(module);
}
