#include "engine/bindings.hpp"

namespace maxmargin {
void bind_strings(nb::module_& module);
}

MAXMARGIN_DEFINE_MODULE(MAXMARGIN_MODULE, module) {
  // Models may outlive the interpreter's last collection, which is no leak.
  nanobind::set_leak_warnings(false);
  maxmargin::bind_kernels(module);
  maxmargin::bind_solver(module);
  maxmargin::bind_strings(module);
}
