// How the ids of a compact embedding share rows. This reaches users' disks and can never change.
#pragma once

#include "base/hash.h"

namespace longtail {

struct Sharing {
  bool mixed;        // The key, read as unsigned, goes through mix64 first,
  uint64_t divisor;  // is divided by this,
  uint64_t modulus;  // and is taken modulo this. 0 leaves the key as it is.

  int64_t row_key(int64_t key) const {
    if (modulus == 0) return key;
    const uint64_t number = mixed ? mix64(key) : static_cast<uint64_t>(key);
    return (divisor > 1 ? number / divisor : number) % modulus;
  }
};

}  // namespace longtail
