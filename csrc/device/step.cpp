#include "device/step.h"

#include <algorithm>
#include <stdexcept>

#include "base/hash.h"
#include "kernels/dispatch.h"

namespace longtail::device {
namespace {

// The half of key_noise that does not depend on the key.
uint64_t noise_of(uint64_t seed) { return mix64(seed + 0x9e3779b97f4a7c15); }

void describe_update(const Table& table, const StepSettings& settings, Job& job) {
  float coefficients[kMaxCoefficients] = {};
  settings.rule->prepare(settings.settings.data(), table.updates, table.clock, coefficients);
  std::ranges::copy(coefficients, job.coefficients);
  job.rule = settings.rule - kernels().rules;
  job.vectors = table.rows.store.layout().shape.vectors;
  job.dtype = static_cast<int64_t>(table.rows.store.dtype());
  job.decay = settings.weight_decay;
  if (settings.maximize) job.scale = -job.scale;
  const uint64_t seed = key_noise(table.seed, table.clock);
  job.noise = noise_of(seed);
  job.shrink_noise = noise_of(mix64(seed));
}

bool evicts_by_vector(const Table& table) {
  return std::ranges::any_of(table.settings.policies, [&](const EvictionPolicy& policy) {
    return policy.kind == EvictionPolicy::kSmallNorm && table.clock % policy.every == 0;
  });
}

}  // namespace

bool can_update(const Mirror& mirror, const Rule& rule, const std::vector<double>& settings) {
  const Table& table = *mirror.table;
  return mirror.tier.limit && mirror.pending.tally && mirror.pending.scale <= 1 &&
         !table.gradient.reached &&
         table.rows.store.has_layout({rule.state_name, rule.shape(settings.data())});
}

Step::Step(Mirrors mirrors) : mirrors_(std::move(mirrors)) {
  std::vector<size_t> costs;
  for (const auto& mirror : mirrors_) {
    if (!mirror->tier.limit || !mirror->pending.tally) throw std::invalid_argument("no gradient");
    parts_.push_back({Staging(*mirror, Staging::kUpdate), {}});
    costs.push_back(std::min(mirror->pending.tally->keys.size() * 16, 3 * kTaskCost));
  }
  const TableLock lock(tables_of(mirrors_), TableLock::kRead);
  run_jobs(costs, [&](size_t i) { survey(i); });
  Layout arena = Layout::with_jobs(parts_.size());
  for (Part& part : parts_) part.staging.lay_out_places(arena, part.job);
  rows_at_ = arena.size();
  for (Part& part : parts_) part.staging.lay_out_rows(arena, part.job);
  words_ = arena.size();
}

void Step::survey(size_t number) {
  const Pending& pending = mirrors_[number]->pending;
  const Rows& rows = mirrors_[number]->table->rows;
  const Tally& tally = *pending.tally;
  Part& part = parts_[number];
  part.gradient.reached = true;
  part.gradient.keys = Buffer<int64_t>(std::span<const int64_t>(tally.keys));
  part.gradient.counts = Buffer<int64_t>(std::span<const int64_t>(tally.counts));
  part.gradient.rows = Buffer<uint32_t>(std::span<const uint32_t>(tally.rows));
  part.gradient.epoch = rows.epoch();
  if (tally.epoch != rows.epoch()) rows.find(tally.keys, part.gradient.rows.data());
  part.staging.survey(part.gradient.rows);
  part.job.groups = tally.keys.size();
  part.job.sums = pending.address;
  part.job.scale = pending.scale;
}

void Step::hand_over(Arena arena) {
  if (arena_.words || arena.size < words_) throw std::invalid_argument("the arena does not fit");
  (arena_ = arena).clear_jobs(parts_.size());
  const TableLock lock(tables_of(mirrors_), TableLock::kWrite);
  for (size_t i = 0; i < parts_.size(); ++i) {
    Gradient& gradient = mirrors_[i]->table->gradient;
    parts_[i].gradient.proposals = std::move(gradient.proposals);
    gradient = std::move(parts_[i].gradient);
    gradient.elsewhere = [owner = weak_from_this(), i](const StepSettings& settings, bool shrinks) {
      const std::shared_ptr<Step> step = owner.lock();
      return !step || step->fill(i, settings, shrinks);
    };
  }
}

bool Step::fill(size_t number, const StepSettings& settings, bool shrinks) {
  Part& part = parts_[number];
  Tier& tier = mirrors_[number]->tier;
  const Table& table = *mirrors_[number]->table;
  if (table.gradient.keys.size() != static_cast<size_t>(part.job.groups) ||
      table.rows.store.state_width() != static_cast<size_t>(part.job.width)) {
    throw std::logic_error("a table changed in the middle of a step");
  }
  describe_update(table, settings, part.job);
  part.staging.fill(table.gradient.keys, table.gradient.rows, arena_, part.job);
  if (shrinks) {
    part.job.shrink = settings.shrink;
    part.job.shrink_every = settings.shrink_every;
    part.job.used = tier.used();
    part.job.swept = tier.used() + part.staging.staged();
    for (size_t slot = 0; slot < tier.used(); ++slot) {
      if (tier.slot(slot).row != kNoRow) tier.mark_dirty(slot);
    }
  }
  arena_.put(number, part.job);
  part.evicts_later = evicts_by_vector(table);
  return !part.evicts_later;
}

std::vector<size_t> Step::finish() {
  std::vector<size_t> later;
  for (size_t i = 0; i < parts_.size(); ++i) {
    Table& table = *mirrors_[i]->table;
    const std::lock_guard lock(table.mutex);
    if (table.gradient.elsewhere) table.gradient = Gradient();
    mirrors_[i]->pending = {};
    if (parts_[i].evicts_later) later.push_back(i);
  }
  return later;
}

}  // namespace longtail::device
