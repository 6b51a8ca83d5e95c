#include "table/rows.h"

#include <algorithm>
#include <atomic>

#include "base/fault.h"
#include "base/threads.h"
#include "kernels/dispatch.h"

namespace longtail {
namespace {

constexpr size_t kAhead = 16;
constexpr size_t kProbeCost = 16;

}  // namespace

Absent::Absent(std::span<const int64_t> batch, const uint32_t* rows, size_t count)
    : keys(count), positions(count) {
  for (size_t i = 0, n = 0; n < count; ++i) {
    keys[n] = batch[i];
    positions[n] = i;
    n += rows[i] == kNoRow;
  }
}

// Never repeats, not even between tables, since loading swaps one table's rows into another.
uint64_t Rows::new_epoch() {
  static std::atomic<uint64_t> next = 0;
  return next.fetch_add(1, std::memory_order_relaxed);
}

size_t Rows::bytes() const {
  return index_.bytes() + store.bytes() + changes.bytes() + by_recency.bytes() + by_count.bytes();
}

size_t Rows::find(std::span<const int64_t> keys, uint32_t* rows) const {
  std::atomic<size_t> absent = 0;
  parallel_for(keys.size(), kProbeCost, [&](size_t begin, size_t end) {
    absent += index_.find(keys.subspan(begin, end - begin), rows + begin);
  });
  return absent;
}

void Rows::read(std::span<const uint32_t> rows, RowArrays<Out> out) const {
  const size_t dim = store.dim(), width = store.state_width();
  const auto decode = kernels().decode;
  parallel_for(rows.size(), dim + width + 4, [&](size_t begin, size_t end) {
    for (size_t i = begin; i < end; ++i) {
      if (const size_t next = i + kAhead < end ? rows[i + kAhead] : kNoRow; next != kNoRow) {
        if (out.values) __builtin_prefetch(store.value(next));
        if (out.states) __builtin_prefetch(store.state(next));
        if (out.counts || out.last_steps) __builtin_prefetch(&store.usage(next));
      }
      const uint32_t row = rows[i];
      if (row != kNoRow) {
        if (out.values) decode(store.dtype(), store.value(row), out.values + i * dim, dim);
        if (out.states) decode(Dtype::kFloat32, store.state(row), out.states + i * width, width);
      } else {
        if (out.values) std::fill_n(out.values + i * dim, dim, 0.0f);
        if (out.states) std::fill_n(out.states + i * width, width, 0.0f);
      }
      if (out.counts) out.counts[i] = row != kNoRow ? store.usage(row).count : 0;
      if (out.last_steps) out.last_steps[i] = row != kNoRow ? store.usage(row).last_step : 0;
    }
  });
}

void Rows::reserve(size_t extra) {
  store.reserve(extra);
  changes.reserve(store.reserved());
  index_.reserve(extra);
}

Buffer<uint32_t> Rows::create(std::span<const int64_t> keys, const int64_t* counts, int64_t clock) {
  Buffer<uint32_t> rows(keys.size());
  if (keys.empty()) return rows;
  epoch_ = new_epoch();
  for (uint32_t& row : rows) row = store.allocate();
  if (!index_.insert(keys, rows.data())) {
    clear();
    throw Fault{"repeated_key"};
  }
  store.populate();
  parallel_for(keys.size(), store.state_width() + 8, [&](size_t begin, size_t end) {
    for (size_t i = begin; i < end; ++i) {
      store.start(rows[i], keys[i], {counts ? counts[i] : 0, clock});
    }
  });
  changes.created(rows);
  by_recency.offer(store, rows);
  by_count.offer(store, rows);
  return rows;
}

void Rows::write(std::span<const uint32_t> rows, const uint32_t* sources, RowArrays<In> in,
                 int64_t clock) {
  const size_t dim = store.dim(), width = store.state_width();
  const auto encode = kernels().encode;
  parallel_for(rows.size(), dim + width + 4, [&](size_t begin, size_t end) {
    for (size_t k = begin; k < end; ++k) {
      const size_t row = rows[k], i = sources ? sources[k] : k;
      if (in.values) encode(store.dtype(), in.values + i * dim, store.value(row), dim);
      if (in.states) encode(Dtype::kFloat32, in.states + i * width, store.state(row), width);
      Usage& usage = store.usage(row);
      if (in.counts) usage.count = std::clamp<int64_t>(in.counts[i], 0, INT64_MAX / 2);
      usage.last_step = in.last_steps ? std::clamp<int64_t>(in.last_steps[i], 0, clock) : clock;
    }
  });
  changes.wrote(rows);
  if (in.counts) by_count.reset();
  if (in.last_steps) by_recency.reset();
}

void Rows::release(uint32_t row) {
  changes.removed(row, store.key(row));
  store.release(row);
}

size_t Rows::remove(std::span<const int64_t> keys) {
  const size_t before = size();
  const Buffer<uint32_t> rows(keys.size());
  store.reserve_released(std::min(keys.size(), before));
  index_.erase(keys, rows.data());
  if (size() != before) epoch_ = new_epoch();
  for (uint32_t row : rows) {
    if (row != kNoRow) release(row);
  }
  return before - size();
}

size_t Rows::remove_lowest(VictimQueue& queue, size_t most, int64_t limit, int64_t clock) {
  constexpr size_t kBatch = 512;
  int64_t keys[kBatch];
  uint32_t rows[kBatch];
  size_t n = 0, fresh = 0;
  const auto flush = [&] {
    if (n > 0) epoch_ = new_epoch();
    index_.erase({keys, std::exchange(n, 0)}, rows);
  };
  try {
    for (; most > 0; --most) {
      const uint32_t row = queue.pop(store, limit, limit == INT64_MAX ? most : 0);
      if (row == kNoRow) break;
      fresh += store.usage(row).last_step == clock;
      release(row);
      keys[n++] = store.key(row);
      if (n == kBatch) flush();
    }
  } catch (...) {  // Out of memory: the index must still agree with the store.
    flush();
    queue.reset();
    throw;
  }
  flush();
  return fresh;
}

void Rows::clear() {
  Rows empty(store.dim(), store.dtype());
  empty.store.set_layout(store.layout(), Region());
  *this = std::move(empty);
}

}  // namespace longtail
