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
      : shapes_(shapes), layers_(layers) {}

  // Finds the rows of `keys`, which the other calls then name by position.
  void seek(const Lookup& lookup, size_t dim, std::span<const int64_t> keys);

  // Whether the lookup's first source has a row for the key.
  bool knows(size_t i) const { return rows_[i] != nullptr; }

  void read(size_t i, float* out) {
    if (i + kAhead < count_) __builtin_prefetch(rows_[i + kAhead]);
    plain_ ? decode(first_, rows_[i], out) : compose(i, out);
  }

 private:
  static constexpr size_t kAhead = 16;

  static void decode(Shape shape, const uint8_t* row, float* __restrict out) {
    if (!row) {
      std::memset(out, 0, shape.dim * sizeof(float));
    } else if (shape.encoding == Encoding::kInt8) {
      float scale;
      std::memcpy(&scale, row + shape.dim, sizeof scale);
      for (size_t j = 0; j < shape.dim; ++j) out[j] = static_cast<int8_t>(row[j]) * scale;
    } else if (shape.encoding == Encoding::kFloat16) {
      kernels().decode(Dtype::kFloat16, row, out, shape.dim);
    } else if (shape.dim == 1) {  // These two widths are common enough to be spared a call.
      std::memcpy(out, row, sizeof(float));
    } else if (shape.dim == 16) {
      std::memcpy(out, row, 16 * sizeof(float));
    } else {
      std::memcpy(out, row, shape.dim * sizeof(float));
    }
  }
  void compose(size_t i, float* out);

  std::span<const Shape> shapes_;
  std::span<const Layer* const> layers_;
  const Lookup* lookup_ = nullptr;
  Shape first_{};
  bool plain_ = true;
  size_t dim_ = 0;
  size_t count_ = 0;
  std::vector<const uint8_t*> rows_;  // count_ for each source.
  std::vector<int64_t> row_keys_;
  std::vector<uint32_t> numbers_;
  std::vector<float> other_;
};

}  // namespace longtail::serving
