// Which shard owns a key: each has a run of the hash buckets.
#pragma once

#include <span>
#include <vector>

#include "base/buffer.h"
#include "base/hash.h"

namespace longtail::exchange {

constexpr size_t kMostShards = 1024;

inline uint32_t owner_of(int64_t key, size_t shards) {
  return bucket_of(key) * shards / kMostShards;
}

// Where each key goes: to which shard, and to which place among that shard's keys.
struct Routing {
  Routing() = default;
  Routing(std::span<const int64_t> keys, size_t shards)
      : owners(keys.size()), places(keys.size()), sizes(shards) {
    for (size_t i = 0; i < keys.size(); ++i) {
      places[i] = sizes[owners[i] = owner_of(keys[i], shards)]++;
    }
  }

  Buffer<uint32_t> owners, places;
  std::vector<uint32_t> sizes;
};

}  // namespace longtail::exchange
