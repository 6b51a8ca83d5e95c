// What the host tells the device's kernels. One call sends one arena: an array of 32-bit words that
// starts with a Job for each table or feature, and ends with the rows that the device lacks.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "kernels/kernels.h"

namespace longtail::device {

// A key's place is its slot in the tier, or ~i for the arena's row i, or this.
constexpr int32_t kNowhere = INT32_MIN;

// An array is given by its offset in the arena, in words; 0 means that there is none. A Job of
// zeros asks for nothing. longtail/device/kernels/job.py names these fields.
struct Job {
  // Where the table's distinct keys have their rows.
  int64_t dim;
  int64_t places;  // One for each key.
  int64_t tier;    // The address of its slots. Each holds a vector, its state, and any tag.
  int64_t stride;  // Words in a slot.
  int64_t width;   // Words of state.
  int64_t values;  // The arena's rows are this array and the next two.
  int64_t states;
  int64_t tags;     // Their keys, which the rounding of 16-bit rows needs.
  int64_t moves;    // This many of them, from the first, change places with...
  int64_t slots;    // ...these slots.
  int64_t leaving;  // This many must then go back to the host.

  // Sums, as in Segments. A feature has a group for each bag, whose sources number the distinct
  // keys. A table has one for each key, whose sources are offsets in the output's gradient.
  int64_t groups;
  int64_t starts;
  int64_t sources;
  int64_t scales;
  int64_t mode;        // A feature's,
  int64_t column;      // its first column in the output,
  int64_t first_term;  // and its first term among those of all features.
  int64_t first;       // Where the keys' vectors begin, in a buffer of those of all tables.

  // A backward pass that finds a gradient pending.
  int64_t sums;       // The address of that gradient. A step has it too.
  double scale;       // What to multiply it by.
  int64_t carried;    // Its keys, which come first in the new one.
  int64_t total;      // The new one's keys,
  int64_t target;     // where it begins in its buffer,
  int64_t positions;  // and the position in it of each group. A Payload's are in floats.

  // A step.
  int64_t rule;
  int64_t vectors;  // Of state.
  int64_t dtype;
  double decay;
  uint64_t noise;  // Mixed with a key, this rounds its updated row.
  double shrink;
  int64_t shrink_every;
  uint64_t shrink_noise;
  int64_t used;   // Slots that may hold a row.
  int64_t swept;  // Those and the arena's rows, in a step that shrinks.
  double coefficients[kMaxCoefficients];
};

// Hands out offsets in a buffer of words, each on a 128-byte boundary.
class Layout {
 public:
  explicit Layout(size_t reserved) { take(reserved); }
  static Layout with_jobs(size_t jobs) { return Layout(jobs * sizeof(Job) / 4); }

  int64_t take(size_t words) {
    const size_t offset = size_;
    size_ += (words + 31) / 32 * 32;
    return offset;
  }
  size_t size() const { return size_; }

 private:
  size_t size_ = 0;
};

// The host's copy of an arena, which the caller owns.
struct Arena {
  template <class T>
  T* at(int64_t offset) const {
    return offset ? reinterpret_cast<T*>(words + offset) : nullptr;
  }
  void clear_jobs(size_t count) const { std::memset(words, 0, count * sizeof(Job)); }
  void put(size_t number, const Job& job) const {
    std::memcpy(words + number * sizeof(Job) / 4, &job, sizeof job);
  }

  int32_t* words;
  size_t size;
};

}  // namespace longtail::device
