#include "table/bloom.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "base/buffer.h"
#include "base/hash.h"

namespace longtail {
namespace {

constexpr size_t kAhead = 16;
// The words of a bucket's header.
constexpr size_t kGeneration = 0;  // How often it has rotated; odd means the second is current.
constexpr size_t kLoad = 1;        // How many ids the current generation has taken.

}  // namespace

Bloom::Bloom(BloomShape shape) : shape_(shape), memory_(bytes()) { changes.reserve(line_count()); }

Bloom::Place Bloom::place_of(int64_t key, int64_t pass) const {
  const uint64_t hash = key_noise(pass, key);
  return {bucket_of(key), static_cast<uint32_t>(scale_hash(hash, shape_.lines)), mix64(hash)};
}

// Calls visit(word, shift) for each of a key's counters. Each takes 9 bits of the hash.
template <class Visit>
void Bloom::for_counters(uint64_t hash, const Visit& visit) const {
  const size_t aligned = 512 - shape_.bits;
  for (size_t left = shape_.hashes;; hash = mix64(hash)) {
    uint64_t bits = hash;
    for (int i = 0; i < 7; ++i, bits >>= 9) {
      visit((bits & aligned) / 64, (bits & aligned) % 64);
      if (--left == 0) return;
    }
  }
}

uint64_t Bloom::least(size_t line_number, uint64_t hash) const {
  const uint64_t* words = line(line_number);
  const uint64_t full = (uint64_t{1} << shape_.bits) - 1;
  uint64_t count = full;
  for_counters(hash,
               [&](size_t w, size_t shift) { count = std::min(count, words[w] >> shift & full); });
  return count;
}

void Bloom::estimate(std::span<const int64_t> keys, int64_t pass, int64_t* counts) const {
  Place places[kAhead];
  for (size_t i = 0; i < keys.size() + kAhead; ++i) {
    Place& place = places[i % kAhead];
    if (i >= kAhead) {
      counts[i - kAhead] =
          std::max(least(line_of(place, 0), place.hash), least(line_of(place, 1), place.hash));
    }
    if (i >= keys.size()) continue;
    place = place_of(keys[i], pass);
    for (int generation : {0, 1}) __builtin_prefetch(line(line_of(place, generation)));
  }
}

void Bloom::rotate(size_t bucket) {
  uint64_t* header = line(header_of(bucket));
  const size_t first = line_of({static_cast<uint32_t>(bucket), 0, 0}, ++header[kGeneration]);
  header[kLoad] = 0;
  std::fill_n(line(first), shape_.lines * kWords, 0);
  Buffer<uint32_t> wiped(shape_.lines);
  std::iota(wiped.begin(), wiped.end(), first);
  changes.wrote(wiped);
}

void Bloom::raise(std::span<const int64_t> keys, int64_t pass, const int64_t* totals,
                  int64_t clock) {
  struct Tally {
    uint32_t all, unseen;  // This step's keys, and those new to the current generation.
    uint8_t generation;
  };
  const Buffer<Tally> tallies(kBuckets, {});
  const Buffer<Place> places(keys.size());
  for (size_t i = 0; i < keys.size(); ++i) {
    places[i] = place_of(keys[i], pass);
    __builtin_prefetch(line(header_of(places[i].bucket)), 1);
  }
  Buffer<uint32_t> written(keys.size() + kBuckets + 1);
  size_t loaded = 0;  // The buckets that take new ids come first in `written`.
  for (const Place& place : places) {
    Tally& tally = tallies[place.bucket];
    ++tally.all;
    tally.generation = line(header_of(place.bucket))[kGeneration];
    const bool unseen = least(line_of(place, tally.generation), place.hash) == 0;
    written[loaded] = place.bucket;
    loaded += unseen & (tally.unseen == 0);
    tally.unseen += unseen;
  }
  written.resize(loaded);
  for (uint32_t& entry : written) {
    const size_t bucket = std::exchange(entry, header_of(entry));
    Tally& tally = tallies[bucket];
    uint64_t* header = line(entry);
    if ((header[kLoad] > 0) & (header[kLoad] + tally.unseen > shape_.ids)) {
      rotate(bucket);
      tally = {tally.all, tally.all, static_cast<uint8_t>(header[kGeneration])};
    }
    header[kLoad] += tally.unseen;
  }
  const uint64_t full = (uint64_t{1} << shape_.bits) - 1;
  for (size_t i = 0; i < keys.size(); ++i) {
    const Tally& tally = tallies[places[i].bucket];
    // One step may bring more ids than a generation takes. Counting a fresh sample of them each
    // step keeps the error rate, and only delays admission.
    if (tally.unseen > shape_.ids &&
        scale_hash(key_noise(clock, keys[i]), tally.unseen) >= shape_.ids) {
      continue;
    }
    written.push_back(line_of(places[i], tally.generation));
    uint64_t* words = line(written[written.size() - 1]);
    const uint64_t total = std::min<uint64_t>(totals[i], full);
    for_counters(places[i].hash, [&](size_t w, size_t shift) {
      const uint64_t field = words[w] & full << shift;
      words[w] ^= field ^ std::max(field, total << shift);
    });
  }
  changes.wrote(written);
}

}  // namespace longtail
