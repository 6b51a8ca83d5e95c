#include "table/table.h"

#include <algorithm>
#include <atomic>

#include "base/fault.h"
#include "kernels/dispatch.h"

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

void Table::write_initial_value(int64_t key, float* out) const {
  kernels().initialise(init, key_noise(seed, key), out, dim);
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
  Buffer<uint32_t> absent(keys.size());
  size_t n = 0, created = 0;
  for (size_t i = 0; i < keys.size(); ++i) {
    absent[n] = i;
    n += rows[i] == kNoRow;
  }
  for (size_t j = 0; j < n; ++j) {
    if (j + kAhead < n) index.prefetch(keys[absent[j + kAhead]]);
    const uint32_t i = absent[j];
    rows[i] = index.find(keys[i]);
    if (rows[i] != kNoRow) continue;  // A repeat of a key created just now.
    rows[i] = store.allocate();
    index.insert(keys[i], rows[i]);
    absent[created++] = i;
  }
  parallel_for(created, 2 * dim, [&](size_t begin, size_t end) {
    for (size_t j = begin; j < end; ++j) {
      const uint32_t i = absent[j];
      store.start(rows[i], keys[i], {0, clock});
      if (initialise) write_initial_value(keys[i], store.value(rows[i]));
    }
  });
}

void Table::upsert(std::span<const int64_t> keys, RowArrays<In> in) {
  const size_t n = keys.size(), width = store.state_width();
  Buffer<uint32_t> rows(n);
  reserve(find(keys, rows.data()));
  create(keys, rows.data(), false);
  // Tasks share out the rows, not the input, so a repeated key is written in order.
  const size_t tasks = std::clamp<size_t>(n * dim / (8 * kTaskCost), 1, thread_budget());
  run_tasks(tasks, [&](size_t task) {
    for (size_t i = 0; i < n; ++i) {
      const uint32_t row = rows[i];
      if (tasks > 1 && (row >> 14) % tasks != task) continue;
      std::copy_n(in.values + i * dim, dim, store.value(row));
      if (in.states) std::copy_n(in.states + i * width, width, store.state(row));
      if (in.counts) store.usage(row).count = std::max<int64_t>(in.counts[i], 0);
      store.usage(row).last_step = in.last_steps ? in.last_steps[i] : clock;
    }
  });
}

size_t Table::remove(std::span<const int64_t> keys) {
  const size_t before = index.size();
  ++epoch;
  for (size_t i = 0; i < keys.size(); ++i) {
    if (i + kAhead < keys.size()) index.prefetch(keys[i + kAhead]);
    if (const uint32_t row = index.erase(keys[i]); row != kNoRow) store.release(row);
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
