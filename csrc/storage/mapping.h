// A range of addresses backed by memory, by one NUMA node's memory, or by a file.
#pragma once

#include <cstring>
#include <optional>

#include "storage/spill_file.h"

namespace longtail {

// Unlike a Region, it is never larger than was asked for, give or take one small page.
class Mapping {
 public:
  Mapping(const std::string& folder, int numa_node);  // "" means memory, and -1 any node.
  Mapping(const Mapping&) = delete;
  ~Mapping();

  bool is_file() const { return file_.has_value(); }
  size_t bytes() const { return bytes_; }
  void resize(size_t bytes);  // Keeps the contents that fit. Throws a Fault or std::bad_alloc.

  // Where a file fails, these throw a Fault. A plain access would end the process with SIGBUS.
  void read(size_t offset, void* out, size_t bytes) const { copy(out, data_ + offset, bytes); }
  void write(size_t offset, const void* data, size_t bytes) { copy(data_ + offset, data, bytes); }
  void prefetch(size_t offset) const { __builtin_prefetch(data_ + offset); }
  void check_writes() const {
    if (file_) file_->check_writes();
  }
  [[noreturn]] void fail() const;  // For contents that are not what was written.

 private:
  void copy(void* to, const void* from, size_t bytes) const {
    file_ ? copy_guarded(to, from, bytes) : void(std::memcpy(to, from, bytes));
  }
  void copy_guarded(void* to, const void* from, size_t bytes) const;
  char* remap_file(size_t bytes);
  char* remap_memory(size_t bytes);

  std::optional<SpillFile> file_;
  int numa_node_;
  char* data_ = nullptr;
  size_t bytes_ = 0;
};

// Returns 0, or the error that the system gives when asked to bind memory to this node.
int try_numa_node(int node);

}  // namespace longtail
