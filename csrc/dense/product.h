// Matrix products with a bias and an activation, on the allowed threads.
#pragma once

#include "base/region.h"
#include "dense/kernels.h"

namespace longtail::dense {

// A right-hand side, packed once. Immutable, so any thread may use it.
class Packed {
 public:
  // `b` must be contiguous along one of its axes.
  Packed(View b, size_t k, size_t n);

  // Whether `b` holds the values that were packed. Nothing short of comparing them can tell, since
  // writes through a tensor's `.data` leave no other trace.
  bool matches(View b, size_t k, size_t n) const;
  Panels panels() const { return {panels_.as<float>(), k_ * kernels_->panel_width}; }
  const Multiplier& kernels() const { return *kernels_; }

 private:
  const Multiplier* kernels_;
  size_t k_, n_;
  bool by_rows_;
  Region copy_, panels_;
};

// `packed`, unless null, stands in for the product's b. `out` must overlap no input.
void multiply(const Product& product, const Packed* packed);

// Whether this CPU and the current kernels can `multiply_halved`.
bool can_halve();

// The same product, with a and b rounded to bfloat16. Each must be contiguous along an axis.
void multiply_halved(const Product& product);

enum class Precision { kFloat32, kBfloat16, kInt8 };

// Whether this CPU and the current kernels have products in that precision.
bool has_products(Precision precision);

// A right-hand side that never changes, rounded and packed once. Any thread may use it.
class Weights {
 public:
  // `b` must be contiguous along one of its axes. It stays float32 unless `has_products`.
  Weights(View b, size_t k, size_t n, Precision precision);

  // Stands in for the product's b, whose a has contiguous rows. That may be a block of these
  // weights, from a row that they divide at and the first column of a panel.
  void multiply(const Product& product, size_t top = 0, size_t left = 0) const;
  bool divides_at(size_t row) const {
    return !kernels_.words_after && row % kernels_.per_word == 0;
  }
  size_t panel_width() const { return kernels_.panel_width; }

  const size_t k, n;

 private:
  const Multiplier& kernels_;
  size_t stride_;
  Region panels_;
};

}  // namespace longtail::dense
