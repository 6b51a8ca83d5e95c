// Turns one lookup's keys into vectors.
#pragma once

#include <cstring>
#include <vector>

#include "kernels/dispatch.h"
#include "serving/plan.h"

namespace longtail::serving {

// For one thread, which holds the layers' locks. It keeps its scratch from lookup to lookup.
class Reader {
 public:
  Reader(std::span<const Shape> shapes, std::span<const Layer* const> layers)
      : shapes_(shapes), layers_(layers), any_(layers.size()) {}

  // Finds the rows of a lookup's keys, and asks for their cache lines. Several lookups may be found
  // before the first is read, so that they wait for memory together. If one has the same keys as
  // the last, a twin table is not searched again.
  void find(const Lookup& lookup, std::span<const int64_t> keys);

  // Moves on to the next lookup that was found. The other calls name its keys by position.
  void next(const Lookup& lookup, size_t dim, size_t keys);

  // Whether the lookup's first source has a row for the key.
  bool knows(size_t i) const { return rows_[i] != nullptr; }

  void read(size_t i, float* out) { plain_ ? decode(first_, rows_[i], out) : compose(i, out); }

  // Bag b, of at most one key, goes to out + b * stride. Returns false, having done nothing, unless
  // the rows need no more than a copy and have a common width.
  bool read_singles(const int64_t* offsets, size_t bags, float* out, size_t stride) const;

 private:
  // No row reads as one whose bytes are all zeros, in any encoding.
  void decode(Shape shape, const uint8_t* row, float* __restrict out) const {
    row = row ? row : zeros_.data();
    if (shape.encoding == Encoding::kInt8) {
      float scale;
      std::memcpy(&scale, row + shape.dim, sizeof scale);
      for (size_t j = 0; j < shape.dim; ++j) out[j] = static_cast<int8_t>(row[j]) * scale;
    } else if (shape.encoding == Encoding::kFloat16) {
      kernels().decode(Dtype::kFloat16, row, out, shape.dim);
    } else {
      std::memcpy(out, row, shape.dim * sizeof(float));
    }
  }
  template <size_t kDim>
  void copy_rows(const int64_t* offsets, size_t bags, float* out, size_t stride) const;
  void compose(size_t i, float* out);

  std::span<const Shape> shapes_;
  std::span<const Layer* const> layers_;
  const Lookup* lookup_ = nullptr;
  Shape first_{};
  bool plain_ = true;
  size_t dim_ = 0;
  size_t count_ = 0;
  std::vector<const uint8_t*> found_;  // By lookup: a row for each source and key, and a null.
  size_t used_ = 0;
  const uint8_t* const* rows_ = nullptr;  // This lookup's.
  std::vector<int64_t> row_keys_;
  // The last search: of which keys, in which table, and by layer what it gave.
  std::span<const int64_t> searched_;
  size_t table_ = 0;
  std::vector<uint32_t> numbers_;
  std::vector<bool> any_;
  std::vector<float> other_;
  std::vector<uint8_t> zeros_;
};

}  // namespace longtail::serving
