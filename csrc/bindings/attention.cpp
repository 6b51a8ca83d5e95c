#include "base/buffer.h"
#include "bindings/matrices.h"
#include "kernels/dispatch.h"

namespace longtail::bindings {
namespace {

using namespace nb::literals;
using Rows = Array<float, 2>;

constexpr size_t kTaskRows = 64;  // Fixed, since the unit's gradient is summed by task.

void require_shape(const Rows& x, size_t rows, size_t columns) {
  require(x.shape(0) == rows && x.shape(1) == columns, "a matrix has the wrong shape");
}

// Holds the checked arrays of a call. Its own `starts` cannot change under it.
struct Unit {
  Unit(const Rows& events, const Rows& targets, const Rows& weight, const Rows& vectors,
       const Rows& sums, const Array<float>& weights, const Keys& lengths, bool softmax)
      : rows(lengths.size()), starts(rows + 1) {
    const size_t count = events.shape(0), width = events.shape(1), hidden = weight.shape(0);
    starts[0] = 0;
    for (size_t row = 0; row < rows; ++row) {
      const size_t length = lengths.data()[row];
      require(length <= count - starts[row], "the lengths do not fit the events");
      starts[row + 1] = starts[row] + length;
      longest = std::max(longest, length);
    }
    require(starts[rows] == count && weights.size() == count, "the lengths do not fit the events");
    require(width > 0 && hidden > 0, "the unit is empty");
    require_shape(targets, rows, width), require_shape(weight, hidden, 4 * width);
    require_shape(vectors, 4, hidden), require_shape(sums, count, hidden);
    attention = {width,          hidden,        events.data(), targets.data(), weight.data(),
                 vectors.data(), starts.data(), softmax,       sums.data(),    weights.data()};
  }

  size_t tasks() const { return (rows + kTaskRows - 1) / kTaskRows; }

  // Calls body(task, its rows, scratch).
  template <class Body>
  void run(const Body& body) const {
    run_tasks(tasks(), [&](size_t task) {
      const Buffer<float> scratch((5 * attention.width + 1 + longest) * (attention.hidden + 1));
      body(task, {task * kTaskRows, std::min(rows, (task + 1) * kTaskRows)}, scratch.data());
    });
  }

  size_t rows, longest = 0;
  Buffer<size_t> starts;
  dense::Attention attention;
};

void attend(const Rows& events, const Rows& targets, const Rows& weight, const Rows& vectors,
            const Rows& sums, const Array<float>& weights, const Keys& lengths, bool softmax,
            const Rows& out, int threads) {
  const Unit unit(events, targets, weight, vectors, sums, weights, lengths, softmax);
  require_shape(out, unit.rows, events.shape(1));
  const Outside outside(threads);
  unit.run([&](size_t, dense::Range rows, float* scratch) {
    kernels().dense->attend(unit.attention, rows, out.data(), scratch);
  });
}

void attend_backward(const Rows& events, const Rows& targets, const Rows& weight,
                     const Rows& vectors, const Rows& sums, const Array<float>& weights,
                     const Keys& lengths, bool softmax, const Rows& grad, const Rows& of_events,
                     const Rows& of_targets, const Array<float>& of_unit, int threads) {
  const Unit unit(events, targets, weight, vectors, sums, weights, lengths, softmax);
  const size_t width = events.shape(1), size = weight.size() + vectors.size();
  require_shape(grad, unit.rows, width), require_shape(of_targets, unit.rows, width);
  require_shape(of_events, events.shape(0), width);
  require(of_unit.size() == size, "an array has the wrong size");
  const Outside outside(threads);
  const Buffer<float> parts(unit.tasks() * size);
  unit.run([&](size_t task, dense::Range rows, float* scratch) {
    const dense::AttentionGrads out = {of_events.data(), of_targets.data(), &parts[task * size]};
    kernels().dense->attend_backward(unit.attention, grad.data(), rows, out, scratch);
  });
  float* total = of_unit.data();
  std::fill_n(total, size, 0.0f);
  for (size_t task = 0; task < unit.tasks(); ++task) {
    std::transform(total, total + size, &parts[task * size], total, std::plus());
  }
}

}  // namespace

void bind_attention(nb::module_ module) {
  module.def("attend", attend, "events"_a, "targets"_a, "weight"_a, "vectors"_a, out_arg("sums"),
             out_arg("weights"), "lengths"_a, "softmax"_a, out_arg("out"), "threads"_a);
  module.def("attend_backward", attend_backward, "events"_a, "targets"_a, "weight"_a, "vectors"_a,
             "sums"_a, "weights"_a, "lengths"_a, "softmax"_a, "grad"_a, out_arg("of_events"),
             out_arg("of_targets"), out_arg("of_unit"), "threads"_a);
}

}  // namespace longtail::bindings
