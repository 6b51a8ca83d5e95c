// The Mersenne Twister (MT19937), a whole state at a time, so that its loops vectorise.
#pragma once

#include "dense/kernels.h"
#include "kernels/simd.h"

namespace longtail::dense {
namespace {

inline void renew(uint32_t* state) {
  constexpr size_t kLag = 397;
  const auto mixed = [](uint32_t high, uint32_t low) {
    return ((high & 0x80000000) | (low & 0x7fffffff)) >> 1 ^ (-(low & 1) & 0x9908b0df);
  };
  constexpr size_t kFirst = kTwisterWords - kLag, kLast = kTwisterWords - 1;
  for (size_t i = 0; i < kFirst; ++i) state[i] = state[i + kLag] ^ mixed(state[i], state[i + 1]);
  for (size_t i = kFirst; i < kLast; ++i) {
    state[i] = state[i - kFirst] ^ mixed(state[i], state[i + 1]);
  }
  state[kLast] = state[kLag - 1] ^ mixed(state[kLast], state[0]);
}

size_t twist(uint32_t* __restrict state, size_t used, uint32_t* __restrict out, size_t words) {
  for (size_t done = 0; done < 2 * words;) {
    if (used == kTwisterWords) renew(state), used = 0;
    const size_t left = 2 * words - done,
                 n = left < kTwisterWords - used ? left : kTwisterWords - used;
    for (size_t i = 0; i < n; ++i) {
      uint32_t y = state[used + i];
      y ^= y >> 11;
      y ^= y << 7 & 0x9d2c5680;
      y ^= y << 15 & 0xefc60000;
      out[done + i] = y ^ y >> 18;
    }
    used += n;
    done += n;
  }
  for (size_t i = 0; i < words; ++i) {
    uint64_t word;
    __builtin_memcpy(&word, out + 2 * i, sizeof word);
    word = (word << 32 | word >> 32) ^ uint64_t { 1 } << 63;
    __builtin_memcpy(out + 2 * i, &word, sizeof word);
  }
  return used;
}

}  // namespace
}  // namespace longtail::dense
