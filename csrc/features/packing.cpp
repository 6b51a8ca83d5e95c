#include "features/packing.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

namespace longtail::features {
namespace {

constexpr size_t kHeader = 8;
constexpr size_t kLong = 63;  // The tag of a bag whose count follows.

template <class T>
T load(const char* at) {
  T value;
  std::memcpy(&value, at, sizeof value);
  return value;
}

template <class T>
char* store(char* at, T value) {
  std::memcpy(at, &value, sizeof value);
  return at + sizeof value;
}

void expect(bool condition) {
  if (!condition) [[unlikely]]
    throw std::invalid_argument("the packed rows are damaged");
}

// log2 of the bytes that hold any of the keys. Buckets and serial numbers need few.
int narrowest(std::span<const int64_t> keys) {
  uint64_t bits = 0;
  for (const int64_t key : keys) bits |= key ^ key >> 63;
  return (bits >> 7 != 0) + (bits >> 15 != 0) + (bits >> 31 != 0);
}

char* pack_extras(const BagsView& bags, size_t first, size_t count, char* at) {
  if (bags.weights)
    at = std::copy_n(reinterpret_cast<const char*>(bags.weights + first), 4 * count, at);
  for (size_t i = first; bags.text_offsets && i < first + count; ++i) {
    const size_t size = bags.text_offsets[i + 1] - bags.text_offsets[i];
    at = std::copy_n(bags.text + bags.text_offsets[i], size, store<uint32_t>(at, size));
  }
  return at;
}

const char* unpack_extras(const char* at, const char* end, size_t first, size_t count,
                          bool weighted, bool has_text, Encoded& out) {
  if (weighted) {
    expect(4 * count <= static_cast<size_t>(end - at));
    std::memcpy(out.weights.data() + first, at, 4 * count);
    at += 4 * count;
  }
  for (size_t i = 0; has_text && i < count; ++i) {
    expect(end - at >= 4 && load<uint32_t>(at) <= end - at - 4);
    const char* stop = at + 4 + load<uint32_t>(at);
    for (at += 4; at < stop; ++at) out.text.push_back(*at);
    out.text_offsets.push_back(out.text.size());
  }
  return at;
}

}  // namespace

Packed pack(const BagsView& bags, std::span<const RowMatrix<const uint8_t>> matrices) {
  const size_t rows = bags.rows;
  size_t fixed = kHeader;
  for (const auto& matrix : matrices) fixed += matrix.row_bytes;
  Buffer<int64_t> sizes(rows, fixed + bags.features), counts(rows, 0);
  std::vector<int> widths(bags.features);
  for (size_t feature = 0; feature < bags.features; ++feature) {
    const int64_t* offsets = bags.offsets + feature * rows;
    widths[feature] = narrowest(bags.keys.subspan(offsets[0], offsets[rows] - offsets[0]));
    const uint32_t each = (1 << widths[feature]) + 4 * !!bags.weights + 4 * !!bags.text_offsets;
    for (size_t row = 0; row < rows; ++row) {
      const auto count = static_cast<uint32_t>(offsets[row + 1] - offsets[row]);
      counts[row] += count;
      sizes[row] += uint64_t{count} * each + (count >= uint32_t{kLong} ? 4u : 0u);
    }
    for (size_t row = 0; bags.text_offsets && row < rows; ++row) {
      sizes[row] += bags.text_offsets[offsets[row + 1]] - bags.text_offsets[offsets[row]];
    }
  }
  Packed out;
  out.starts.resize(rows + 1);
  out.starts[0] = 0;
  for (size_t row = 0; row < rows; ++row) {
    if (sizes[row] > UINT32_MAX) throw std::length_error("a row is too large to pack");
    out.starts[row + 1] = out.starts[row] + sizes[row];
  }
  out.bytes.resize(out.starts[rows] + kPackingSlack);
  // A key is stored whole and then partly overwritten, so a row's header is written last.
  constexpr size_t kTile = 64;
  const bool extras = bags.weights || bags.text_offsets, any_keys = !bags.keys.empty();
  for (size_t first = 0; first < rows; first += kTile) {
    const size_t n = std::min(kTile, rows - first);
    char* cursors[kTile];
    for (size_t i = 0; i < n; ++i) cursors[i] = &out.bytes[out.starts[first + i] + fixed];
    // Clearing brings the tile into the cache in order, which scattered stores would do slowly.
    std::fill(&out.bytes[out.starts[first]], &out.bytes[out.starts[first + n]], 0);
    for (size_t feature = 0; feature < bags.features; ++feature) {
      const int64_t *offsets = bags.offsets + feature * rows + first, *keys = bags.keys.data();
      const size_t width = widths[feature], last_key = bags.keys.size() - 1;
      for (size_t i = 0; first + 2 * kTile < rows && i < kTile; i += 8) {
        __builtin_prefetch(offsets + kTile + i);
        __builtin_prefetch(keys + std::min<size_t>(offsets[n] + i, bags.keys.size()));
      }
      for (size_t i = 0; i < n; ++i) {
        const size_t begin = offsets[i], count = offsets[i + 1] - begin;
        char* at = store<uint8_t>(cursors[i], std::min(count, kLong) << 2 | width);
        if (count <= 1 && any_keys) [[likely]] {  // Missing or not costs no branch.
          store(at, keys[std::min(begin, last_key)]);
          at += count << width;
        } else {
          if (count >= kLong) at = store<uint32_t>(at, count);
          for (size_t k = 0; k < count; ++k, at += 1 << width) store(at, keys[begin + k]);
        }
        cursors[i] = extras ? pack_extras(bags, begin, count, at) : at;
      }
    }
    for (size_t row = first; row < first + n; ++row) {
      char* at = store<uint32_t>(&out.bytes[out.starts[row]], sizes[row]);
      at = store<uint32_t>(at, counts[row]);
      for (const auto& [data, size] : matrices) at = std::copy_n(data + row * size, size, at);
    }
  }
  return out;
}

Buffer<int64_t> find_rows(std::string_view bytes, size_t rows) {
  expect(rows <= bytes.size());
  Buffer<int64_t> starts(rows);
  for (size_t row = 0, at = 0; row < rows; ++row) {
    expect(at + kHeader <= bytes.size());
    __builtin_prefetch(bytes.data() + at + 2048);
    starts[row] = at;
    at += load<uint32_t>(bytes.data() + at);
  }
  return starts;
}

size_t select(std::string_view bytes, const int64_t* starts, std::span<const bool> kept,
              Packed& out) {
  out.starts.push_back(0);
  for (size_t row = 0; row < kept.size(); ++row) {
    if (kept[row]) out.starts.push_back(out.starts.end()[-1] + starts[row + 1] - starts[row]);
  }
  out.bytes.resize(out.starts.end()[-1] + kPackingSlack);
  char* at = out.bytes.data();
  size_t keys = 0;
  for (size_t row = 0; row < kept.size(); ++row) {
    if (!kept[row]) continue;
    expect(static_cast<size_t>(starts[row + 1] - starts[row]) >= kHeader);
    keys += load<uint32_t>(bytes.data() + starts[row] + 4);
    at = std::copy(bytes.data() + starts[row], bytes.data() + starts[row + 1], at);
  }
  return keys;
}

Encoded unpack(std::string_view bytes, std::span<const int64_t> starts, size_t features,
               bool weighted, bool has_text, std::span<const RowMatrix<uint8_t>> matrices) {
  const size_t rows = starts.size();
  size_t fixed = kHeader, total = 0;
  for (const auto& matrix : matrices) fixed += matrix.row_bytes;
  Buffer<const char*> cursors(rows), ends(rows);
  for (size_t row = 0; row < rows; ++row) {
    constexpr size_t kAhead = 8, kLine = 64;
    for (size_t line = 0; row + kAhead < rows && line < 6; ++line) {
      const size_t ahead = static_cast<size_t>(starts[row + kAhead]) + line * kLine;
      __builtin_prefetch(bytes.data() + std::min(ahead, bytes.size()));
    }
    const auto start = static_cast<size_t>(starts[row]);
    expect(start < bytes.size() && bytes.size() - start >= fixed + kPackingSlack);
    const char* at = bytes.data() + start;
    const size_t size = load<uint32_t>(at), keys = load<uint32_t>(at + 4);
    expect(size >= fixed && keys <= size && size <= bytes.size() - start - kPackingSlack);
    total += keys;
    ends[row] = at + size;
    at += kHeader;
    for (const auto& [data, length] : matrices) {
      std::memcpy(data + row * length, at, length);
      at += length;
    }
    cursors[row] = at;
  }
  Encoded out;
  out.keys.resize(total + 1);
  out.offsets.resize(features * rows + 1);
  if (weighted) out.weights.resize(total + 1);
  if (has_text) out.text_offsets.push_back(0);
  int64_t *keys = out.keys.data(), *offset = out.offsets.data();
  size_t n = *offset = 0;
  for (size_t feature = 0; feature < features; ++feature) {
    for (size_t row = 0; row < rows; ++row) {
      const char* at = cursors[row];
      __builtin_prefetch(cursors[std::min(row + 16, rows - 1)] + 8);
      const uint8_t tag = *at++;
      size_t count = tag >> 2;
      if (count == kLong) count = load<uint32_t>(std::exchange(at, at + 4));
      const int width = tag & 3, unused = 64 - (8 << width);
      expect(static_cast<ptrdiff_t>(count << width) <= ends[row] - at && count <= total - n);
      const auto key = [&](size_t k) {
        return load<int64_t>(at + (k << width)) << unused >> unused;
      };
      keys[n] = key(0);
      for (size_t k = 1; k < count; ++k) keys[n + k] = key(k);
      at += count << width;
      if (weighted | has_text) at = unpack_extras(at, ends[row], n, count, weighted, has_text, out);
      cursors[row] = at;
      *++offset = n += count;
    }
  }
  out.keys.resize(n);
  if (weighted) out.weights.resize(n);
  return out;
}

}  // namespace longtail::features
