// Long-lived memory: zero-filled, cache-line aligned, and on huge pages once it is large.
#pragma once

#include <cstddef>
#include <utility>

namespace longtail {

// Owns one contiguous range. Pages of a large range become resident only when first written.
class Region {
 public:
  Region() = default;
  explicit Region(size_t bytes);  // Throws std::bad_alloc.
  Region(Region&& other) noexcept { *this = std::move(other); }
  Region& operator=(Region&& other) noexcept {
    std::swap(data_, other.data_);
    std::swap(bytes_, other.bytes_);
    std::swap(released_, other.released_);
    return *this;
  }
  ~Region();

  // Makes room for at least `bytes` and keeps the contents, but not their address. On Linux a
  // large range moves by its page tables, so growth copies nothing and needs no second copy.
  void reserve(size_t bytes);

  // Hands the pages before `offset` back to the system. They must not be read again.
  void release_before(size_t offset);

  template <class T>
  T* as() const {
    return static_cast<T*>(data_);
  }
  size_t bytes() const { return bytes_; }

 private:
  void* data_ = nullptr;
  size_t bytes_ = 0;
  size_t released_ = 0;
};

}  // namespace longtail
