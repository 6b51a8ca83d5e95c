// Asking the disk for many small pieces takes a while in itself, so one thread does it for all.
#pragma once

#include <atomic>
#include <cstddef>
#include <memory>
#include <vector>

namespace longtail {

// Pieces of a file. Only the reading thread may touch `data` until wait() has returned.
struct Fetch {
  void wait() const { done.wait(false); }

  std::vector<size_t> offsets;  // Ascending.
  size_t bytes = 0;             // Of each.
  // The pieces end to end, where any may be missing or out of date, so they need a checksum. If it
  // is left empty, they only go into the page cache.
  std::vector<char> data;
  std::atomic<bool> done = false;
};

// Returns at once, and the file may then be closed. If the disk cannot keep up, the fetch is
// dropped, and this returns false.
bool read_ahead(int descriptor, std::shared_ptr<Fetch> fetch) noexcept;

}  // namespace longtail
