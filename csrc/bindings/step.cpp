#include "table/step.h"

#include "bindings/common.h"
#include "kernels/dispatch.h"

namespace longtail::bindings {
namespace {

// Tables, the rule's name and settings, then the rest of StepSettings.
using Group = std::tuple<std::vector<Table*>, std::string, std::vector<double>, float, bool, float,
                         int64_t, int64_t>;

void step_groups(const std::vector<Group>& groups, int threads) {
  std::vector<StepSettings> settings;
  std::vector<Table*> tables;
  std::vector<const StepSettings*> table_settings;
  settings.reserve(groups.size());
  for (const auto& [members, name, numbers, weight_decay, maximize, shrink, every, repeats] :
       groups) {
    const Rule* rule = find_rule(name);
    require(rule && rule->settings == numbers.size(), "no rule takes these settings");
    require(every >= 1 && (shrink == 0 || rule->rates), "this shrink cannot be applied");
    require(repeats >= 0, "repeats is negative");
    settings.push_back({rule, numbers, weight_decay, maximize, shrink, every, repeats});
    tables.insert(tables.end(), members.begin(), members.end());
    table_settings.resize(tables.size(), &settings.back());
  }
  require_distinct(tables);
  const Outside outside(threads);
  const TableLock lock(tables, TableLock::kWrite);
  step(tables, table_settings);
}

void discard_gradients(const std::vector<Table*>& tables) {
  require_tables(tables);
  const Outside outside;
  for (Table* table : tables) {
    const std::lock_guard lock(table->mutex);
    table->gradient = Gradient();
  }
}

std::vector<double> squared_norms(const std::vector<Table*>& tables, int threads) {
  require_distinct(tables);
  const Outside outside(threads);
  const TableLock lock(tables, TableLock::kWrite);
  std::vector<double> norms(tables.size());
  std::vector<size_t> costs;
  for (Table* table : tables) costs.push_back(table->gradient.keys.size() * (table->dim + 16));
  run_jobs(costs, [&](size_t i) { norms[i] = tables[i]->gradient.squared_norm(tables[i]->dim); });
  return norms;
}

void scale_gradients(const std::vector<Table*>& tables, float factor) {
  require_distinct(tables);
  const Outside outside;
  const TableLock lock(tables, TableLock::kWrite);
  for (Table* table : tables) {
    if (!table->gradient.keys.empty()) table->gradient.scale *= factor;
  }
}

void propose(Table& table, Keys keys, Array<const float, 2> values, bool forced) {
  require(values.size() == keys.size() * table.dim, "values need one row for each key");
  const Writing writing(table);
  for (size_t i = 0; i < keys.size(); ++i) {
    table.gradient.proposals.add(keys.data()[i], {values.data() + i * table.dim, table.dim},
                                 forced);
  }
}

}  // namespace

void bind_step(nb::module_& module) {
  module.attr("LARGEST_TO_SQUARE") = kLargestToSquare;
  module.def("squared_norms", squared_norms);
  module.def("scale_gradients", scale_gradients);
  module.def("propose", propose);
  module.def("step", step_groups, nb::arg("groups"), nb::arg("threads"));
  module.def("discard_gradients", discard_gradients);
}

}  // namespace longtail::bindings
