// Memory that a process shares with those that it forks, at the same addresses in all of them.
//
// Only the process that opened it allocates and frees there. The others follow its pointers.
#pragma once

#include <cstddef>
#include <memory>
#include <vector>

namespace longtail::arena {

// Reserves the addresses, once, and says whether the system allows that. Pages come when written.
bool open();
bool holds(const void* data);

// Zero-filled, and aligned to a cache line, or if it is that large to a huge page. Throws
// std::bad_alloc.
void* allocate(size_t bytes);
void free(void* data, size_t bytes);
// Frees the memory of whole pages, which then read as zeros. Says whether it could.
bool give_back(void* data, size_t bytes);

// Says whether its thread's new Regions and Vectors go in the arena, if this process owns one.
class Scope {
 public:
  explicit Scope(bool shared);
  Scope(const Scope&) = delete;
  ~Scope();

  static bool is_active();

 private:
  bool before_;
};

template <class T>
struct Allocator {
  using value_type = T;

  Allocator() = default;
  template <class Other>
  Allocator(const Allocator<Other>&) {}

  T* allocate(size_t n) {
    return Scope::is_active() ? static_cast<T*>(arena::allocate(n * sizeof(T)))
                              : std::allocator<T>().allocate(n);
  }
  void deallocate(T* data, size_t n) {
    holds(data) ? arena::free(data, n * sizeof(T)) : std::allocator<T>().deallocate(data, n);
  }
  bool operator==(const Allocator&) const = default;
};

template <class T>
using Vector = std::vector<T, Allocator<T>>;

}  // namespace longtail::arena
