#include "exchange/payload.h"

#include <algorithm>
#include <map>

#include "base/fault.h"

namespace longtail::exchange {

device::Payload payload_of(std::span<const Message> messages, const Apart& apart) {
  device::Payload payload;
  std::map<uint32_t, std::vector<std::pair<Section, size_t>>> by_table;  // With their positions.
  size_t keys = 0, floats = 0;
  for (const Message message : messages) {
    const size_t before = floats;
    for (const Section& section : sections_of(message)) {
      if (!apart.has(section.table) || section.kind == Head::kProposal) continue;
      if (!section.keys) throw Fault{"bad_message"};
      by_table[section.table].emplace_back(section, floats);
      keys += section.size;
      floats += size_t{section.size} * apart.dims[section.table];
    }
    payload.sizes.push_back(floats - before);
  }
  if (floats > INT32_MAX) throw Fault{"batch_size", 0, 0, static_cast<int64_t>(floats), INT32_MAX};
  payload.keys.resize(keys);
  payload.counts = Buffer<int64_t>(keys, 0);
  payload.positions.resize(keys);
  payload.offsets = {0};
  for (size_t at = 0; const auto& [table, sections] : by_table) {
    const size_t dim = apart.dims[table];
    for (const auto& [section, first] : sections) {
      for (size_t i = 0; i < section.size; ++i, ++at) {
        payload.keys[at] = section.keys[i];
        payload.positions[at] = first + i * dim;
        if (section.counts) payload.counts[at] = section.count(i);
      }
    }
    payload.tables.push_back(table);
    payload.dims.push_back(dim);
    payload.offsets.push_back(at);
  }
  return payload;
}

}  // namespace longtail::exchange
