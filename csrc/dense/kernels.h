// The loops of the dense network, compiled once for each instruction set. Plain data only, for the
// reason that kernels/kernels.h gives.
//
// These fuse multiplies with adds, so their last bits depend on the instruction set. They never
// depend on how the work is split among threads.
#pragma once

#include "kernels/kernels.h"
#include "tabulated/kernels.h"

namespace longtail::dense {

struct Range {
  size_t begin, end;
};

// A matrix with any strides, counted in floats.
struct View {
  const float* data;
  size_t row, column;
};

// out = a b + bias, of m x k and k x n; then a ReLU; then zero wherever gate <= 0.
struct Product {
  size_t m, n, k;
  View a, b;
  const float* bias;  // May be null.
  bool relu;
  Matrix<const float> gate;  // Its data may be null.
  Matrix<float> out;
  bool adds = false;  // Whether the sum includes what `out` holds.
};

// A product is cut into strips of a's rows and panels of b's columns. Packed, a panel holds its
// rows end to end, padded with zeros to the panel's width.
constexpr size_t kStrip = 6, kStripsInTask = 16;
struct Panels {
  const float* data;
  size_t stride;  // From one panel to the next.
};

// The loops of a product. Packed, `per_word` neighbours along the inner dimension share a float's
// room, so a stretch of that dimension starts at a multiple of it.
struct Multiplier {
  size_t panel_width, per_word;
  // Packs rows [0, k) of b's first n columns.
  void (*pack)(View b, size_t k, size_t n, float* panels, size_t stride);
  // Adds one stretch of the inner dimension to a block of out, of up to kStripsInTask strips.
  // `panels` starts at that stretch, in the first panel. `scratch` has room for so many strips.
  void (*multiply)(const Product& product, Panels panels, Range rows, Range columns, Range inner,
                   float* scratch);
  size_t words_after = 0;  // That follow a packed row or column.
};

// The operations of a chain. A truth value is 0 or 1.
enum class Op : uint8_t {
  kCopy,
  kAdd,
  kSub,
  kMul,
  kDiv,
  kRelu,
  kSigmoid,
  kSqrt,
  kLess,
  kLessEqual,
  kEqual,
  kWhere,  // a ? b : c
};

enum class Element : uint8_t { kFloat, kBool, kInt16 };

// Samples of `count` vectors of `dim` floats, end to end.
struct Vectors {
  const float* data;
  size_t count, dim;
};

// Chosen pairs of a sample's vectors, as places in a square whose rows are padded.
struct Pairs {
  const uint32_t* lower;  // On or below the diagonal.
  const uint32_t* upper;  // The mirror image.
  size_t size;
};

// Scratch for the pairs' kernels is a square and a transpose, with rows this many floats apart.
constexpr size_t kWidestVector = 16;
__attribute__((always_inline)) constexpr size_t padded(size_t count) {
  return (count + kWidestVector - 1) / kWidestVector * kWidestVector;
}

// Row i picks row slots[i] of `from`.
struct Picks {
  const float* from;
  const uint32_t* slots;
};

// With z = (x - mean) * inverse: z * weight + bias, and perhaps a ReLU; or Dice, which is
// x * (weight + sigmoid(z) * (1 - weight)).
enum class Activation { kNone, kRelu, kDice };

// That, and then any dropout.
struct Norm {
  Matrix<const float> x;
  size_t columns;
  const float *mean, *inverse, *weight, *bias;
  Activation activation;
  const int16_t* draws;  // A random number for each element, or null.
  int16_t lowest_kept;
  float gain;  // Of the elements that are kept.
};
constexpr size_t kNormSums = 3;

// Each row's sum of its events e, weighted by a score of (e, q, e - q, e * q) for its target q. The
// score is a linear layer, a PReLU, and a linear layer with one output.
struct Attention {
  size_t width, hidden;
  const float *events, *targets;
  const float* weight;   // hidden x 4 width.
  const float* vectors;  // Rows of `hidden`: the bias, the slopes, the last weight, and its bias.
  const size_t* starts;  // Of each row's events, and then their end.
  bool softmax;
  float *sums, *weights;  // By event, what forward leaves for backward: the first layer's, and one.
};
struct AttentionGrads {
  float *events, *targets;
  float* unit;  // The weight's and then the vectors', over the rows of the call.
};

constexpr size_t kTwisterWords = 624;
constexpr size_t kMostDistinct = 1024;

struct Kernels {
  // The last two are null but for AVX-512, and need its BF16 and its VNNI.
  Multiplier product, halved_product, byte_product;

  void (*apply)(Op op, const float* a, const float* b, const float* c, float* out, size_t n);
  // Converts a block of elements, whose strides count elements, to floats end to end.
  void (*load)(Element type, const void* from, size_t row_stride, size_t column_stride, size_t rows,
               size_t columns, float* out);
  void (*store)(Element type, const float* from, size_t rows, size_t columns, void* out,
                size_t row_stride);
  // Sets out[i] to the sum of row i, or adds that to it.
  void (*row_sums)(const float* from, size_t rows, size_t columns, float* out, bool add);

  // For each column, the sum of x - x's first row, and of its square.
  void (*moments)(Matrix<const float> x, size_t rows, size_t columns, float* sums, float* squares);

  void (*normalize)(const Norm& norm, Range rows, float* y);  // y is contiguous.
  // The columns' sums of the bias's gradient, then of the weight's, then of the first times z.
  void (*norm_sums)(const Norm& norm, Matrix<const float> grad, Range rows, float* sums);
  // x's gradient. `means` are those sums over the whole batch, divided by its rows.
  void (*norm_backward)(const Norm& norm, Matrix<const float> grad, const float* means, Range rows,
                        float* out);

  // out = a b, or out += a b, of m x k and k x n. Nothing is packed, so b should fit the cache.
  void (*small_multiply)(View a, Matrix<const float> b, Matrix<float> out, size_t m, size_t n,
                         size_t k, bool adds);
  void (*transpose)(Matrix<const float> from, size_t rows, size_t columns, Matrix<float> to);
  // Each row's n floats of `from`, if that is not null, plus what it picks from each of `picks`.
  void (*add_picks)(const Picks* picks, size_t count, Range rows, size_t n,
                    Matrix<const float> from, Matrix<float> out);
  // What each row picks, side by side.
  void (*lay_out_picks)(const Picks* picks, size_t count, Range rows, size_t n, Matrix<float> out);
  // As `fm`, on what each row picks. Backward adds to the gradients of one of the picks' rows.
  void (*picked_fm)(const Picks* picks, size_t count, Range rows, size_t n, float* sums,
                    float* out);
  void (*picked_fm_backward)(Picks picks, size_t rows, size_t n, const float* sums,
                             const float* grad, float* out);
  // For each group, the sum of rows[starts[group]] to rows[starts[group + 1] - 1] of `from`.
  void (*sum_rows)(Matrix<const float> from, const uint32_t* starts, const uint32_t* rows,
                   size_t groups, size_t n, float* out);

  // Each row's sum of `count` vectors or of their squares, plus any start, and perhaps a ReLU.
  void (*sum_vectors)(Matrix<const float> from, size_t rows, size_t count, size_t dim, bool squared,
                      Matrix<const float> start, bool relu, float* out);
  // Copies the rows' vectors without most repeats, says which each row has, and counts them,
  // unless they are more than `most`. There are up to kMostDistinct rows, of at least two floats.
  size_t (*distinct_vectors)(Matrix<const float> from, size_t rows, size_t dim, size_t most,
                             uint32_t* slots, float* out);

  void (*pair_dots)(Vectors vectors, Pairs pairs, Matrix<float> out, Range samples, float* scratch);
  void (*pair_dots_backward)(Vectors vectors, Pairs pairs, View grad, float* out, Range samples,
                             float* scratch);
  // By column, the square of the vectors' sum less the sum of their squares.
  void (*fm)(Vectors vectors, float* out, Range samples);
  void (*fm_backward)(Vectors vectors, const float* grad, float* out, Range samples);

  // Scratch has (5 width + 1 + the most events of a row) * (hidden + 1) floats.
  void (*attend)(const Attention& attention, Range rows, float* out, float* scratch);
  void (*attend_backward)(const Attention& attention, const float* grad, Range rows,
                          const AttentionGrads& out, float* scratch);

  // Draws the words that torch.randint would over all of int64, from a twister that has used so
  // many of its state. Returns how many it has used then.
  size_t (*twist)(uint32_t* state, size_t used, uint32_t* out, size_t words);

  tabulated::Kernels tabulated;
};

}  // namespace longtail::dense
