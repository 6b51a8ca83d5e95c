#include "features/tensors.h"

#include <algorithm>
#include <charconv>
#include <utility>

namespace longtail::features {
namespace {

// The fields of `InferTensorContents`.
enum Field { kBool = 1, kInt, kInt64, kUint, kUint64, kFp32, kFp64, kBytes };

struct Datatype {
  std::string_view name;
  Column::Layout layout;
  size_t bytes;
  Field field;
};

constexpr Datatype kDatatypes[] = {
    {"BYTES", Column::kCells, 0, kBytes},  {"FP32", Column::kFloat, 4, kFp32},
    {"INT64", Column::kInt64, 8, kInt64},  {"FP64", Column::kDouble, 8, kFp64},
    {"INT32", Column::kInt32, 4, kInt},    {"INT16", Column::kInt16, 2, kInt},
    {"INT8", Column::kInt8, 1, kInt},      {"UINT64", Column::kUint64, 8, kUint64},
    {"UINT32", Column::kUint32, 4, kUint}, {"UINT16", Column::kUint16, 2, kUint},
    {"UINT8", Column::kUint8, 1, kUint},   {"BOOL", Column::kBools, 1, kBool},
};

const Datatype* datatype_of(std::string_view name) {
  const Datatype* type = std::ranges::find(kDatatypes, name, &Datatype::name);
  return type == std::end(kDatatypes) ? nullptr : type;
}

std::optional<Column> shaped(Column flat, size_t rows, size_t width) {
  size_t size;
  if (__builtin_mul_overflow(rows, width, &size) || size != flat.size) return {};
  return width == 1 ? std::move(flat) : Column::lists_of(std::move(flat), rows, width);
}

// Each element of a BYTES tensor follows its 4-byte length.
bool read_texts(std::string_view raw, size_t count, Column& flat) {
  uint32_t size;
  if (count > raw.size() / sizeof size) return false;
  flat.cells.reserve(count);
  for (; flat.size < count; ++flat.size) {
    if (raw.size() < sizeof size) return false;
    std::memcpy(&size, raw.data(), sizeof size);
    if (size > raw.size() - sizeof size) return false;
    flat.cells.push_back(Cell::of_text(raw.data() + sizeof size, size));
    raw.remove_prefix(sizeof size + size);
  }
  return raw.empty();
}

bool take_varint(std::string_view& rest, uint64_t& value) {
  value = 0;
  for (int shift = 0; shift < 64 && !rest.empty(); shift += 7) {
    const uint8_t byte = rest.front();
    rest.remove_prefix(1);
    value |= uint64_t{byte & 0x7fu} << shift;
    if (byte < 0x80) return true;
  }
  return false;
}

// Takes a field's tag, its length, and that many bytes.
bool take_field(std::string_view& rest, Field field, std::string_view& bytes) {
  uint64_t tag, size;
  if (!take_varint(rest, tag) || tag != uint64_t(field << 3 | 2)) return false;
  if (!take_varint(rest, size) || size > rest.size()) return false;
  bytes = rest.substr(0, size);
  rest.remove_prefix(size);
  return true;
}

// The value of an integer's cell, or one past 64 bits if it is as large.
__int128_t exactly(const Cell& cell) {
  if (std::abs(cell.real) < 0x1p63) return cell.integer;
  const std::string_view digits = cell.text().substr(cell.real < 0);
  uint64_t size;
  const bool fits = std::from_chars(digits.begin(), digits.end(), size).ec == std::errc();
  return (fits ? size : __int128_t{1} << 64) * (cell.real < 0 ? -1 : 1);
}

}  // namespace

void Values::note(__int128_t integer) {
  integers_ = true;
  least_ = std::min(least_, integer);
  most_ = std::max(most_, integer);
}

void Values::add_integer(__int128_t value) {
  note(value);
  flat_.cells.push_back(value < 0 ? Cell::of_integer<int64_t>(value)
                                  : Cell::of_integer<uint64_t>(value));
}

bool Values::read(Scanner& scanner) {
  texts_ |= scanner.sees('"');  // Empty text and NaN give the same cell as null.
  reals_ |= scanner.sees('N');
  Cell& cell = flat_.cells.emplace_back();
  if (!scanner.scalar(cell)) return false;
  bools_ |= cell.kind == Cell::kBool;
  reals_ |= cell.kind == Cell::kDouble;
  if (cell.kind == Cell::kInteger) note(exactly(cell));
  return true;
}

std::optional<Column> Values::tensor(std::string_view datatype, size_t rows, size_t width) {
  const Datatype* type = datatype_of(datatype == "FP16" ? "FP32" : datatype);
  if (!type) return {};
  const Field field = type->field;
  const bool real = field == kFp32 || field == kFp64, whole = field >= kInt && field <= kUint64;
  const __int128_t span = __int128_t{1} << 8 * type->bytes, low = field >= kUint ? 0 : -span / 2;
  const bool in_range = whole && least_ >= low && most_ < low + span;
  if ((texts_ && field != kBytes) || (bools_ && field != kBool) || (reals_ && !real) ||
      (integers_ && !real && !in_range)) {
    return {};
  }
  flat_.layout = Column::kCells;
  flat_.size = size();
  return shaped(std::move(flat_), rows, width);
}

std::optional<Column> read_tensor(std::string_view datatype, size_t rows, size_t width,
                                  std::string_view raw) {
  const Datatype* type = datatype_of(datatype);
  if (!type) return {};
  Column flat;
  flat.layout = type->layout;
  if (type->field == kBytes) {
    if (!read_texts(raw, rows * width, flat)) return {};
  } else {
    if (raw.size() % type->bytes != 0) return {};
    flat.values = raw.data();
    flat.size = raw.size() / type->bytes;
  }
  return shaped(std::move(flat), rows, width);
}

std::optional<Column> read_contents(std::string_view datatype, size_t rows, size_t width,
                                    std::string_view message) {
  const Datatype* type = datatype_of(datatype);
  if (!type) return {};
  const Field field = type->field;
  std::string_view bytes;
  if (field == kFp32 || field == kFp64) {
    if (!message.empty() && !(take_field(message, field, bytes) && message.empty())) return {};
    return read_tensor(datatype, rows, width, bytes);
  }
  Values values;
  const size_t count = std::min(rows * width, message.size());
  values.reserve(count);  // To grow would take more memory than the server's budget counts.
  while (!message.empty()) {
    if (values.size() == count || !take_field(message, field, bytes)) return {};
    if (field == kBytes) values.add_text(std::exchange(bytes, {}));
    for (uint64_t word; !bytes.empty();) {
      if (values.size() == count || !take_varint(bytes, word)) return {};
      const __int128_t value = field >= kUint ? __int128_t{word} : static_cast<int64_t>(word);
      field == kBool ? values.add_bool(word) : values.add_integer(value);
    }
  }
  return values.tensor(datatype, rows, width);
}

}  // namespace longtail::features
