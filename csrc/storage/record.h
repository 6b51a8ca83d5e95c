// What the storage tiers know of a row: a record of fixed size that starts with a tag.
#pragma once

#include <cstdint>
#include <string>

#include "kernels/kernels.h"

namespace longtail {

// Only `row` must be right. The rest guides placement, which no result depends on.
struct Tag {
  uint32_t row;        // kNoRow in a free slot.
  uint32_t tick : 24;  // When it was last looked up, counted in lookups of the table.
  uint32_t uses : 8;   // In how many lookups, fading with age.
};

inline Tag& tag_of(char* record) { return *reinterpret_cast<Tag*>(record); }

struct TierSpec {
  enum Kind { kMemory, kMapped, kDisk } kind;
  size_t limit;        // Bytes. SIZE_MAX for none, as a disk always has.
  bool by_recency;     // LRU, or else LFU.
  int numa_node;       // -1 for any.
  std::string folder;  // Empty for memory.
};

}  // namespace longtail
