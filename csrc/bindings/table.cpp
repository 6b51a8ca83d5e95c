// Making a table, its settings and counters, and the calls that act on it as a whole.
#include <bit>

#include "bindings/common.h"
#include "table/eviction.h"

namespace longtail::bindings {
namespace {

constexpr size_t kMaxDim = size_t{1} << 24;

using Policy = std::tuple<EvictionPolicy::Kind, int64_t, float, int64_t>;
using TierValues = std::tuple<TierSpec::Kind, std::optional<size_t>, bool, int, nb::bytes>;

std::vector<TierSpec> checked_tiers(const std::vector<TierValues>& tiers) {
  require(tiers.size() <= Tiers::kMostTiers, "there are too many tiers");
  std::vector<TierSpec> specs;
  for (const auto& [kind, limit, by_recency, node, folder] : tiers) {
    require(specs.empty() || specs.back().kind != TierSpec::kDisk, "a disk comes last");
    specs.push_back({kind, limit.value_or(SIZE_MAX), by_recency, node,
                     std::string(folder.c_str(), folder.size())});
  }
  return specs;
}

void construct(Table* table, size_t dim, Dtype dtype, const std::vector<TierValues>& tiers) {
  require(dim >= 1 && dim <= kMaxDim, "dim is out of range");
  new (table) Table(dim, dtype, checked_tiers(tiers));
}

void move_to(Table& table, const std::vector<TierValues>& tiers) {
  std::vector<TierSpec> specs = checked_tiers(tiers);
  const Writing writing(table);
  require(!table.rows.store.tiers(), "the table has tiers already");
  table.rows.store.move_to(std::move(specs));
}

void configure(Table& table, std::tuple<bool, float, float> init, int64_t min_count,
               std::optional<size_t> max_pending, const std::vector<Policy>& policies) {
  const auto [normal, offset, scale] = init;
  require(min_count >= 0, "min_count is negative");
  Settings settings = {{normal, offset, scale}, min_count, max_pending.value_or(SIZE_MAX), {}};
  for (const auto& [kind, limit, threshold, every] : policies) {
    require(limit >= 0 && every >= 1, "a policy is out of range");
    settings.policies.push_back({kind, limit, threshold, every});
  }
  const Writing writing(table);
  table.settings = std::move(settings);
}

void set_bloom(Table& table, size_t bits, size_t hashes, size_t lines, size_t ids) {
  require(std::has_single_bit(bits) && bits <= 16 && hashes >= 1 && hashes <= 64 && lines >= 1 &&
              lines < size_t{1} << 20 && ids >= 1,
          "the filter's shape is out of range");
  const Writing writing(table);
  table.bloom = Bloom({bits, hashes, lines, ids});
}

void set_state(Table& table, std::string name, size_t vectors, size_t scalars, float initial) {
  require(vectors <= 16 && scalars <= 16, "the state is too wide");
  const Writing writing(table);
  const StateLayout layout = {std::move(name), {vectors, scalars, initial}};
  table.rows.changes.forget_all();
  table.rows.store.set_layout(layout, table.rows.store.room_for(layout));
}

auto get_state(Table& table) {
  const Reading reading(table);
  const auto& [name, shape] = table.rows.store.layout();
  return std::tuple(name, shape.vectors, shape.scalars, shape.initial);
}

nb::dict get_counters(Table& table) {
  Counters counters;
  {
    const Reading reading(table);
    counters = table;
  }
  nb::dict named;
  named["seed"] = counters.seed;
  named["clock"] = counters.clock;
  named["updates"] = counters.updates;
  named["admitted"] = counters.admitted;
  named["evicted"] = counters.evicted;
  named["overflowed"] = counters.overflowed;
  return named;
}

void set_counters(Table& table, uint64_t seed, int64_t clock, int64_t updates, int64_t admitted,
                  int64_t evicted, int64_t overflowed) {
  require((clock | updates | admitted | evicted | overflowed) >> 62 == 0,
          "a count is out of range");
  const Writing writing(table);
  static_cast<Counters&>(table) = {seed, clock, updates, admitted, evicted, overflowed};
}

// Swaps the contents of each pair at once, so that a reader of several sees all or none.
void swap_contents(std::vector<Table*> tables, const std::vector<Table*>& others) {
  const size_t n = tables.size();
  require(others.size() == n, "tables come in pairs");
  tables.insert(tables.end(), others.begin(), others.end());
  require_tables(tables);
  for (size_t i = 0; i < n; ++i) require(tables[i]->dim == others[i]->dim, "dims differ");
  const Outside outside;
  const TableLock lock(tables, TableLock::kReplace);
  for (size_t i = 0; i < n; ++i) {
    if (tables[i] != others[i]) std::swap<Contents>(*tables[i], *others[i]);
  }
  for (Table* table : tables) table->gradient = Gradient();
}

auto replacer(void (Table::*change)()) {
  return [change](Table& table) {
    const Using<TableLock::kReplace> replacing(table);
    (table.*change)();
  };
}

}  // namespace

nb::class_<Table> bind_table(nb::module_& module) {
  module.attr("MAX_DIM") = kMaxDim;
  nb::enum_<Dtype>(module, "Dtype")
      .value("float32", Dtype::kFloat32)
      .value("bfloat16", Dtype::kBfloat16)
      .value("float16", Dtype::kFloat16);
  nb::enum_<EvictionPolicy::Kind>(module, "Eviction")
      .value("idle", EvictionPolicy::kIdle)
      .value("small_norm", EvictionPolicy::kSmallNorm)
      .value("recency", EvictionPolicy::kRecency)
      .value("frequency", EvictionPolicy::kFrequency);
  nb::enum_<TierSpec::Kind>(module, "Tier")
      .value("memory", TierSpec::kMemory)
      .value("mapped", TierSpec::kMapped)
      .value("disk", TierSpec::kDisk);
  module.def("swap_contents", swap_contents);
  return nb::class_<Table>(module, "Table")
      .def("__init__", construct, nb::arg("dim"), nb::arg("dtype"), nb::arg("tiers"))
      .def("configure", configure, nb::arg("init"), nb::arg("min_count"),
           nb::arg("max_pending").none(), nb::arg("policies"))
      .def("move_to", move_to)
      .def("set_bloom", set_bloom, nb::arg("bits"), nb::arg("hashes"), nb::arg("lines"),
           nb::arg("ids"))
      .def("state", get_state)
      .def("set_state", set_state)
      .def("counters", get_counters)
      .def("set_counters", set_counters, nb::kw_only(), nb::arg("seed"), nb::arg("clock") = 0,
           nb::arg("updates") = 0, nb::arg("admitted") = 0, nb::arg("evicted") = 0,
           nb::arg("overflowed") = 0)
      .def("nbytes",
           [](Table& table) {
             const Reading reading(table);
             return table.bytes();
           })
      .def("evict",
           [](Table& table, int threads) {
             const Writing writing(table, threads);
             return evict(table, Due::kAll);
           })
      .def("clear", replacer(&Table::clear))
      .def("empty_for_load", replacer(&Table::empty_for_load))
      .def("close", replacer(&Table::close));
}

}  // namespace longtail::bindings
