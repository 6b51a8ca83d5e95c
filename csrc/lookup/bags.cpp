#include "lookup/bags.h"

#include <algorithm>
#include <cmath>

#include "base/fault.h"

namespace longtail {
namespace {

// Finds the first offset that is wrong.
[[noreturn]] void refuse_offsets(const Jagged& input, size_t from) {
  const auto size = static_cast<int64_t>(input.keys.size());
  for (size_t i = from; i <= from + input.bags; ++i) {
    const int64_t offset = input.offsets[i], floor = i > from ? input.offsets[i - 1] : 0;
    if (offset > size) throw Fault{"offset_past_end", 0, static_cast<int64_t>(i), offset, size};
    if (offset < floor) throw Fault{"offset_falls", 0, static_cast<int64_t>(i), offset, floor};
  }
  throw Fault{"batch_size", 0, 0, size, kMaxBatch};
}

}  // namespace

size_t Jagged::keys_in(size_t feature) const {
  if (!offsets) return bags;
  const int64_t* own = offsets + feature * bags;
  return std::min(static_cast<size_t>(own[bags]) - static_cast<size_t>(own[0]), keys.size());
}

Bags::Bags(const Jagged& input, size_t feature, Mode mode, std::optional<int64_t> padding)
    : count(input.bags), first(feature * input.bags) {
  if (input.offsets) read_offsets(input, feature);
  std::span<const int64_t> keys = input.keys.subspan(first, start(count));
  Buffer<int64_t> unpadded;
  if (padding && std::find(keys.begin(), keys.end(), *padding) != keys.end()) {
    keys = unpadded = drop_padding(keys, *padding);
  }
  if (feature < input.distinct.size() && input.distinct[feature].slots.size() == keys.size()) {
    distinct.keys = Buffer<int64_t>(std::span<const int64_t>(input.distinct[feature].keys));
    distinct.slots = Buffer<uint32_t>(std::span<const uint32_t>(input.distinct[feature].slots));
  } else {
    distinct = Distinct(keys);
  }
  if (input.weights && mode != Mode::kMax) {
    scales.resize(terms());
    for (size_t i = 0; i < terms(); ++i) scales[i] = input.weights[input_position(i)];
  }
  if (mode == Mode::kMean || mode == Mode::kSqrtn) divide(mode);
}

Buffer<int64_t> Bags::counted() const {
  Buffer<int64_t> found(distinct.keys.size(), 0);
  for (const uint32_t slot : distinct.slots) ++found[slot];
  return found;
}

void Bags::read_offsets(const Jagged& input, size_t feature) {
  const int64_t* offsets = input.offsets + feature * count;
  const size_t n = count + 1;
  const uint64_t base = first = offsets[0];
  Buffer<uint32_t> copy(n);
  uint32_t* out = copy.data();
  // Branch-free passes, which vectorise. Only the copy is trusted from here on.
  uint64_t high_bits = 0;
  for (size_t i = 0; i < n; ++i) {
    const uint64_t start = static_cast<uint64_t>(offsets[i]) - base;
    high_bits |= start;
    out[i] = static_cast<uint32_t>(start);
  }
  uint32_t lengths_or = 0, irregular = 0;
  for (size_t i = 1; i < n; ++i) {
    lengths_or |= out[i] - out[i - 1];
    irregular |= (out[i] - out[i - 1]) ^ 1;
  }
  if (high_bits >> 31 || lengths_or >> 31 || out[0] != 0 || base > input.keys.size() ||
      out[count] > input.keys.size() - base) {
    refuse_offsets(input, feature * count);
  }
  if (irregular) starts = std::move(copy);
}

Buffer<int64_t> Bags::drop_padding(std::span<const int64_t> keys, int64_t padding) {
  Buffer<int64_t> unpadded(keys.size());
  Buffer<uint32_t> new_starts(count + 1);
  kept.resize(keys.size());
  size_t n = new_starts[0] = 0;
  for (size_t bag = 0; bag < count; ++bag) {
    for (size_t i = start(bag), end = start(bag + 1); i < end; ++i) {
      kept[n] = i;
      unpadded[n] = keys[i];
      n += unpadded[n] != padding;
    }
    new_starts[bag + 1] = n;
  }
  starts = std::move(new_starts);
  unpadded.resize(n);
  return unpadded;
}

void Bags::divide(Mode mode) {
  if (scales.empty()) {
    uint32_t lengths_or = 0;
    for (size_t bag = 1; bag < starts.size(); ++bag) lengths_or |= starts[bag] - starts[bag - 1];
    if (lengths_or <= 1) return;  // Every divisor is 1, or divides nothing.
    scales = Buffer<float>(terms(), 1.0f);
  }
  factors.resize(count);
  for (size_t bag = 0; bag < count; ++bag) {
    const std::span weights(scales.data() + start(bag), scales.data() + start(bag + 1));
    double divisor = 0;
    for (double weight : weights) divisor += mode == Mode::kMean ? weight : weight * weight;
    if (mode == Mode::kSqrtn) divisor = std::sqrt(divisor);
    const double factor = divisor == 0 ? 0 : 1 / divisor;
    for (float& weight : weights) weight *= factor;
    factors[bag] = factor;
  }
}

}  // namespace longtail
