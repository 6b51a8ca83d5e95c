#include <algorithm>

#include "bindings/common.h"
#include "tabulated/passes.h"

namespace longtail::bindings {
namespace {

using namespace nb::literals;
using tabulated::kTerms;
using tabulated::Pieces;

template <class T>
Pieces<T> pieces_of(const Array<const T>& origins, const Array<const T, 3>& coefficients,
                    size_t begin, size_t end) {
  const size_t count = origins.size(), width = coefficients.shape(2);
  require(coefficients.shape(0) == count && coefficients.shape(1) == kTerms && width > 0,
          "the coefficients have the wrong shape");
  require(begin < end && end <= count && end - begin >= 3 && count <= INT32_MAX,
          "a table has the wrong number of pieces");
  return {origins.data() + begin, coefficients.data() + begin * kTerms * width, end - begin, width};
}

// A copy, which no other thread can change once it is checked.
std::vector<int64_t> checked(const Keys& offsets, size_t points) {
  std::vector<int64_t> copy(offsets.data(), offsets.data() + offsets.size());
  require(!copy.empty() && copy[0] == 0 && copy.back() == static_cast<int64_t>(points) &&
              std::ranges::is_sorted(copy),
          "the offsets do not rise from 0 to the number of points");
  return copy;
}

template <class A, class... Sizes>
void require_shape(const A& array, Sizes... sizes) {
  size_t axis = 0;
  require(((array.shape(axis++) == sizes) && ...), "an array has the wrong shape");
}

size_t capped(size_t order) { return std::min(order, kTerms); }  // From there on, all are zero.

template <class T>
void evaluate(const Array<const T>& origins, const Array<const T, 3>& coefficients,
              const std::vector<size_t>& starts, size_t order, const Array<const T, 2>& x,
              const Array<T, 2>& out, int threads) {
  require(x.shape(1) > 0 && starts.size() == x.shape(1) + 1, "each column needs one table");
  std::vector<Pieces<T>> columns;
  for (size_t i = 0; i < x.shape(1); ++i) {
    columns.push_back(pieces_of(origins, coefficients, starts[i], starts[i + 1]));
  }
  require_shape(out, x.shape(0), columns.size() * coefficients.shape(2));
  Outside outside(threads);
  tabulated::evaluate<T>(columns, capped(order), x.data(), x.shape(0), out.data());
}

// `pool` reads the (N, C) array and writes the (B, C, width) one. `project` does the reverse.
template <class T, bool kPool>
void over_bags(const Array<const T>& origins, const Array<const T, 3>& coefficients, size_t order,
               const Array<const T>& x, const Keys& offsets,
               const Array<std::conditional_t<kPool, const T, T>, 2>& by_point,
               const Array<std::conditional_t<kPool, T, const T>, 3>& by_bag, int threads) {
  const Pieces<T> pieces = pieces_of(origins, coefficients, 0, origins.size());
  const std::vector<int64_t> bounds = checked(offsets, x.size());
  const tabulated::Bags<T> bags = {x.data(), bounds, by_point.shape(1)};
  require_shape(by_point, x.size());
  require_shape(by_bag, bounds.size() - 1, bags.channels, pieces.width);
  Outside outside(threads);
  if constexpr (kPool) {
    tabulated::pool(pieces, capped(order), bags, by_point.data(), by_bag.data());
  } else {
    tabulated::project(pieces, capped(order), bags, by_bag.data(), by_point.data());
  }
}

template <class T>
void bind(nb::module_& module) {
  module.def("evaluate", evaluate<T>, "origins"_a, "coefficients"_a, "starts"_a, "order"_a, "x"_a,
             out_arg("out"), "threads"_a);
  module.def("pool", over_bags<T, true>, "origins"_a, "coefficients"_a, "order"_a, "x"_a,
             "offsets"_a, "weights"_a, out_arg("out"), "threads"_a);
  module.def("project", over_bags<T, false>, "origins"_a, "coefficients"_a, "order"_a, "x"_a,
             "offsets"_a, out_arg("out"), "pooled"_a, "threads"_a);
}

}  // namespace

void bind_tabulated(nb::module_ module) {
  bind<float>(module);
  bind<double>(module);
}

}  // namespace longtail::bindings
