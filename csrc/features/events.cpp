#include "features/events.h"

#include <unistd.h>

#include <cerrno>
#include <cmath>
#include <system_error>
#include <vector>

namespace longtail::features {
namespace {

constexpr int64_t kReadAtOnce = 256;  // A page.

std::span<const Event> latest(const Event* first, const Event* end, double time, size_t length) {
  end = std::partition_point(first, end, [&](const Event& one) { return !(one.time >= time); });
  return {end - std::min<size_t>(end - first, length), end};
}

void append(Histories& out, std::span<const Event> events) {
  for (const Event& event : events) out.events.push_back(event);
  out.offsets.push_back(out.events.size());
}

void read_exactly(int file, Event* out, int64_t first, int64_t count) {
  const auto bytes = static_cast<ssize_t>(count * sizeof(Event));
  ssize_t got;
  do {
    got = pread(file, out, bytes, first * sizeof(Event));
  } while (got < 0 && errno == EINTR);
  if (got != bytes) throw std::system_error(got < 0 ? errno : EIO, std::generic_category());
}

}  // namespace

Histories merge_events(const Event* a, Ranges in_a, const Event* b, Ranges in_b,
                       std::span<const double> times, size_t length) {
  Histories out{{}, Buffer<int64_t>(1, 0)};
  std::vector<Event> both;
  for (size_t row = 0; row < times.size(); ++row) {
    const auto ours = latest(a + in_a.starts[row], a + in_a.ends[row], times[row], length);
    const auto theirs = latest(b + in_b.starts[row], b + in_b.ends[row], times[row], length);
    both.clear();
    std::set_union(ours.begin(), ours.end(), theirs.begin(), theirs.end(),
                   std::back_inserter(both));
    append(out, std::span(both).last(std::min(both.size(), length)));
  }
  return out;
}

Histories read_events(int file, Ranges ranges, std::span<const double> times, size_t length) {
  Histories out{{}, Buffer<int64_t>(1, 0)};
  std::vector<Event> window(kReadAtOnce + length);
  for (size_t row = 0; row < times.size(); ++row) {
    // The first event that is not earlier lies from `low` to `high`.
    int64_t low = ranges.starts[row], high = std::isnan(times[row]) ? low : ranges.ends[row];
    while (high - low > kReadAtOnce) {
      const int64_t middle = low + (high - low) / 2;
      read_exactly(file, window.data(), middle, 1);
      (window[0].time < times[row] ? low : high) = middle;
    }
    const int64_t first = std::max<int64_t>(ranges.starts[row], low - length);
    if (high > first) read_exactly(file, window.data(), first, high - first);
    append(out, latest(window.data(), window.data() + (high - first), times[row], length));
  }
  return out;
}

}  // namespace longtail::features
