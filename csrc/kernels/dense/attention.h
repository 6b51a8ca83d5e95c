// DIN's activation unit and its pooling, a row at a time.
//
// For one target q, the first layer on (e, q, e - q, e * q) is a matrix on e alone plus a bias. So
// a row folds the weight's four blocks into those two, and its events take a quarter of the work.
#pragma once

#include "kernels/dense/repeats.h"
#include "kernels/reduce.h"

namespace longtail::dense {
namespace {

void softmax(float* x, size_t n) {
  float top = -__builtin_inff(), total = 0;
  for (size_t i = 0; i < n; ++i) top = x[i] > top ? x[i] : top;
  for (size_t i = 0; i < n; ++i) total += x[i] = __builtin_expf(x[i] - top);
  for (size_t i = 0; i < n; ++i) x[i] /= total;
}

void attend(const Attention& a, Range rows, float* out, float* scratch) {
  const size_t width = a.width, hidden = a.hidden, block = width * hidden;
  const float *slopes = a.vectors + hidden, *scoring = slopes + hidden;
  float *turned = scratch, *folded = turned + 4 * block, *activated = folded + block;
  transpose({a.weight, 4 * width}, hidden, 4 * width, {turned, hidden});
  for (size_t row = rows.begin; row < rows.end; ++row) {
    const size_t first = a.starts[row], n = a.starts[row + 1] - first;
    const float *q = a.targets + row * width, *events = a.events + first * width;
    float *sums = a.sums + first * hidden, *weights = a.weights + first;
    for_columns(hidden, [=](auto at) {
      auto constant = at.load(a.vectors);
      for (size_t i = 0; i < width; ++i) {
        const auto w = [=](size_t part) { return at.load(turned + part * block + i * hidden); };
        at.store(folded + i * hidden, w(0) + w(2) + q[i] * w(3));
        constant += q[i] * (w(1) - w(2));
      }
      for (size_t j = 0; j < n; ++j) at.store(sums + j * hidden, constant);
    });
    small_multiply({events, width, 1}, {folded, hidden}, {sums, hidden}, n, hidden, width, true);
    for (size_t j = 0; j < n; ++j) {
      for_columns(hidden, [=](auto at) {
        const auto x = at.load(sums + j * hidden);
        at.store(activated, x > 0 ? x : x * at.load(slopes));
      });
      weights[j] = dot(activated, scoring, hidden) + scoring[hidden];
    }
    if (a.softmax) softmax(weights, n);
    small_multiply({weights, n, 1}, {events, width}, {out + row * width, width}, 1, width, n,
                   false);
  }
}

void attend_backward(const Attention& a, const float* grad, Range rows, const AttentionGrads& out,
                     float* scratch) {
  const size_t width = a.width, hidden = a.hidden;
  const float *slopes = a.vectors + hidden, *scoring = slopes + hidden;
  float *folded = scratch, *of_folded = folded + width * hidden;
  float *of_constant = of_folded + width * hidden, *of_vectors = out.unit + 4 * width * hidden;
  fill(out.unit, 4 * (width + 1) * hidden, 0);
  for (size_t row = rows.begin; row < rows.end; ++row) {
    const size_t first = a.starts[row], n = a.starts[row + 1] - first;
    const float *events = a.events + first * width, *given = grad + row * width;
    const float *sums = a.sums + first * hidden, *weights = a.weights + first;
    float *of_scores = of_constant + hidden, *of_sums = of_scores + n;
    float* of_events = out.events + first * width;
    float mean = 0;
    for (size_t j = 0; j < n; ++j) {
      mean += weights[j] * (of_scores[j] = dot(events + j * width, given, width));
      for_columns(width,
                  [=](auto at) { at.store(of_events + j * width, weights[j] * at.load(given)); });
    }
    for (size_t j = 0; j < n; ++j) {
      if (a.softmax) of_scores[j] = weights[j] * (of_scores[j] - mean);
      of_vectors[3 * hidden] += of_scores[j];
    }
    for_columns(hidden, [=](auto at) {
      const auto slope = at.load(slopes), last = at.load(scoring);
      Floats<at.kCount> total = {}, below = {}, activated = {};
      for (size_t j = 0; j < n; ++j) {
        const auto x = at.load(sums + j * hidden), own = of_scores[j] * last;
        const auto through = x > 0 ? own : own * slope;
        at.store(of_sums + j * hidden, through);
        total += through;
        below += x > 0 ? 0 : own * x;
        activated += of_scores[j] * (x > 0 ? x : x * slope);
      }
      at.store(of_constant, total);
      const auto add = [=](float* to, auto x) { at.store(to, at.load(to) + x); };
      add(of_vectors, total), add(of_vectors + hidden, below);
      add(of_vectors + 2 * hidden, activated);
    });
    small_multiply({of_sums, 1, hidden}, {events, width}, {of_folded, width}, hidden, width, n,
                   false);
    for_columns(width, [=](auto at) {
      const auto q = at.load(a.targets + row * width);
      Floats<at.kCount> of_target = {};
      for (size_t h = 0; h < hidden; ++h) {
        const auto w = [=](size_t part) { return at.load(a.weight + (4 * h + part) * width); };
        const auto add = [=](size_t part, auto x) {
          float* to = out.unit + (4 * h + part) * width;
          at.store(to, at.load(to) + x);
        };
        const auto on_events = at.load(of_folded + h * width), on_target = of_constant[h] * q;
        at.store(folded + h * width, w(0) + w(2) + q * w(3));
        of_target += on_events * w(3) + of_constant[h] * (w(1) - w(2));
        add(0, on_events), add(1, on_target), add(2, on_events - on_target), add(3, on_events * q);
      }
      at.store(out.targets + row * width, of_target);
    });
    small_multiply({of_sums, hidden, 1}, {folded, width}, {of_events, width}, n, width, hidden,
                   true);
  }
}

}  // namespace
}  // namespace longtail::dense
