#include "base/arena.h"

#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstring>
#include <mutex>
#include <utility>

#include "base/region.h"

namespace longtail::arena {
namespace {

constexpr size_t kSize = size_t{1} << 45;
constexpr size_t kLine = 64, kHugePage = size_t{2} << 20;
constexpr size_t kReturned = size_t{1} << 16;  // A freed block this large gives its pages back.

char* start = nullptr;
bool owner = false;
thread_local bool sharing = false;

std::mutex mutex;
size_t used = 0;
void* freed[64];  // By log2 of the size. A free block is all zeros, but for a link to the next.

size_t block_for(size_t bytes) { return std::bit_ceil(std::max(bytes, kLine)); }

}  // namespace

bool open() {
#ifdef __linux__
  if (start) return owner;
  constexpr int kFlags = MAP_ANONYMOUS | MAP_NORESERVE;
  void* room = mmap(nullptr, kSize + kHugePage, PROT_NONE, MAP_PRIVATE | kFlags, -1, 0);
  if (room == MAP_FAILED) return false;
  auto* aligned = reinterpret_cast<char*>(round_up(reinterpret_cast<uintptr_t>(room), kHugePage));
  if (mmap(aligned, kSize, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED | kFlags, -1, 0) ==
      MAP_FAILED) {
    munmap(room, kSize + kHugePage);
    return false;
  }
  madvise(aligned, kSize, MADV_DONTDUMP);
  pthread_atfork(nullptr, nullptr, [] { owner = false; });
  start = aligned;
  owner = true;
#endif
  return owner;
}

bool holds(const void* data) {
  return start && reinterpret_cast<uintptr_t>(data) - reinterpret_cast<uintptr_t>(start) < kSize;
}

void* allocate(size_t bytes) {
  if (bytes > kSize) throw std::bad_alloc();
  const size_t size = block_for(bytes);
  const std::lock_guard lock(mutex);
  if (void*& first = freed[std::countr_zero(size)]) {
    return std::exchange(first, std::exchange(*static_cast<void**>(first), nullptr));
  }
  const size_t offset = round_up(used, std::min(size, kHugePage));
  if (offset + size > kSize) throw std::bad_alloc();
  used = offset + size;
  return start + offset;
}

bool give_back([[maybe_unused]] void* data, [[maybe_unused]] size_t bytes) {
#ifdef __linux__
  return madvise(data, bytes, MADV_REMOVE) == 0;
#else
  return false;
#endif
}

void free(void* data, size_t bytes) {
  if (!owner) return;
  const size_t size = block_for(bytes);
  if (size < kReturned) {
    std::memset(data, 0, size);
  } else if (!give_back(data, size)) {
    return;  // It is not zeros, so it cannot be used again.
  }
  const std::lock_guard lock(mutex);
  *static_cast<void**>(data) = std::exchange(freed[std::countr_zero(size)], data);
}

Scope::Scope(bool shared) : before_(std::exchange(sharing, shared)) {}
Scope::~Scope() { sharing = before_; }
bool Scope::is_active() { return owner && sharing; }

}  // namespace longtail::arena
