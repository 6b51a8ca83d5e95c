#include "features/encoder.h"

#include <algorithm>

namespace longtail::features {
namespace {

template <class T>
void extend(Buffer<T>& buffer, size_t size, T value) {
  while (buffer.size() < size) buffer.push_back(value);
}

// Appends `times` more copies of the buffer's end, from `start` on.
template <class T>
void repeat_tail(Buffer<T>& buffer, size_t start, size_t times) {
  const size_t end = buffer.size(), size = end - start;
  buffer.resize(end + size * times);
  for (size_t i = end; i < buffer.size(); ++i) buffer[i] = buffer[i - size];
}

// Gives all rows what the feature wrote for the first.
void share_first_row(const Feature& feature, size_t rows, size_t first_key, Output& out) {
  for (size_t row = 1; row < rows; ++row) {
    std::copy_n(out.numbers, feature.width, out.numbers_of(row));
  }
  if (!feature.keyed) return;
  const size_t size = out.all.keys.size() - first_key;
  for (size_t row = 1; row < rows; ++row) out.ends[row] = out.ends[row - 1] + size;
  repeat_tail(out.all.keys, first_key, rows - 1);
  if (feature.weighted) repeat_tail(out.all.weights, first_key, rows - 1);
}

}  // namespace

void Output::note_text(const Cell& cell) {
  extend<int64_t>(all.text_offsets, all.keys.size(), all.text.size());
  const std::string_view text = cell.kind == Cell::kText   ? cell.text()
                                : cell.kind == Cell::kBool ? (cell.real ? "true" : "false")
                                                           : "";
  for (const char c : text) all.text.push_back(c);
}

Encoded encode(std::span<const FeaturePtr> features, const Input& input,
               const std::vector<bool>& keeps_text) {
  size_t keyed = 0, width = 0;
  bool weighted = false;
  for (const FeaturePtr& feature : features) {
    keyed += feature->keyed;
    width += feature->width;
    weighted |= feature->weighted;
  }
  Encoded all;
  all.keys.reserve(keyed * input.rows + 1);
  all.offsets.resize(keyed * input.rows + 1);
  all.offsets[0] = 0;
  all.numbers.resize(width * input.rows);
  Output out{all, all.offsets.data() + 1, all.numbers.data(), width, false};
  for (size_t i = 0; i < features.size() && input.rows > 0; ++i) {
    const Feature& feature = *features[i];
    const size_t first_key = all.keys.size();
    out.keeps_text = !keeps_text.empty() && keeps_text[i];
    const auto is_shared = [&](size_t column) { return input.columns[column].size == 1; };
    const bool shared = !out.keeps_text && std::ranges::all_of(feature.columns, is_shared);
    feature.encode({input.columns, shared ? 1 : input.rows, input.decimal}, out);
    if (shared) share_first_row(feature, input.rows, first_key, out);
    if (weighted) extend(all.weights, all.keys.size(), 1.0f);
    out.ends += feature.keyed ? input.rows : 0;
    out.numbers += feature.width;
  }
  if (!keeps_text.empty()) extend<int64_t>(all.text_offsets, all.keys.size() + 1, all.text.size());
  return all;
}

}  // namespace longtail::features
