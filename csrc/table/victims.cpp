#include "table/victims.h"

#include <algorithm>
#include <functional>

#include "base/hash.h"

namespace longtail {
namespace {

constexpr size_t kShare = 8;  // A scan lines up about one row in this many.
constexpr size_t kSamples = 1024;
constexpr size_t kAhead = 12;

}  // namespace

uint32_t VictimQueue::pop(const RowStore& store, int64_t limit, size_t wanted) {
  for (;;) {
    if (line_.empty() && latecomers_.empty()) {
      if (store.size() == 0 || limit <= std::max<int64_t>(cutoff_.rank, 0)) return kNoRow;
      scan(store, wanted);
      continue;
    }
    const bool late = line_.empty() || (!latecomers_.empty() && line_.back() > latecomers_.front());
    const Entry front = late ? latecomers_.front() : line_.back();
    if (front.rank >= limit) return kNoRow;
    if (late) {
      std::pop_heap(latecomers_.begin(), latecomers_.end(), std::greater());
      latecomers_.pop_back();
    } else {
      line_.pop_back();
      if (line_.size() >= kAhead) store.prefetch_head(line_[line_.size() - kAhead].row);
    }
    if (!store.is_live(front.row)) continue;
    const Entry now = entry_of(store, front.row);
    if (now.key != front.key) continue;
    if (now.rank == front.rank) return front.row;
    join(now);
  }
}

void VictimQueue::join(const Entry& entry) {
  if (entry > cutoff_) return;
  latecomers_.push_back(entry);
  std::push_heap(latecomers_.begin(), latecomers_.end(), std::greater());
}

void VictimQueue::offer(const RowStore& store, std::span<const uint32_t> new_rows) {
  if (cutoff_.rank < 0) return;
  if (latecomers_.size() > store.size() / 2 + kSamples) return reset();  // A scan is cheaper.
  for (uint32_t row : new_rows) join(entry_of(store, row));
}

// The cutoff comes from a sample. That decides only how soon the next scan is, never who goes.
void VictimQueue::scan(const RowStore& store, size_t wanted) {
  const size_t end = store.end();
  const uint64_t salt = random_salt();
  for (size_t draw = 0; line_.size() < std::min(kSamples, store.size()); ++draw) {
    const auto row = static_cast<uint32_t>(scale_hash(mix64(salt + draw), end));
    if (store.is_live(row)) line_.push_back(entry_of(store, row));
  }
  const size_t length = std::min(store.size(), wanted + store.size() / kShare);
  const auto nth = line_.end() - 1 - (line_.size() - 1) * length / store.size();
  std::nth_element(line_.begin(), nth, line_.end(), std::greater());
  cutoff_ = *nth;
  line_.clear();
  line_.reserve(length + length / 4);
  store.sweep(RowStore::kRead, [&](const RowStore::Run& run) {
    for (size_t i = 0; i < run.size; ++i) {
      const Usage& usage = *run.block.usages.at(i);
      if (usage.*rank_ > cutoff_.rank || usage.count < 0) continue;
      const Entry entry = {usage.*rank_, *run.block.keys.at(i), run.number(i)};
      if (!(entry > cutoff_)) line_.push_back(entry);
    }
  });
  std::sort(line_.begin(), line_.end(), std::greater());
}

}  // namespace longtail
