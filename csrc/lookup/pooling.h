// The lookups of many features in one call, side by side in one output.
#pragma once

#include <memory>
#include <vector>

#include "lookup/lookup.h"

namespace longtail {

// Locks the tables itself, all at once, so that it sees them at one step boundary.
class Pooling {
 public:
  // Feature features[i] of the input is looked up in tables[i] and pooled by modes[i], which
  // replaces the options' mode. Tables may repeat.
  Pooling(std::vector<std::shared_ptr<Table>> tables, std::vector<size_t> features,
          std::vector<Mode> modes, LookupOptions options);

  Pooling(const Pooling&) = delete;

  size_t size() const { return tables_.size(); }
  size_t width() const { return columns_.back(); }
  size_t bags() const { return bags_; }
  size_t keys() const { return keys_; }
  bool has_weight_grads() const { return options_.weight_grads; }

  void forward(const Jagged& input, Matrix<float> out);
  void backward(Matrix<const float> grads, const std::vector<bool>& trainable) const;
  void weight_backward(Matrix<const float> grads, float* out) const;

 private:
  std::vector<std::shared_ptr<Table>> owners_;
  std::vector<Table*> tables_;
  std::vector<size_t> features_;
  std::vector<Mode> modes_;
  std::vector<size_t> columns_;
  LookupOptions options_;
  std::vector<Lookup> lookups_;
  size_t bags_ = 0;
  size_t keys_ = 0;
};

}  // namespace longtail
