#include "table/admission.h"

#include <algorithm>

#include "kernels/dispatch.h"
#include "keys/distinct.h"

namespace longtail {

Admission::Admission(Table& table, int64_t repeats)
    : table_(table),
      pass_(Waiting::pass_of(repeats)),
      counts_(repeats == 0 || !table.settings.policies.empty()) {
  Gradient& gradient = table.gradient;
  const size_t n = gradient.epoch == table.rows.epoch()
                       ? std::count(gradient.rows.begin(), gradient.rows.end(), kNoRow)
                       : table.rows.find(gradient.keys, gradient.rows.data());
  absent_ = Absent(gradient.keys, gradient.rows.data(), n);
  read_counts();
  if (counts_) add_counts();
  match_proposals();
  admitted_.resize(n);
  waiting_.resize(n);
  size_t admitted = 0, waiting = 0, uncounted = 0;
  for (size_t j = 0; j < n; ++j) {
    bool admit = totals_[j].best() >= table.settings.min_count;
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
  if (counts_ && table.bloom.line_count() == 0) table.pending.reserve(uncounted);
}

// Exact counters count under any filter or none: a checkpoint may have brought them.
void Admission::read_counts() {
  const size_t n = absent_.keys.size();
  totals_.resize(n);
  counters_.resize(n);
  table_.pending.find(absent_.keys, counters_.data());
  const Buffer<int64_t> found(n);
  table_.pending.read(counters_, {nullptr, nullptr, found.data(), nullptr});
  for (size_t j = 0; j < n; ++j) {
    const Waiting was = Waiting::unpack(found[j]);
    totals_[j] = {was.count, was.pass == pass_ ? was.recount : 0, pass_};
  }
  if (!counts_ || table_.bloom.line_count() == 0) return;
  parallel_for(n, 64, [&](size_t begin, size_t end) {
    table_.bloom.estimate({&absent_.keys[begin], end - begin}, pass_, &found[begin]);
  });
  for (size_t j = 0; j < n; ++j) {
    int64_t& total = totals_[j].in_pass();
    total = std::max(total, std::min(found[j], table_.settings.min_count - 1));
  }
}

void Admission::add_counts() {
  const Buffer<int64_t>& counts = table_.gradient.counts;
  for (size_t j = 0; j < totals_.size(); ++j) totals_[j].in_pass() += counts[absent_.positions[j]];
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
  if (counts_ && table_.bloom.line_count() > 0) {
    raise_bloom();
  } else if (counts_ && !waiting_.empty()) {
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
    // The update adds the rest.
    counts[i] = totals_[j].best() - gradient.counts[absent_.positions[j]];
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

void Admission::raise_bloom() const {
  const Buffer<int64_t> totals(totals_.size());
  for (size_t j = 0; j < totals.size(); ++j) totals[j] = totals_[j].in_pass();
  table_.bloom.raise(absent_.keys, pass_, totals.data(), table_.clock);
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
      counts[fresh++] = totals_[j].pack();
    } else {
      *usages.at(counters_[j]) = {totals_[j].pack(), table_.clock};
      raised[known++] = counters_[j];
    }
  }
  pending.changes.wrote({raised.data(), known});
  pending.create({keys.data(), fresh}, counts.data(), table_.clock, RowStore::kCreate, {});
}

}  // namespace longtail
