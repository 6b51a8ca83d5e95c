#include "bindings/common.h"

namespace longtail::bindings {

void bind_serving(nb::module_) {}

}  // namespace longtail::bindings
