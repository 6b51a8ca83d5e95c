#include "lookup/pooling.h"

#include "bindings/cells.h"
#include "bindings/pooling.h"

namespace longtail::bindings {
namespace {

using Grads = nb::ndarray<const float, nb::ndim<2>, nb::device::cpu>;

Matrix<const float> matrix_of(const Grads& grads, const Pooling& pooling) {
  require(grads.shape(0) == pooling.bags() && grads.shape(1) == pooling.width(),
          "the gradient needs the output's shape");
  const bool one_row = grads.shape(0) <= 1;
  require(grads.size() == 0 ||
              ((grads.shape(1) == 1 || grads.stride(1) == 1) && (one_row || grads.stride(0) >= 0)),
          "the gradient's rows must be contiguous");
  return {grads.size() > 0 ? grads.data() : nullptr,
          one_row ? 0 : static_cast<size_t>(grads.stride(0))};
}

std::unique_ptr<Pooling> pool(std::vector<std::shared_ptr<Table>> tables,
                              std::vector<size_t> features, Array<const int64_t> keys,
                              std::optional<Array<const int64_t>> offsets,
                              std::optional<Array<const float>> weights, Array<float, 2> out,
                              std::vector<Mode> modes, std::optional<float> max_norm,
                              std::optional<int64_t> padding, bool training, bool weight_grads,
                              int threads, const DistinctKeys* distinct) {
  require_tables(tables);
  require(tables.size() == features.size() && tables.size() == modes.size(),
          "each table needs a feature and a mode");
  require(weights || !weight_grads, "there are no weights");
  const Jagged input = checked_input(features, keys, offsets, weights, out.shape(0), distinct);
  auto pooling = std::make_unique<Pooling>(
      std::move(tables), LookupOptions{Mode::kSum, max_norm, padding, training, weight_grads});
  require(out.shape(1) == pooling->width(), "the output needs the tables' total width");
  {
    const Outside outside(threads);
    pooling->forward(input, features, modes, out.data());
  }
  return pooling;
}

void make_distinct_bags(DistinctBags* self, const std::vector<size_t>& features,
                        const std::vector<Mode>& modes, const Keys& keys, const Keys& offsets,
                        const Maybe<const float>& weights, size_t rows,
                        const DistinctKeys* distinct, int threads) {
  const Jagged input = checked_input(features, keys, offsets, weights, rows, distinct);
  require(rows > 0 && !features.empty(), "there are no rows or no fields");
  require(modes.size() == features.size(), "each field needs a mode");
  const Outside outside(threads);
  new (self) DistinctBags(input, features, modes);
}

nb::tuple part_of(const DistinctBags& whole, size_t begin, size_t end) {
  require(begin < end && end <= whole.rows(), "those are not some of the rows");
  Buffer<int64_t> places;
  auto part = std::make_unique<DistinctBags>(whole, begin, end, places);
  return nb::make_tuple(std::move(part), to_numpy(std::move(places)));
}

std::unique_ptr<Pooling> pool_distinct(std::vector<std::shared_ptr<Table>> tables,
                                       const DistinctBags& bags, Array<float, 2> out, bool training,
                                       int threads) {
  require_tables(tables);
  require(tables.size() == bags.fields().size() && out.shape(0) == bags.size(),
          "each field needs a table, and each bag a row");
  require(bags.fields()[0].bags != nullptr, "a part cannot be looked up");
  for (const auto& table : tables) require(table->dim == out.shape(1), "the widths differ");
  auto pooling =
      std::make_unique<Pooling>(std::move(tables), LookupOptions{Mode::kSum, {}, {}, training});
  {
    const Outside outside(threads);
    pooling->forward(bags, out.data());
  }
  return pooling;
}

void backward(const Pooling& pooling, Grads grads, const std::vector<bool>& trainable,
              int threads) {
  require(trainable.size() == pooling.size(), "each table needs a flag");
  const Matrix<const float> matrix = matrix_of(grads, pooling);
  const Outside outside(threads);
  pooling.backward(matrix, trainable);
}

void weight_backward(const Pooling& pooling, Grads grads, Array<float> out, int threads) {
  require(pooling.has_weight_grads() && out.size() == pooling.keys(), "weights do not fit");
  const Matrix<const float> matrix = matrix_of(grads, pooling);
  const Outside outside(threads);
  pooling.weight_backward(matrix, out.data());
}

}  // namespace

void bind_pooling(nb::module_ module) {
  nb::enum_<Mode>(module, "Mode")
      .value("sum", Mode::kSum)
      .value("mean", Mode::kMean)
      .value("sqrtn", Mode::kSqrtn)
      .value("max", Mode::kMax);
  nb::class_<Pooling>(module, "Pooling")
      .def("backward", backward, nb::arg("grads").noconvert(), nb::arg("trainable"),
           nb::arg("threads"))
      .def("weight_backward", weight_backward, nb::arg("grads").noconvert(), out_arg("out"),
           nb::arg("threads"));
  nb::class_<DistinctKeys>(module, "DistinctKeys")
      .def(nb::init<Keys, Array<const int64_t>, size_t>());
  nb::class_<DistinctBags>(module, "DistinctBags")
      .def("__init__", make_distinct_bags, nb::arg("features"), nb::arg("modes"), nb::arg("keys"),
           nb::arg("offsets"), nb::arg("weights").none(), nb::arg("rows"),
           nb::arg("distinct").none(), nb::arg("threads"))
      .def("part", part_of, nb::arg("begin"), nb::arg("end"))
      .def_prop_ro("rows", &DistinctBags::rows)
      .def_prop_ro("size", &DistinctBags::size)
      .def_prop_ro("fields", [](const DistinctBags& bags) { return bags.fields().size(); });
  module.def("pool_distinct", pool_distinct, nb::arg("tables"), nb::arg("bags"), out_arg("out"),
             nb::arg("training"), nb::arg("threads"));
  module.def("pool", pool, nb::arg("tables"), nb::arg("features"), nb::arg("keys"),
             nb::arg("offsets").none(), nb::arg("weights").none(), out_arg("out"), nb::arg("modes"),
             nb::arg("max_norm").none(), nb::arg("padding").none(), nb::arg("training"),
             nb::arg("weight_grads"), nb::arg("threads"), nb::arg("distinct").none());
}

}  // namespace longtail::bindings
