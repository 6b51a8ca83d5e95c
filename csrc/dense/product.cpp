#include "dense/product.h"

#include <atomic>
#include <cstring>

#include "base/buffer.h"
#include "base/threads.h"
#include "kernels/dispatch.h"

namespace longtail::dense {
namespace {

constexpr size_t kLongestStretch = 512;     // Of the inner dimension, summed in registers.
constexpr size_t kSlabFloats = 512 * 1024;  // How much of b is packed at a time.
constexpr size_t kProductsInFloat = 16;     // Multiply-adds that take as long as touching a float.

size_t divided_up(size_t n, size_t by) { return (n + by - 1) / by; }

void pack(const Multiplier& kernels, View b, size_t k, size_t n, float* panels) {
  const size_t width = kernels.panel_width, each = kernels.per_word;
  const size_t words = divided_up(k, each), stride = words * width;
  if (b.column == 1) {
    parallel_for(words, n * each, [&](size_t begin, size_t end) {
      const View rows = {b.data + begin * each * b.row, b.row, 1};
      kernels.pack(rows, std::min(k, end * each) - begin * each, n, panels + begin * width, stride);
    });
    return;
  }
  parallel_for(divided_up(n, width), 2 * stride, [&](size_t begin, size_t end) {
    const View columns = {b.data + begin * width * b.column, b.row, b.column};
    kernels.pack(columns, k, std::min(n, end * width) - begin * width, panels + begin * stride,
                 stride);
  });
}

// Adds the part `slab` of the inner dimension, whose packed b starts at `panels`.
void multiply_slab(const Multiplier& kernels, const Product& p, Panels panels, Range slab,
                   size_t stretch) {
  const size_t width = kernels.panel_width;
  const size_t strips = divided_up(p.m, kStrip), all_panels = divided_up(p.n, width);
  const size_t cost = strips * kStrip * all_panels * width * (slab.end - slab.begin + 16);
  const size_t threads =
      std::clamp<size_t>(cost / kProductsInFloat / kTaskCost, 1, thread_budget());
  const size_t down = std::min(strips, divided_up(strips, kStripsInTask * threads) * threads);
  const size_t across = std::min(all_panels, divided_up(threads, down));
  const auto task = [&](size_t number) {
    const size_t i = number / across, j = number % across;
    const Range rows = {strips * i / down * kStrip,
                        std::min(p.m, strips * (i + 1) / down * kStrip)};
    const Range columns = {all_panels * j / across * width,
                           std::min(p.n, all_panels * (j + 1) / across * width)};
    const bool in_place = p.a.column == 1 && kernels.per_word == 1;
    const size_t words = stretch / kernels.per_word + kernels.words_after;
    const Buffer<float> scratch(in_place ? 0 : kStripsInTask * kStrip * words);
    size_t at = slab.begin;
    do {  // At least once: an empty product still writes its bias.
      const Panels from = {panels.data + (at - slab.begin) / kernels.per_word * width,
                           panels.stride};
      kernels.multiply(p, from, rows, columns, {at, std::min(slab.end, at + stretch)},
                       scratch.data());
    } while ((at += stretch) < slab.end);
  };
  if (threads > 1) return run_tasks(down * across, task);
  for (size_t number = 0; number < down * across; ++number) task(number);
}

// The stretches decide the rounding, so they depend on k alone.
size_t stretch_of(size_t k, size_t per_word) {
  const size_t words = std::max<size_t>(1, divided_up(k, per_word));
  return divided_up(words, divided_up(words, kLongestStretch)) * per_word;
}

void pack_and_multiply(const Multiplier& kernels, const Product& p) {
  if (p.m == 0 || p.n == 0) return;
  const size_t each = kernels.per_word, stretch = stretch_of(p.k, each);
  const size_t columns = divided_up(p.n, kernels.panel_width) * kernels.panel_width;
  const size_t depth = std::max<size_t>(1, kSlabFloats * each / columns / stretch) * stretch;
  const Buffer<float> panels(divided_up(std::min(depth, p.k), each) * columns + 1);
  size_t at = 0;
  do {
    const size_t k = std::min(depth, p.k - at), stride = divided_up(k, each) * kernels.panel_width;
    pack(kernels, {p.b.data + at * p.b.row, p.b.row, p.b.column}, k, p.n, panels.data());
    multiply_slab(kernels, p, {panels.data(), stride}, {at, at + k}, stretch);
  } while ((at += depth) < p.k);
}

const Multiplier& multiplier_for(Precision precision, size_t k) {
  const Kernels& all = *kernels().dense;
  if (precision == Precision::kFloat32 || !has_products(precision)) return all.product;
  if (precision == Precision::kBfloat16) return all.halved_product;
  return k <= INT32_MAX / 255 / 127 ? all.byte_product : all.product;
}

}  // namespace

Packed::Packed(View b, size_t k, size_t n)
    : kernels_(&longtail::kernels().dense->product),
      k_(k),
      n_(n),
      by_rows_(b.column == 1),
      copy_((k * n + 1) * sizeof(float)),
      panels_((k * padded(n + kernels_->panel_width) + 1) * sizeof(float)) {
  const size_t lines = by_rows_ ? k : n, length = by_rows_ ? n : k;
  for (size_t i = 0; i < lines; ++i) {
    std::copy_n(b.data + i * (by_rows_ ? b.row : b.column), length, copy_.as<float>() + i * length);
  }
  // From the copy, so that the two agree even if another thread is writing to b.
  const View copy = {copy_.as<float>(), by_rows_ ? n : 1, by_rows_ ? 1 : k};
  pack(*kernels_, copy, k, n, panels_.as<float>());
}

bool Packed::matches(View b, size_t k, size_t n) const {
  if (k != k_ || n != n_ || by_rows_ != (b.column == 1)) return false;
  const size_t lines = by_rows_ ? k : n, length = by_rows_ ? n : k;
  std::atomic<bool> same = true;
  parallel_for(lines, length, [&](size_t begin, size_t end) {
    for (size_t i = begin; i < end && length; ++i) {
      const float* line = b.data + i * (by_rows_ ? b.row : b.column);
      if (std::memcmp(line, copy_.as<float>() + i * length, length * sizeof(float))) same = false;
    }
  });
  return same;
}

void multiply(const Product& p, const Packed* packed) {
  if (!packed) return pack_and_multiply(kernels().dense->product, p);
  if (p.m == 0 || p.n == 0) return;
  multiply_slab(packed->kernels(), p, packed->panels(), {0, p.k}, stretch_of(p.k, 1));
}

bool can_halve() {
#if defined(__x86_64__)
  return kernels().dense->halved_product.multiply && __builtin_cpu_supports("avx512bf16");
#else
  return false;
#endif
}

void multiply_halved(const Product& p) { pack_and_multiply(kernels().dense->halved_product, p); }

bool has_products(Precision precision) {
#if defined(__x86_64__)
  if (precision == Precision::kInt8) {
    return kernels().dense->byte_product.multiply && __builtin_cpu_supports("avx512vnni");
  }
#endif
  return precision == Precision::kFloat32 || (precision == Precision::kBfloat16 && can_halve());
}

Weights::Weights(View b, size_t rows, size_t columns, Precision precision)
    : k(rows),
      n(columns),
      kernels_(multiplier_for(precision, k)),
      stride_((divided_up(k, kernels_.per_word) + kernels_.words_after) * kernels_.panel_width),
      panels_((divided_up(n, kernels_.panel_width) * stride_ + 1) * sizeof(float)) {
  kernels_.pack(b, k, n, panels_.as<float>(), stride_);
}

void Weights::multiply(const Product& p, size_t top, size_t left) const {
  const size_t each = kernels_.per_word, width = kernels_.panel_width;
  const size_t stretch = kernels_.words_after ? round_up(p.k, each) : stretch_of(p.k, each);
  const float* panels = panels_.as<float>() + left / width * stride_ + top / each * width;
  if (p.m > 0) multiply_slab(kernels_, p, {panels, stride_}, {0, p.k}, stretch);
}

}  // namespace longtail::dense
