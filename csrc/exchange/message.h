// The bytes that travel between a table's shards and those who train it. They never reach a file.
//
// A message is a run of sections. A section is a Head and then the columns of its kind, each padded
// to 8 bytes.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "base/buffer.h"

namespace longtail::exchange {

using Message = std::span<const char>;  // At an address that is a multiple of 8.

struct Head {
  enum Kind : uint32_t {
    kAsk,       // keys
    kAnswer,    //       counts (-1: no row), vectors
    kGradient,  // keys, counts,              sums
    kProposal,  // keys, whether forced,      starting vectors
  } kind;
  uint32_t table;  // Its position in a list that both ends have.
  uint32_t dim;
  uint32_t size;

  size_t bytes() const;  // Of the whole section.
  bool operator==(const Head&) const = default;
};

// A column that the kind lacks is null. Only a Parcel's own sections may be written to.
struct Section : Head {
  int64_t count(size_t i) const { return std::clamp<int64_t>(counts[i], 0, UINT32_MAX); }

  int64_t* keys;
  int64_t* counts;
  float* values;
};

// The tables whose vectors and sums go from device to device, as a Payload. Their answers and
// gradients have a dim of 0.
struct Apart {
  bool has(size_t table) const { return table < dims.size() && dims[table] > 0; }
  uint32_t dim_sent(size_t table, size_t dim) const { return has(table) ? 0 : dim; }

  std::vector<uint32_t> dims;  // For each table, its dim if it is one of them. Else 0, or missing.
};

// Throws the Fault "bad_message" unless the message is whole sections.
std::vector<Section> sections_of(Message message);

// A message for each receiver, end to end.
struct Parcel {
  // Writes the heads. The caller fills in the columns.
  explicit Parcel(const std::vector<std::vector<Head>>& heads);

  Buffer<char> data;
  std::vector<size_t> sizes;
  std::vector<std::vector<Section>> sections;
};

}  // namespace longtail::exchange
