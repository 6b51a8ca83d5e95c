// Users' events, each user's in order of time and then of item, and the histories cut from them.
#pragma once

#include <compare>
#include <cstdint>
#include <span>

#include "base/buffer.h"

namespace longtail::features {

struct Event {
  double time;
  int64_t item;

  auto operator<=>(const Event&) const = default;
};

// Row i has the events from offsets[i] to offsets[i + 1].
struct Histories {
  Buffer<Event> events;
  Buffer<int64_t> offsets;
};

// Row i has the sorted events from starts[i] to ends[i]. Rows may share them.
struct Ranges {
  const int64_t *starts, *ends;
};

// Each row's last `length` events that are earlier than its time, or of all if that is NaN. An
// event that both `a` and `b` have counts once.
Histories merge_events(const Event* a, Ranges in_a, const Event* b, Ranges in_b,
                       std::span<const double> times, size_t length);

// The same from a file of events, in which a row with no time has none. It reads little more than
// it returns, and keeps none of the file in memory. Throws std::system_error.
Histories read_events(int file, Ranges ranges, std::span<const double> times, size_t length);

}  // namespace longtail::features
