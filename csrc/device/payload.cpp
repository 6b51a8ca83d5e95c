#include "device/payload.h"

#include <algorithm>
#include <numeric>
#include <stdexcept>

#include "keys/distinct.h"

namespace longtail::device {
namespace {

template <class Work>
void for_each_table(const Payload& payload, const Work& work) {
  std::vector<size_t> costs;
  for (size_t i = 0; i < payload.tables.size(); ++i)
    costs.push_back(payload.keys_of(i).size() * 16);
  run_jobs(costs, work);
}

std::vector<Job> jobs_for_sums(const Payload& payload, Layout& layout) {
  std::vector<Job> jobs(payload.tables.size());
  for (size_t i = 0; i < jobs.size(); ++i) {
    jobs[i].dim = payload.dims[i];
    jobs[i].groups = payload.keys_of(i).size();
    jobs[i].places = layout.take(jobs[i].groups);
    jobs[i].sources = layout.take(jobs[i].groups);
    jobs[i].positions = layout.take(jobs[i].groups);
  }
  return jobs;
}

}  // namespace

void lend(const Mirrors& mirrors, const Payload& payload, uint64_t address) {
  for_each_table(payload, [&](size_t i) {
    const Rows& held = mirrors[i]->table->rows;
    const std::span<const int64_t> keys = payload.keys_of(i);
    const Buffer<uint32_t> rows(keys.size());
    if (keys.size() - held.find(keys, rows.data()) != held.size()) {
      throw std::invalid_argument("the copy has rows that the payload lacks");
    }
    size_t end = 0;
    for (uint32_t row : rows) end = std::max<size_t>(end, row == kNoRow ? 0 : row + 1);
    BorrowedRows borrowed = {address, held.revision(), Buffer<int32_t>(end, kNowhere)};
    for (size_t k = 0; k < rows.size(); ++k) {
      if (rows[k] != kNoRow) borrowed.places[rows[k]] = payload.positions[payload.offsets[i] + k];
    }
    mirrors[i]->borrowed = std::move(borrowed);
  });
}

size_t words_for_sums(const Payload& payload) {
  Layout layout = Layout::with_jobs(payload.tables.size());
  jobs_for_sums(payload, layout);
  return layout.size();
}

void stage_sums(const Mirrors& mirrors, const Payload& payload, Arena arena) {
  Layout layout = Layout::with_jobs(payload.tables.size());
  std::vector<Job> jobs = jobs_for_sums(payload, layout);
  if (arena.size < layout.size()) throw std::invalid_argument("the arena is too small");
  for_each_table(payload, [&](size_t i) {
    const Pending& pending = mirrors[i]->pending;
    const std::span<const int64_t> keys = payload.keys_of(i);
    const size_t n = pending.size();
    if (!pending.tally || n != keys.size()) throw std::invalid_argument("the keys do not fit");
    const Buffer<int64_t> both(2 * n);
    std::ranges::copy(keys, std::ranges::copy(pending.tally->keys, both.begin()).out);
    const Distinct joint(both);  // The tally's keys are distinct, so they keep their positions.
    if (joint.keys.size() != n) throw std::invalid_argument("the keys do not fit");
    Job& job = jobs[i];
    job.tier = pending.address;  // The sums stand in for a tier, with a slot for each key.
    job.stride = job.dim;
    std::iota(arena.at<int32_t>(job.places), arena.at<int32_t>(job.places) + n, 0);
    std::copy_n(joint.slots.data() + n, n, arena.at<uint32_t>(job.sources));
    std::copy_n(payload.positions.data() + payload.offsets[i], n, arena.at<int32_t>(job.positions));
    arena.put(i, job);
  });
}

}  // namespace longtail::device
