// The optimizer step: the one place where training changes tables.
#pragma once

#include <span>
#include <vector>

#include "table/table.h"

namespace longtail {

// Rules with state square their gradient, and an infinite square would turn a row into NaN. SGD has
// the same limit, since larger ones times its rate could add up to infinity.
constexpr float kLargestToSquare = 1e18f;

struct StepSettings {
  const Rule* rule;
  std::vector<double> settings;
  float weight_decay;
  bool maximize;
  float shrink;  // 0, or else the rule must have `rates`.
  int64_t shrink_every;
  int64_t repeats;  // How often this step's data has come before. If it has, no row's count rises.
};

// Applies and consumes the gradient of each table, which must be distinct and locked for writing.
// If one is not finite, it discards them all, writes nothing and throws a Fault.
void step(std::span<Table* const> tables, std::span<const StepSettings* const> settings);

}  // namespace longtail
