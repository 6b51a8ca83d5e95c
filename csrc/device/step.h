// The host's half of a step on a device. The table's own step still counts, admits and evicts.
#pragma once

#include <memory>
#include <vector>

#include "device/staging.h"
#include "table/step.h"

namespace longtail::device {

// Whether the device can apply this rule to the table: it has a tier and all of the gradient, which
// no clipping has spoilt, and the rows have this rule's state already.
bool can_update(const Mirror& mirror, const Rule& rule, const std::vector<double>& settings);

// Nothing else may write to the tables from construction to finish(). The arena has a Job for each.
class Step : public std::enable_shared_from_this<Step> {
 public:
  explicit Step(Mirrors mirrors);  // Finds the rows.
  Step(const Step&) = delete;

  size_t wanted(size_t number) const { return parts_[number].staging.wanted(); }
  size_t size() const { return parts_.size(); }
  size_t words() const { return words_; }
  size_t first_row_word() const { return rows_at_; }

  // Gives the tables their gradients' keys. Their next step then fills the arena instead of
  // updating rows, and the device must carry its Jobs out, even if that step throws.
  void hand_over(Arena arena);
  // After that step, or in place of it. Returns the tables that must be written back and then
  // evicted from, since one of their policies reads the vectors.
  std::vector<size_t> finish();

 private:
  struct Part {
    Staging staging;
    Gradient gradient;
    Job job = {};
    bool evicts_later = false;
  };
  void survey(size_t number);
  bool fill(size_t number, const StepSettings& settings, bool shrinks);

  Mirrors mirrors_;
  std::vector<Part> parts_;
  Arena arena_ = {};
  size_t words_ = 0, rows_at_ = 0;
};

}  // namespace longtail::device
