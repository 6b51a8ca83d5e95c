// The exact search for the rows that have the largest inner products with a query.
#pragma once

#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "serving/layer.h"

namespace longtail::serving {

struct Found {
  std::vector<std::pair<float, int64_t>> best;  // Scores and row numbers, the best first.
  size_t ahead = 0;                             // How many rows rank before the target.
};

// Of two rows with one score, the earlier ranks first. `hidden` are sorted row numbers to pass by.
Found search(Shape shape, const uint8_t* rows, size_t count, const float* query,
             std::span<const int64_t> hidden, size_t k, std::optional<size_t> target);

}  // namespace longtail::serving
