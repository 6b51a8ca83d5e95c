// Short-lived arrays, drawn from a bounded cache so that a steady step meets no page fault.
#pragma once

#include <algorithm>
#include <cstddef>
#include <span>
#include <type_traits>
#include <utility>

#include "base/region.h"

namespace longtail {

Region borrow_region(size_t bytes);  // Of unspecified contents. Any thread may call these three.
void return_region(Region region) noexcept;
void drop_cached_regions() noexcept;

// Like std::vector, but new elements are left uninitialised.
template <class T>
class Buffer {
  static_assert(std::is_trivially_copyable_v<T>);

 public:
  Buffer() = default;
  explicit Buffer(size_t size) { resize(size); }
  Buffer(size_t size, T value) : Buffer(size) { std::fill(begin(), end(), value); }
  explicit Buffer(std::span<const T> values) : Buffer(values.size()) {
    std::copy(values.begin(), values.end(), begin());
  }
  Buffer(Buffer&& other) noexcept { *this = std::move(other); }
  Buffer& operator=(Buffer&& other) noexcept {
    std::swap(region_, other.region_);
    std::swap(size_, other.size_);
    return *this;
  }
  ~Buffer() {
    if (region_.bytes() > 0) return_region(std::move(region_));
  }

  void reserve(size_t size) {
    if (size * sizeof(T) <= region_.bytes()) return;
    Region larger = borrow_region(size * sizeof(T));
    std::copy(begin(), end(), larger.as<T>());
    std::swap(region_, larger);
    if (larger.bytes() > 0) return_region(std::move(larger));
  }
  void resize(size_t size) {
    reserve(size);
    size_ = size;
  }
  void push_back(T value) {
    if ((size_ + 1) * sizeof(T) > region_.bytes()) reserve(2 * size_ + 1);
    data()[size_++] = value;
  }

  size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  T* data() const { return region_.as<T>(); }  // Null until something has been reserved.
  T* begin() const { return data(); }
  T* end() const { return data() + size_; }
  T& operator[](size_t i) const { return data()[i]; }
  operator std::span<const T>() const { return {data(), size_}; }

 private:
  Region region_;
  size_t size_ = 0;
};

}  // namespace longtail
