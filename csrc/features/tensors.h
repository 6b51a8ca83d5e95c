// Reads the Open Inference Protocol's tensors as columns, in each of the forms that they come in.
//
// A tensor has the shape [rows, width]. Unless `width` is 1, each cell is a list. For contents that
// do not fit their datatype or shape, the readers give nothing.
#pragma once

#include <optional>
#include <string_view>

#include "features/column.h"
#include "features/scanner.h"

namespace longtail::features {

// Raw little-endian contents, which the column points into.
std::optional<Column> read_tensor(std::string_view datatype, size_t rows, size_t width,
                                  std::string_view raw);

// gRPC's `InferTensorContents` as protobuf writes it, with only the datatype's own field.
std::optional<Column> read_contents(std::string_view datatype, size_t rows, size_t width,
                                    std::string_view message);

// Gathers a tensor's values one by one, perhaps before its datatype is known.
class Values {
 public:
  size_t size() const { return flat_.cells.size(); }
  void reserve(size_t count) { flat_.cells.reserve(count); }
  bool read(Scanner& scanner);  // One JSON scalar. Null suits any datatype.
  void add_integer(__int128_t value);
  void add_bool(bool value) { bools_ = true, flat_.cells.push_back(Cell::of_bool(value)); }
  void add_text(std::string_view text) {
    texts_ = true, flat_.cells.push_back(Cell::of_text(text));
  }

  // Gives them all away.
  std::optional<Column> tensor(std::string_view datatype, size_t rows, size_t width);

 private:
  void note(__int128_t integer);

  Column flat_;
  bool texts_ = false, bools_ = false, integers_ = false, reals_ = false;
  __int128_t least_ = 0, most_ = 0;
};

}  // namespace longtail::features
