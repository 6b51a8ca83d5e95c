// XXH64 with seed 0, from its specification. It makes keys from text, and files' checksums.
#pragma once

#include <cstddef>
#include <cstdint>

namespace longtail {

uint64_t xxh64(const uint8_t* bytes, size_t size);

}  // namespace longtail
