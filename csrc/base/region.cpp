#include "base/region.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <new>

#include "base/arena.h"
#include "base/threads.h"

namespace longtail {
namespace {

constexpr size_t kLine = 64;
constexpr size_t kHugePage = size_t{2} << 20;
constexpr size_t kLargest = size_t{1} << 56;
constexpr size_t kSharedRoom = size_t{16} << 30;

// From half a huge page up, rounding up to whole ones wastes little and spares the TLB.
bool is_mapped([[maybe_unused]] size_t bytes) {
#ifdef LONGTAIL_SANITIZE
  return false;  // The sanitizers check the bounds of heap blocks only.
#else
  return bytes >= kHugePage / 2;
#endif
}

void* map_aligned(size_t bytes) {
  void* mapping = mmap(nullptr, bytes + kHugePage, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapping == MAP_FAILED) throw std::bad_alloc();
  const auto address = reinterpret_cast<uintptr_t>(mapping);
  const size_t lead = round_up(address, kHugePage) - address;
  char* start = static_cast<char*>(mapping) + lead;
  if (lead > 0) munmap(mapping, lead);
  munmap(start + bytes, kHugePage - lead);
#ifdef MADV_HUGEPAGE
  madvise(start, bytes, MADV_HUGEPAGE);
#endif
  return start;
}

}  // namespace

Region::Region(size_t bytes) {
  if (bytes == 0) return;
  if (bytes > kLargest) throw std::bad_alloc();
  bytes = round_up(bytes, kLine);
  if (is_mapped(bytes)) bytes = round_up(bytes, kHugePage);
  if (arena::Scope::is_active()) {
    data_ = arena::allocate(bytes);
  } else if (is_mapped(bytes)) {
    data_ = map_aligned(bytes);
  } else {
    data_ = std::aligned_alloc(kLine, bytes);
    if (data_ == nullptr) throw std::bad_alloc();
    std::memset(data_, 0, bytes);
  }
  bytes_ = bytes;
}

Region::~Region() {
  if (arena::holds(data_)) {
    arena::free(data_, bytes_);
  } else if (is_mapped(bytes_)) {
    munmap(data_, bytes_);
  } else {
    std::free(data_);
  }
}

void Region::reserve(size_t bytes) {
  if (bytes <= bytes_) return;
  // A shared range cannot move by its page tables, so a large one takes room to grow in place.
  const bool shared = arena::Scope::is_active();
  Region larger(std::max({bytes, 2 * bytes_, shared && is_mapped(bytes) ? kSharedRoom : 0}));
#ifdef __linux__
  if (is_mapped(bytes_) && !shared) {
    if (mremap(data_, bytes_, larger.bytes_, MREMAP_MAYMOVE | MREMAP_FIXED, larger.data_) ==
        MAP_FAILED) {
      // The kernel may have unmapped the target, and another thread may own that range by now.
      larger.data_ = nullptr;
      larger.bytes_ = 0;
      throw std::bad_alloc();
    }
    data_ = std::exchange(larger.data_, nullptr);
    bytes_ = std::exchange(larger.bytes_, 0);
    return;
  }
#endif
  for (size_t done = 0; done < bytes_; done += kHugePage) {  // So there are never two copies.
    std::memcpy(larger.as<char>() + done, as<char>() + done, std::min(kHugePage, bytes_ - done));
    release_before(std::min(done + kHugePage, bytes_));
  }
  *this = std::move(larger);
}

void Region::list_new_pages(size_t offset, std::vector<char*>& pages) {
  if (!is_mapped(bytes_)) return;
  for (; listed_ < std::min(offset, bytes_); listed_ += kHugePage) {
    pages.push_back(as<char>() + listed_);
  }
}

void populate([[maybe_unused]] const std::vector<char*>& pages) {
#ifdef __linux__
  constexpr int kPopulateWrite = 23;  // From Linux 5.14. Where it is refused, nothing is lost.
  run_tasks(pages.size(), [&](size_t i) { madvise(pages[i], kHugePage, kPopulateWrite); });
#endif
}

void Region::release_before(size_t offset) {
  offset -= offset % kHugePage;
  if (!is_mapped(bytes_) || offset <= released_) return;
  if (arena::holds(data_)) {
    arena::give_back(as<char>() + released_, offset - released_);
  } else {
    madvise(as<char>() + released_, offset - released_, MADV_DONTNEED);
  }
  released_ = offset;
}

}  // namespace longtail
