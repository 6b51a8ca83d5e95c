#include "serving/steps.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>

#include "base/threads.h"
#include "kernels/dispatch.h"
#include "serving/repeats.h"

namespace longtail::serving {
namespace {

void require(bool condition, const char* what) {
  if (!condition) throw std::invalid_argument(what);
}

size_t rows_of(const Step& step, Rows input, Rows start) {
  if (step.function) return input.count == 1 && step.start ? start.count : input.count;
  if (!step.column.empty()) {
    require(input.count * input.width % step.column.size() == 0,
            "an input does not fit its weights");
    return input.count * input.width / step.column.size();
  }
  if (!step.weights) {
    require(step.first + step.count * step.width <= input.width, "an input is too narrow");
    return input.count;
  }
  require(input.count * input.width % step.weights->k == 0, "an input does not fit its weights");
  return input.count * input.width / step.weights->k;
}

// `start` may be `out` itself.
void compute(const Step& step, Rows input, Rows start, size_t rows, float* out) {
  const size_t n = step.width, stride = start.count == 1 ? 0 : n;
  if (const size_t k = step.column.size()) {
    for (size_t row = 0; row < rows; ++row) {
      const float first = start.data ? start.data[row * stride] : 0;
      const float sum = first + kernels().dot(input.data + row * k, step.column.data(), k);
      out[row] = step.relu && sum < 0 ? 0 : sum;
    }
    return;
  }
  if (!step.weights) {
    return kernels().dense->sum_vectors({input.data + step.first, input.width}, rows, step.count, n,
                                        step.squared, {start.data, stride}, step.relu, out);
  }
  const bool adds = start.count == rows;
  if (adds && start.data != out) std::copy_n(start.data, rows * n, out);
  const size_t k = step.weights->k;
  const float* bias = adds ? nullptr : start.data;
  const dense::Product product = {rows, n,         k,  {input.data, k, 1}, {},
                                  bias, step.relu, {}, {out, n},           adds};
  multiply_repeats(*step.weights, product, step.dim);
}

// An operand with all its rows and columns. `spare` holds it, if it had fewer.
const float* spread(Rows operand, size_t rows, size_t width, Buffer<float>& spare) {
  if (operand.count == rows && operand.width == width) return operand.data;
  require((operand.count == rows || operand.count == 1) &&
              (operand.width == width || operand.width == 1),
          "an operand does not fit its step");
  spare.resize(rows * width);
  const size_t down = operand.count == 1 ? 0 : operand.width, across = operand.width > 1;
  const bool lone = down == 0 && across == 0;
  kernels().dense->load(dense::Element::kFloat, operand.data, down, across, lone ? 1 : rows,
                        lone ? rows * width : width, spare.data());
  return spare.data();
}

void apply(const Step& step, Rows input, Rows other, size_t rows, float* out) {
  using dense::Op;
  constexpr Op kOps[] = {Op::kAdd, Op::kSub, Op::kMul, Op::kDiv, Op::kMul, Op::kRelu, Op::kSigmoid};
  const size_t size = rows * step.width;
  const bool power = step.function == Function::kPow;
  const bool squares = power && !step.swapped && other.count * other.width == 1 && *other.data == 2;
  Buffer<float> spare[2];
  const float* a = spread(input, rows, step.width, spare[0]);
  const float* b = other.data && !squares ? spread(other, rows, step.width, spare[1]) : a;
  if (step.swapped) std::swap(a, b);
  if (power && !squares) {
    for (size_t i = 0; i < size; ++i) out[i] = std::pow(a[i], b[i]);
  } else {
    kernels().dense->apply(kOps[static_cast<int>(*step.function)], a, b, a, out, size);
  }
}

}  // namespace

Steps::Steps(size_t inputs, std::vector<Step> steps, std::vector<size_t> outputs)
    : inputs_(inputs), steps_(std::move(steps)), outputs_(std::move(outputs)), uses_(inputs) {
  for (const Step& step : steps_) {
    require(std::max(step.input, step.start.value_or(0)) < uses_.size(), "a value comes too late");
    require(step.width > 0 && std::max({step.width, step.first, step.count}) >> 30 == 0 &&
                (step.bias.size() <= step.function.has_value() || step.bias.size() == step.width) &&
                (!step.weights || step.weights->n == step.width) &&
                (step.column.empty() || step.width == 1),
            "a step's sizes do not fit");
    weights_ += step.weights ? step.weights->k * step.width : 0;
    ++uses_[step.input];
    if (step.start) ++uses_[*step.start];
    uses_.push_back(0);
  }
  for (const size_t output : outputs_) {
    require(output >= inputs_ && output < uses_.size(), "an output is no step's");
    ++uses_[output];
  }
}

std::vector<std::pair<Buffer<float>, size_t>> Steps::run(std::vector<Rows> values) const {
  require(values.size() == inputs_, "the inputs are too many or too few");
  std::vector<Buffer<float>> results(uses_.size());
  values.reserve(uses_.size());
  for (const Step& step : steps_) {
    const Rows input = values[step.input];
    const Rows bias = {step.bias.empty() ? nullptr : step.bias.data(), !step.bias.empty(),
                       step.bias.size()};
    const Rows start = step.start ? values[*step.start] : bias;
    const size_t rows = rows_of(step, input, start);
    Buffer<float>& out = results[values.size()];
    if (step.start && !step.function) {
      require(start.width == step.width && (start.count == 1 || start.count == rows),
              "a start does not fit its step");
      if (uses_[*step.start] == 1 && start.count == rows) out = std::move(results[*step.start]);
    }
    out.resize(rows * step.width);
    if (rows > 0) (step.function ? apply : compute)(step, input, start, rows, out.data());
    if (uses_[step.input] == 1) Buffer<float>{std::move(results[step.input])};
    values.push_back({out.data(), rows, step.width});
  }
  std::vector<std::pair<Buffer<float>, size_t>> outputs;
  for (const size_t output : outputs_) {
    outputs.emplace_back(std::move(results[output]), values[output].width);
  }
  return outputs;
}

}  // namespace longtail::serving
