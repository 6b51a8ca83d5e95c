// A network's products, sums and simple functions, run one after another in a single call.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "base/buffer.h"
#include "dense/product.h"

namespace longtail::serving {

enum class Function { kAdd, kSub, kMul, kDiv, kPow, kRelu, kSigmoid };

// Makes rows of `width` floats: a term, plus any start, and then perhaps a ReLU.
//
// With `weights`, the term is their product with the input, read as rows of their height.
// Otherwise it is the sum of `count` vectors in each row of the input, or of their squares.
//
// With a `function`, it makes just that of each number of the input, and of the start or the bias.
// Either operand may have one row or one column, which then stands for all.
struct Step {
  size_t input;                 // Values are numbered: the call's inputs, and then steps' results.
  std::optional<size_t> start;  // It has one row, or as many as the result.
  std::vector<float> bias;      // In place of a start, or empty.
  bool relu;
  size_t width;
  std::shared_ptr<const dense::Weights> weights;
  size_t dim = 0;  // If not 0, a row is vectors of this size, which other rows may repeat.
  size_t first = 0, count = 1;
  bool squared = false;
  std::optional<Function> function;
  bool swapped = false;            // Whether the input is the function's second operand.
  std::vector<float> column = {};  // In place of `weights`, if the width is 1.
};

struct Rows {
  const float* data;
  size_t count, width;
};

// Immutable, so any threads may share it. It throws std::invalid_argument if sizes do not fit.
class Steps {
 public:
  Steps(size_t inputs, std::vector<Step> steps, std::vector<size_t> outputs);

  size_t weights() const { return weights_; }  // How many all its products have.

  // Gives each output, with its width.
  std::vector<std::pair<Buffer<float>, size_t>> run(std::vector<Rows> values) const;

 private:
  size_t inputs_, weights_ = 0;
  std::vector<Step> steps_;
  std::vector<size_t> outputs_;
  std::vector<size_t> uses_;  // Of each value.
};

}  // namespace longtail::serving
