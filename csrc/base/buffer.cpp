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

}  // namespace

Region borrow_region(size_t bytes) {
  if (bytes > kLargestCached) return Region(bytes);
  bytes = std::bit_ceil(std::max<size_t>(bytes, 64));
  if (bytes == size_t{1} << 20) bytes *= 2;  // A Region rounds this size up to a huge page.
  Shelf& shelf = shelves[std::countr_zero(bytes)];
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
  // A full cache is full of sizes that nobody asks for any more.
  if (cached_bytes + bytes > kCacheLimit) drop_cached_regions();
  Shelf& shelf = shelves[std::bit_width(bytes) - 1];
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
