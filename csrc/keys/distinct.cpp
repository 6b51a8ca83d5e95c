#include "keys/distinct.h"

#include <bit>

#include "base/fault.h"
#include "base/hash.h"

namespace longtail {
namespace {

const uint64_t salt = random_salt();

// Sparse, so that probes rarely collide, yet small enough to stay in cache. Cells hold slot + 1.
template <class Cell>
size_t assign_slots(std::span<const int64_t> batch, size_t cells, int64_t* keys, uint32_t* slots) {
  const Buffer<Cell> storage(cells, 0);
  Cell* map = storage.data();
  const int shift = 64 - std::countr_zero(cells);
  const uint64_t local_salt = salt;
  uint32_t distinct = 0;
  for (size_t i = 0; i < batch.size(); ++i) {
    const int64_t key = batch[i];
    // New or seen is a coin toss, so it is not branched on: the key is appended in any case, an
    // empty cell then finds it like any other, and only a new key advances the end.
    keys[distinct] = key;
    size_t cell = placement_hash(local_salt, key) >> shift;
    uint32_t slot;
    for (;; cell = (cell + 1) & (cells - 1)) {
      slot = std::min<uint32_t>(map[cell] - 1u, distinct);
      if (keys[slot] == key) [[likely]]
        break;
    }
    map[cell] = static_cast<Cell>(slot + 1);
    slots[i] = slot;
    distinct += slot == distinct;
  }
  return distinct;
}

}  // namespace

Distinct::Distinct(std::span<const int64_t> batch) {
  const size_t n = batch.size();
  if (n > kMaxBatch) throw Fault{"batch_size", 0, 0, static_cast<int64_t>(n), kMaxBatch};
  if (n == 0) return;
  keys.resize(n);
  slots.resize(n);
  const size_t cells = std::bit_ceil(n * (n <= 4096 ? 8 : 2));
  const auto assign = n < UINT16_MAX ? assign_slots<uint16_t> : assign_slots<uint32_t>;
  keys.resize(assign(batch, cells, keys.data(), slots.data()));
}

}  // namespace longtail
