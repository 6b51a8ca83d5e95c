// A linear layer on looked-up vectors, which multiplies each distinct one once for the whole batch.
#pragma once

#include <span>
#include <vector>

#include "base/buffer.h"
#include "dense/kernels.h"
#include "lookup/bags.h"

namespace longtail::dense {

// For each field of a batch, which rows have the same vector: those with the same one key at a
// weight of 1, and those with no key. Immutable, so any thread may use it.
class Repeats {
 public:
  // Throws a Fault on bad offsets, as a lookup does.
  Repeats(const Jagged& input, std::span<const size_t> features);
  Repeats(const Repeats&) = delete;

  size_t rows() const { return rows_; }
  size_t fields() const { return fields_.size(); }
  size_t distinct() const { return firsts_.back(); }

  // A layer's input is the fields' vectors, and then `others`. Its weight is outputs x inputs.
  struct Layer {
    Matrix<const float> vectors, others, weight;
    size_t dim, other_columns, outputs;
  };
  // out = input weight' + bias. `bias` may be null. A row's result depends on no other row.
  void forward(const Layer& layer, const float* bias, Matrix<float> out) const;
  // `vector_grads` gets a row for each distinct vector: the sum over the rows that have it.
  void backward(const Layer& layer, Matrix<const float> grad, float* vector_grads,
                Matrix<float> weight_grad) const;
  // Adds each of those to the first row that has its vector, which a table then sums by key.
  void add_to_first_rows(const float* vector_grads, size_t dim, Matrix<float> grads) const;

 private:
  struct Field {
    Buffer<uint32_t> slots;         // By row, the number of its vector.
    Buffer<uint32_t> starts, rows;  // By vector, the rows that have it, in order.
    size_t size() const { return starts.size() - 1; }
  };

  void gather(size_t field, const Layer& layer, Range vectors, float* out) const;

  size_t rows_;
  std::vector<Field> fields_;
  std::vector<size_t> firsts_;  // By field, how many vectors those before it have; then the total.
};

}  // namespace longtail::dense
