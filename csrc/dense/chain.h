// Runs a chain of elementwise operations in one pass over memory.
//
// It interprets the chain for one tile of a few hundred elements at a time, so that what passes
// between operations stays in the L1 cache, and nothing has to be compiled at run time.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "dense/kernels.h"

namespace longtail::dense {

// Every operation of a chain has this shape. The first two axes together make its rows.
using Shape = std::array<size_t, 3>;

// Strides count elements, and are 0 along an axis that is broadcast.
struct Operand {
  const void* data;
  Element type;
  Shape strides;
};

// Values are numbered: first the operands, then the result of each step.
struct Step {
  Op op;
  std::array<uint32_t, 3> sources;
};

enum class Keep : uint8_t { kAll, kColumnSums, kRowSums };
struct Result {
  uint32_t value;
  Keep keep;
};

// Where a result goes. Sums are contiguous floats.
struct Target {
  void* data;
  Element type;
  size_t stride;  // Between rows.
};

// Immutable, so any thread may run it.
class Chain {
 public:
  // Throws std::invalid_argument if a value is used before it is made.
  Chain(size_t operands, std::vector<Step> steps, std::vector<Result> results);

  size_t operands() const { return operands_; }
  std::span<const Result> results() const { return results_; }

  // A target may be the very memory of an operand that no result keeps as it is.
  void run(Shape shape, std::span<const Operand> operands, std::span<const Target> targets) const;

 private:
  class Pass;

  size_t operands_;
  std::vector<Step> steps_;
  std::vector<Result> results_;
  std::vector<size_t> last_use_;  // By value: the last step that reads it. Results outlast all.
};

}  // namespace longtail::dense
