#include <cstring>

#include "bindings/common.h"
#include "features/values.h"
#include "keys/sharing.h"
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

template <class Float>
std::optional<size_t> read_floats(const uint8_t* bytes, Float bound, std::span<int64_t> keys,
                                  bool* present) {
  for (size_t i = 0; i < keys.size(); ++i) {
    Float value;
    std::memcpy(&value, bytes + i * sizeof(Float), sizeof(Float));
    present[i] = !std::isnan(value);
    if (features::float_key(present[i] ? value : 0, bound, keys[i]) != features::Problem::kNone)
      return i;
  }
  return std::nullopt;
}

// Returns the position of the first float that is no key. NaN is missing. The floats come as
// bytes, since an array cannot be of long doubles.
std::optional<size_t> float_keys(Array<const uint8_t> bytes, double bound, Array<int64_t> keys,
                                 Array<bool> present) {
  require(present.size() == keys.size() && bound <= 0x1p63, "the flags or the bound do not fit");
  const auto holds = [&](size_t width) { return bytes.size() == keys.size() * width; };
  const WithoutGil release;
  if (holds(sizeof(float)))
    return read_floats<float>(bytes.data(), bound, span_of(keys), present.data());
  if (holds(sizeof(double)))
    return read_floats<double>(bytes.data(), bound, span_of(keys), present.data());
  require(holds(sizeof(long double)), "each key needs one float");
  return read_floats<long double>(bytes.data(), bound, span_of(keys), present.data());
}

void row_keys(Keys keys, bool mixed, uint64_t divisor, uint64_t modulus, Array<int64_t> rows) {
  require(rows.size() == keys.size() && divisor > 0, "the rows or the divisor do not fit");
  const Sharing sharing = {mixed, divisor, modulus};
  const WithoutGil release;
  std::ranges::transform(span_of(keys), rows.data(),
                         [sharing](int64_t key) { return sharing.row_key(key); });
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
  module.def("float_keys", float_keys, nb::arg("data"), nb::arg("bound"), out_arg("keys"),
             out_arg("present"));
  module.def("boolean_key", features::boolean_key);
  module.def("row_keys", row_keys, nb::arg("keys"), nb::arg("mixed"), nb::arg("divisor"),
             nb::arg("modulus"), out_arg("rows"));
  module.def("xxh64", checksum, nb::arg("data"));
}

}  // namespace longtail::bindings
