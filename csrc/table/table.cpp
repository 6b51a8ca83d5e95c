#include "table/table.h"

#include <algorithm>

#include "base/fault.h"
#include "kernels/dispatch.h"
#include "keys/distinct.h"
#include "table/waiting.h"

namespace longtail {

void Table::upsert(Rows& target, std::span<const int64_t> keys, RowArrays<In> in) {
  const Distinct distinct(keys);
  const size_t n = distinct.keys.size();
  Buffer<uint32_t> numbers(n), last(n);
  for (size_t i = 0; i < keys.size(); ++i) last[distinct.slots[i]] = i;
  const Absent absent(distinct.keys, numbers.data(), target.find(distinct.keys, numbers.data()));
  target.reserve(absent.keys.size());
  Buffer<int64_t> counts;
  const bool was_counted = &target == &rows && pending.size() > 0;
  if (was_counted) {  // A new row takes over its id's count.
    const Buffer<uint32_t> counters(absent.keys.size());
    counts.resize(counters.size());
    pending.find(absent.keys, counters.data());
    pending.read(counters, {nullptr, nullptr, counts.data(), nullptr});
    for (int64_t& count : counts) count = Waiting::unpack(count).best();
  }
  const Buffer<uint32_t> sources(absent.keys.size());
  for (size_t j = 0; j < sources.size(); ++j) sources[j] = last[absent.positions[j]];
  if (sources.size() < n) target.write(numbers, last.data(), in, clock);
  target.insert(absent.keys, counts.data(), sources.data(), in, clock);
  if (was_counted) pending.remove(absent.keys);
}

void Table::accumulate(std::span<const int64_t> keys, const float* deltas, const bool* existed,
                       bool* applied) {
  const Distinct distinct(keys);
  const size_t n = distinct.keys.size();
  const Buffer<uint32_t> numbers(n);
  const Buffer<float> sums(n * dim);
  const Buffer<bool> touched(n, false);
  rows.find(distinct.keys, numbers.data());
  rows.read(numbers, {sums.data(), nullptr, nullptr, nullptr});
  for (size_t i = 0; i < keys.size(); ++i) {
    const size_t k = distinct.slots[i];
    if (!(applied[i] = existed[i] == (touched[k] || numbers[k] != kNoRow))) continue;
    touched[k] = true;
    for (size_t c = 0; c < dim; ++c) sums[k * dim + c] += deltas[i * dim + c];
  }
  size_t kept = 0;
  for (size_t k = 0; k < n; ++k) {
    if (!touched[k]) continue;
    if (!(kernels().max_abs(&sums[k * dim], dim) <= largest_value(rows.store.dtype()))) {
      throw Fault{"sum_out_of_range", 0, 0, distinct.keys[k]};
    }
    if (kept != k) std::copy_n(&sums[k * dim], dim, &sums[kept * dim]);
    distinct.keys[kept++] = distinct.keys[k];
  }
  upsert(rows, {distinct.keys.data(), kept}, {sums.data(), nullptr, nullptr, nullptr});
}

size_t Table::remove(std::span<const int64_t> keys) {
  pending.remove(keys);
  return rows.remove(keys);
}

void Table::clear() {
  bloom = Bloom(bloom.shape());
  rows.clear();
  pending.clear();
  emptied = false;
}

void Table::empty_for_load() {
  clear();
  emptied = true;
}

void Table::close() {
  bloom = Bloom();
  clear();
  gradient = Gradient();
  closed = true;
  drop_cached_regions();
}

Initialiser::Initialiser(const Table& table, Format format)
    : table_(table),
      format_(format),
      scratch_(table.rows.store.dtype() == Dtype::kFloat32 ? 0 : (kBatch + 1) * table.dim) {}

void Initialiser::flush() {
  const size_t n = std::exchange(size_, 0), dim = table_.dim;
  const Dtype dtype = table_.rows.store.dtype();
  float* exact[kBatch];
  for (size_t i = 0; i < n; ++i) {
    exact[i] = scratch_.empty() ? static_cast<float*>(rows_[i]) : &scratch_[i * dim];
  }
  kernels().initialise(table_.settings.init, noises_, exact, n, dim);
  for (size_t i = 0; i < n && !scratch_.empty(); ++i) {
    void* stored = format_ == kStored ? rows_[i] : &scratch_[kBatch * dim];
    kernels().encode(dtype, exact[i], stored, dim);
    if (format_ == kFloat32) kernels().decode(dtype, stored, static_cast<float*>(rows_[i]), dim);
  }
}

TableLock::TableLock(std::span<Table* const> tables, Access access)
    : tables_(tables.begin(), tables.end()), access_(access) {
  std::sort(tables_.begin(), tables_.end());
  tables_.erase(std::unique(tables_.begin(), tables_.end()), tables_.end());
  for (Table* table : tables_) access != kRead ? table->mutex.lock() : table->mutex.lock_shared();
  for (size_t i = 0; i < tables.size(); ++i) {
    const bool closed = tables[i]->closed;
    if (!closed && (!tables[i]->emptied || access == kReplace)) continue;
    unlock();
    throw Fault{closed ? "closed" : "emptied", static_cast<int64_t>(i)};
  }
}

void TableLock::unlock() {
  for (Table* table : tables_) {
    access_ != kRead ? table->mutex.unlock() : table->mutex.unlock_shared();
  }
}

}  // namespace longtail
