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
  const Buffer<bool> small(store.end(), false);
  parallel_for(store.end(), dim, [&](size_t begin, size_t end) {
    const Buffer<float> vector(dim);
    for (size_t row = begin; row < end; ++row) {
      if (!store.is_live(row)) continue;
      kernels().decode(store.dtype(), store.value(row), vector.data(), dim);
      small[row] = kernels().dot(vector.data(), vector.data(), dim) < double{threshold} * threshold;
    }
  });
  Buffer<int64_t> keys;
  for (size_t row = 0; row < store.end(); ++row) {
    if (small[row]) keys.push_back(store.key(row));
  }
  rows.remove(keys);
}

}  // namespace

size_t evict(Table& table, Due due) {
  Rows& rows = table.rows;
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
