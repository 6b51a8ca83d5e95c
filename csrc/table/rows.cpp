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

uint64_t placement_of(int64_t key, uint32_t row) {
  static const uint64_t salt = random_salt();
  return mix64(mix64(key ^ salt) + row);
}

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
  store.check();
  std::atomic<size_t> absent = 0;
  parallel_for(keys.size(), kProbeCost, [&](size_t begin, size_t end) {
    absent += index_.find(keys.subspan(begin, end - begin), rows + begin);
  });
  return absent;
}

void Rows::read(std::span<const uint32_t> rows, RowArrays<Out> out, RowStore::Access access,
                int64_t* keys) const {
  const size_t dim = store.dim(), width = store.state_width();
  const auto decode = kernels().decode;
  const auto copy = [&](const Block& block, const uint32_t* at, size_t begin, size_t end) {
    for (size_t i = begin; i < end; ++i) {
      if (const size_t next = i + kAhead < end ? at[i + kAhead] : kNoRow; next != kNoRow) {
        if (out.values) __builtin_prefetch(block.values.at(next));
        if (out.states) __builtin_prefetch(block.states.at(next));
        if (out.counts || out.last_steps) __builtin_prefetch(block.usages.at(next));
        if (keys) __builtin_prefetch(block.keys.at(next));
      }
      const uint32_t row = at[i];
      if (row != kNoRow) {
        if (keys) keys[i] = *block.keys.at(row);
        if (out.values) decode(store.dtype(), block.values.at(row), out.values + i * dim, dim);
        if (out.states)
          decode(Dtype::kFloat32, block.states.at(row), out.states + i * width, width);
      } else {
        if (out.values) std::fill_n(out.values + i * dim, dim, 0.0f);
        if (out.states) std::fill_n(out.states + i * width, width, 0.0f);
      }
      if (out.counts) out.counts[i] = row != kNoRow ? block.usages.at(row)->count : 0;
      if (out.last_steps) out.last_steps[i] = row != kNoRow ? block.usages.at(row)->last_step : 0;
    }
  };
  store.visit(rows, access, dim + width + 4, copy);
}

void Rows::reserve(size_t extra) {
  store.reserve(extra);
  changes.reserve(store.reserved());
  index_.reserve(extra);
}

Buffer<uint32_t> Rows::create(std::span<const int64_t> keys, const int64_t* counts, int64_t clock,
                              RowStore::Access access, const RowStore::Visitor& fill) {
  Buffer<uint32_t> rows(keys.size());
  if (keys.empty()) return rows;
  epoch_ = new_epoch();
  for (uint32_t& row : rows) row = store.allocate();
  uint64_t added = 0;
  for (size_t i = 0; i < keys.size(); ++i) added += placement_of(keys[i], rows[i]);
  placement_ += added;
  if (!index_.insert(keys, rows.data())) {
    clear();
    throw Fault{"repeated_key"};
  }
  store.populate();
  const auto start = [&](const Block& block, const uint32_t* at, size_t begin, size_t end) {
    for (size_t i = begin; i < end; ++i) {
      *block.keys.at(at[i]) = keys[i];
      *block.usages.at(at[i]) = {counts ? counts[i] : 0, clock};
      store.reset_state(block.states.at(at[i]));
    }
    if (fill) fill(block, at, begin, end);
  };
  store.visit(rows, access, 2 * store.dim() + store.state_width() + 8, start);
  changes.created(rows);
  by_recency.offer(store, rows);
  by_count.offer(store, rows);
  return rows;
}

void Rows::insert(std::span<const int64_t> keys, const int64_t* counts, const uint32_t* sources,
                  RowArrays<In> in, int64_t clock) {
  create(keys, counts, clock, RowStore::kCreate, writer(sources, in, clock));
}

void Rows::write(std::span<const uint32_t> rows, const uint32_t* sources, RowArrays<In> in,
                 int64_t clock) {
  store.visit(rows, RowStore::kEdit, store.dim() + store.state_width() + 4,
              writer(sources, in, clock));
  changes.wrote(rows);
}

RowStore::Visitor Rows::writer(const uint32_t* sources, RowArrays<In> in, int64_t clock) {
  revision_ = new_epoch();
  if (in.counts) by_count.reset();
  if (in.last_steps) by_recency.reset();
  const size_t dim = store.dim(), width = store.state_width();
  const Dtype dtype = store.dtype();
  const auto encode = kernels().encode;
  return [=](const Block& block, const uint32_t* at, size_t begin, size_t end) {
    for (size_t k = begin; k < end; ++k) {
      const size_t row = at[k], i = sources ? sources[k] : k;
      if (row == kNoRow) continue;
      if (in.values) encode(dtype, in.values + i * dim, block.values.at(row), dim);
      if (in.states) encode(Dtype::kFloat32, in.states + i * width, block.states.at(row), width);
      Usage& usage = *block.usages.at(row);
      if (in.counts) usage.count = std::clamp<int64_t>(in.counts[i], 0, INT64_MAX / 2);
      usage.last_step = in.last_steps ? std::clamp<int64_t>(in.last_steps[i], 0, clock) : clock;
    }
  };
}

void Rows::restore(std::span<const uint32_t> rows, const float* values, const float* states) {
  const size_t dim = store.dim(), width = store.state_width();
  const auto encode = kernels().encode;
  const auto copy = [&](const Block& block, const uint32_t* at, size_t begin, size_t end) {
    for (size_t i = begin; i < end; ++i) {
      if (const size_t next = i + kAhead < end ? at[i + kAhead] : kNoRow; next != kNoRow) {
        __builtin_prefetch(block.values.at(next), 1);
        __builtin_prefetch(block.states.at(next), 1);
      }
      if (at[i] == kNoRow) continue;
      encode(store.dtype(), values + i * dim, block.values.at(at[i]), dim);
      encode(Dtype::kFloat32, states + i * width, block.states.at(at[i]), width);
    }
  };
  store.visit(rows, RowStore::kEdit, dim + width + 4, copy);
}

void Rows::release(uint32_t row, int64_t key) {
  changes.removed(row, key);
  store.release(row);
  placement_ -= placement_of(key, row);
}

size_t Rows::remove(std::span<const int64_t> keys) {
  store.check();
  const size_t before = size();
  const Buffer<uint32_t> rows(keys.size());
  store.reserve_released(std::min(keys.size(), before));
  index_.erase(keys, rows.data());
  if (size() != before) epoch_ = new_epoch();
  for (size_t i = 0; i < keys.size(); ++i) {
    if (rows[i] != kNoRow) release(rows[i], keys[i]);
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
      const auto [key, usage] = store.head(row);
      fresh += usage.last_step == clock;
      release(row, key);
      keys[n++] = key;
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

void Rows::clear() { *this = Rows(store.emptied()); }

}  // namespace longtail
