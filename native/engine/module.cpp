#include "engine/bindings.hpp"

MAXMARGIN_DEFINE_MODULE(MAXMARGIN_MODULE, module) {
  // Models may outlive the interpreter's last collection, which is no leak.
  nanobind::set_leak_warnings(false);
  maxmargin::bind_kernels(module);
  maxmargin::bind_solver(module);
}
