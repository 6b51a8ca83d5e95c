// A view of one raw column, in any of the layouts that Arrow, NumPy and Python lists give.
#pragma once

#include <cstring>
#include <memory>
#include <vector>

#include "features/arrow.h"
#include "features/cell.h"

namespace longtail::features {

// Borrows its buffers. An offset or index that leaves them gives a cell of kind kOther.
struct Column {
  enum Layout : uint8_t {
    // clang-format off
    kNulls, kCells, kBits, kBools, kFloat, kDouble, kDecimal, kDays, kTicks,
    kInt8, kInt16, kInt32, kInt64, kUint8, kUint16, kUint32, kUint64,
    kText, kLargeText, kFixedText, kTextView, kList, kLargeList, kFixedList, kDictionary, kUnknown,
    // clang-format on
  };

  Column() = default;
  Column(const ArrowSchema& schema, const ArrowArray& array);
  // A matrix, whose rows are lists. `flat` has `rows * width` cells.
  static Column lists_of(Column flat, size_t rows, size_t width);

  // A column of one cell is shared by all rows. Otherwise `row` must be below `size`.
  __attribute__((always_inline)) Cell at(size_t row) const {
    const size_t i = offset + (size == 1 ? 0 : row);
    if (validity && !(validity[i / 8] >> i % 8 & 1)) return {};
    if (layout == kText) return text<int32_t>(i);
    if (layout == kCells) return cells[i];
    if (layout == kInt64) return Cell::of_integer(value<int64_t>(i));
    if (layout == kFloat) return Cell::of_real(Cell::kFloat, value<float>(i));
    return rarer(i);
  }
  // The offsets of a column that is plain text, as the text readers make it; or else null.
  const int32_t* text_offsets() const {
    const bool aligned = reinterpret_cast<uintptr_t>(values) % alignof(int32_t) == 0;
    const bool plain = layout == kText && !validity && size > 1 && aligned;
    return plain ? static_cast<const int32_t*>(values) + offset : nullptr;
  }
  bool known() const { return layout != kUnknown && (!child || child->known()); }

  Layout layout = kNulls;
  size_t size = 0;
  size_t offset = 0;
  const uint8_t* validity = nullptr;
  const void* values = nullptr;    // Or the offsets, for text and lists.
  const char* bytes = nullptr;     // For text.
  int64_t extent = 0;              // Bytes of text, a fixed size, a scale, or ticks in a second.
  const void** buffers = nullptr;  // For text views: `extent` of them, then their sizes.
  Layout index_layout = kNulls;    // For a dictionary.
  std::vector<Cell> cells;         // For kCells.
  std::shared_ptr<Column> child;   // A list's items, or a dictionary's entries.

 private:
  template <class T>
  T value(size_t i) const {
    T result;
    std::memcpy(&result, static_cast<const char*>(values) + i * sizeof(T), sizeof(T));
    return result;
  }
  template <class Offset>
  Cell text(size_t i) const {
    const int64_t begin = value<Offset>(i), end = value<Offset>(i + 1);
    if (begin < 0 || end < begin || end > extent) return {.kind = Cell::kOther};
    return Cell::of_text(bytes + begin, end - begin);
  }
  Cell rarer(size_t i) const;
  Cell integer(Layout type, size_t i) const;
  Cell list(int64_t begin, int64_t end) const;
  Cell view(size_t i) const;
  Cell decimal(size_t i) const;
};

}  // namespace longtail::features
