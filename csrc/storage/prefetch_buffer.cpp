#include "storage/prefetch_buffer.h"

namespace longtail {
namespace {

constexpr size_t kEnoughBytes = 4 << 20;
constexpr size_t kMostLots = 256;  // A table that many features share gets as many lots a step.

}  // namespace

void PrefetchBuffer::ask(int descriptor, std::vector<size_t> offsets, size_t bytes, bool copy) {
  while (!lots_.empty() && (lots_.size() >= kMostLots || !lots_.front().fetch)) forget_oldest();
  std::erase_if(offsets, [&](size_t offset) { return entries_.contains(offset); });
  Lot& lot = lots_.emplace_back(nullptr, 0);  // Even an empty one ages the others.
  if (offsets.empty()) return;
  const auto fetch = std::make_shared<Fetch>();
  fetch->offsets = std::move(offsets);
  fetch->bytes = bytes;
  if (copy && bytes_ < kEnoughBytes) fetch->data.resize(fetch->offsets.size() * bytes);
  const size_t held = fetch->data.size();
  if (!read_ahead(descriptor, fetch) || held == 0) return;
  lot.fetch = fetch;
  bytes_ += held;
  for (size_t i = 0; i < fetch->offsets.size(); ++i) {
    lot.left += entries_.try_emplace(fetch->offsets[i], &lot, i).second;
  }
}

const char* PrefetchBuffer::find(size_t offset) const {
  const auto found = entries_.find(offset);
  if (found == entries_.end()) return nullptr;
  const Fetch& fetch = *found->second.lot->fetch;
  fetch.wait();
  return fetch.data.data() + found->second.index * fetch.bytes;
}

void PrefetchBuffer::forget(size_t offset) {
  const auto found = entries_.find(offset);
  if (found == entries_.end()) return;
  Lot& lot = *found->second.lot;
  entries_.erase(found);
  if (--lot.left > 0) return;
  bytes_ -= lot.fetch->data.size();
  lot.fetch = nullptr;
}

void PrefetchBuffer::forget_oldest() {
  if (const std::shared_ptr<Fetch> fetch = lots_.front().fetch) {
    for (const size_t offset : fetch->offsets) {
      const auto found = entries_.find(offset);
      if (found != entries_.end() && found->second.lot == &lots_.front()) entries_.erase(found);
    }
    bytes_ -= fetch->data.size();
  }
  lots_.pop_front();
}

}  // namespace longtail
