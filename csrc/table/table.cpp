#include "table/table.h"

#include <algorithm>
#include <atomic>

#include "base/fault.h"
#include "kernels/dispatch.h"
#include "keys/distinct.h"

namespace longtail {
namespace {

constexpr size_t kAhead = 16;
constexpr size_t kProbeCost = 16;

// Copies n floats, or zeros where there is no source.
void copy_or_zero(const float* from, size_t n, float* to) {
  from ? std::copy_n(from, n, to) : std::fill_n(to, n, 0.0f);
}

}  // namespace

size_t Table::find(std::span<const int64_t> keys, uint32_t* rows) const {
  std::atomic<size_t> absent = 0;
  parallel_for(keys.size(), kProbeCost, [&](size_t begin, size_t end) {
    absent += index.find(keys.subspan(begin, end - begin), rows + begin);
  });
  return absent;
}

void Table::read(std::span<const uint32_t> rows, RowArrays<Out> out) const {
  const size_t width = store.state_width();
  parallel_for(rows.size(), dim, [&](size_t begin, size_t end) {
    for (size_t i = begin; i < end; ++i) {
      if (i + kAhead < end && rows[i + kAhead] != kNoRow) {
        __builtin_prefetch(store.value(rows[i + kAhead]));
      }
      const uint32_t row = rows[i];
      const bool held = row != kNoRow;
      if (out.values) copy_or_zero(held ? store.value(row) : nullptr, dim, out.values + i * dim);
      if (out.states)
        copy_or_zero(held ? store.state(row) : nullptr, width, out.states + i * width);
      if (out.counts) out.counts[i] = held ? store.usage(row).count : 0;
      if (out.last_steps) out.last_steps[i] = held ? store.usage(row).last_step : 0;
    }
  });
}

void Table::reserve(size_t extra) {
  store.reserve(extra);
  index.reserve(extra);
}

void Table::create(std::span<const int64_t> keys, uint32_t* rows, bool initialise) {
  Buffer<int64_t> new_keys(keys.size());
  Buffer<uint32_t> new_rows(keys.size());
  size_t n = 0;
  for (size_t i = 0; i < keys.size(); ++i) {
    new_keys[n] = keys[i];
    new_rows[n] = i;
    n += rows[i] == kNoRow;
  }
  if (n == 0) return;
  new_keys.resize(n);
  for (size_t j = 0; j < n; ++j) {
    uint32_t& row = rows[new_rows[j]];
    new_rows[j] = row = store.allocate();
  }
  index.insert(new_keys, new_rows.data());
  store.populate();
  parallel_for(n, 2 * dim, [&](size_t begin, size_t end) {
    Initialiser initialiser(*this);
    for (size_t j = begin; j < end; ++j) {
      store.start(new_rows[j], new_keys[j], {0, clock});
      if (initialise) initialiser.write(new_keys[j], store.value(new_rows[j]));
    }
  });
  ++epoch;
}

void Table::upsert(std::span<const int64_t> keys, RowArrays<In> in) {
  const Distinct distinct(keys);
  const size_t n = distinct.keys.size(), width = store.state_width();
  Buffer<uint32_t> rows(n), last(n);
  for (size_t i = 0; i < keys.size(); ++i) last[distinct.slots[i]] = i;
  reserve(find(distinct.keys, rows.data()));
  create(distinct.keys, rows.data(), false);
  parallel_for(n, dim + width, [&](size_t begin, size_t end) {
    for (size_t k = begin; k < end; ++k) {
      const size_t row = rows[k], i = last[k];
      std::copy_n(in.values + i * dim, dim, store.value(row));
      if (in.states) std::copy_n(in.states + i * width, width, store.state(row));
      if (in.counts) store.usage(row).count = std::max<int64_t>(in.counts[i], 0);
      store.usage(row).last_step = in.last_steps ? in.last_steps[i] : clock;
    }
  });
}

size_t Table::remove(std::span<const int64_t> keys) {
  const size_t before = index.size();
  const Buffer<uint32_t> rows(keys.size());
  ++epoch;
  index.erase(keys, rows.data());
  for (uint32_t row : rows) {
    if (row != kNoRow) store.release(row);
  }
  return before - index.size();
}

void Table::clear() {
  RowStore empty(dim);
  empty.set_layout(store.layout(), Region());
  store = std::move(empty);
  index = Index();
  ++epoch;
}

void Table::swap_contents(Table& other) {
  std::swap<Contents>(*this, other);
  for (Table* table : {this, &other}) {
    table->gradient = Gradient();
    ++table->epoch;
  }
}

void Table::close() {
  clear();
  gradient = Gradient();
  closed = true;
  drop_cached_regions();
}

void Initialiser::flush() {
  kernels().initialise(table_.init, noises_, rows_, std::exchange(size_, 0), table_.dim);
}

TableLock::TableLock(std::span<Table* const> tables, Access access)
    : tables_(tables.begin(), tables.end()), access_(access) {
  std::sort(tables_.begin(), tables_.end());
  tables_.erase(std::unique(tables_.begin(), tables_.end()), tables_.end());
  for (Table* table : tables_) access == kWrite ? table->mutex.lock() : table->mutex.lock_shared();
  for (size_t i = 0; i < tables.size(); ++i) {
    if (!tables[i]->closed) continue;
    unlock();
    throw Fault{"closed", static_cast<int64_t>(i)};
  }
}

void TableLock::unlock() {
  for (Table* table : tables_) {
    access_ == kWrite ? table->mutex.unlock() : table->mutex.unlock_shared();
  }
}

}  // namespace longtail
