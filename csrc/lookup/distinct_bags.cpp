#include "lookup/distinct_bags.h"

#include <numeric>

#include "base/threads.h"

namespace longtail {
namespace {

bool has_lone_keys(const Bags& bags) {
  uint32_t lengths_or = 0;
  for (size_t i = 1; i < bags.starts.size(); ++i) lengths_or |= bags.starts[i] - bags.starts[i - 1];
  return lengths_or <= 1 && std::ranges::all_of(bags.scales, [](float x) { return x == 1; });
}

Buffer<uint32_t> counting_to(size_t n) {
  Buffer<uint32_t> numbers(n);
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

// Leaves a bag for each key, and then an empty one if there was any. Returns each row's.
Buffer<uint32_t> remove_repeats(Bags& bags) {
  const uint32_t keys = bags.distinct.keys.size();
  bags.counts = bags.counted();
  Buffer<uint32_t> slots = std::exchange(bags.distinct.slots, counting_to(keys));
  if (!bags.starts.empty()) {
    slots.push_back(0);  // The last rows read it, if they are empty.
    Buffer<uint32_t> by_row(bags.count);
    for (size_t row = 0; row < by_row.size(); ++row) {
      const uint32_t start = bags.starts[row], has_key = start - bags.starts[row + 1];
      by_row[row] =
          (slots[start] & has_key) | (keys & ~has_key);  // A branch would be mispredicted.
    }
    slots = std::move(by_row);
    bags.starts = counting_to(keys + 2);
    bags.starts[keys + 1] = keys;
  }
  bags.count = keys + !bags.starts.empty();
  bags.scales = {};
  return slots;
}

}  // namespace

DistinctBags::DistinctBags(const Jagged& input, std::span<const size_t> features,
                           std::span<const Mode> modes)
    : rows_(input.bags), fields_(features.size()) {
  parallel_for(features.size(), 8 * rows_, [&](size_t begin, size_t end) {
    for (size_t i = begin; i < end; ++i) {
      const auto bags = std::make_shared<Bags>(input, features[i], modes[i], std::nullopt);
      Buffer<uint32_t> slots = has_lone_keys(*bags) ? remove_repeats(*bags) : counting_to(rows_);
      fields_[i] = {modes[i], bags, std::move(slots), 0, bags->count};
    }
  });
  for (Field& field : fields_) field.first = std::exchange(size_, size_ + field.size);
}

DistinctBags::DistinctBags(const DistinctBags& whole, size_t begin, size_t end,
                           Buffer<int64_t>& places)
    : rows_(end - begin) {
  Buffer<int64_t> had(rows_);
  for (const Field& field : whole.fields_) {
    std::copy_n(&field.slots[begin], rows_, had.begin());
    Distinct own(had);
    fields_.push_back({field.mode, nullptr, std::move(own.slots), size_, own.keys.size()});
    size_ += own.keys.size();
    for (const int64_t slot : own.keys) places.push_back(field.first + slot);
  }
}

}  // namespace longtail
