#include "features/regroup.h"

#include <algorithm>
#include <stdexcept>

#include "base/fault.h"

namespace longtail::features {

Regrouped from_coordinates(std::span<const int64_t> keys, const int64_t* rows, size_t bags,
                           std::optional<Fallback> fallback) {
  const Buffer<int64_t> own(std::span(rows, keys.size()));  // Checked once, so it must not change.
  Regrouped out{Buffer<int64_t>(keys.size()), Buffer<int64_t>(bags + 2, 0),
                Buffer<int64_t>(keys.size())};
  // A counting sort. Counting two ahead leaves each bag's start in place once it is filled.
  for (size_t i = 0; i < keys.size(); ++i) {
    if (static_cast<uint64_t>(own[i]) >= bags) throw std::invalid_argument("there is no such bag");
    ++out.offsets[own[i] + 2];
  }
  for (size_t bag = 2; bag < bags + 2; ++bag) out.offsets[bag] += out.offsets[bag - 1];
  for (size_t i = 0; i < keys.size(); ++i) {
    const int64_t place = out.offsets[own[i] + 1]++;
    out.keys[place] = keys[i];
    out.positions[place] = i;
  }
  out.offsets.resize(bags + 1);
  if (!fallback) return out;
  Regrouped filled = from_offsets(out.keys, out.offsets, *fallback);
  out.positions.push_back(keys.size());
  for (int64_t& position : filled.positions) position = out.positions[position];
  return filled;
}

Regrouped from_offsets(std::span<const int64_t> keys, std::span<const int64_t> offsets,
                       Fallback fallback) {
  const auto size = static_cast<int64_t>(keys.size());
  Regrouped out{Buffer<int64_t>(size + offsets.size()), Buffer<int64_t>(offsets.size()),
                Buffer<int64_t>(size + offsets.size())};
  int64_t n = out.offsets[0] = 0;
  for (int64_t bag = 1, begin = 0; bag < std::ssize(offsets); ++bag) {
    const int64_t end = offsets[bag], first = n;
    if (end > size) throw Fault{"offset_past_end", 0, bag, end, size};
    if (end < begin) throw Fault{"offset_falls", 0, bag, end, begin};
    for (; begin < end; ++begin) {
      out.positions[n] = begin;
      out.keys[n] = keys[begin];
      n += out.keys[n] != fallback.padding;
    }
    out.keys[n] = fallback.key;
    out.positions[n] = size;
    out.offsets[bag] = n += n == first;
  }
  out.keys.resize(n);
  out.positions.resize(n);
  return out;
}

}  // namespace longtail::features
