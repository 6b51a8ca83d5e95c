#include "bindings/common.h"

namespace longtail::bindings {

void bind_features(nb::module_) {}

}  // namespace longtail::bindings
