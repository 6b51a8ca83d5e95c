// The loops over floats, compiled once for each instruction set and chosen at import.
//
// This header holds plain data only. A function that was not always inlined could be emitted with
// AVX-512 instructions and then be picked by the linker for a caller that has none.
#pragma once

#include <cstddef>
#include <cstdint>

namespace longtail {

namespace dense {
struct Kernels;
}

constexpr uint32_t kNoRow = UINT32_MAX;

enum class Dtype { kFloat32, kBfloat16, kFloat16 };

// What a table knows about the use of one row.
struct Usage {
  int64_t count;      // Occurrences that were backpropagated.
  int64_t last_step;  // The table's clock at the last write.
};

// Things that lie a fixed number of bytes apart.
template <class T>
struct Strided {
  char* first;
  size_t stride;

  __attribute__((always_inline)) T* at(size_t i) const {
    return reinterpret_cast<T*>(first + i * stride);
  }
};

// Rows that are in memory for now: a table's own arrays, or copies from its storage tiers.
struct Block {
  Strided<int64_t> keys;
  Strided<Usage> usages;  // A count below 0 marks a hole.
  Strided<void> values;
  Strided<float> states;
};

// Initial values: offset + scale * x, where x is standard normal or uniform on (0, 1).
struct Init {
  bool normal;
  float offset;
  float scale;
};

// Ragged groups of terms. Group g has the terms starts[g] to starts[g + 1], and term i is
// scales[i] times the vector numbered sources[i].
struct Segments {
  const uint32_t* starts;  // Null: group g is the one term g.
  const uint32_t* sources;
  const float* scales;  // Null: all are 1.
};

// A matrix of floats whose rows are contiguous.
template <class Float>
struct Matrix {
  Float* data;
  size_t stride;
};
template <class Float>
Matrix(Float*, size_t) -> Matrix<Float>;

// An update rule; kernels/rules/ has one file for each.
constexpr size_t kMaxCoefficients = 8;
struct StateShape {
  size_t vectors;  // Each row has this many state vectors of its own width,
  size_t scalars;  // followed by this many single floats.
  float initial;   // What the first of all those starts at. The others start at zero.
};
struct Rule {
  const char* name;
  const char* state_name;  // Rules with one state name can take over each other's state.
  size_t settings;         // How many numbers Python passes.
  StateShape (*shape)(const double* settings);
  // Once a step. `updates` counts this state's steps and `clock` the table's, both from 1.
  void (*prepare)(const double* settings, int64_t updates, int64_t clock, float* coefficients);
  void (*apply)(const float* coefficients, const float* grad, float* row, float* state, size_t dim);
  // Each element's learning rate as the state stands, for `shrink`. Null if it has no meaning.
  void (*rates)(const float* coefficients, const float* state, float* out, size_t dim);
};

// One table's update. Key k's gradient is group k of `terms` over `grads`, or, where
// terms.sources is null, row k of `grads`.
struct Update {
  const uint32_t* rows;  // Where each key is in `block`; kNoRow skips it.
  const int64_t* counts;
  Segments terms;
  const float* grads;
  float grad_scale;
  float weight_decay;
  const Rule* rule;
  float coefficients[kMaxCoefficients];
  int64_t clock;
  size_t dim;
  size_t state_width;
  Dtype dtype;
  uint64_t rounding_seed;
  Block block;
};

struct Kernels {
  // out[g] = the sum of group g over `vectors`, in order, for g in [begin, end).
  void (*pool)(Segments bags, const float* const* vectors, size_t dim, Matrix<float> out,
               size_t begin, size_t end);
  // The transpose of pool: adds grads[g] to sums[source] for each term of each of `n` groups, in
  // order. Only sources in [begin, end) are written, so threads can share the work.
  void (*scatter)(Segments bags, size_t n, Matrix<const float> grads, size_t dim, float* sums,
                  size_t begin, size_t end);
  // Sums each key's gradient and applies it at once. `scratch` holds 2 * dim floats.
  void (*update)(const Update& update, float* scratch, size_t begin, size_t end);
  // Applies `steps` steps of L2 to the live rows in [begin, end) of the update's block.
  void (*shrink)(const Update& update, float l2, uint64_t steps, float* scratch, size_t begin,
                 size_t end);
  void (*decode)(Dtype dtype, const void* row, float* out, size_t dim);
  void (*encode)(Dtype dtype, const float* values, void* row, size_t dim);  // To the nearest.
  // Writes the initial value that noises[i] stands for to rows[i].
  void (*initialise)(Init init, const uint64_t* noises, float* const* rows, size_t n, size_t dim);
  float (*dot)(const float* a, const float* b, size_t n);
  // The inner products of a query with n rows: of floats, or of bytes and then a float's scale.
  void (*score_floats)(const float* rows, size_t n, const float* query, size_t dim, float* out);
  void (*score_bytes)(const int8_t* rows, size_t n, const float* query, size_t dim, float* out);
  // The largest magnitude; not finite if any value is not.
  float (*max_abs)(const float* values, size_t n);
  const Rule* rules;
  size_t rule_count;
  const dense::Kernels* dense;
};

}  // namespace longtail
