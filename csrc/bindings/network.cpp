// The products and sums of a served network.
#include "serving/steps.h"

#include "bindings/cells.h"

namespace longtail::bindings {
namespace {

using dense::Precision;
using serving::Function;
using serving::Step;
using serving::Steps;
using Inputs = nb::ndarray<const float, nb::c_contig, nb::device::cpu>;

void new_step(Step* step, size_t input, std::optional<size_t> start, Maybe<const float> bias,
              Maybe<const float, 2> weights, Precision precision, bool transposed, bool relu,
              size_t width, size_t dim, size_t first, size_t count, bool squared,
              std::optional<Function> function, bool swapped) {
  Step made = {input, start, {}, relu, width, {}, dim, first, count, squared, function, swapped};
  if (bias) made.bias.assign(bias->data(), bias->data() + bias->size());
  if (weights && weights->shape(!transposed) == 1 && weights->size() > 0) {
    made.column.assign(weights->data(), weights->data() + weights->size());
  } else if (weights) {
    const size_t k = weights->shape(transposed), n = weights->shape(!transposed);
    require(k > 0 && n > 0, "the weights are empty");
    const dense::View view = {weights->data(), transposed ? 1 : n, transposed ? k : 1};
    const Outside outside;
    made.weights = std::make_shared<dense::Weights>(view, k, n, precision);
  }
  new (step) Step(std::move(made));
}

nb::list run(const Steps& steps, const std::vector<Inputs>& inputs, int threads) {
  std::vector<serving::Rows> values;
  size_t floats = 0;
  for (const Inputs& input : inputs) {
    const size_t rows = input.ndim() > 0 ? input.shape(0) : 1;
    values.push_back({input.data(), rows, rows > 0 ? input.size() / rows : 0});
    floats += input.size();
  }
  std::vector<std::pair<Buffer<float>, size_t>> results;
  {
    std::optional<Outside> outside;  // Getting the GIL back would take longer than a small row.
    if (floats > 1024 || steps.weights() > 1 << 19) outside.emplace(threads);
    results = steps.run(std::move(values));
  }
  nb::list outputs;
  for (auto& [buffer, width] : results) {
    const size_t rows = buffer.size() / width;
    outputs.append(to_numpy(std::move(buffer), {rows, width}));
  }
  return outputs;
}

}  // namespace

void bind_network(nb::module_& module) {
  using nb::arg;
  nb::enum_<Precision>(module, "Precision")
      .value("float32", Precision::kFloat32)
      .value("bfloat16", Precision::kBfloat16)
      .value("int8", Precision::kInt8);
  nb::enum_<Function>(module, "Function")
      .value("Add", Function::kAdd)
      .value("Sub", Function::kSub)
      .value("Mul", Function::kMul)
      .value("Div", Function::kDiv)
      .value("Pow", Function::kPow)
      .value("Relu", Function::kRelu)
      .value("Sigmoid", Function::kSigmoid);
  module.def("has_products", dense::has_products);
  nb::class_<Step>(module, "Step")
      .def("__init__", new_step, arg("input"), arg("start").none(), arg("bias").none(),
           arg("weights").none(), arg("precision"), arg("transposed") = false, arg("relu") = false,
           arg("width"), arg("dim") = 0, arg("first") = 0, arg("count") = 1, arg("squared") = false,
           arg("function") = nb::none(), arg("swapped") = false);
  nb::class_<Steps>(module, "Steps")
      .def(nb::init<size_t, std::vector<Step>, std::vector<size_t>>())
      .def("run", run);
}

}  // namespace longtail::bindings
