// The counts of an id that has no row yet, as `Table::pending` stores them.
#pragma once

#include <algorithm>
#include <cstdint>

namespace longtail {

// Two counts share the one number that a counter has. docs/checkpoint-format.md specifies its bits.
struct Waiting {
  static constexpr int64_t kMostCount = UINT32_MAX, kMostRecount = (1 << 20) - 1, kPasses = 1023;

  // Never 0 for a repeated pass, and never the same for two that are near each other.
  static int64_t pass_of(int64_t repeats) { return repeats ? (repeats - 1) % kPasses + 1 : 0; }
  static Waiting unpack(int64_t bits) {
    return {bits & kMostCount, bits >> 32 & kMostRecount, bits >> 52};
  }
  int64_t pack() const {
    return std::min(count, kMostCount) | std::min(recount, kMostRecount) << 32 | pass << 52;
  }
  int64_t& in_pass() { return pass ? recount : count; }
  int64_t best() const { return std::max(count, recount); }

  int64_t count;    // In data that came for the first time.
  int64_t recount;  // In one pass over data that had come before,
  int64_t pass;     // which is this one.
};

}  // namespace longtail
