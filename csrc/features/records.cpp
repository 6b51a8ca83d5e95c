#include "features/records.h"

#include <algorithm>
#include <cstring>

#include "features/escapes.h"

namespace longtail::features {
namespace {

constexpr size_t kShort = 16;  // Cells up to this long are copied with one instruction.
constexpr size_t kShown = 200;

bool is_ascii(std::string_view text) {
  char bits = 0;
  for (const char c : text) bits |= c;
  return (bits & 0x80) == 0;
}

}  // namespace

RecordBuilder::RecordBuilder(std::string_view block, size_t columns)
    : block_(block), columns_(columns), ascii_(is_ascii(block)) {}

RecordBuilder::Span* RecordBuilder::next_row() {
  const size_t needed = spans_.size() + columns_ + 1;
  if (needed > room_) spans_.reserve(room_ = std::max(2 * needed, block_.size() / 5));
  return spans_.end();
}

bool RecordBuilder::keep_row(size_t line) {
  for (size_t column = 0; !ascii_ && column < columns_; ++column) {
    const std::string_view text = text_of(spans_.end()[column]);
    if (!is_utf8(text)) return refuse(line, Flaw::kNotUtf8, column, text), false;
  }
  spans_.resize(spans_.size() + columns_);
  records.lines.push_back(line);
  return true;
}

void RecordBuilder::refuse(size_t line, Flaw flaw, size_t detail, std::string_view text) {
  records.bad.push_back({line, flaw, detail, std::string(text.substr(0, kShown))});
}

RecordBuilder::Span RecordBuilder::rewritten(std::string_view text) {
  rewritten_ += text;
  return {static_cast<uint32_t>(block_.size() + rewritten_.size() - text.size()),
          static_cast<uint32_t>(text.size())};
}

std::string_view RecordBuilder::text_of(Span span) const {
  const bool own = span.begin >= block_.size();
  return {own ? rewritten_.data() + (span.begin - block_.size()) : block_.data() + span.begin,
          span.size};
}

Records RecordBuilder::finish() {
  const size_t rows = records.lines.size();
  // Where each column begins, so that the spans can be read in a few rows at a time.
  std::vector<size_t> cursors(columns_ + 1);
  for (size_t row = 0; row < rows; ++row) {
    for (size_t i = 0; i < columns_; ++i) cursors[i + 1] += spans_[row * columns_ + i].size;
  }
  for (size_t i = 0; i < columns_; ++i) cursors[i + 1] += cursors[i] + kShort;
  records.text.resize(cursors[columns_]);
  records.offsets.resize(columns_ * (rows + 1));
  char* text = records.text.data();
  const char* source = block_.data();
  const size_t safe = block_.size() - std::min(block_.size(), kShort);
  constexpr size_t kTile = 64;
  for (size_t first = 0; first < rows || first == 0; first += kTile) {
    const size_t last = std::min(first + kTile, rows);
    for (size_t column = 0; column < columns_; ++column) {
      int32_t* offsets = records.offsets.data() + column * (rows + 1);
      const Span* spans = spans_.data() + column;
      size_t at = cursors[column];
      for (size_t row = first; row < last; ++row) {
        const Span cell = spans[row * columns_];
        offsets[row] = at;
        if (cell.size <= kShort && cell.begin < safe) [[likely]] {
          std::memcpy(text + at, source + cell.begin, kShort);
        } else {
          std::memcpy(text + at, text_of(cell).data(), cell.size);
        }
        at += cell.size;
      }
      offsets[last] = cursors[column] = at;
    }
  }
  return std::move(records);
}

size_t count_lines(std::string_view text) {
  size_t lines = !text.empty() && (text.back() == '\n' || text.back() == '\r');
  // In runs short enough to count in a byte, which vectorises well.
  for (size_t first = 0; first + 1 < text.size(); first += 224) {
    const char* at = text.data() + first;
    uint8_t run = 0;
    for (size_t i = 0, n = std::min<size_t>(224, text.size() - 1 - first); i < n; ++i) {
      run += (at[i] == '\n') | ((at[i] == '\r') & (at[i + 1] != '\n'));
    }
    lines += run;
  }
  return lines;
}

size_t end_of_last_line(std::string_view text) {
  if (text.ends_with('\r')) text.remove_suffix(1);  // Its LF may be yet to come.
  return text.find_last_of("\r\n") + 1;
}

const char* end_of_line(const char* at, const char* end) {
  return std::find_if(at, end, [](char c) { return c == '\n' || c == '\r'; });
}

const char* past_line_end(const char* at, const char* end) {
  if (at == end) return end;
  return at + 1 + (*at == '\r' && at + 1 < end && at[1] == '\n');
}

}  // namespace longtail::features
