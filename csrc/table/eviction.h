// Applies a table's eviction policies, and its bound on the counters of unadmitted ids.
#pragma once

#include "table/table.h"

namespace longtail {

enum class Due { kThisStep, kAll };

// Needs a write lock. Returns how many rows went.
size_t evict(Table& table, Due due);

}  // namespace longtail
