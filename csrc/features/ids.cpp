#include <algorithm>

#include "features/items.h"
#include "features/kinds.h"
#include "keys/xxh64.h"

namespace longtail::features {
namespace {

// Where the decimal mark is a comma, pandas writes the id 260 as "260,0".
Cell without_zero_fraction(const Cell& cell) {
  if (cell.kind != Cell::kText || !cell.text().ends_with(",0")) return cell;
  const std::string_view whole = cell.text().substr(0, cell.size - 2);
  const std::string_view digits = whole.substr(whole.starts_with('-'));
  return !digits.empty() && std::ranges::all_of(digits, is_digit) ? Cell::of_text(whole) : cell;
}

// `True` and `TRUE` as the text that a boolean has.
Cell folded_boolean(const Cell& cell) {
  if (cell.kind != Cell::kText) return cell;
  for (const std::string_view word : {"true", "false"}) {
    if (same_word(cell.text(), word)) return Cell::of_text(word);
  }
  return cell;
}

struct Id : Feature {
  void encode(const Input& input, Output& out) const override {
    const Column& column = input.columns[columns[0]];
    const bool commas = input.decimal == Decimal::kComma;
    size_t row = 0;
    if (!out.keeps_text && !fallback && !commas && !fold_booleans && !usual) {
      if (column.text_offsets()) row = hash_text(column, input.rows, out);
      if (column.layout == Column::kCells && column.size > 1) row = hash_cells(column.cells, out);
    }
    for (; row < input.rows; ++row) {
      Cell cell = commas ? without_zero_fraction(column.at(row)) : column.at(row);
      if (fold_booleans) cell = folded_boolean(cell);
      int64_t key;
      if (cell.kind != Cell::kMissing && out.check(to_key(cell, key), row, columns[0]) &&
          key != usual) {
        out.add(key);
        if (out.keeps_text) out.note_text(cell);
      } else if (fallback) {
        out.add(*fallback);
      }
      out.end_bag(row);
    }
  }

  // The usual case in a loop of its own. Returns how many rows it did.
  static size_t hash_text(const Column& column, size_t rows, Output& out) {
    const int32_t* offsets = column.text_offsets();
    const char* bytes = column.bytes;
    const int64_t extent = column.extent;
    int64_t *keys = out.keys_with_room(rows), *ends = out.ends;
    size_t row = 0, n = out.all.keys.size();
    for (; row < rows; ++row) {
      const int64_t begin = offsets[row], end = offsets[row + 1];
      if (begin < 0 || end < begin || end > extent) break;
      if (end > begin) keys[n++] = text_key({bytes + begin, bytes + end});
      ends[row] = n;
    }
    out.all.keys.resize(n);
    return row;
  }

  // Likewise for a request's text, integers and nulls. Which are null is hard to predict, so those
  // are left out first, with no branch.
  static size_t hash_cells(std::span<const Cell> cells, Output& out) {
    int64_t *keys = out.keys_with_room(cells.size()), *ends = out.ends;
    const size_t first = out.all.keys.size();
    size_t row = 0, n = first;
    for (; row < cells.size() && cells[row].kind <= Cell::kInteger; ++row) {
      keys[n] = row;
      ends[row] = n += cells[row].kind != Cell::kMissing;
    }
    for (size_t i = first; i < n; ++i) to_key(cells[keys[i]], keys[i]);
    out.all.keys.resize(n);
    return row;
  }

  std::optional<int64_t> fallback, usual;
  bool fold_booleans = false;
};

struct IdList : Feature, ListRules {
  void encode(const Input& input, Output& out) const override {
    Items given;
    std::vector<Items> lists(1 + beside.size());
    for (size_t row = 0; row < input.rows; ++row) {
      const size_t before = out.all.keys.size();
      if (split(input, row, lists, given, out)) add_bag(input, row, lists, given, out);
      if (fallback && out.all.keys.size() == before) {
        out.add(*fallback);
        if (weighted) out.all.weights.push_back(1);
      }
      out.end_bag(row);
    }
  }

  bool split(const Input& input, size_t row, std::vector<Items>& lists, Items& given,
             Output& out) const {
    const auto split_column = [&](const IdList& by, size_t column, Items& items) {
      const Cell cell = input.columns[column].at(row);
      return out.check(items.split(cell, by.separator_of(cell)), row, column);
    };
    for (size_t i = 0; i < lists.size(); ++i) {
      if (!split_column(list(i), list(i).columns[0], lists[i])) return false;
    }
    if (!weights) return true;
    if (!split_column(*this, *weights, given)) return false;
    const bool fit = given.size() == 0 || given.size() == lists[0].size();
    return out.check(fit ? Problem::kNone : Problem::kWeightCount, row, *weights);
  }

  const IdList& list(size_t i) const { return i ? beside[i - 1] : *this; }

  std::string_view separator_of(const Cell& cell) const {
    if (cell.kind != Cell::kText || other_separators.empty()) return separator;
    const auto has = [&](std::string_view mark) { return cell.text().find(mark) != mark.npos; };
    if (has(separator)) return separator;
    const bool braces = cell.text().starts_with('{');  // A list with commas, even if it has none.
    const auto found = std::ranges::find_if(
        other_separators, [&](std::string_view mark) { return braces ? mark == "," : has(mark); });
    return found == other_separators.end() ? separator : *found;
  }

  // Whether there is an id in this place, and not filler.
  bool has_id(Items& ids, size_t place) const {
    if (place >= ids.size()) return false;
    Cell item = ids[place];
    detach_weight(item);
    if (item.kind == Cell::kMissing) return false;
    int64_t key;
    return !padding || to_key(item, key) != Problem::kNone || key != *padding;
  }

  void add_bag(const Input& input, size_t row, std::vector<Items>& lists, Items& given,
               Output& out) const {
    const auto is_taken = [&](size_t place) {
      for (size_t i = 0; i < lists.size(); ++i) {
        if (list(i).has_id(lists[i], place)) return true;
      }
      return false;
    };
    Items& ids = lists[0];
    size_t first = 0;
    const size_t end = std::ranges::max_element(lists, {}, &Items::size)->size();
    if (end > (max_length ? max_length : kMaxList)) {
      if (!out.check(max_length ? Problem::kNone : Problem::kLongList, row, columns[0])) return;
      first = end;
      for (size_t kept = 0; first > 0 && kept < max_length;) kept += is_taken(--first);
    }
    for (size_t i = first; i < end; ++i) {
      if (!has_id(ids, i)) {
        if (!is_taken(i)) continue;
        out.add(gap);
        if (weighted) out.all.weights.push_back(1);
        continue;
      }
      const Cell text = given.size() ? given[i] : detach_weight(ids[i]);
      if (fold_booleans) ids[i] = folded_boolean(ids[i]);
      int64_t key;
      float weight = NAN;
      if (!out.check(to_key(ids[i], key), row, columns[0], i)) return;
      if (text.kind != Cell::kMissing &&
          !out.check(to_number(text, input.decimal_in_lists(), weight), row,
                     weights.value_or(columns[0]), i)) {
        return;
      }
      out.add(key);
      if (weighted) out.all.weights.push_back(std::isnan(weight) ? 1 : weight);
      if (out.keeps_text) out.note_text(ids[i]);
    }
  }

  // Leaves "a" of "a:0.5", and returns the "0.5".
  Cell detach_weight(Cell& item) const {
    if (weight_separator.empty() || item.kind != Cell::kText) return {};
    const std::string_view text = item.text();
    const size_t at = text.rfind(weight_separator);
    if (at == text.npos) return {};
    item = Cell::of_text(trimmed(text.substr(0, at)));
    return Cell::of_text(text.substr(at + weight_separator.size()));
  }

  std::vector<IdList> beside;
  int64_t gap = 0;
};

struct Cross : Feature {
  void encode(const Input& input, Output& out) const override {
    const Encoded bags = features::encode(parts, input);
    out.all.bad.insert(out.all.bad.end(), bags.bad.begin(), bags.bad.end());
    std::vector<int64_t> chosen(parts.size());
    for (size_t row = 0; row < input.rows; ++row) {
      const auto bounds = [&](size_t part) { return &bags.offsets[part * input.rows + row]; };
      size_t count = 1;
      for (size_t part = 0; part < parts.size(); ++part) {
        count = std::min(count * (bounds(part)[1] - bounds(part)[0]), kMaxList + 1);
      }
      if (!out.check(count > kMaxList ? Problem::kLongList : Problem::kNone, row, columns[0])) {
        count = 0;
      }
      for (size_t i = 0; i < count; ++i) {
        for (size_t part = parts.size(), rest = i; part-- > 0;) {
          const size_t size = bounds(part)[1] - bounds(part)[0];
          chosen[part] = bags.keys[bounds(part)[0] + (size == 1 ? 0 : rest % size)];
          if (size > 1) rest /= size;
        }
        out.add(xxh64(reinterpret_cast<const uint8_t*>(chosen.data()), 8 * chosen.size()));
      }
      out.end_bag(row);
    }
  }

  std::vector<FeaturePtr> parts;
};

}  // namespace

FeaturePtr id(size_t column, std::optional<int64_t> fallback, bool fold_booleans,
              std::optional<int64_t> usual) {
  auto feature = std::make_shared<Id>();
  feature->usual = usual;
  feature->fold_booleans = fold_booleans;
  feature->columns = {column};
  feature->fallback = fallback;
  return feature;
}

FeaturePtr id_list(size_t column, ListRules rules) {
  auto feature = std::make_shared<IdList>();
  feature->columns = {column};
  if (rules.weights) feature->columns.push_back(*rules.weights);
  feature->weighted = rules.weights || !rules.weight_separator.empty();
  static_cast<ListRules&>(*feature) = std::move(rules);
  return feature;
}

FeaturePtr aligned(const std::vector<FeaturePtr>& lists, int64_t gap) {
  std::shared_ptr<IdList> feature;
  for (const FeaturePtr& each : lists) {
    const auto* list = dynamic_cast<const IdList*>(each.get());
    if (!list) return nullptr;
    if (feature) {
      feature->beside.push_back(*list);
      feature->columns.push_back(list->columns[0]);
    } else {
      feature = std::make_shared<IdList>(*list);
      feature->gap = gap;
    }
  }
  return feature;
}

FeaturePtr cross(std::vector<FeaturePtr> parts) {
  auto feature = std::make_shared<Cross>();
  for (const FeaturePtr& part : parts) {
    feature->columns.insert(feature->columns.end(), part->columns.begin(), part->columns.end());
  }
  feature->parts = std::move(parts);
  return feature;
}

}  // namespace longtail::features
