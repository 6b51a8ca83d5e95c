// Encoded rows, each in one run of bytes, so that moving a row at random touches a few cache lines
// and not a few for each feature. Runs and bundles store side tables so (docs/bundle-format.md):
//
//   uint32 size, uint32 keys | the row's part of each matrix | for each feature, its bag
//   bag: a tag (count << 2 | log2 of the bytes in a key), [uint32 count], keys, [weights], [texts]
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "features/encoder.h"

namespace longtail::features {

constexpr size_t kPackingSlack = 8;  // Bytes that must follow the last row.

// One of a batch's matrices, such as its numbers.
template <class Byte>
struct RowMatrix {
  Byte* data;
  size_t row_bytes;
};

struct BagsView {
  size_t features, rows;
  std::span<const int64_t> keys;
  const int64_t* offsets;       // features * rows + 1, rising from 0 to the number of keys.
  const float* weights;         // Or null.
  const int64_t* text_offsets;  // Rising within `text`, or null.
  const char* text;
};

struct Packed {
  Buffer<char> bytes;
  Buffer<int64_t> starts;  // rows + 1.
};

// Throws std::length_error on a row of 4 GiB.
Packed pack(const BagsView& bags, std::span<const RowMatrix<const uint8_t>> matrices);

// These throw std::invalid_argument on bytes that `pack` did not write.
Buffer<int64_t> find_rows(std::string_view bytes, size_t rows);
// Copies the rows that are `kept` to `out`, and counts their keys. `starts` rise within `bytes`.
size_t select(std::string_view bytes, const int64_t* starts, std::span<const bool> kept,
              Packed& out);
Encoded unpack(std::string_view bytes, std::span<const int64_t> starts, size_t features,
               bool weighted, bool has_text, std::span<const RowMatrix<uint8_t>> matrices);

}  // namespace longtail::features
