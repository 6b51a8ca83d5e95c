// Asking the disk for many small pieces takes a while in itself, so one thread does it for all.
#pragma once

#include <cstddef>
#include <vector>

namespace longtail {

// Has `bytes` at each offset read into the page cache. It returns at once, and the file may then be
// closed. If the disk cannot keep up, requests are dropped.
void read_ahead(int descriptor, std::vector<size_t> offsets, size_t bytes) noexcept;

}  // namespace longtail
