#include "bindings/common.h"

namespace longtail::bindings {

void bind_device(nb::module_) {}

}  // namespace longtail::bindings
