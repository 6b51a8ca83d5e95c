// The checks of a pooled lookup's input, on the host or for a device.
#pragma once

#include "base/fault.h"
#include "bindings/common.h"
#include "lookup/bags.h"

namespace longtail::bindings {

// Each feature's keys without duplicates. It serves only the array that it was made from.
struct DistinctKeys {
  DistinctKeys(Keys all, Array<const int64_t> offsets, size_t rows) : keys(all), bags(rows) {
    require(rows > 0 && offsets.size() % rows == 1 % rows, "offsets do not fit");
    const Jagged input = {span_of(keys), offsets.data(), nullptr, bags};
    const Outside outside;
    for (size_t feature = 0; feature * bags + 1 < offsets.size(); ++feature) {
      features.push_back(std::move(Bags(input, feature, Mode::kSum, std::nullopt).distinct));
    }
  }
  DistinctKeys(const DistinctKeys&) = delete;

  Keys keys;
  size_t bags;
  std::vector<Distinct> features;
};

inline Jagged checked_input(const std::vector<size_t>& features, const Keys& keys,
                            const Maybe<const int64_t>& offsets, const Maybe<const float>& weights,
                            size_t bags, const DistinctKeys* distinct) {
  require(!offsets || offsets->size() > 0, "offsets need their last element");
  const size_t all_bags = offsets ? offsets->size() - 1 : keys.size();
  if (bags > kMaxBatch) throw Fault{"batch_size", 0, 0, static_cast<int64_t>(bags), kMaxBatch};
  for (size_t feature : features) {
    require(bags == 0 || feature < all_bags / bags, "a feature is past the input's end");
  }
  Jagged input = {span_of(keys), offsets ? offsets->data() : nullptr, data_of(weights, keys.size()),
                  bags};
  if (distinct && distinct->keys.data() == keys.data() && distinct->bags == bags) {
    input.distinct = distinct->features;
  }
  return input;
}

}  // namespace longtail::bindings
