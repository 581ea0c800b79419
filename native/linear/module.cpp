#include "common/arrays.hpp"

MAXMARGIN_DEFINE_MODULE(MAXMARGIN_MODULE, module) { static_cast<void>(module); }
