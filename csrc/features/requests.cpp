#include "features/requests.h"

#include <algorithm>
#include <charconv>
#include <unordered_map>
#include <utility>

#include "features/scanner.h"
#include "features/tensors.h"

namespace longtail::features {
namespace {

// Rows that lack keys may leave this many cells empty, and this many more for each that they fill.
constexpr size_t kSpareCells = 1 << 16, kSpareForEach = 3;
constexpr size_t kMostColumns = 4096;  // Each takes more memory than the server's budget counts.

// Reads the wanted members of the one object in `json`, once each, and notes the rest.
template <class Read>
bool read_members(std::string_view json, std::initializer_list<std::string_view> wanted,
                  Request& request, const Read& read) {
  Scanner scanner(json, request.unescaped);
  const char* copied = json.data();
  std::vector<std::string_view> seen;
  const bool whole = scanner.object([&](std::string_view key) {
    if (!std::ranges::count(wanted, key)) return scanner.skip();
    if (std::ranges::count(seen, key)) return false;
    seen.push_back(key);
    request.rest.append(copied, scanner.at()).append("null");
    if (!read(key, scanner)) return false;
    copied = scanner.at();
    return true;
  });
  if (whole) request.rest.append(copied, json.data() + json.size());
  return whole;
}

bool are_distinct(const std::vector<NamedColumn>& columns) {
  std::vector<std::string_view> names;
  for (const NamedColumn& one : columns) names.push_back(one.name);
  std::ranges::sort(names);
  return std::ranges::adjacent_find(names) == names.end();
}

bool append_value(Scanner& scanner, Column& column) {
  column.layout = Column::kCells;
  ++column.size;
  if (!scanner.sees('[')) return scanner.scalar(column.cells.emplace_back());
  if (!column.child) column.child = std::make_shared<Column>();
  Column& items = *column.child;
  const size_t first = items.size;
  const bool flat =
      scanner.array([&] { return !scanner.sees('[') && append_value(scanner, items); });
  column.cells.push_back(Cell::of_list(&items, first, items.size - first));
  return flat;
}

// Turns a list of objects into a column for each key.
class RowReader {
 public:
  bool read(Scanner& scanner, size_t max_rows) {
    const bool whole = scanner.array([&] { return ++rows <= max_rows && read_row(scanner); });
    return whole && std::ranges::all_of(columns, [&](NamedColumn& one) { return pad(one, rows); });
  }

  std::vector<NamedColumn> columns;
  size_t rows = 0;

 private:
  bool read_row(Scanner& scanner) {
    size_t place = 0;  // Rows tend to list the same keys in the same order.
    return scanner.object([&](std::string_view key) {
      if (place == columns.size() || columns[place].name != key) {
        place = places_.try_emplace(key, columns.size()).first->second;
        if (place == kMostColumns) return false;
        if (place == columns.size()) columns.emplace_back().name = key;
      }
      NamedColumn& one = columns[place++];
      if (!pad(one, rows - 1)) return false;
      if (!one.given.empty()) one.given.push_back(true);
      spare_ += kSpareForEach;
      return append_value(scanner, one.column);
    });
  }

  // Makes cells missing until there are `size`. It fails if a key has given one too many.
  bool pad(NamedColumn& one, size_t size) {
    Column& column = one.column;
    if (column.size == size) return true;
    if (column.size > size || size - column.size > spare_) return false;
    spare_ -= size - column.size;
    one.given.resize(column.size, true);
    one.given.resize(size, false);
    column.cells.resize(column.size = size);
    return true;
  }

  std::unordered_map<std::string_view, size_t> places_;
  size_t spare_ = kSpareCells;
};

bool read_size(Scanner& scanner, size_t& size) {
  Cell cell;
  if (!scanner.scalar(cell) || cell.kind != Cell::kInteger) return false;
  size = cell.integer;
  return cell.real >= 0 && cell.real <= INT32_MAX;
}

// An input's `data`: values, or a list of them for each row.
class Data {
 public:
  bool read(Scanner& scanner) {
    return scanner.array([&] {
      if (!scanner.sees('[')) return rows_ == 0 && values_.read(scanner);
      const size_t before = values_.size();
      if (!scanner.array([&] { return values_.read(scanner); })) return false;
      if (rows_++ == 0) width_ = values_.size() - before;
      return values_.size() == rows_ * width_;
    });
  }

  std::optional<Column> column(std::string_view datatype, size_t rows, size_t width) {
    if (rows_ > 0 && (rows_ != rows || width_ != width)) return {};
    return values_.tensor(datatype, rows, width);
  }

 private:
  Values values_;
  size_t rows_ = 0, width_ = 0;
};

// Reads one input. Binary contents come off the front of `tensors`.
bool read_input(Scanner& scanner, std::string_view& tensors, size_t max_rows, NamedColumn& out) {
  std::string_view datatype;
  size_t shape[2] = {0, 1}, dims = 0;
  std::optional<size_t> size;
  std::optional<Data> data;
  bool has_parameters = false;
  const bool whole = scanner.object([&](std::string_view key) {
    if (key == "name") return scanner.text(out.name);
    if (key == "datatype") return scanner.text(datatype);
    if (key == "data") return data.emplace().read(scanner);
    if (key == "shape") {
      return dims == 0 &&
             scanner.array([&] { return dims < 2 && read_size(scanner, shape[dims++]); }) &&
             dims > 0;
    }
    if (key != "parameters" || std::exchange(has_parameters, true)) return false;
    return scanner.object([&](std::string_view parameter) {
      Cell ignored;
      return parameter == "binary_data_size" ? read_size(scanner, size.emplace())
                                             : scanner.scalar(ignored);
    });
  });
  if (!whole || out.name.empty() || dims == 0 || shape[0] > max_rows) return false;
  if (size.has_value() == data.has_value() || size > tensors.size()) return false;
  std::optional<Column> column =
      data ? data->column(datatype, shape[0], shape[1])
           : read_tensor(datatype, shape[0], shape[1], tensors.substr(0, *size));
  tensors.remove_prefix(size.value_or(0));
  if (column) out.column = std::move(*column);
  return column.has_value();
}

}  // namespace

std::optional<Request> read_rows(std::string_view body, size_t max_rows) {
  Request request;
  RowReader reader;
  const auto read = [&](std::string_view member, Scanner& scanner) {
    if (member == "rows") return reader.read(scanner, max_rows);
    return scanner.object([&](std::string_view key) {
      request.columns.emplace_back().name = key;
      return request.columns.size() <= kMostColumns &&
             append_value(scanner, request.columns.back().column);
    });
  };
  if (!read_members(body, {"rows", "shared"}, request, read) || reader.rows == 0) return {};
  std::ranges::move(reader.columns, std::back_inserter(request.columns));
  request.rows = reader.rows;
  return are_distinct(request.columns) ? std::optional(std::move(request)) : std::nullopt;
}

std::optional<Request> read_inputs(std::string_view json, std::string_view tensors,
                                   size_t max_rows) {
  Request request;
  const auto read = [&](std::string_view, Scanner& scanner) {
    return scanner.array([&] {
      return request.columns.size() < kMostColumns &&
             read_input(scanner, tensors, max_rows, request.columns.emplace_back());
    });
  };
  if (!read_members(json, {"inputs"}, request, read) || !tensors.empty()) return {};
  return are_distinct(request.columns) ? std::optional(std::move(request)) : std::nullopt;
}

void write_json(std::span<const float> values, std::string& out) {
  out += '[';
  for (const float& value : values) {
    if (&value != values.data()) out += ',';
    char digits[32];
    const std::string_view text(digits, std::to_chars(digits, std::end(digits), double{value}).ptr);
    out += text;
    if (std::ranges::none_of(text, [](char c) { return c == '.' || c == 'e'; })) out += ".0";
  }
  out += ']';
}

}  // namespace longtail::features
