#include "base/buffer.h"

#include <array>
#include <atomic>
#include <bit>
#include <mutex>
#include <new>
#include <vector>

namespace longtail {
namespace {

#ifdef LONGTAIL_SANITIZE
constexpr size_t kCacheLimit = 0;  // Reuse and rounding would hide faults from the sanitizers.
#else
constexpr size_t kCacheLimit = size_t{128} << 20;
#endif
constexpr size_t kLargestCached = kCacheLimit / 4;

struct alignas(64) Shelf {
  std::mutex mutex;
  std::vector<Region> regions;
};

// Shelf k holds regions of at least 2^k bytes. Never destroyed: threads may outlive main().
auto& shelves = *new std::array<Shelf, 64>;
std::atomic<size_t> cached_bytes = 0;

// Each thread keeps a few small regions itself, since a step takes thousands and locks are shared.
constexpr size_t kOwnShelves = 16, kOwnRegions = 16;
thread_local bool own_are_gone = false;
struct OwnShelves {
  ~OwnShelves() { own_are_gone = true; }
  Region regions[kOwnShelves][kOwnRegions];
  size_t sizes[kOwnShelves] = {};
};

OwnShelves* own_shelves(size_t shelf) {
  if (shelf >= kOwnShelves || own_are_gone) return nullptr;
  thread_local OwnShelves own;
  return &own;
}

}  // namespace

Region borrow_region(size_t bytes) {
  if (bytes > kLargestCached) return Region(bytes);
  bytes = std::bit_ceil(std::max<size_t>(bytes, 64));
  if (bytes == size_t{1} << 20) bytes *= 2;  // A Region rounds this size up to a huge page.
  const size_t k = std::countr_zero(bytes);
  if (OwnShelves* own = own_shelves(k); own && own->sizes[k] > 0) {
    return std::move(own->regions[k][--own->sizes[k]]);
  }
  Shelf& shelf = shelves[k];
  {
    std::lock_guard lock(shelf.mutex);
    if (!shelf.regions.empty()) {
      Region region = std::move(shelf.regions.back());
      shelf.regions.pop_back();
      cached_bytes -= region.bytes();
      return region;
    }
  }
  return Region(bytes);
}

void return_region(Region region) noexcept {
  const size_t bytes = region.bytes();
  if (bytes > kLargestCached) return;
  const size_t k = std::bit_width(bytes) - 1;
  if (OwnShelves* own = own_shelves(k); own && own->sizes[k] < kOwnRegions) {
    own->regions[k][own->sizes[k]++] = std::move(region);
    return;
  }
  // A full cache is full of sizes that nobody asks for any more.
  if (cached_bytes + bytes > kCacheLimit) drop_cached_regions();
  Shelf& shelf = shelves[k];
  try {
    std::lock_guard lock(shelf.mutex);
    shelf.regions.push_back(std::move(region));
    cached_bytes += bytes;
  } catch (const std::bad_alloc&) {  // Then the region is freed instead.
  }
}

void drop_cached_regions() noexcept {
  for (Shelf& shelf : shelves) {
    std::lock_guard lock(shelf.mutex);
    for (const Region& region : shelf.regions) cached_bytes -= region.bytes();
    shelf.regions.clear();
  }
}

}  // namespace longtail
