// Tensors arrive as DLPack capsules, which cost far less to make than NumPy views.
#include <nanobind/stl/array.h>

#include <cmath>

#include "bindings/matrices.h"
#include "dense/batch.h"
#include "dense/chain.h"
#include "dense/product.h"
#include "kernels/dispatch.h"

namespace longtail::bindings {
namespace {

using namespace nb::literals;
using dense::Element;
using dense::Shape;

using AnyArray = nb::ndarray<nb::device::cpu>;
// Keeps a product's right-hand side packed for as long as its values stay the same.
struct Packing {
  std::shared_ptr<const dense::Packed> packed;  // Guarded by the GIL.
};

void product(const AnyStrides<2>& a, bool a_transposed, const AnyStrides<2>& b, bool b_transposed,
             const Maybe<float>& bias, bool relu, const std::optional<AnyStrides<2>>& gate,
             const AnyStrides<2>& out, Packing* packing, int threads, bool halved) {
  const size_t m = out.shape(0), n = out.shape(1), k = a.shape(!a_transposed);
  const Matrix<float> open = gate ? rows_of(*gate, m, n) : Matrix<float>{};
  const dense::Product p = {m,
                            n,
                            k,
                            view_of(a, m, k, a_transposed),
                            view_of(b, k, n, b_transposed),
                            data_of(bias, n),
                            relu,
                            {open.data, open.stride},
                            rows_of(out, m, n)};
  if (halved) {
    const auto has_lines = [](dense::View x) { return x.row == 1 || x.column == 1; };
    require(dense::can_halve(), "these kernels have no products in bfloat16");
    require(m * n * k == 0 || (has_lines(p.a) && has_lines(p.b)),
            "a factor is contiguous along no axis");
    Outside outside(threads);
    return dense::multiply_halved(p);
  }
  if (p.b.row != 1 && p.b.column != 1) packing = nullptr;
  auto packed = packing ? packing->packed : nullptr;
  {
    Outside outside(threads);
    if (packing && !(packed && packed->matches(p.b, k, n))) {
      packed = std::make_shared<dense::Packed>(p.b, k, n);
    }
    dense::multiply(p, packed.get());
  }
  if (packing) packing->packed = std::move(packed);
}

Element element_of(const AnyArray& x) {
  if (x.dtype() == nb::dtype<float>()) return Element::kFloat;
  if (x.dtype() == nb::dtype<bool>()) return Element::kBool;
  require(x.dtype() == nb::dtype<int16_t>(), "a chain takes float32, bool and int16");
  return Element::kInt16;
}

dense::Operand broadcast(const AnyArray& x, Shape shape) {
  require(x.ndim() <= shape.size(), "a chain takes at most three axes");
  Shape strides = {};
  for (size_t axis = 0, at = shape.size() - x.ndim(); axis < x.ndim(); ++axis, ++at) {
    if (x.shape(axis) == 1) continue;
    require(x.shape(axis) == shape[at], "an array does not fit its chain");
    strides[at] = stride_of(x, axis);
  }
  return {x.data(), element_of(x), strides};
}

dense::Target target_of(const AnyArray& x, dense::Keep keep, Shape shape) {
  const size_t rows = shape[0] * shape[1], columns = shape[2];
  const Element type = element_of(x);
  const bool all = keep == dense::Keep::kAll;
  const size_t size = all ? rows * columns : keep == dense::Keep::kRowSums ? rows : columns;
  require(x.size() == size && (type == Element::kFloat || (all && type == Element::kBool)),
          "a result does not fit its chain");
  if (all && x.ndim() == 2 && x.shape(0) == rows && stride_of(x, 1) == 1) {
    return {x.data(), type, stride_of(x, 0)};
  }
  for (size_t axis = x.ndim(), next = 1; axis-- > 0 && size; next *= x.shape(axis)) {
    require(x.shape(axis) == 1 || stride_of(x, axis) == next, "a result is not contiguous");
  }
  return {x.data(), type, columns};
}

void run_chain(const dense::Chain& chain, Shape shape, const std::vector<AnyArray>& tensors,
               const std::vector<double>& numbers, const std::vector<AnyArray>& outs, int threads) {
  require(
      tensors.size() + numbers.size() == chain.operands() && outs.size() == chain.results().size(),
      "a chain got the wrong number of arrays");
  require(std::max({shape[0], shape[1], shape[2]}) >> 40 == 0 &&
              1.0 * shape[0] * shape[1] * std::max<size_t>(1, shape[2]) < 0x1p40,
          "a chain is too large");
  const std::vector<float> scalars(numbers.begin(), numbers.end());
  std::vector<dense::Operand> operands;
  std::vector<dense::Target> targets;
  for (const AnyArray& x : tensors) operands.push_back(broadcast(x, shape));
  for (const float& x : scalars) operands.push_back({&x, Element::kFloat, {}});
  for (size_t i = 0; i < outs.size(); ++i) {
    targets.push_back(target_of(outs[i], chain.results()[i].keep, shape));
  }
  Outside outside(threads);
  chain.run(shape, operands, targets);
}

void make_chain(dense::Chain* self, uint16_t operands,
                const std::vector<std::pair<dense::Op, std::array<uint32_t, 3>>>& steps,
                const std::vector<std::pair<uint32_t, dense::Keep>>& results) {
  std::vector<dense::Step> all_steps;
  std::vector<dense::Result> all_results;
  for (const auto& [op, sources] : steps) all_steps.push_back({op, sources});
  for (const auto& [value, keep] : results) all_results.push_back({value, keep});
  new (self) dense::Chain(operands, std::move(all_steps), std::move(all_results));
}

// `out` gets the mean, 1 / the deviation, and the two running statistics after this batch.
void batch_statistics(const AnyStrides<2>& x, const Array<float>& running_mean,
                      const Array<float>& running_variance, double momentum, double eps,
                      const std::array<Array<float>, 4>& out, int threads) {
  const size_t rows = x.shape(0), columns = x.shape(1);
  const Matrix<float> matrix = rows_of(x, rows, columns);
  require(running_mean.size() == columns && running_variance.size() == columns,
          "an array has the wrong size");
  for (const auto& one : out) require(one.size() == columns, "an array has the wrong size");
  Outside outside(threads);
  std::vector<double> mean(columns), variance(columns);
  if (rows)
    dense::moments({matrix.data, matrix.stride}, rows, columns, mean.data(), variance.data());
  const double share = rows ? momentum : 0, unbiased = rows / (rows - 1.0);
  for (size_t i = 0; i < columns; ++i) {
    out[0](i) = mean[i];
    out[1](i) = 1 / std::sqrt(variance[i] + eps);
    out[2](i) = (1 - share) * running_mean(i) + share * mean[i];
    out[3](i) = (1 - share) * running_variance(i) + share * variance[i] * unbiased;
  }
}

// The mean, 1 / the deviation, the weight and the bias.
using NormVectors = std::array<Array<float>, 4>;

// Random numbers, the lowest that is kept, and the gain.
using Dropout = std::tuple<Maybe<int16_t>, int16_t, float>;

dense::Norm norm_of(const AnyStrides<2>& x, const NormVectors& v, dense::Activation activation,
                    const Dropout& dropout) {
  const size_t n = x.shape(1);
  const auto& [draws, lowest_kept, gain] = dropout;
  for (const auto& one : v) require(one.size() == n, "an array has the wrong size");
  return {input_of(x, x.shape(0), n),
          n,
          v[0].data(),
          v[1].data(),
          v[2].data(),
          v[3].data(),
          activation,
          data_of(draws, x.size()),
          lowest_kept,
          gain};
}

void normalize(const AnyStrides<2>& x, const NormVectors& vectors, dense::Activation activation,
               const Dropout& dropout, const Array<float, 2>& out, int threads) {
  const dense::Norm norm = norm_of(x, vectors, activation, dropout);
  require(out.size() == x.size(), "an array has the wrong size");
  Outside outside(threads);
  dense::normalize(norm, x.shape(0), out.data());
}

void norm_sums(const AnyStrides<2>& x, const NormVectors& vectors, dense::Activation activation,
               const Dropout& dropout, const AnyStrides<2>& grad, const Array<float, 2>& out,
               int threads) {
  const dense::Norm norm = norm_of(x, vectors, activation, dropout);
  require(out.size() == dense::kNormSums * norm.columns, "an array has the wrong size");
  const Matrix<const float> given = input_of(grad, x.shape(0), norm.columns);
  Outside outside(threads);
  dense::norm_sums(norm, x.shape(0), given, out.data());
}

void norm_backward(const AnyStrides<2>& x, const NormVectors& vectors, dense::Activation activation,
                   const Dropout& dropout, const AnyStrides<2>& grad, const Array<float, 2>& means,
                   const Array<float, 2>& out, int threads) {
  const dense::Norm norm = norm_of(x, vectors, activation, dropout);
  require(out.size() == x.size() && means.size() == dense::kNormSums * norm.columns,
          "an array has the wrong size");
  const Matrix<const float> given = input_of(grad, x.shape(0), norm.columns);
  Outside outside(threads);
  dense::norm_backward(norm, x.shape(0), given, means.data(), out.data());
}

size_t twist(const Array<uint32_t>& state, size_t used, const Array<int64_t>& out) {
  require(state.size() == dense::kTwisterWords && used <= state.size(), "that is no twister");
  Outside outside;
  return kernels().dense->twist(state.data(), used, reinterpret_cast<uint32_t*>(out.data()),
                                out.size());
}

using Samples = Array<float, 3>;
using Places = Array<int64_t>;

dense::Vectors vectors_of(const Samples& x) { return {x.data(), x.shape(1), x.shape(2)}; }

void pair_dots(const Samples& x, const Places& places, const AnyStrides<2>& out, int threads) {
  const Matrix<float> dots = rows_of(out, x.shape(0), places.size());
  Outside outside(threads);
  dense::pair_dots(vectors_of(x), x.shape(0), span_of(places), dots);
}

void pair_dots_backward(const Samples& x, const Places& places, const AnyStrides<2>& grad,
                        const Samples& out, int threads) {
  require(out.size() == x.size(), "an array has the wrong size");
  const dense::View view = view_of(grad, x.shape(0), places.size());
  Outside outside(threads);
  dense::pair_dots_backward(vectors_of(x), x.shape(0), span_of(places), view, out.data());
}

void fm(const Samples& x, const Array<float, 2>& out, int threads) {
  require(out.size() == x.shape(0) * x.shape(2), "an array has the wrong size");
  Outside outside(threads);
  dense::fm(vectors_of(x), x.shape(0), out.data());
}

void fm_backward(const Samples& x, const AnyStrides<2>& grad, const Samples& out, int threads) {
  require(out.size() == x.size(), "an array has the wrong size");
  const dense::View view = view_of(grad, x.shape(0), x.shape(2));
  Outside outside(threads);
  dense::fm_backward(vectors_of(x), x.shape(0), view, out.data());
}

}  // namespace

void bind_dense(nb::module_ module) {
  using dense::Keep, dense::Op;
  nb::enum_<Op>(module, "Op")
      .value("COPY", Op::kCopy)
      .value("ADD", Op::kAdd)
      .value("SUB", Op::kSub)
      .value("MUL", Op::kMul)
      .value("DIV", Op::kDiv)
      .value("RELU", Op::kRelu)
      .value("SIGMOID", Op::kSigmoid)
      .value("SQRT", Op::kSqrt)
      .value("LESS", Op::kLess)
      .value("LESS_EQUAL", Op::kLessEqual)
      .value("EQUAL", Op::kEqual)
      .value("WHERE", Op::kWhere);
  nb::enum_<Keep>(module, "Keep")
      .value("ALL", Keep::kAll)
      .value("COLUMN_SUMS", Keep::kColumnSums)
      .value("ROW_SUMS", Keep::kRowSums);
  const auto out = out_arg("out");
  nb::class_<dense::Chain>(module, "Chain")
      .def("__init__", make_chain)
      .def("run", run_chain, "shape"_a, "tensors"_a, "numbers"_a, out, "threads"_a);
  nb::class_<Packing>(module, "Packing").def(nb::init<>());
  module.def("product", product, "a"_a, "a_transposed"_a, "b"_a, "b_transposed"_a, "bias"_a.none(),
             "relu"_a, "gate"_a.none(), out, "packing"_a.none(), "threads"_a, "halved"_a = false);
  module.def("can_halve", dense::can_halve);
  module.def("batch_statistics", batch_statistics, "x"_a, "running_mean"_a, "running_variance"_a,
             "momentum"_a, "eps"_a, out, "threads"_a);
  nb::enum_<dense::Activation>(module, "Activation")
      .value("NONE", dense::Activation::kNone)
      .value("RELU", dense::Activation::kRelu)
      .value("DICE", dense::Activation::kDice);
  module.def("normalize", normalize, "x"_a, "vectors"_a, "activation"_a, "dropout"_a, out,
             "threads"_a);
  module.def("norm_sums", norm_sums, "x"_a, "vectors"_a, "activation"_a, "dropout"_a, "grad"_a, out,
             "threads"_a);
  module.def("norm_backward", norm_backward, "x"_a, "vectors"_a, "activation"_a, "dropout"_a,
             "grad"_a, "means"_a, out, "threads"_a);
  bind_attention(module);
  module.def("twist", twist, out_arg("state"), "used"_a, out);
  module.def("pair_dots", pair_dots, "x"_a, "places"_a, out, "threads"_a);
  module.def("pair_dots_backward", pair_dots_backward, "x"_a, "places"_a, "grad"_a, out,
             "threads"_a);
  module.def("fm", fm, "x"_a, out, "threads"_a);
  module.def("fm_backward", fm_backward, "x"_a, "grad"_a, out, "threads"_a);
}

}  // namespace longtail::bindings
