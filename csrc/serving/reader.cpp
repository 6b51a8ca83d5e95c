#include "serving/reader.h"

#include <algorithm>
#include <cmath>

namespace longtail::serving {

void Reader::find(const Lookup& lookup, std::span<const int64_t> keys) {
  if (used_ == found_.size()) found_.clear(), used_ = 0;
  const size_t first = found_.size(), count = keys.size();
  found_.resize(first + count * lookup.sources.size() + 1);
  numbers_.resize(count * layers_.size());
  for (size_t s = 0; s < lookup.sources.size(); ++s) {
    const Source& source = lookup.sources[s];
    std::span<const int64_t> wanted = keys;
    if (source.sharing.modulus.value != 0) {
      row_keys_.resize(count);
      std::ranges::transform(keys, row_keys_.begin(),
                             [&](auto key) { return source.sharing.row_key(key); });
      wanted = row_keys_;
    }
    const bool again = wanted.data() == searched_.data() && count == searched_.size();
    for (size_t i = layers_.size(); i-- > 0 && count > 0;) {
      const Layer& layer = *layers_[i];
      uint32_t* numbers = &numbers_[i * count];
      if (!again || !layer.are_twins(source.table, table_)) {
        any_[i] = layer.number(source.table, wanted, numbers);
      }
      if (any_[i]) layer.point(source.table, {numbers, count}, &found_[first + s * count]);
    }
    searched_ = wanted.data() == keys.data() ? keys : std::span<const int64_t>();
    table_ = source.table;
  }
}

void Reader::next(const Lookup& lookup, size_t dim, size_t keys) {
  lookup_ = &lookup;
  first_ = shapes_[lookup.sources[0].table];
  plain_ = lookup.sources.size() == 1 && lookup.max_norm == 0;
  dim_ = dim;
  count_ = keys;
  rows_ = &found_[used_];
  used_ += keys * lookup.sources.size() + 1;
  zeros_.resize(std::max(zeros_.size(), (dim + 1) * sizeof(float)));
  if (!plain_) other_.resize(dim);
}

template <size_t kDim>
void Reader::copy_rows(const int64_t* offsets, size_t bags, float* out, size_t stride) const {
  constexpr size_t kAhead = 8;  // The hardware does not foresee stores this far apart.
  // Whether a bag is empty, or its key unknown, is hard to predict, so masks choose.
  const auto zeros = reinterpret_cast<uintptr_t>(zeros_.data());
  const uint8_t* const* rows = rows_;
  const int64_t first = offsets[0];
  for (size_t bag = 0; bag < bags; ++bag, out += stride) {
    if (kDim > 1 && bag + kAhead < bags) __builtin_prefetch(out + kAhead * stride + kDim - 1, 1);
    auto row = reinterpret_cast<uintptr_t>(rows[offsets[bag] - first]);
    row &= -uintptr_t{offsets[bag + 1] > offsets[bag]};
    row |= zeros & -uintptr_t{row == 0};
    std::memcpy(out, reinterpret_cast<const void*>(row), kDim * sizeof(float));
  }
}

bool Reader::read_singles(const int64_t* offsets, size_t bags, float* out, size_t stride) const {
  if (!plain_ || first_.encoding != Encoding::kFloat32) return false;
  switch (dim_) {
    case 1:
      return copy_rows<1>(offsets, bags, out, stride), true;
    case 8:
      return copy_rows<8>(offsets, bags, out, stride), true;
    case 16:
      return copy_rows<16>(offsets, bags, out, stride), true;
    case 32:
      return copy_rows<32>(offsets, bags, out, stride), true;
    default:
      return false;
  }
}

void Reader::compose(size_t i, float* out) {
  decode(first_, rows_[i], out);
  bool found = knows(i);
  size_t column = first_.dim;
  for (size_t s = 1; s < lookup_->sources.size(); ++s) {
    const Shape shape = shapes_[lookup_->sources[s].table];
    const uint8_t* row = rows_[s * count_ + i];
    if (lookup_->combine == Combine::kConcat) {
      decode(shape, row, out + column);
      column += shape.dim;
    } else if (lookup_->combine == Combine::kFirst) {
      if (!found) decode(shape, row, out);
      found |= row != nullptr;
    } else {
      decode(shape, row, other_.data());
      const bool add = lookup_->combine == Combine::kAdd;
      for (size_t j = 0; j < dim_; ++j) out[j] = add ? out[j] + other_[j] : out[j] * other_[j];
    }
  }
  if (lookup_->max_norm == 0) return;
  const float norm = std::sqrt(kernels().dot(out, out, dim_));
  if (norm <= lookup_->max_norm) return;
  for (size_t j = 0; j < dim_; ++j) out[j] *= lookup_->max_norm / norm;
}

}  // namespace longtail::serving
