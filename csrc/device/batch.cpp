#include "device/batch.h"

#include <algorithm>
#include <numeric>
#include <stdexcept>

#include "base/fault.h"
#include "lookup/weights.h"

namespace longtail::device {
namespace {

constexpr size_t kTermCost = 32;

std::vector<size_t> first_numbers(size_t count) {
  std::vector<size_t> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

}  // namespace

Batch::Batch(Mirrors mirrors, const std::vector<size_t>& features, const std::vector<Mode>& modes,
             const Jagged& input, std::optional<int64_t> padding, Staging::Use use, bool record)
    : mirrors_(std::move(mirrors)),
      record_(record),
      bags_(features.size()),
      jobs_(features.size()),
      keys_(input.keys.size()) {
  for (size_t i = 0; i < mirrors_.size(); ++i) {
    Mirror* mirror = mirrors_[i].get();
    auto part = std::ranges::find(parts_, mirror, &Part::mirror);
    if (part == parts_.end()) part = parts_.insert(part, {mirror, {}, Staging(*mirror, use)});
    part->members.push_back(i);
    part->terms += input.keys_in(features[i]);
    jobs_[i].mode = static_cast<int64_t>(modes[i]);
    jobs_[i].column = std::exchange(width_, width_ + mirror->table->dim);
  }
  // A term names its bag by a 32-bit offset in the output.
  if (const int64_t most = INT32_MAX / width_, bags = input.bags; bags > most) {
    throw Fault{"batch_size", 0, 0, bags, most};
  }
  std::ranges::stable_partition(parts_,
                                [](const Part& part) { return !part.mirror->keeps_sums(); });
  const TableLock lock(tables_of(mirrors_), TableLock::kRead);
  run_jobs(costs(), [&](size_t p) {
    Part& part = parts_[p];
    run_tasks(part.members.size(), [&](size_t m) {
      const size_t i = part.members[m];
      bags_[i] = Bags(input, features[i], modes[i], padding);
    });
    join(part);
    locate(part);
  });
  lay_out();
}

Batch::Batch(Mirrors mirrors, std::shared_ptr<const Payload> payload, bool record)
    : Batch(std::move(mirrors), first_numbers(payload->tables.size()),
            std::vector(payload->tables.size(), Mode::kSum),
            {payload->keys, payload->offsets.data(), nullptr, 1}, std::nullopt,
            record ? Staging::kNone : Staging::kRead, record) {
  payload_ = std::move(payload);
  lay_out();
}

std::vector<size_t> Batch::costs() const {
  std::vector<size_t> costs;
  // Capped, since most of a part's work is serial: it must not be left to run alone.
  for (const Part& part : parts_) costs.push_back(std::min(part.terms * kTermCost, 3 * kTaskCost));
  return costs;
}

// Makes each feature's slots number the part's keys.
void Batch::join(Part& part) {
  part.terms = 0;
  for (size_t i : part.members) part.terms += bags_[i].terms();
  if (part.terms > kMaxBatch) {
    throw Fault{"batch_size", 0, 0, static_cast<int64_t>(part.terms), kMaxBatch};
  }
  if (part.members.size() == 1) {
    part.tally->keys = std::move(bags_[part.members[0]].distinct.keys);
    return;
  }
  Buffer<int64_t> all;
  for (size_t i : part.members) {
    for (int64_t key : bags_[i].distinct.keys) all.push_back(key);
  }
  Distinct joint(all);
  const uint32_t* renumbered = joint.slots.data();
  for (size_t i : part.members) {
    for (uint32_t& slot : bags_[i].distinct.slots) slot = renumbered[slot];
    renumbered += bags_[i].distinct.keys.size();
  }
  part.tally->keys = std::move(joint.keys);
}

void Batch::locate(Part& part) {
  Tally& tally = *part.tally;
  const Rows& rows = part.mirror->table->rows;
  tally.rows.resize(tally.keys.size());
  tally.epoch = rows.epoch();
  rows.find(tally.keys, tally.rows.data());
  part.staging.survey(tally.rows);
}

void Batch::lay_out() {
  Layout arena = Layout::with_jobs(parts_.size() + jobs_.size()), vectors(0);
  terms_ = 0;
  for (Part& part : parts_) {
    Job& job = part.job;
    part.staging.lay_out_places(arena, job);
    job.groups = part.tally->keys.size();
    job.first = job.target = vectors.take(job.groups * job.dim);
    bool scaled = false;
    for (size_t i : part.members) {
      const Bags& bags = bags_[i];
      jobs_[i].starts = bags.starts.empty() ? 0 : arena.take(bags.count + 1);
      jobs_[i].sources = arena.take(bags.terms());
      jobs_[i].scales = bags.scales.empty() ? 0 : arena.take(bags.terms());
      jobs_[i].positions = payload_ ? arena.take(bags.terms()) : 0;
      jobs_[i].first_term = std::exchange(terms_, terms_ + bags.terms());
      scaled |= !bags.scales.empty();
    }
    if (!record_) continue;
    job.starts = arena.take(job.groups + 1);
    job.sources = arena.take(part.terms);
    job.scales = scaled ? arena.take(part.terms) : 0;
  }
  rows_at_ = arena.size();
  for (Part& part : parts_) part.staging.lay_out_rows(arena, part.job);
  words_ = arena.size();
  floats_ = vectors.size();
}

bool Batch::stage(Arena arena) {
  if (staged_) throw std::invalid_argument("the batch is staged already");
  if (arena.size < Layout::with_jobs(parts_.size() + jobs_.size()).size()) return false;
  arena.clear_jobs(parts_.size() + jobs_.size());
  const TableLock lock(tables_of(mirrors_), TableLock::kRead);
  for (Part& part : parts_) {
    const Rows& rows = part.mirror->table->rows;
    part.mirror->tier.follow(rows);
    if (part.staging.is_stale() || rows.epoch() != part.tally->epoch) locate(part);
  }
  lay_out();
  if (arena.size < words_) return false;
  staged_ = true;
  const size_t n = parts_.size();
  std::vector<size_t> both = costs();
  for (size_t p = 0; p < n && record_; ++p) both.push_back(both[p]);
  run_jobs(both, [&](size_t p) {
    if (p >= n) return write_terms(parts_[p - n], arena);
    Part& part = parts_[p];
    blaming(part.members[0],
            [&] { part.staging.fill(part.tally->keys, part.tally->rows, arena, part.job); });
    arena.put(p, part.job);
    write_bags(part, arena);
  });
  return true;
}

void Batch::write_bags(const Part& part, Arena arena) const {
  for (size_t i : part.members) {
    const Bags& bags = bags_[i];
    Job job = part.job;
    job.groups = payload_ ? bags.terms() : bags.count;
    job.positions = jobs_[i].positions;
    job.starts = jobs_[i].starts;
    job.sources = jobs_[i].sources;
    job.scales = jobs_[i].scales;
    job.mode = jobs_[i].mode;
    job.column = jobs_[i].column;
    job.first_term = jobs_[i].first_term;
    std::ranges::copy(bags.starts, arena.at<uint32_t>(job.starts));
    std::ranges::copy(bags.distinct.slots, arena.at<uint32_t>(job.sources));
    std::ranges::copy(bags.scales, arena.at<float>(job.scales));
    if (payload_) {
      std::copy_n(payload_->positions.data() + payload_->offsets[i], bags.terms(),
                  arena.at<int32_t>(job.positions));
    }
    arena.put(parts_.size() + i, job);
  }
}

// A stable counting sort, so that a key's terms are summed in the order in which the host would.
void Batch::write_terms(const Part& part, Arena arena) const {
  const size_t n = part.tally->keys.size();
  const Buffer<int64_t>& counts = part.tally->counts = Buffer<int64_t>(n, 0);
  for (size_t i : part.members) {
    for (uint32_t slot : bags_[i].distinct.slots) ++counts[slot];
  }
  uint32_t* starts = arena.at<uint32_t>(part.job.starts);
  uint32_t* sources = arena.at<uint32_t>(part.job.sources);
  float* scales = arena.at<float>(part.job.scales);
  uint32_t* next = starts + 1;  // Each cursor ends where the next key starts.
  starts[0] = 0;
  for (size_t k = 0, start = 0; k < n; start += counts[k++]) next[k] = start;
  for (size_t i : part.members) {
    const Bags& bags = bags_[i];
    const uint32_t* slots = bags.distinct.slots.data();
    const int32_t* given = payload_ ? payload_->positions.data() + payload_->offsets[i] : nullptr;
    for (size_t bag = 0, source = jobs_[i].column; bag < bags.count; ++bag, source += width_) {
      for (size_t term = bags.start(bag), end = bags.start(bag + 1); term < end; ++term) {
        const uint32_t position = next[slots[term]]++;
        sources[position] = given ? given[term] : source;
        if (scales) scales[position] = bags.scales.empty() ? 1 : bags.scales[term];
      }
    }
  }
  if (!payload_) return;
  const size_t i = part.members[0];  // Each term stands for all of its sender's occurrences.
  for (size_t term = 0; term < part.terms; ++term) {
    counts[bags_[i].distinct.slots[term]] += payload_->counts[payload_->offsets[i] + term] - 1;
  }
}

void Batch::weight_backward(const float* dots, float* out) const {
  std::fill_n(out, keys_, 0.0f);
  for (size_t i = 0; i < bags_.size(); ++i) {
    const Bags& bags = bags_[i];
    if (bags.scales.empty()) continue;
    for (size_t bag = 0; bag < bags.count; ++bag) {
      add_weight_grads(bags, bag, static_cast<Mode>(jobs_[i].mode), dots + jobs_[i].first_term,
                       out);
    }
  }
}

}  // namespace longtail::device
