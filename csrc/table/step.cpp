#include "table/step.h"

#include <cfloat>

#include "base/fault.h"
#include "kernels/dispatch.h"

namespace longtail {
namespace {

// Rules with state square their gradient, and an infinite square would turn a row into NaN.
constexpr float kLargestToSquare = 1e18f;

// One table's share of a step, in two halves: all that can fail, and then all that writes.
class TableStep {
 public:
  TableStep(Table& table, const StepSettings& settings)
      : table_(table),
        gradient_(table.gradient),
        settings_(settings),
        layout_{settings.rule->state_name, settings.rule->shape(settings.settings.data())} {}

  size_t cost() const { return gradient_.keys.size() * (table_.dim + 16); }
  bool is_finite() const { return finite_; }

  void prepare() {
    if (!gradient_.reached) return;
    finite_ = gradient_.is_within(layout_.name.empty() ? FLT_MAX : kLargestToSquare, table_.dim);
    if (!finite_) return;
    if (gradient_.epoch == table_.epoch) {
      absent_ = std::count(gradient_.rows.begin(), gradient_.rows.end(), kNoRow);
    } else {
      absent_ = table_.find(gradient_.keys, gradient_.rows.data());
    }
    table_.reserve(absent_);
    room_ = table_.store.room_for(layout_);
  }

  void commit() {
    if (!gradient_.reached) return;
    if (!table_.store.has_layout(layout_)) table_.updates = 0;
    table_.store.set_layout(std::move(layout_), std::move(room_));
    ++table_.clock;
    ++table_.updates;
    if (absent_ > 0) table_.create(gradient_.keys, gradient_.rows.data(), true);
    update_rows();
    gradient_ = Gradient();
  }

 private:
  void update_rows() const {
    const RowStore& store = table_.store;
    Update update = {};
    gradient_.describe(update);
    if (settings_.maximize) update.grad_scale = -update.grad_scale;
    update.weight_decay = settings_.weight_decay;
    update.rule = settings_.rule;
    update.rule->prepare(settings_.settings.data(), table_.updates, table_.clock,
                         update.coefficients);
    update.clock = table_.clock;
    update.dim = table_.dim;
    update.state_width = store.state_width();
    update.values = store.value(0);
    update.states = store.state(0);
    update.usage = store.end() > 0 ? &store.usage(0) : nullptr;
    parallel_for(gradient_.keys.size(), 2 * table_.dim + 16, [&](size_t begin, size_t end) {
      const Buffer<float> scratch(table_.dim);
      kernels().update(update, scratch.data(), begin, end);
    });
  }

  Table& table_;
  Gradient& gradient_;
  const StepSettings& settings_;
  StateLayout layout_;
  Region room_;
  size_t absent_ = 0;
  bool finite_ = true;
};

}  // namespace

void step(std::span<Table* const> tables, std::span<const StepSettings* const> settings) {
  std::vector<TableStep> steps;
  std::vector<size_t> costs;
  steps.reserve(tables.size());
  for (size_t i = 0; i < tables.size(); ++i) {
    costs.push_back(steps.emplace_back(*tables[i], *settings[i]).cost());
  }
  run_jobs(costs, [&](size_t i) { steps[i].prepare(); });
  for (size_t i = 0; i < steps.size(); ++i) {
    if (steps[i].is_finite()) continue;
    for (Table* table : tables) table->gradient = Gradient();
    throw Fault{"not_finite", static_cast<int64_t>(i)};
  }
  run_jobs(costs, [&](size_t i) { steps[i].commit(); });
}

}  // namespace longtail
