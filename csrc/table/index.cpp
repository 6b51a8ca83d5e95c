#include "table/index.h"

#include <algorithm>
#include <atomic>
#include <stdexcept>
#include <vector>

#include "base/threads.h"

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
constexpr size_t kAhead = 32;
constexpr size_t kEntries = 512;
constexpr size_t kKeysPerTask = 4096;

size_t tasks_for(size_t keys) {
  return std::clamp<size_t>(keys / kKeysPerTask, 1, thread_budget());
}

// The least hash that scale_hash maps to `part` or above, of `parts`; for part < parts.
uint64_t first_hash(uint64_t part, uint64_t parts) {
  return static_cast<uint64_t>(((static_cast<__uint128_t>(part) << 64) + parts - 1) / parts);
}

}  // namespace

size_t Index::bytes() const {
  if (cursor_ == SIZE_MAX) return levels_[0].buckets * sizeof(Bucket);
  const double swept = static_cast<double>(cursor_) / levels_[1].buckets;
  return (levels_[0].buckets * swept + levels_[1].buckets * (1 - swept)) * sizeof(Bucket);
}

// A free slot adds nothing, whatever key it last held.
inline uint32_t Index::match(const Bucket& bucket, int64_t key) {
  uint32_t stored = 0;
  for (int i = 0; i < kSlots; ++i) stored |= bucket.rows[i] & -uint32_t{bucket.keys[i] == key};
  return stored;
}

// Probes go in rounds over a block, with no branch on what they find: a key that must look in the
// next bucket joins the next round, by when that bucket has been fetched.
size_t Index::find(std::span<const int64_t> keys, uint32_t* rows) const {
  if (size_ == 0) {
    std::fill_n(rows, keys.size(), kNoRow);
    return keys.size();
  }
  constexpr size_t kBlock = 512;
  const Bucket* buckets[kBlock];
  uint32_t open[kBlock];
  for (size_t first = 0; first < keys.size(); first += kBlock) {
    const size_t size = std::min(kBlock, keys.size() - first);
    size_t left = 0;
    const auto probe = [&](const Bucket* bucket, uint32_t i) {
      const uint32_t stored = match(*bucket, keys[first + i]);
      const bool goes_on = (stored == 0) & (bucket->passed > 0);
      rows[first + i] = stored - 1;
      __builtin_prefetch(buckets[left] = bucket + goes_on);
      open[left] = i;
      left += goes_on;
    };
    for (size_t i = 0; i < size + kAhead; ++i) {
      if (i < size) __builtin_prefetch(buckets[i] = home_of(keys[first + i]));
      if (i >= kAhead) probe(buckets[i - kAhead], i - kAhead);
    }
    while (const size_t round = std::exchange(left, 0)) {
      for (size_t j = 0; j < round; ++j) probe(buckets[j], open[j]);
    }
  }
  return std::count(rows, rows + keys.size(), kNoRow);
}

// Goes in rounds, like find(). Threads own ranges of buckets; the few entries that would run into
// the next thread's are left in `spilled`. New keys, unlike swept ones, land all over memory and
// may be repeats.
template <bool kNew>
bool Index::place(Entry* entries, size_t n, Entries& spilled) {
  uint32_t repeats = 0;
  for (size_t i = 0; kNew && i < std::min(n, kAhead); ++i) {
    __builtin_prefetch(entries[i].bucket, 1);
  }
  while (const size_t round = std::exchange(n, 0)) {
    for (size_t i = 0; i < round; ++i) {
      if (kNew && i + kAhead < round) __builtin_prefetch(entries[i + kAhead].bucket, 1);
      Entry entry = entries[i];
      Bucket& bucket = *entry.bucket;
      if (entry.bucket >= entry.limit) [[unlikely]] {
        spilled.push_back(entry);
        continue;
      }
      if (kNew) repeats |= match(bucket, entry.key);
      if (const int slot = bucket.size; slot < kSlots) {
        bucket.keys[slot] = entry.key;
        bucket.rows[slot] = entry.stored_row;
        bucket.size = slot + 1;
      } else {
        ++bucket.passed;
        __builtin_prefetch(++entry.bucket, 1);
        entries[n++] = entry;
      }
    }
  }
  return repeats == 0;
}

bool Index::place_spilled(std::span<Entries> lists) {
  bool all_new = true;
  Entries homeless;
  for (Entries& entries : lists) {
    for (Entry& entry : entries) entry.limit = level_of(hash_of(entry.key)).end();
    all_new &= place<true>(entries.data(), entries.size(), homeless);
  }
  if (!homeless.empty()) throw std::length_error("the index has no spare bucket");
  return all_new;
}

bool Index::insert(std::span<const int64_t> keys, const uint32_t* rows) {
  std::atomic<bool> all_new = true;
  const size_t tasks = tasks_for(keys.size());
  std::vector<Entries> spilled(tasks);
  run_tasks(tasks, [&](size_t task) {
    const auto limit = [&](const Level& level) {
      return task + 1 < tasks ? level.home(first_hash(task + 1, tasks)) : level.end();
    };
    const Bucket* const limits[] = {limit(levels_[0]), limit(levels_[1])};
    Entry entries[kEntries];
    for (size_t i = 0; i < keys.size();) {
      size_t n = 0;
      for (; i < keys.size() && n < kEntries; ++i) {
        const uint64_t hash = hash_of(keys[i]);
        const Level& level = level_of(hash);
        entries[n] = {level.home(hash), limits[&level != levels_], keys[i], rows[i] + 1};
        n += scale_hash(hash, tasks) == task;
      }
      if (!place<true>(entries, n, spilled[task])) all_new = false;
    }
  });
  size_ += keys.size();
  return place_spilled(spilled) && all_new;
}

void Index::erase(std::span<const int64_t> keys, uint32_t* rows) {
  for (size_t i = 0; i < keys.size(); ++i) {
    if (i + kAhead < keys.size()) __builtin_prefetch(home_of(keys[i + kAhead]), 1);
    rows[i] = erase(keys[i]);
  }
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
  const int last = --hole->size;
  hole->keys[slot] = hole->keys[last];
  hole->rows[slot] = hole->rows[last];
  hole->rows[last] = 0;
}

void Index::sweep(size_t buckets) {
  if (cursor_ == SIZE_MAX) return;
  Level& old = levels_[1];
  const Bucket* source = old.memory.as<Bucket>();
  buckets = std::min(buckets, old.buckets - cursor_);
  const size_t tasks = tasks_for(buckets * kSlots / 2);
  // Cuts fall only where no key has passed, so every key is on the same side as its home.
  std::vector<size_t> cuts = {cursor_};
  for (size_t task = 1; task <= tasks; ++task) {
    size_t cut = std::max(cuts.back(), cursor_ + buckets * task / tasks);
    while (source[cut - 1].passed > 0) ++cut;
    cuts.push_back(cut < old.homes ? cut : old.buckets);
  }
  const auto hash_at = [&](size_t cut) {
    return cut < old.homes ? first_hash(cut, old.homes) : UINT64_MAX;
  };
  std::vector<char*> pages;
  const size_t reach = scale_hash(hash_at(cuts.back()), levels_[0].homes);
  levels_[0].memory.list_new_pages(reach * sizeof(Bucket), pages);
  populate(pages);
  cursor_ = cuts.back();
  std::vector<Entries> spilled(tasks);
  run_tasks(tasks, [&](size_t task) {
    const Level& level = levels_[0];
    const Bucket* limit = task + 1 < tasks ? level.home(hash_at(cuts[task + 1])) : level.end();
    Entry entries[kEntries];
    for (const Bucket *from = source + cuts[task], *end = source + cuts[task + 1]; from != end;) {
      size_t n = 0;
      for (; from != end && n + kSlots <= kEntries; n += from++->size) {
        for (int i = 0; i < kSlots; ++i) {
          entries[n + i] = {level.home(hash_of(from->keys[i])), limit, from->keys[i],
                            from->rows[i]};
        }
      }
      place<false>(entries, n, spilled[task]);
    }
  });
  place_spilled(spilled);
  if (cursor_ == old.buckets) {
    old = Level();
    cursor_ = SIZE_MAX;
  } else {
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
    cursor_ = levels_[1].buckets > 0 ? 0 : SIZE_MAX;
  }
  sweep(extra * kSweptPerInsert + kSweptAtLeast);
}

}  // namespace longtail
