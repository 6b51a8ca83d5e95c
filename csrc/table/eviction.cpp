#include "table/eviction.h"

#include "kernels/dispatch.h"

namespace longtail {
namespace {

void remove_idle(Rows& rows, int64_t clock, int64_t steps) {
  rows.remove_lowest(rows.by_recency, SIZE_MAX, clock - steps, clock);
}

size_t remove_excess(Rows& rows, VictimQueue& queue, size_t capacity, int64_t clock) {
  return rows.size() > capacity
             ? rows.remove_lowest(queue, rows.size() - capacity, INT64_MAX, clock)
             : 0;
}

void remove_small(Rows& rows, float threshold) {
  const RowStore& store = rows.store;
  const size_t dim = store.dim();
  Buffer<int64_t> keys;
  store.sweep(RowStore::kRead, [&](const RowStore::Run& run) {
    const Buffer<bool> small(run.size, false);
    parallel_for(run.size, dim, [&](size_t begin, size_t end) {
      const Buffer<float> vector(dim);
      for (size_t i = begin; i < end; ++i) {
        if (run.block.usages.at(i)->count < 0) continue;
        kernels().decode(store.dtype(), run.block.values.at(i), vector.data(), dim);
        small[i] = kernels().dot(vector.data(), vector.data(), dim) < double{threshold} * threshold;
      }
    });
    for (size_t i = 0; i < run.size; ++i) {
      if (small[i]) keys.push_back(*run.block.keys.at(i));
    }
  });
  rows.remove(keys);
}

}  // namespace

size_t evict(Table& table, Due due) {
  Rows& rows = table.rows;
  rows.store.check();
  const size_t before = rows.size();
  for (const EvictionPolicy& policy : table.settings.policies) {
    if (due == Due::kThisStep && table.clock % policy.every != 0) continue;
    if (policy.kind == EvictionPolicy::kIdle) {
      remove_idle(rows, table.clock, policy.limit);
      remove_idle(table.pending, table.clock, policy.limit);
    } else if (policy.kind == EvictionPolicy::kSmallNorm) {
      remove_small(rows, policy.threshold);
    } else {
      VictimQueue& queue =
          policy.kind == EvictionPolicy::kRecency ? rows.by_recency : rows.by_count;
      const size_t fresh = remove_excess(rows, queue, policy.limit, table.clock);
      if (due == Due::kThisStep) table.overflowed += fresh;
    }
  }
  remove_excess(table.pending, table.pending.by_recency, table.settings.max_pending, table.clock);
  table.evicted += before - rows.size();
  return before - rows.size();
}

}  // namespace longtail
