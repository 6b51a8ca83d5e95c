#include <nanobind/stl/tuple.h>

#include <algorithm>

#include "base/fault.h"
#include "bindings/cells.h"
#include "features/kinds.h"
#include "features/values.h"

namespace longtail::bindings {
namespace {

using namespace features;

// The length that the columns share, those of one cell aside.
size_t count_rows(const std::vector<Column>& columns) {
  size_t rows = 1;
  for (size_t i = 0; i < columns.size(); ++i) {
    const size_t size = columns[i].size;
    if (size != 1 && rows != 1 && size != rows) {
      throw Fault{"column_length", int64_t(i), 0, int64_t(size), int64_t(rows)};
    }
    if (size != 1) rows = size;
  }
  return rows;
}

class Encoder {
 public:
  Encoder(std::vector<FeaturePtr> features, nb::tuple names, std::vector<bool> keeps_text)
      : features_(std::move(features)),
        names_(std::move(names)),
        keeps_text_(std::move(keeps_text)) {
    require(keeps_text_.empty() || keeps_text_.size() == features_.size(), "flags do not fit");
    for (const nb::handle name : names_) require(nb::isinstance<nb::str>(name), "a name is no str");
    for (const FeaturePtr& feature : features_) {
      require(feature != nullptr, "a feature is None");
      for (size_t column : feature->columns) require(column < names_.size(), "no such column");
      width_ += feature->width;
      weighted_ |= feature->weighted;
    }
  }

  nb::tuple operator()(nb::handle rows, Decimal decimal) const {
    ColumnReader reader;
    const std::vector<Column> columns = reader.read(rows, names_);
    const Input input{columns, count_rows(columns), decimal};
    Encoded all;
    {
      // Getting the GIL back can take far longer than a small request's work.
      std::optional<Outside> outside;
      if (input.rows * columns.size() > 2048) outside.emplace();
      all = encode(features_, input, keeps_text_);
    }
    nb::list bad;
    for (const BadCell& cell : all.bad) {
      bad.append(nb::make_tuple(cell.row, cell.column, cell.problem, cell.item));
    }
    nb::object texts = nb::none();
    if (!keeps_text_.empty()) {
      texts = nb::make_tuple(to_numpy(std::move(all.text_offsets)), to_numpy(std::move(all.text)));
    }
    return nb::make_tuple(to_numpy(std::move(all.keys)), to_numpy(std::move(all.offsets)),
                          to_numpy(std::move(all.numbers), {input.rows, width_}),
                          weighted_ ? to_numpy(std::move(all.weights)) : nb::none(), texts, bad);
  }

 private:
  std::vector<FeaturePtr> features_;
  nb::tuple names_;
  std::vector<bool> keeps_text_;
  size_t width_ = 0;
  bool weighted_ = false;
};

FeaturePtr checked_id_list(size_t column, std::string separator, std::vector<std::string> others,
                           size_t max_length, std::optional<size_t> weights,
                           std::string weight_separator, std::optional<int64_t> fallback,
                           std::optional<int64_t> padding, bool fold_booleans) {
  require(!separator.empty() && !std::ranges::count(others, ""), "a separator is empty");
  return id_list(column, {std::move(separator), std::move(others), max_length, weights,
                          std::move(weight_separator), fallback, padding, fold_booleans});
}

FeaturePtr checked_aligned(const std::vector<FeaturePtr>& lists, int64_t gap) {
  FeaturePtr feature = aligned(lists, gap);
  require(feature != nullptr, "only lists can be aligned");
  return feature;
}

FeaturePtr any_number(size_t column, std::optional<std::vector<double>> boundaries,
                      std::optional<std::tuple<double, double, double>> scale,
                      std::pair<double, double> limits, bool float64, bool codes,
                      std::string separator, std::optional<int64_t> usual) {
  return number(
      column, {std::move(boundaries), scale, limits, float64, codes, std::move(separator), usual});
}

FeaturePtr checked_cross(std::vector<FeaturePtr> parts) {
  const auto keyed = [](const FeaturePtr& part) { return part && part->keyed; };
  require(!parts.empty() && std::ranges::all_of(parts, keyed), "a cross needs parts with keys");
  return cross(std::move(parts));
}

FeaturePtr checked_vector(size_t column, size_t size, std::string separator,
                          std::vector<std::pair<double, double>> scales) {
  require(!separator.empty() && size <= kMaxList, "the separator is empty or the size too large");
  require(scales.empty() || scales.size() == size, "the scales do not fit");
  return vector(column, size, std::move(separator), std::move(scales));
}

void bind_enums(nb::module_& module) {
  nb::enum_<Decimal>(module, "Decimal")
      .value("UNKNOWN", Decimal::kUnknown)
      .value("POINT", Decimal::kPoint)
      .value("COMMA", Decimal::kComma);
  nb::enum_<TimePart>(module, "TimePart")
      .value("hour", kHour)
      .value("weekday", kWeekday)
      .value("day", kDay)
      .value("month", kMonth)
      .value("hour_of_week", kHourOfWeek);
  nb::enum_<Problem>(module, "Problem")
      .value("TYPE", Problem::kType)
      .value("FRACTION", Problem::kFraction)
      .value("INEXACT", Problem::kInexact)
      .value("NOT_NUMBER", Problem::kNotNumber)
      .value("AMBIGUOUS_NUMBER", Problem::kAmbiguousNumber)
      .value("TOO_LARGE", Problem::kTooLarge)
      .value("NOT_TIME", Problem::kNotTime)
      .value("NOT_LABEL", Problem::kNotLabel)
      .value("MIXED_LABELS", Problem::kMixedLabels)
      .value("MISSING", Problem::kMissing)
      .value("NEGATIVE", Problem::kNegative)
      .value("LONG_LIST", Problem::kLongList)
      .value("CUT_LIST", Problem::kCutList)
      .value("WEIGHT_COUNT", Problem::kWeightCount)
      .value("VECTOR_SIZE", Problem::kVectorSize)
      .value("OUTLIER", Problem::kOutlier);
}

}  // namespace

void bind_features(nb::module_ module) {
  bind_enums(module);
  bind_records(module);
  bind_requests(module);
  bind_pages(module);
  bind_packing(module);
  bind_regroup(module);
  bind_events(module);
  module.attr("MAX_LIST") = kMaxList;
  module.attr("CURRENCIES") =
      std::vector<std::string>(std::begin(kCurrencies), std::end(kCurrencies));
  nb::class_<Feature>(module, "Feature");
  const auto any = nb::arg();
  const auto or_none = nb::arg().none();
  module.def("id", id, any, or_none, any, or_none);
  module.def("id_list", checked_id_list, any, any, any, any, or_none, any, or_none, or_none, any);
  module.def("aligned", checked_aligned);
  module.def("cross", checked_cross);
  module.def("number", any_number, any, or_none, or_none, any, any, any, any, or_none);
  module.def("timestamp", timestamp);
  module.def("vector", checked_vector);
  module.def("value", value);
  module.def("exact", exact, any, or_none, any);
  module.def("label", label, any, or_none);
  nb::class_<Encoder>(module, "Encoder")
      .def(nb::init<std::vector<FeaturePtr>, nb::tuple, std::vector<bool>>())
      .def("__call__", &Encoder::operator());
}

}  // namespace longtail::bindings
