#include "lookup/pooling.h"

#include <algorithm>

namespace longtail {

Pooling::Pooling(std::vector<std::shared_ptr<Table>> tables, LookupOptions options)
    : owners_(std::move(tables)), options_(options), lookups_(owners_.size()) {
  for (const auto& table : owners_) {
    tables_.push_back(table.get());
    places_.push_back({0, std::exchange(width_, width_ + table->dim)});
  }
}

void Pooling::forward(const Jagged& input, std::span<const size_t> features,
                      std::span<const Mode> modes, float* out) {
  bags_ = input.bags;
  keys_ = input.keys.size();
  std::vector<size_t> costs(tables_.size());
  for (size_t i = 0; i < costs.size(); ++i) {
    costs[i] = (input.keys_in(features[i]) + bags_) * (tables_[i]->dim + 8);
  }
  const TableLock lock(tables_, TableLock::kRead);
  run_jobs(costs, [&](size_t i) {
    LookupOptions options = options_;
    options.mode = modes[i];
    options.weight_grads &= options.mode != Mode::kMax;
    auto bags = std::make_shared<Bags>(input, features[i], options.mode, options.padding);
    lookups_[i].forward(*tables_[i], std::move(bags), options,
                        places_[i].in(Matrix{bags_ > 0 ? out : nullptr, width_}));
  });
}

void Pooling::forward(const DistinctBags& input, float* out) {
  const auto fields = input.fields();
  bags_ = input.size();
  width_ = tables_[0]->dim;
  std::vector<size_t> costs(tables_.size());
  for (size_t i = 0; i < costs.size(); ++i) {
    places_[i] = {fields[i].first, 0};
    costs[i] = (fields[i].bags->terms() + fields[i].size) * (width_ + 8);
  }
  const std::lock_guard turn(input.looking_up);
  const TableLock lock(tables_, TableLock::kRead);
  run_jobs(costs, [&](size_t i) {
    LookupOptions options = options_;
    options.mode = fields[i].mode;
    lookups_[i].forward(*tables_[i], fields[i].bags, options, places_[i].in(Matrix{out, width_}),
                        &fields[i].found);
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
      lookups_[i].backward(*tables_[i], places_[i].in(grads));
    }
  });
}

void Pooling::weight_backward(Matrix<const float> grads, float* out) const {
  std::fill_n(out, keys_, 0.0f);
  for (size_t i = 0; i < lookups_.size() && bags_ > 0; ++i) {
    lookups_[i].weight_backward(places_[i].in(grads), out);
  }
}

}  // namespace longtail
