// The lookups of many features in one call, side by side in one output.
#pragma once

#include <memory>
#include <vector>

#include "lookup/distinct_bags.h"
#include "lookup/lookup.h"

namespace longtail {

// Locks the tables itself, all at once, so that it sees them at one step boundary.
class Pooling {
 public:
  Pooling(std::vector<std::shared_ptr<Table>> tables, LookupOptions options);  // They may repeat.
  Pooling(const Pooling&) = delete;

  size_t size() const { return tables_.size(); }
  size_t width() const { return width_; }
  size_t bags() const { return bags_; }
  size_t keys() const { return keys_; }
  bool has_weight_grads() const { return options_.weight_grads; }

  // Feature features[i] of the input is looked up in table i and pooled by modes[i], which replaces
  // the options' mode. `out` has a row for each sample, as wide as all the tables.
  void forward(const Jagged& input, std::span<const size_t> features, std::span<const Mode> modes,
               float* out);
  // Field i is looked up in table i. They have one width, and `out` has a row for each bag.
  void forward(const DistinctBags& input, float* out);
  void backward(Matrix<const float> grads, const std::vector<bool>& trainable) const;
  void weight_backward(Matrix<const float> grads, float* out) const;

 private:
  struct Place {
    size_t row, column;
    template <class Float>
    Matrix<Float> in(Matrix<Float> all) const {
      return {all.data ? all.data + row * all.stride + column : nullptr, all.stride};
    }
  };

  std::vector<std::shared_ptr<Table>> owners_;
  std::vector<Table*> tables_;
  std::vector<Place> places_;  // Where each table's part of the output starts.
  LookupOptions options_;
  std::vector<Lookup> lookups_;
  size_t bags_ = 0;
  size_t keys_ = 0;
  size_t width_ = 0;
};

}  // namespace longtail
