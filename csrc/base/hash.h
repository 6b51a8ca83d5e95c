// Integer hashes. They are always inlined because kernels use them: see kernels/kernels.h.
#pragma once

#include <cstdint>

namespace longtail {

// The SplitMix64 finaliser, a bijection. Initial values depend on it, so it can never change.
inline __attribute__((always_inline)) uint64_t mix64(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

// The 64 random bits that belong to `key` under `seed`.
inline __attribute__((always_inline)) uint64_t key_noise(uint64_t seed, int64_t key) {
  return mix64(mix64(seed + 0x9e3779b97f4a7c15) ^ static_cast<uint64_t>(key));
}

// Which of the 1,024 hash buckets a key belongs to. This reaches files and can never change.
inline __attribute__((always_inline)) uint32_t bucket_of(int64_t key) { return mix64(key) >> 54; }

// A quicker hash whose high bits are good, for placement in memory. It never reaches a file.
inline __attribute__((always_inline)) uint64_t placement_hash(uint64_t salt, int64_t key) {
  const auto wide =
      static_cast<__uint128_t>(static_cast<uint64_t>(key) ^ salt) * 0x9e3779b97f4a7c15;
  return (static_cast<uint64_t>(wide >> 64) ^ static_cast<uint64_t>(wide)) * 0xd6e8feb86659fd93;
}

// Maps a hash onto [0, n), keeping the hashes' order.
inline __attribute__((always_inline)) uint64_t scale_hash(uint64_t hash, uint64_t n) {
  return static_cast<uint64_t>((static_cast<__uint128_t>(hash) * n) >> 64);
}

// A fresh unpredictable salt, so that no set of keys is slow for every table.
uint64_t random_salt();

}  // namespace longtail
