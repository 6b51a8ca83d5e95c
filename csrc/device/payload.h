// The floats of the messages between shards and working copies, where they go from one device to
// another. They are one flat buffer: a vector for each key, in the messages' order.
#pragma once

#include <span>
#include <vector>

#include "device/mirror.h"

namespace longtail::device {

// The keys whose vectors are in such a buffer, table after table. A key may repeat.
struct Payload {
  std::span<const int64_t> keys_of(size_t i) const {
    return {keys.data() + offsets[i], keys.data() + offsets[i + 1]};
  }

  std::vector<uint32_t> tables;  // Their numbers in the messages, rising.
  std::vector<uint32_t> dims;
  std::vector<int64_t> offsets;  // Where each table's keys begin, and then their end.
  Buffer<int64_t> keys;
  Buffer<int64_t> counts;     // How often each occurred, for a gradient.
  Buffer<int32_t> positions;  // Where each one's vector begins in the buffer.
  std::vector<size_t> sizes;  // Each message's floats.
};

// In both of these, mirrors[i] is that of the working copy of payload.tables[i].

// Has lookups read the copies' rows from the buffer at `address`, until the copies are written to.
// They are locked for reading.
void lend(const Mirrors& mirrors, const Payload& payload, uint64_t address);

// Writes a Job for each, which deals its pending sums to their positions in the buffer.
void stage_sums(const Mirrors& mirrors, const Payload& payload, Arena arena);
size_t words_for_sums(const Payload& payload);

}  // namespace longtail::device
