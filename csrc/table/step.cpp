#include "table/step.h"

#include <algorithm>
#include <cmath>
#include <optional>

#include "base/fault.h"
#include "kernels/dispatch.h"
#include "table/admission.h"
#include "table/eviction.h"

namespace longtail {
namespace {

// One table's share of a step, in two halves: all that can fail, and then all that writes.
class TableStep {
 public:
  TableStep(Table& table, const StepSettings& settings)
      : table_(table),
        gradient_(table.gradient),
        settings_(settings),
        layout_{settings.rule->state_name, settings.rule->shape(settings.settings.data())} {}

  size_t cost() const {
    const size_t swept = shrinks_at(table_.clock + 1) ? table_.rows.size() * table_.dim : 0;
    return gradient_.keys.size() * (gradient_.elsewhere ? 8 : table_.dim + 16) + swept;
  }
  bool is_finite() const { return finite_; }

  void prepare() {
    if (!gradient_.reached) return;
    finite_ = gradient_.is_within(kLargestToSquare, table_.dim);
    if (!finite_) return;
    admission_.emplace(table_, settings_.repeats);
    room_ = table_.rows.store.room_for(layout_);
  }

  void commit() {
    if (gradient_.reached) {
      Rows& rows = table_.rows;
      if (!rows.store.has_layout(layout_)) {
        table_.updates = 0;
        rows.changes.forget_all();
      }
      rows.store.set_layout(std::move(layout_), std::move(room_));
      ++table_.clock;
      ++table_.updates;
      if (settings_.repeats) std::ranges::fill(gradient_.counts, 0);
      admission_->commit();
      if (gradient_.elsewhere) hand_on();
      update_rows();
    }
    if (std::exchange(gradient_, Gradient()).reached && evicts_) evict(table_, Due::kThisStep);
  }

 private:
  bool shrinks_at(int64_t clock) const {
    return settings_.shrink > 0 && clock % settings_.shrink_every == 0;
  }

  void hand_on() {
    constexpr size_t kAhead = 24;
    const auto count = [&](const Block& block, const uint32_t* at, size_t begin, size_t end) {
      for (size_t k = begin; k < end; ++k) {
        if (k + kAhead < end && at[k + kAhead] != kNoRow) {
          __builtin_prefetch(block.usages.at(at[k + kAhead]), 1);
        }
        if (at[k] == kNoRow) continue;
        Usage& usage = *block.usages.at(at[k]);
        usage = {usage.count + gradient_.counts[k], table_.clock};
      }
    };
    table_.rows.store.visit(gradient_.rows, RowStore::kEdit, 8, count);
    evicts_ = gradient_.elsewhere(settings_, shrinks_at(table_.clock));
  }

  void update_rows() const {
    const RowStore& store = table_.rows.store;
    if (store.end() == 0) return;
    Update update = describe_update();
    const size_t dim = table_.dim;
    const auto apply = [&](const Block& block, const uint32_t* at, size_t begin, size_t end) {
      Update piece = update;
      piece.block = block;
      piece.rows = at;
      kernels().update(piece, Buffer<float>(2 * dim).data(), begin, end);
    };
    if (!gradient_.elsewhere) store.visit(gradient_.rows, RowStore::kEdit, 2 * dim + 16, apply);
    table_.rows.changes.wrote(gradient_.rows);
    if (!shrinks_at(table_.clock)) return;
    table_.rows.changes.forget_all();
    update.rounding_seed = mix64(update.rounding_seed);
    store.sweep(RowStore::kEdit, [&](const RowStore::Run& run) {
      update.block = run.block;
      parallel_for(run.size, 2 * dim, [&](size_t begin, size_t end) {
        kernels().shrink(update, settings_.shrink, settings_.shrink_every,
                         Buffer<float>(2 * dim).data(), begin, end);
      });
    });
  }

  Update describe_update() const {
    const RowStore& store = table_.rows.store;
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
    update.dtype = store.dtype();
    update.rounding_seed = key_noise(table_.seed, table_.clock);
    return update;
  }

  Table& table_;
  Gradient& gradient_;
  const StepSettings& settings_;
  StateLayout layout_;
  RowStore::Room room_;
  std::optional<Admission> admission_;
  bool finite_ = true;
  bool evicts_ = true;
};

void run_table_jobs(std::span<const size_t> costs, const std::function<void(size_t)>& job) {
  run_jobs(costs, [&](size_t i) {
    try {
      job(i);
    } catch (Fault& fault) {
      fault.item = i;
      throw;
    }
  });
}

// Clipping by a norm that is not finite spoils every gradient. The blame goes to where it began.
[[noreturn]] void refuse(std::span<Table* const> tables, const std::vector<TableStep>& steps) {
  std::optional<Fault> fault;
  for (size_t i = 0; i < tables.size(); ++i) {
    Gradient gradient = std::exchange(tables[i]->gradient, Gradient());
    if (steps[i].is_finite()) continue;
    const bool spoilt = std::isnan(std::exchange(gradient.scale, 1.0f)) &&
                        gradient.is_within(kLargestToSquare, tables[i]->dim);
    if (!fault || !spoilt)
      fault = {spoilt ? "norm_not_finite" : "not_finite", static_cast<int64_t>(i)};
  }
  throw *fault;
}

}  // namespace

void step(std::span<Table* const> tables, std::span<const StepSettings* const> settings) {
  std::vector<TableStep> steps;
  std::vector<size_t> costs;
  steps.reserve(tables.size());
  for (size_t i = 0; i < tables.size(); ++i) {
    costs.push_back(steps.emplace_back(*tables[i], *settings[i]).cost());
  }
  run_table_jobs(costs, [&](size_t i) { steps[i].prepare(); });
  if (!std::all_of(steps.begin(), steps.end(), [](auto& one) { return one.is_finite(); })) {
    refuse(tables, steps);
  }
  run_table_jobs(costs, [&](size_t i) { steps[i].commit(); });
}

}  // namespace longtail
