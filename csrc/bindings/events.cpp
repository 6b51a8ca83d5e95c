// Histories. Events cross as (N, 2) int64: the bits of the time, and the item.
#include "features/events.h"

#include <cstring>
#include <system_error>

#include "bindings/cells.h"
#include "features/encoder.h"

namespace longtail::bindings {
namespace {

using namespace features;
using Events = std::tuple<Array<const int64_t, 2>, Keys, Keys>;
using Times = Array<const double>;

Ranges ranges_of(const Keys& starts, const Keys& ends, size_t rows, int64_t most) {
  require(starts.size() == rows && ends.size() == rows, "each row needs a range");
  for (size_t i = 0; i < rows; ++i) {
    require(0 <= starts(i) && starts(i) <= ends(i) && ends(i) <= most, "a range does not fit");
  }
  return {starts.data(), ends.data()};
}

std::pair<const Event*, Ranges> checked(const Events& given, size_t rows) {
  const auto& [events, starts, ends] = given;
  require(events.shape(1) == 2, "an event is a time and an item");
  return {reinterpret_cast<const Event*>(events.data()),
          ranges_of(starts, ends, rows, events.shape(0))};
}

nb::tuple to_python(Histories found) {
  const size_t count = found.events.size();
  Buffer<int64_t> words(2 * count);
  if (count > 0) std::memcpy(words.data(), found.events.data(), count * sizeof(Event));
  return nb::make_tuple(to_numpy(std::move(words), {count, 2}), to_numpy(std::move(found.offsets)));
}

nb::tuple merge(const Events& a, const Events& b, Times times, size_t length) {
  const auto ours = checked(a, times.size()), theirs = checked(b, times.size());
  return to_python(outside([&] {
    return merge_events(ours.first, ours.second, theirs.first, theirs.second, span_of(times),
                        length);
  }));
}

nb::tuple read(int file, Keys starts, Keys ends, Times times, size_t length) {
  require(length <= kMaxList, "a history is too long");
  const Ranges ranges = ranges_of(starts, ends, times.size(), INT64_MAX / sizeof(Event));
  try {
    return to_python(outside([&] { return read_events(file, ranges, span_of(times), length); }));
  } catch (const std::system_error& error) {
    errno = error.code().value();
    PyErr_SetFromErrno(PyExc_OSError);
    throw nb::python_error();
  }
}

}  // namespace

void bind_events(nb::module_& module) {
  module.def("merge_events", merge);
  module.def("read_events", read);
}

}  // namespace longtail::bindings
