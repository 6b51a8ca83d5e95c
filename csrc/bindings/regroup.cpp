#include "features/regroup.h"

#include "bindings/cells.h"
#include "keys/distinct.h"

namespace longtail::bindings {
namespace {

using namespace features;
using Key = std::optional<int64_t>;

nb::tuple to_python(Regrouped bags) {
  return nb::make_tuple(to_numpy(std::move(bags.keys)), to_numpy(std::move(bags.offsets)),
                        to_numpy(std::move(bags.positions)));
}

nb::tuple group(Keys keys, Keys rows, size_t bags, Key fallback, Key padding) {
  require(rows.size() == keys.size() && bags <= kMaxBatch, "rows do not fit");
  const auto fill = fallback ? std::optional(Fallback{*fallback, padding}) : std::nullopt;
  return to_python(
      outside([&] { return from_coordinates(span_of(keys), rows.data(), bags, fill); }));
}

nb::tuple fill_empty(Keys keys, Keys offsets, int64_t fallback, Key padding) {
  require(offsets.size() > 0, "offsets need their last element");
  return to_python(
      outside([&] { return from_offsets(span_of(keys), span_of(offsets), {fallback, padding}); }));
}

}  // namespace

void bind_regroup(nb::module_& module) {
  module.def("group", group, nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg().none());
  module.def("fill_empty", fill_empty, nb::arg(), nb::arg(), nb::arg(), nb::arg().none());
}

}  // namespace longtail::bindings
