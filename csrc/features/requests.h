// Reads the bulk of a request's body as columns that point into it, and writes an answer's.
//
// The readers take only what is well formed and usual. For anything else they give nothing, and
// longtail/serving/server/bodies.py reads the body plainly, and words what is wrong with it.
#pragma once

#include <deque>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "features/column.h"

namespace longtail::features {

struct NamedColumn {
  std::string_view name;
  Column column;
  std::vector<bool> given;  // By row, whether it has the key. Empty if all have.
};

struct Request {
  std::string rest;  // The JSON, unchecked, with null in place of each member that was read.
  std::vector<NamedColumn> columns;
  size_t rows = 0;
  std::deque<std::string> unescaped;  // Text that could not stay in the body.
};

// `{"rows": [{column: value}], "shared": {column: value}}`, with at least one row. A value is a
// scalar or a list of them. A shared one becomes a column of one cell.
std::optional<Request> read_rows(std::string_view body, size_t max_rows);

// The Open Inference Protocol's `{"inputs": [...]}`. Each has `data`, or its part of `tensors`.
std::optional<Request> read_inputs(std::string_view json, std::string_view tensors,
                                   size_t max_rows);

// Appends a list of finite numbers, each of which reads back as a double of the same value.
void write_json(std::span<const float> values, std::string& out);

}  // namespace longtail::features
