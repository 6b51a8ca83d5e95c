#include "keys/xxh64.h"

#include <bit>
#include <cstring>

namespace longtail {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr uint64_t kPrime1 = 0x9e3779b185ebca87;
constexpr uint64_t kPrime2 = 0xc2b2ae3d27d4eb4f;
constexpr uint64_t kPrime3 = 0x165667b19e3779f9;
constexpr uint64_t kPrime4 = 0x85ebca77c2b2ae63;
constexpr uint64_t kPrime5 = 0x27d4eb2f165667c5;

template <class Word>
uint64_t take(const uint8_t*& cursor) {
  Word word;
  std::memcpy(&word, cursor, sizeof word);
  cursor += sizeof word;
  return word;
}

uint64_t absorb(uint64_t state, uint64_t word) {
  return std::rotl(state + word * kPrime2, 31) * kPrime1;
}

// Consumes `stripes` blocks of 32 bytes, in four independent lanes.
uint64_t hash_stripes(const uint8_t*& cursor, size_t stripes) {
  uint64_t lanes[4] = {kPrime1 + kPrime2, kPrime2, 0, 0 - kPrime1};
  for (; stripes > 0; --stripes) {
    for (uint64_t& lane : lanes) lane = absorb(lane, take<uint64_t>(cursor));
  }
  uint64_t hash = std::rotl(lanes[0], 1) + std::rotl(lanes[1], 7) + std::rotl(lanes[2], 12) +
                  std::rotl(lanes[3], 18);
  for (uint64_t lane : lanes) hash = (hash ^ absorb(0, lane)) * kPrime1 + kPrime4;
  return hash;
}

}  // namespace

uint64_t xxh64(const uint8_t* bytes, size_t size) {
  uint64_t hash = (size >= 32 ? hash_stripes(bytes, size / 32) : kPrime5) + size;
  size_t left = size % 32;
  for (; left >= 8; left -= 8) {
    hash = std::rotl(hash ^ absorb(0, take<uint64_t>(bytes)), 27) * kPrime1 + kPrime4;
  }
  if (left >= 4) {
    hash = std::rotl(hash ^ take<uint32_t>(bytes) * kPrime1, 23) * kPrime2 + kPrime3;
    left -= 4;
  }
  for (; left > 0; --left) hash = std::rotl(hash ^ take<uint8_t>(bytes) * kPrime5, 11) * kPrime1;
  hash = (hash ^ (hash >> 33)) * kPrime2;
  hash = (hash ^ (hash >> 29)) * kPrime3;
  return hash ^ (hash >> 32);
}

}  // namespace longtail
