#include "dense/repeats.h"

#include "bindings/matrices.h"

namespace longtail::bindings {
namespace {

using namespace nb::literals;
using dense::Repeats;
using Rows = Array<float, 2>;

Repeats repeats_of(const DistinctBags& bags, const Rows& vectors) {
  require(vectors.shape(0) == bags.size(), "each bag needs a vector");
  return {bags, vectors.data(), vectors.shape(1)};
}

size_t width_of(const Repeats& repeats, bool summed) {
  return repeats.dim * (summed ? 1 : repeats.bags.fields().size());
}

float* pooled(const Repeats& repeats, const Rows& x) {
  require(x.size() == repeats.bags.rows() * repeats.dim, "an array has the wrong size");
  return x.data();
}

void expand(const DistinctBags& bags, const Rows& vectors, bool summed, const AnyStrides<2>& out,
            int threads) {
  const Repeats repeats = repeats_of(bags, vectors);
  const Matrix<float> to = rows_of(out, bags.rows(), width_of(repeats, summed));
  const Outside outside(threads);
  dense::expand(repeats, summed, to);
}

void expand_backward(const DistinctBags& bags, const AnyStrides<2>& grad, bool summed,
                     const Rows& out, int threads) {
  const Repeats repeats = repeats_of(bags, out);
  const Matrix<const float> given = input_of(grad, bags.rows(), width_of(repeats, summed));
  const Outside outside(threads);
  dense::expand_backward(given, summed, repeats);
}

void fm(const DistinctBags& bags, const Rows& vectors, const Rows& sums, const Rows& out,
        int threads) {
  const Repeats repeats = repeats_of(bags, vectors);
  float *totals = pooled(repeats, sums), *to = pooled(repeats, out);
  const Outside outside(threads);
  dense::fm(repeats, totals, to);
}

void fm_backward(const DistinctBags& bags, const Rows& vectors, const Rows& sums, const Rows& grad,
                 const Rows& out, int threads) {
  const Repeats repeats = repeats_of(bags, vectors);
  const float *totals = pooled(repeats, sums), *given = pooled(repeats, grad);
  require(out.size() == vectors.size(), "an array has the wrong size");
  const Outside outside(threads);
  dense::fm_backward(repeats, totals, given, out.data());
}

dense::Linear linear_of(const DistinctBags& bags, const Rows& vectors, const AnyStrides<2>& others,
                        const AnyStrides<2>& weight) {
  const Repeats repeats = repeats_of(bags, vectors);
  const size_t columns = others.shape(1), outputs = weight.shape(0);
  require(outputs > 0, "the layer has no outputs");
  return {repeats, input_of(others, bags.rows(), columns),
          input_of(weight, outputs, width_of(repeats, false) + columns), columns, outputs};
}

void linear(const DistinctBags& bags, const Rows& vectors, const AnyStrides<2>& others,
            const AnyStrides<2>& weight, const Maybe<float>& bias, const AnyStrides<2>& out,
            int threads) {
  const dense::Linear layer = linear_of(bags, vectors, others, weight);
  const Matrix<float> to = rows_of(out, bags.rows(), layer.outputs);
  const float* added = data_of(bias, layer.outputs);
  const Outside outside(threads);
  layer.forward(added, to);
}

void linear_backward(const DistinctBags& bags, const Rows& vectors, const AnyStrides<2>& others,
                     const AnyStrides<2>& weight, const AnyStrides<2>& grad,
                     const Rows& vector_grads, const AnyStrides<2>& weight_grad, int threads) {
  const dense::Linear layer = linear_of(bags, vectors, others, weight);
  require(vector_grads.size() == vectors.size(), "an array has the wrong size");
  const Matrix<const float> given = input_of(grad, bags.rows(), layer.outputs);
  const Matrix<float> of_weight = rows_of(weight_grad, layer.outputs, weight.shape(1));
  const Outside outside(threads);
  layer.backward(given, vector_grads.data(), of_weight);
}

}  // namespace

void bind_repeats(nb::module_ module) {
  const auto out = out_arg("out");
  module.def("expand", expand, "bags"_a, "vectors"_a, "summed"_a, out, "threads"_a);
  module.def("expand_backward", expand_backward, "bags"_a, "grad"_a, "summed"_a, out, "threads"_a);
  module.def("fm", fm, "bags"_a, "vectors"_a, out_arg("sums"), out, "threads"_a);
  module.def("fm_backward", fm_backward, "bags"_a, "vectors"_a, "sums"_a, "grad"_a, out,
             "threads"_a);
  module.def("linear", linear, "bags"_a, "vectors"_a, "others"_a, "weight"_a, "bias"_a.none(), out,
             "threads"_a);
  module.def("linear_backward", linear_backward, "bags"_a, "vectors"_a, "others"_a, "weight"_a,
             "grad"_a, out_arg("vector_grads"), out_arg("weight_grad"), "threads"_a);
}

}  // namespace longtail::bindings
