#include "lookup/pooling.h"

#include <algorithm>

namespace longtail {

Pooling::Pooling(std::vector<std::shared_ptr<Table>> tables, std::vector<size_t> features,
                 std::vector<Mode> modes, LookupOptions options)
    : owners_(std::move(tables)),
      features_(std::move(features)),
      modes_(std::move(modes)),
      columns_{0},
      options_(options),
      lookups_(owners_.size()) {
  for (const auto& table : owners_) {
    tables_.push_back(table.get());
    columns_.push_back(columns_.back() + table->dim);
  }
}

void Pooling::forward(const Jagged& input, Matrix<float> out) {
  bags_ = input.bags;
  keys_ = input.keys.size();
  std::vector<size_t> costs(tables_.size());
  for (size_t i = 0; i < costs.size(); ++i) {
    costs[i] = (input.keys_in(features_[i]) + bags_) * (tables_[i]->dim + 8);
  }
  const TableLock lock(tables_, TableLock::kRead);
  run_jobs(costs, [&](size_t i) {
    LookupOptions options = options_;
    options.mode = modes_[i];
    options.weight_grads &= options.mode != Mode::kMax;
    lookups_[i].forward(*tables_[i], Bags(input, features_[i], options.mode, options.padding),
                        options, {bags_ > 0 ? out.data + columns_[i] : nullptr, out.stride});
  });
}

void Pooling::backward(Matrix<const float> grads, const std::vector<bool>& trainable) const {
  // One job for each table: the features that share it add their gradients in order.
  std::vector<Table*> distinct;
  std::vector<size_t> costs;
  for (size_t i = 0; i < tables_.size(); ++i) {
    if (!trainable[i]) continue;
    const size_t job = std::find(distinct.begin(), distinct.end(), tables_[i]) - distinct.begin();
    if (job == distinct.size()) {
      distinct.push_back(tables_[i]);
      costs.push_back(0);
    }
    costs[job] += lookups_[i].cost();
  }
  const TableLock lock(tables_, TableLock::kWrite);
  run_jobs(costs, [&](size_t job) {
    for (size_t i = 0; i < tables_.size(); ++i) {
      if (tables_[i] != distinct[job]) continue;
      lookups_[i].backward(*tables_[i],
                           {bags_ > 0 ? grads.data + columns_[i] : nullptr, grads.stride});
    }
  });
}

void Pooling::weight_backward(Matrix<const float> grads, float* out) const {
  std::fill_n(out, keys_, 0.0f);
  for (size_t i = 0; i < lookups_.size() && bags_ > 0; ++i) {
    if (modes_[i] == Mode::kMax) continue;
    lookups_[i].weight_backward({grads.data + columns_[i], grads.stride}, out);
  }
}

}  // namespace longtail
