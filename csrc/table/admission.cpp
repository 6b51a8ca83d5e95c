#include "table/admission.h"

#include <algorithm>

#include "kernels/dispatch.h"
#include "keys/distinct.h"

namespace longtail {

Admission::Admission(Table& table) : table_(table) {
  Gradient& gradient = table.gradient;
  const size_t n = gradient.epoch == table.rows.epoch()
                       ? std::count(gradient.rows.begin(), gradient.rows.end(), kNoRow)
                       : table.rows.find(gradient.keys, gradient.rows.data());
  absent_ = Absent(gradient.keys, gradient.rows.data(), n);
  read_counts();
  match_proposals();
  admitted_.resize(n);
  waiting_.resize(n);
  size_t admitted = 0, waiting = 0, uncounted = 0;
  for (size_t j = 0; j < n; ++j) {
    totals_[j] += gradient.counts[absent_.positions[j]];
    bool admit = totals_[j] >= table.settings.min_count;
    if (!proposals_.empty() && proposals_[j] != kNoRow) {
      admit |= gradient.proposals.forced[proposals_[j]];
    }
    admitted_[admitted] = waiting_[waiting] = j;
    admitted += admit;
    waiting += !admit;
    uncounted += !admit & (counters_[j] == kNoRow);
  }
  admitted_.resize(admitted);
  waiting_.resize(waiting);
  table.rows.reserve(admitted);
  if (table.bloom.line_count() == 0) table.pending.reserve(uncounted);
}

// Exact counters count under any filter or none: a checkpoint may have brought them.
void Admission::read_counts() {
  const size_t n = absent_.keys.size();
  totals_.resize(n);
  counters_.resize(n);
  table_.pending.find(absent_.keys, counters_.data());
  table_.pending.read(counters_, {nullptr, nullptr, totals_.data(), nullptr});
  if (table_.bloom.line_count() == 0) return;
  const Buffer<int64_t> estimates(n);
  parallel_for(n, 64, [&](size_t begin, size_t end) {
    table_.bloom.estimate({&absent_.keys[begin], end - begin}, &estimates[begin]);
  });
  for (size_t j = 0; j < n; ++j) {
    totals_[j] = std::max(totals_[j], std::min(estimates[j], table_.settings.min_count - 1));
  }
}

void Admission::match_proposals() {
  const Proposals& proposals = table_.gradient.proposals;
  const size_t n = absent_.keys.size();
  if (proposals.keys.empty()) return;
  // The absent keys are distinct and come first, so each one's slot is its position.
  Buffer<int64_t> both({absent_.keys.data(), n});
  for (int64_t key : proposals.keys) both.push_back(key);
  const Distinct distinct(both);
  proposals_ = Buffer<uint32_t>(n, kNoRow);
  for (size_t p = 0; p < proposals.keys.size(); ++p) {
    const uint32_t j = distinct.slots[n + p];
    if (j < n && (proposals_[j] == kNoRow || proposals.forced[p])) proposals_[j] = p;
  }
}

void Admission::commit() {
  if (absent_.keys.empty()) return;
  create_rows();
  if (table_.bloom.line_count() > 0) {
    table_.bloom.raise(absent_.keys, totals_.data(), table_.clock);
  } else if (!waiting_.empty()) {
    count_exactly();
  }
  if (table_.pending.size() == 0) return;
  Buffer<int64_t> promoted;
  for (uint32_t j : admitted_) {
    if (counters_[j] != kNoRow) promoted.push_back(absent_.keys[j]);
  }
  table_.pending.remove(promoted);
}

void Admission::create_rows() const {
  const Gradient& gradient = table_.gradient;
  const RowStore& store = table_.rows.store;
  const size_t n = admitted_.size(), dim = table_.dim;
  const Buffer<int64_t> keys(n), counts(n);
  for (size_t i = 0; i < n; ++i) {
    const uint32_t j = admitted_[i];
    keys[i] = absent_.keys[j];
    counts[i] = totals_[j] - gradient.counts[absent_.positions[j]];  // The update adds the rest.
  }
  const auto fill = [&](const Block& block, const uint32_t* at, size_t begin, size_t end) {
    Initialiser initialiser(table_, Initialiser::kStored);
    for (size_t i = begin; i < end; ++i) {
      const uint32_t j = admitted_[i];
      if (proposals_.empty() || proposals_[j] == kNoRow) {
        initialiser.write(keys[i], block.values.at(at[i]));
      } else {
        const float* start = &gradient.proposals.values[proposals_[j] * dim];
        kernels().encode(store.dtype(), start, block.values.at(at[i]), dim);
      }
    }
  };
  const Buffer<uint32_t> rows =
      table_.rows.create(keys, counts.data(), table_.clock, RowStore::kCreateHot, fill);
  for (size_t i = 0; i < n; ++i) gradient.rows[absent_.positions[admitted_[i]]] = rows[i];
  table_.admitted += n;
}

void Admission::count_exactly() const {
  Rows& pending = table_.pending;
  Buffer<int64_t> keys(waiting_.size()), counts(waiting_.size());
  Buffer<uint32_t> raised(waiting_.size());
  const Strided<Usage> usages = pending.store.resident().usages;
  size_t fresh = 0, known = 0;
  for (uint32_t j : waiting_) {
    if (counters_[j] == kNoRow) {
      keys[fresh] = absent_.keys[j];
      counts[fresh++] = totals_[j];
    } else {
      *usages.at(counters_[j]) = {totals_[j], table_.clock};
      raised[known++] = counters_[j];
    }
  }
  pending.changes.wrote({raised.data(), known});
  pending.create({keys.data(), fresh}, counts.data(), table_.clock, RowStore::kCreate, {});
}

}  // namespace longtail
