#include "features/column.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <tuple>
#include <utility>

#include "keys/text.h"

namespace longtail::features {
namespace {

constexpr int64_t kSecondsInDay = 86'400;

struct Format {
  std::string_view text;
  Column::Layout layout;
  int64_t extent = 0;
};

// A format that ends in a colon is followed by its parameters.
constexpr Format kFormats[] = {
    {"u", Column::kText},
    {"l", Column::kInt64},
    {"g", Column::kDouble},
    {"f", Column::kFloat},
    {"i", Column::kInt32},
    {"z", Column::kText},
    {"U", Column::kLargeText},
    {"Z", Column::kLargeText},
    {"vu", Column::kTextView},
    {"vz", Column::kTextView},
    {"w:", Column::kFixedText},
    {"n", Column::kNulls},
    {"b", Column::kBits},
    {"c", Column::kInt8},
    {"s", Column::kInt16},
    {"C", Column::kUint8},
    {"S", Column::kUint16},
    {"I", Column::kUint32},
    {"L", Column::kUint64},
    {"d:", Column::kDecimal},
    {"+l", Column::kList},
    {"+L", Column::kLargeList},
    {"+w:", Column::kFixedList},
    {"tdD", Column::kDays},
    {"tdm", Column::kTicks, 1'000},
    {"tss:", Column::kTicks, 1},
    {"tsm:", Column::kTicks, 1'000},
    {"tsu:", Column::kTicks, 1'000'000},
    {"tsn:", Column::kTicks, 1'000'000'000},
};

std::pair<Column::Layout, int64_t> read_format(std::string_view format) {
  for (const auto& [text, layout, extent] : kFormats) {
    if (text.back() == ':' ? !format.starts_with(text) : format != text) continue;
    int first = 0, scale = -1, bits = 128;
    if (layout == Column::kFixedText || layout == Column::kFixedList) {
      std::sscanf(format.data() + text.size(), "%d", &first);
      return {layout, first};
    }
    if (layout != Column::kDecimal) return {layout, extent};
    std::sscanf(format.data(), "d:%d,%d,%d", &first, &scale, &bits);
    if (bits == 128 && scale >= 0 && scale <= 38) return {layout, scale};
  }
  return {Column::kUnknown, 0};
}

// Metadata is a count, then that many keys and values, each after its length.
bool is_extension(const char* metadata) {
  const auto take = [&] {
    int32_t word;
    std::memcpy(&word, std::exchange(metadata, metadata + sizeof word), sizeof word);
    return static_cast<size_t>(word);
  };
  for (size_t texts = metadata ? 2 * take() : 0; texts > 0; --texts) {
    const size_t size = take();
    if (std::string_view(metadata, size) == "ARROW:extension:name") return true;
    metadata += size;
  }
  return false;
}

std::string digits_of(__int128 value) {
  std::string text;
  for (__int128 rest = value; rest != 0 || text.empty(); rest /= 10) {
    text += static_cast<char>('0' + std::abs(static_cast<int>(rest % 10)));
  }
  if (value < 0) text += '-';
  std::reverse(text.begin(), text.end());
  return text;
}

}  // namespace

Column::Column(const ArrowSchema& schema, const ArrowArray& array)
    : size(array.length), offset(array.offset) {
  std::tie(layout, extent) = read_format(schema.format);
  if (is_extension(schema.metadata)) layout = kUnknown;
  if (size == 0 || array.null_count == array.length) layout = kNulls;
  if (layout == kNulls || layout == kUnknown) return;
  if (array.null_count != 0) validity = static_cast<const uint8_t*>(array.buffers[0]);
  if (layout != kFixedList) values = array.buffers[1];
  if (schema.dictionary) {
    index_layout = std::exchange(layout, kDictionary);
    child = std::make_shared<Column>(*schema.dictionary, *array.dictionary);
  } else if (layout == kText || layout == kLargeText) {
    // Arrow vouches for the last offset only, so the others are checked against it.
    bytes = static_cast<const char*>(array.buffers[2]);
    extent = layout == kText ? value<int32_t>(offset + size) : value<int64_t>(offset + size);
  } else if (layout == kTextView) {
    buffers = array.buffers + 2;
    extent = array.n_buffers - 3;
  } else if (layout == kList || layout == kLargeList || layout == kFixedList) {
    child = std::make_shared<Column>(*schema.children[0], *array.children[0]);
  }
}

Column Column::lists_of(Column flat, size_t rows, size_t width) {
  Column lists;
  lists.layout = kFixedList;
  lists.size = rows;
  lists.extent = width;
  lists.child = std::make_shared<Column>(std::move(flat));
  return lists;
}

Cell Column::rarer(size_t i) const {
  switch (layout) {
    case kNulls:
      return {};
    case kBits:
      return Cell::of_bool(value<uint8_t>(i / 8) >> i % 8 & 1);
    case kBools:
      return Cell::of_bool(value<uint8_t>(i));
    case kDouble:
      return Cell::of_real(Cell::kDouble, value<double>(i));
    case kDecimal:
      return decimal(i);
    case kDays:
      return {.kind = Cell::kTime, .integer = value<int32_t>(i) * kSecondsInDay};
    case kTicks: {
      const int64_t ticks = value<int64_t>(i);
      const auto micros = double(in_micros((ticks % extent + extent) % extent, extent));
      return {.kind = Cell::kTime, .integer = floor_div(ticks, extent), .real = micros};
    }
    case kLargeText:
      return text<int64_t>(i);
    case kFixedText:
      return Cell::of_text(static_cast<const char*>(values) + i * extent, extent);
    case kTextView:
      return view(i);
    case kList:
      return list(value<int32_t>(i), value<int32_t>(i + 1));
    case kLargeList:
      return list(value<int64_t>(i), value<int64_t>(i + 1));
    case kFixedList:
      return list(i * extent, (i + 1) * extent);
    case kDictionary: {
      const auto index = static_cast<uint64_t>(integer(index_layout, i).integer);
      return index < child->size ? child->at(index) : Cell{.kind = Cell::kOther};
    }
    default:
      return integer(layout, i);
  }
}

Cell Column::integer(Layout type, size_t i) const {
  switch (type) {
      // clang-format off
    case kInt8: return Cell::of_integer(value<int8_t>(i));
    case kInt16: return Cell::of_integer(value<int16_t>(i));
    case kInt32: return Cell::of_integer(value<int32_t>(i));
    case kInt64: return Cell::of_integer(value<int64_t>(i));
    case kUint8: return Cell::of_integer(value<uint8_t>(i));
    case kUint16: return Cell::of_integer(value<uint16_t>(i));
    case kUint32: return Cell::of_integer(value<uint32_t>(i));
    case kUint64: return Cell::of_integer(value<uint64_t>(i));
    default: return {.kind = Cell::kOther};
      // clang-format on
  }
}

Cell Column::list(int64_t begin, int64_t end) const {
  const bool inside = begin >= 0 && begin <= end && static_cast<size_t>(end) <= child->size;
  return inside ? Cell::of_list(child.get(), begin, end - begin) : Cell{.kind = Cell::kOther};
}

// A view is four words: the length, then 12 bytes of text or else a prefix, a buffer and a start.
Cell Column::view(size_t i) const {
  const int64_t length = value<int32_t>(4 * i);
  if (length < 0) return {.kind = Cell::kOther};
  if (length <= 12) return Cell::of_text(static_cast<const char*>(values) + 16 * i + 4, length);
  const int64_t buffer = value<int32_t>(4 * i + 2), start = value<int32_t>(4 * i + 3);
  if (buffer < 0 || buffer >= extent || start < 0 ||
      start + length > static_cast<const int64_t*>(buffers[extent])[buffer]) {
    return {.kind = Cell::kOther};
  }
  return Cell::of_text(static_cast<const char*>(buffers[buffer]) + start, length);
}

Cell Column::decimal(size_t i) const {
  __int128 unit = 1;
  for (int64_t digit = 0; digit < extent; ++digit) unit *= 10;
  const auto scaled = value<__int128>(i);
  const double real = static_cast<double>(scaled) / static_cast<double>(unit);
  if (scaled % unit != 0) return Cell::of_real(Cell::kDouble, real);
  return {.kind = Cell::kInteger, .integer = text_key(digits_of(scaled / unit)), .real = real};
}

}  // namespace longtail::features
