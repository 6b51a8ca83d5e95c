#include "bindings/common.h"
#include "keys/text.h"
#include "keys/xxh64.h"

namespace longtail::bindings {
namespace {

template <class Offset>
size_t hash_column(Array<const Offset> offsets, Array<const uint8_t> bytes, Array<int64_t> keys,
                   Array<bool> present) {
  require(offsets.size() == keys.size() + 1 && present.size() == keys.size(),
          "keys and present need one element for each cell");
  const Outside outside;
  return text_keys(span_of(offsets), span_of(bytes), keys.data(), present.data());
}

uint64_t checksum(Array<const uint8_t> bytes) {
  const WithoutGil release;
  return xxh64(bytes.data(), bytes.size());
}

}  // namespace

void bind_keys(nb::module_& module) {
  module.def("text_keys", hash_column<int32_t>, nb::arg("offsets").noconvert(), nb::arg("data"),
             out_arg("keys"), out_arg("present"));
  module.def("text_keys", hash_column<int64_t>, nb::arg("offsets").noconvert(), nb::arg("data"),
             out_arg("keys"), out_arg("present"));
  module.def("xxh64", checksum, nb::arg("data"));
}

}  // namespace longtail::bindings
