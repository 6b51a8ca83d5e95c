// How the ids of a compact embedding share rows. This reaches users' disks and can never change.
#pragma once

#include "base/hash.h"

namespace longtail {

// Divides exactly by one number, with a multiplication in place of the slow instruction.
struct Divisor {
  Divisor(uint64_t number) : value(number), inverse(number ? UINT64_MAX / number : 0) {}

  uint64_t quotient(uint64_t x) const {
    const uint64_t guess = scale_hash(x, inverse);  // At most 1 too low.
    return guess + (x - guess * value >= value);
  }
  uint64_t remainder(uint64_t x) const { return x - quotient(x) * value; }

  uint64_t value, inverse;
};

struct Sharing {
  bool mixed;       // The key, read as unsigned, goes through mix64 first,
  Divisor divisor;  // is divided by this,
  Divisor modulus;  // and is taken modulo this. 0 leaves the key as it is.

  int64_t row_key(int64_t key) const {
    if (modulus.value == 0) return key;
    return modulus.remainder(divisor.quotient(mixed ? mix64(key) : static_cast<uint64_t>(key)));
  }
};

}  // namespace longtail
