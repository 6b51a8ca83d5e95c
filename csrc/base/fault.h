// How the core refuses a call. It reports the facts; Python words the message.
#pragma once

#include <cstdint>
#include <string>

namespace longtail {

struct Fault {
  const char* kind;        // A key of `_MESSAGES` in longtail/table/runtime.py.
  int64_t item = 0;        // Which of the call's tables or features.
  int64_t index = 0;       // Which element of the input.
  int64_t value = 0;       // What was found there.
  int64_t bound = 0;       // What it should have been, or not have passed.
  std::string where = {};  // A folder.
};

}  // namespace longtail
