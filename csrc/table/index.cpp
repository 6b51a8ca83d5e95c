#include "table/index.h"

#include <algorithm>
#include <bit>
#include <stdexcept>

namespace longtail {
namespace {

// Between 54% and 75% of the slots are in use: 17 to 24 bytes a key.
constexpr double kKeysPerHome = 3.75;
constexpr double kGrowth = 1.4;
// A sweep ends before the keys have grown by an eighth, so the old array never gets crowded.
constexpr size_t kSweptPerInsert = 2;
constexpr size_t kSweptAtLeast = 256;
// The chance that a run of full buckets outlasts these is below 2^-150.
constexpr size_t kSpareBuckets = 64;

}  // namespace

size_t Index::bytes() const {
  if (cursor_ == SIZE_MAX) return levels_[0].buckets * sizeof(Bucket);
  const double swept = static_cast<double>(cursor_) / levels_[1].buckets;
  return (levels_[0].buckets * swept + levels_[1].buckets * (1 - swept)) * sizeof(Bucket);
}

inline uint32_t Index::probe(const Bucket* bucket, int64_t key) {
  for (;; ++bucket) {
    uint32_t stored = 0;  // A free slot adds nothing, whatever key it last held.
    for (int i = 0; i < kSlots; ++i) stored |= bucket->rows[i] & -uint32_t{bucket->keys[i] == key};
    // One branch for both ways to end, so that present and absent keys predict alike.
    if ((stored | uint32_t{bucket->passed == 0}) != 0) [[likely]]
      return stored - 1;
  }
}

uint32_t Index::find(int64_t key) const { return size_ == 0 ? kNoRow : probe(home_of(key), key); }

void Index::prefetch(int64_t key) const { __builtin_prefetch(home_of(key)); }

size_t Index::find(std::span<const int64_t> keys, uint32_t* rows) const {
  const size_t n = keys.size();
  if (size_ == 0) {
    std::fill_n(rows, n, kNoRow);
    return n;
  }
  constexpr size_t kAhead = 32;
  const Bucket* homes[kAhead];
  size_t absent = 0;
  for (size_t i = 0; i < n + kAhead; ++i) {
    const Bucket*& home = homes[i % kAhead];
    if (i >= kAhead) absent += (rows[i - kAhead] = probe(home, keys[i - kAhead])) == kNoRow;
    if (i < n) __builtin_prefetch(home = home_of(keys[i]));
  }
  return absent;
}

inline void Index::place(const Level& level, uint64_t hash, int64_t key, uint32_t stored_row) {
  for (Bucket* bucket = level.home(hash);; ++bucket) {
    unsigned free = 0;
    for (int i = 0; i < kSlots; ++i) free |= unsigned{bucket->rows[i] == 0} << i;
    if (free != 0) {
      const int slot = std::countr_zero(free);
      bucket->keys[slot] = key;
      bucket->rows[slot] = stored_row;
      return;
    }
    if (bucket + 1 == level.end()) throw std::length_error("the index has no spare bucket");
    ++bucket->passed;
  }
}

void Index::insert(int64_t key, uint32_t row) {
  const uint64_t hash = hash_of(key);
  place(level_of(hash), hash, key, row + 1);
  ++size_;
}

uint32_t Index::erase(int64_t key) {
  if (size_ == 0) return kNoRow;
  const Level& level = level_of(hash_of(key));
  Bucket* const home = level.home(hash_of(key));
  for (Bucket* bucket = home;; ++bucket) {
    for (int slot = 0; slot < kSlots; ++slot) {
      if (bucket->keys[slot] != key || bucket->rows[slot] == 0) continue;
      const uint32_t row = bucket->rows[slot] - 1;
      for (Bucket* passed = home; passed != bucket; ++passed) --passed->passed;
      refill(level, bucket, slot);
      --size_;
      return row;
    }
    if (bucket->passed == 0) return kNoRow;
  }
}

// Frees a slot by pulling back the keys that passed its bucket. So there are no tombstones, and
// probes are as short after years of eviction as in a fresh index.
void Index::refill(const Level& level, Bucket* hole, int slot) {
  for (Bucket* later = hole + 1; hole->passed > 0; ++later) {
    for (int i = 0; i < kSlots; ++i) {
      if (later->rows[i] == 0 || level.home(hash_of(later->keys[i])) > hole) continue;
      hole->keys[slot] = later->keys[i];
      hole->rows[slot] = later->rows[i];
      for (; hole != later; ++hole) --hole->passed;
      slot = i;
      break;
    }
  }
  hole->rows[slot] = 0;
}

void Index::sweep(size_t buckets) {
  if (cursor_ == SIZE_MAX) return;
  Level& old = levels_[1];
  const Bucket* bucket = old.memory.as<Bucket>() + cursor_;
  // It stops only where no key has passed, so every key is on the same side as its home.
  for (size_t done = 0; bucket != old.end() && (done < buckets || bucket[-1].passed > 0); ++done) {
    for (int i = 0; i < kSlots; ++i) {
      if (bucket->rows[i] == 0) continue;
      place(levels_[0], hash_of(bucket->keys[i]), bucket->keys[i], bucket->rows[i]);
    }
    ++bucket;
  }
  if (bucket == old.end()) {
    old = Level();
    cursor_ = SIZE_MAX;
  } else {
    cursor_ = bucket - old.memory.as<Bucket>();
    old.memory.release_before(cursor_ * sizeof(Bucket));
  }
}

void Index::reserve(size_t extra) {
  const size_t needed = static_cast<size_t>((size_ + extra) / kKeysPerHome) + 1;
  if (extra > 0 && needed > levels_[0].homes) {
    Level larger;
    larger.homes = std::max(needed, static_cast<size_t>(levels_[0].homes * kGrowth));
    larger.buckets = larger.homes + std::min(larger.homes, kSpareBuckets);
    larger.memory = Region(larger.buckets * sizeof(Bucket));
    sweep(SIZE_MAX);
    levels_[1] = std::exchange(levels_[0], std::move(larger));
    cursor_ = 0;
  }
  sweep(extra * kSweptPerInsert + kSweptAtLeast);
}

}  // namespace longtail
