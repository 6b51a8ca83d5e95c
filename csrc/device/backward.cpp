#include "device/backward.h"

#include <algorithm>

namespace longtail::device {
namespace {

constexpr uint64_t kNoEpoch = UINT64_MAX;  // Rows of this epoch are found anew.

}  // namespace

Backward::Backward(const Batch& batch, const Mirrors& mirrors, const std::vector<bool>& trainable) {
  const TableLock refuses_closed(tables_of(mirrors), TableLock::kRead);
  const size_t n = batch.parts().size();
  Layout arena = Layout::with_jobs(n), buffer(0);
  bool merges = false;
  for (const Batch::Part& seen : batch.parts()) {
    const size_t i = seen.members[0];
    parts_.push_back({trainable[i] ? mirrors[i] : nullptr, seen.tally, seen.job, {}});
    Part& part = parts_.back();
    if (part.mirror && part.mirror->pending.tally) {
      merge(part);
      part.job.positions = arena.take(part.positions.size());
      merges = true;
    }
    part.job.total = part.tally->keys.size();
    part.job.target = buffer.take(part.job.total * part.job.dim);
    if (!mirrors[i]->keeps_sums()) host_floats_ = buffer.size();
  }
  floats_ = buffer.size();
  words_ = merges ? arena.size() : 0;
}

void Backward::merge(Part& part) {
  const Pending& pending = part.mirror->pending;
  const Tally &before = *pending.tally, &added = *part.tally;
  const size_t old = before.keys.size(), n = added.keys.size();
  const Buffer<int64_t> both(old + n);
  std::ranges::copy(added.keys, std::ranges::copy(before.keys, both.begin()).out);
  Distinct joint(both);  // The earlier keys are distinct, so they keep their positions.
  auto sum = std::make_shared<Tally>();
  sum->counts = Buffer<int64_t>(joint.keys.size(), 0);
  sum->rows.resize(joint.keys.size());
  sum->keys = std::move(joint.keys);
  sum->epoch = before.epoch == added.epoch ? added.epoch : kNoEpoch;
  std::ranges::copy(before.counts, sum->counts.begin());
  std::ranges::copy(before.rows, sum->rows.begin());
  part.positions = Buffer<uint32_t>({joint.slots.data() + old, n});
  for (size_t k = 0; k < n; ++k) {
    sum->counts[part.positions[k]] += added.counts[k];
    sum->rows[part.positions[k]] = added.rows[k];
  }
  part.tally = std::move(sum);
  part.job.sums = pending.address;
  part.job.scale = pending.scale;
  part.job.carried = old;
}

void Backward::stage(Arena arena) const {
  for (size_t p = 0; p < parts_.size(); ++p) {
    arena.put(p, parts_[p].job);
    std::ranges::copy(parts_[p].positions, arena.at<uint32_t>(parts_[p].job.positions));
  }
}

void Backward::commit(uint64_t address) const {
  for (const Part& part : parts_) {
    const size_t first = part.job.target;
    if (part.mirror) part.mirror->pending = {part.tally, address + first * sizeof(float), first, 1};
  }
}

}  // namespace longtail::device
