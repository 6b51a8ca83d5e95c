// The calls that concern a table's storage tiers. Without tiers they do nothing.
#include "bindings/common.h"
#include "keys/distinct.h"

namespace longtail::bindings {
namespace {

// The bytes of one row, and each tier's rows, bytes and hits.
auto tier_stats(Table& table) {
  const Reading reading(table);
  std::vector<std::tuple<size_t, size_t, size_t>> all;
  const Tiers* tiers = table.rows.store.tiers();
  if (!tiers) return std::pair(size_t{0}, all);
  for (const auto [rows, bytes, hits] : tiers->stats()) all.emplace_back(rows, bytes, hits);
  return std::pair(tiers->record_bytes(), all);
}

void prefetch(Table& table, Keys keys) {
  const Reading reading(table);
  Tiers* tiers = table.rows.store.tiers();
  if (!tiers || !tiers->has_rows_on_disk()) return;
  const Distinct distinct(span_of(keys));
  const Buffer<uint32_t> rows(distinct.keys.size());
  table.rows.find(distinct.keys, rows.data());
  tiers->start_reading(rows);
}

void pin(Table& table, bool pinned) {
  const Reading reading(table);
  if (Tiers* tiers = table.rows.store.tiers()) tiers->pin(pinned);
}

void set_top_limit(Table& table, size_t bytes) {
  const Writing writing(table);
  const Tiers* tiers = table.rows.store.tiers();
  require(tiers && tiers->stats().size() > 1, "the table has no cache");
  table.rows.store.set_top_limit(bytes);
}

}  // namespace

void bind_storage(nb::module_& module, nb::class_<Table>& table) {
  module.attr("MAX_TIERS") = Tiers::kMostTiers;
  module.def("try_numa_node", try_numa_node);
  table.def("tier_stats", tier_stats)
      .def("prefetch", prefetch)
      .def("pin", pin)
      .def("set_top_limit", set_top_limit);
}

}  // namespace longtail::bindings
