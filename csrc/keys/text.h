// Text to keys. These rules reach users' disks and can never change.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

namespace longtail {

// Text matching `(0|-?[1-9][0-9]*)(\.0)?` within int64 or uint64 is that integer; any other is its
// XXH64.
int64_t text_key(const uint8_t* text, size_t size);
inline int64_t text_key(std::string_view text) {
  return text_key(reinterpret_cast<const uint8_t*>(text.data()), text.size());
}

// The keys of an Arrow string column. `present` is cleared for each empty cell. Returns how many
// were empty. Throws a Fault if the offsets leave `bytes`.
template <class Offset>
size_t text_keys(std::span<const Offset> offsets, std::span<const uint8_t> bytes, int64_t* keys,
                 bool* present);

}  // namespace longtail
