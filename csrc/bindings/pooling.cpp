#include "lookup/pooling.h"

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
  return {grads.data(), one_row ? 0 : static_cast<size_t>(grads.stride(0))};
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
      std::move(tables), std::move(features), std::move(modes),
      LookupOptions{Mode::kSum, max_norm, padding, training, weight_grads});
  require(out.shape(1) == pooling->width(), "the output needs the tables' total width");
  {
    const Outside outside(threads);
    pooling->forward(input, {out.data(), pooling->width()});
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
  module.def("pool", pool, nb::arg("tables"), nb::arg("features"), nb::arg("keys"),
             nb::arg("offsets").none(), nb::arg("weights").none(), out_arg("out"), nb::arg("modes"),
             nb::arg("max_norm").none(), nb::arg("padding").none(), nb::arg("training"),
             nb::arg("weight_grads"), nb::arg("threads"), nb::arg("distinct").none());
}

}  // namespace longtail::bindings
