// Splits blocks of CSV or JSON text into columns of strings.
//
// Cells stay text, so that no guess about a type can spoil an id, and every row keeps its line.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "base/buffer.h"

namespace longtail::features {

constexpr size_t kMaxBlock = size_t{1} << 30;

// In the order of `_FLAWS` in longtail/data/formats/lines.py, which words them.
enum class Flaw { kFieldCount, kOpenQuote, kNotUtf8, kNotJson };

struct BadLine {
  size_t line;  // From 0, within the block.
  Flaw flaw;
  size_t detail;  // How many fields there are, or which column it is.
  std::string text;
};

// An Arrow string array for each column: rows + 1 offsets each, into one buffer of text.
struct Records {
  Buffer<int32_t> offsets;
  Buffer<char> text;
  Buffer<uint32_t> lines;  // Where each row starts.
  Buffer<uint8_t> nested;  // For JSON, row after row: whether the cell was an array or an object.
  std::vector<BadLine> bad;
};

// Gathers rows, then turns them into columns.
class RecordBuilder {
 public:
  struct Span {
    uint32_t begin = 0, size = 0;  // In the block, or past its end for rewritten text.
  };

  RecordBuilder(std::string_view block, size_t columns);

  // Room for the next row's cells and one spare. They hold anything until written.
  Span* next_row();
  // Keeps that row, unless a cell is not UTF-8. Says whether it did.
  bool keep_row(size_t line);
  void refuse(size_t line, Flaw flaw, size_t detail, std::string_view text);

  Span span(const char* begin, const char* end) const {
    return {static_cast<uint32_t>(begin - block_.data()), static_cast<uint32_t>(end - begin)};
  }
  Span rewritten(std::string_view text);
  Records finish();

  Records records;

 private:
  std::string_view text_of(Span span) const;

  std::string_view block_;
  size_t columns_;
  bool ascii_;
  Buffer<Span> spans_;
  size_t room_ = 0;
  std::string rewritten_;
};

// A line ends with LF, CR LF or CR.
size_t count_lines(std::string_view text);
size_t end_of_last_line(std::string_view text);
const char* end_of_line(const char* at, const char* end);  // Where its line end begins.
const char* past_line_end(const char* at, const char* end);

struct CsvDialect {
  std::string separator;  // Not empty.
  size_t fields;
  std::string header;  // A line that repeats it is skipped, as blank lines are.
  bool backslashes;    // Whether a bare \N is an empty cell, and \" may be a quote between quotes.
};

// How much of `text`, which starts with a record, is whole records whatever may follow.
size_t whole_csv(std::string_view text, const CsvDialect& dialect);
size_t whole_json(std::string_view text);

// `wanted` are distinct fields. The padding around a cell is removed.
Records split_csv(std::string_view block, const CsvDialect& dialect,
                  const std::vector<size_t>& wanted);

// A row for each object. The key b within a is named "a.b", and an array stays as it is written.
// With `discover`, no rows are kept and the keys that are met are added to `keys`. `commas` says
// that the cells will be read with decimal commas.
Records split_json(std::string_view block, bool one_a_line, std::vector<std::string>& keys,
                   bool discover, bool commas = false);

}  // namespace longtail::features
