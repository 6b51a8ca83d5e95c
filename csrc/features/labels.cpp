#include <algorithm>

#include "features/kinds.h"

namespace longtail::features {
namespace {

// 1, 0 or -1; anything else is no label.
float usual_label(const Cell& cell, Decimal decimal) {
  float value = NAN;
  if (to_number(cell, decimal, value) == Problem::kNone || cell.kind != Cell::kText) return value;
  for (const std::string_view word : {"yes", "y", "t"}) {
    if (same_word(cell.text(), word)) return 1;
  }
  for (const std::string_view word : {"no", "n", "f"}) {
    if (same_word(cell.text(), word)) return 0;
  }
  return NAN;
}

struct UsualLabel : Feature {
  void encode(const Input& input, Output& out) const override {
    bool has_zero = false;
    for (size_t row = 0; row < input.rows; ++row) {
      const Cell cell = input.columns[columns[0]].at(row);
      const float value = cell.kind == Cell::kMissing ? NAN : usual_label(cell, input.decimal);
      *out.numbers_of(row) = value;
      has_zero |= value == 0;
      if (value != 0 && std::abs(value) != 1) {
        out.check(cell.kind ? Problem::kNotLabel : Problem::kMissing, row, columns[0]);
      }
    }
    // Beside 0, a -1 more likely means "unknown" than "no".
    for (size_t row = 0; row < input.rows; ++row) {
      float& value = *out.numbers_of(row);
      if (value == -1 && has_zero) out.check(Problem::kMixedLabels, row, columns[0]);
      value = value == 1;
    }
  }
};

// How databases and data frames print a null. Words such as "none" and "-" may well be a class.
bool is_null(std::string_view text) {
  constexpr std::string_view kNulls[] = {"null", "(null)", "\\n",  "na",
                                         "n/a",  "#n/a",   "<na>", "nan"};
  return text == "None" ||
         std::ranges::any_of(kNulls, [&](auto word) { return same_word(text, word); });
}

struct NamedLabel : Feature {
  void encode(const Input& input, Output& out) const override {
    const std::string_view name = positive;
    float named_number = NAN;
    to_number(Cell::of_text(name), Decimal::kUnknown, named_number);
    for (size_t row = 0; row < input.rows; ++row) {
      const Cell cell = input.columns[columns[0]].at(row);
      float number = NAN;
      const Problem problem =
          cell.kind ? to_number(cell, input.decimal, number) : Problem::kMissing;
      if (cell.kind != Cell::kText) out.check(problem, row, columns[0]);
      const bool by_name = cell.kind == Cell::kText && same_word(cell.text(), name);
      if (cell.kind == Cell::kText && !by_name && is_null(cell.text())) {
        out.check(Problem::kMissing, row, columns[0]);
      }
      *out.numbers_of(row) = by_name || number == named_number;
    }
  }

  std::string positive;
};

}  // namespace

FeaturePtr label(size_t column, std::optional<std::string> positive) {
  FeaturePtr feature = std::make_shared<UsualLabel>();
  if (positive) {
    auto named = std::make_shared<NamedLabel>();
    named->positive = std::move(*positive);
    feature = std::move(named);
  }
  feature->columns = {column};
  feature->keyed = false;
  feature->width = 1;
  return feature;
}

}  // namespace longtail::features
