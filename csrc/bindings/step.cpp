#include "table/step.h"

#include <algorithm>

#include "bindings/common.h"
#include "kernels/dispatch.h"

namespace longtail::bindings {
namespace {

// Tables, the rule's name, its settings, weight decay, and whether to maximize.
using Group = std::tuple<std::vector<Table*>, std::string, std::vector<double>, float, bool>;

void step_groups(const std::vector<Group>& groups, int threads) {
  std::vector<StepSettings> settings;
  std::vector<Table*> tables;
  std::vector<const StepSettings*> table_settings;
  settings.reserve(groups.size());
  for (const auto& [members, name, numbers, weight_decay, maximize] : groups) {
    const Rule* rule = find_rule(name);
    require(rule && rule->settings == numbers.size(), "no rule takes these settings");
    settings.push_back({rule, numbers, weight_decay, maximize});
    tables.insert(tables.end(), members.begin(), members.end());
    table_settings.resize(tables.size(), &settings.back());
  }
  require_tables(tables);
  std::vector<Table*> sorted = tables;
  std::sort(sorted.begin(), sorted.end());
  require(std::adjacent_find(sorted.begin(), sorted.end()) == sorted.end(), "a table repeats");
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

}  // namespace

void bind_step(nb::module_& module) {
  module.def("step", step_groups, nb::arg("groups"), nb::arg("threads"));
  module.def("discard_gradients", discard_gradients);
}

}  // namespace longtail::bindings
