// Puts keys into bags from sparse coordinates, and gives empty bags a key of their own.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "base/buffer.h"

namespace longtail::features {

struct Regrouped {
  Buffer<int64_t> keys;
  Buffer<int64_t> offsets;    // bags + 1.
  Buffer<int64_t> positions;  // Of each key in the input; the number of keys for `fallback`.
};

struct Fallback {
  int64_t key;
  std::optional<int64_t> padding;  // A bag of nothing but this is empty too.
};

// Key i belongs to bag rows[i], and a bag keeps its keys in their order. Throws
// std::invalid_argument on a row outside the bags.
Regrouped from_coordinates(std::span<const int64_t> keys, const int64_t* rows, size_t bags,
                           std::optional<Fallback> fallback);

// Throws a Fault on offsets that fall or leave the keys.
Regrouped from_offsets(std::span<const int64_t> keys, std::span<const int64_t> offsets,
                       Fallback fallback);

}  // namespace longtail::features
