// Eight characters at a time, since a loop over digits ends at a place that no CPU can predict.
#pragma once

#include <cstdint>
#include <cstring>

namespace longtail {

constexpr uint64_t kEachByte = 0x0101010101010101;

inline uint64_t load_word(const void* at) {
  uint64_t word;
  std::memcpy(&word, at, sizeof word);
  return word;
}

inline bool all_digits(uint64_t word) {
  const uint64_t values = word ^ '0' * kEachByte;
  return ((values | (values + 6 * kEachByte)) & 0xf0 * kEachByte) == 0;
}

// The first character, which is the lowest byte, is the most significant digit.
inline uint32_t digits_value(uint64_t word) {
  word = (word & 0x0f * kEachByte) * (1 + (10 << 8)) >> 8;
  word = (word & 0x00ff00ff00ff00ff) * (1 + (100 << 16)) >> 16;
  return (word & 0x0000ffff0000ffff) * (1 + (uint64_t{10'000} << 32)) >> 32;
}

// The last `size` characters before `end`, at most 8, after as many zeros as make 8. Reads 8.
inline uint64_t zero_padded(const char* end, size_t size) {
  const uint64_t before = ~uint64_t{0} >> 4 * size >> 4 * size;
  return (load_word(end - 8) & ~before) | ('0' * kEachByte & before);
}

}  // namespace longtail
