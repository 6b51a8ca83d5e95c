// A scratch file for rows.
#pragma once

#include <cstddef>
#include <string>

namespace longtail {

// The file has no name, so no other process can open it, and the system frees it when this one
// ends, however it ends. It is made on the first allocate(). Every failure throws a Fault.
class SpillFile {
 public:
  explicit SpillFile(std::string folder) : folder_(std::move(folder)) {}
  SpillFile(const SpillFile&) = delete;
  ~SpillFile();

  int descriptor() const { return descriptor_; }
  size_t bytes() const { return bytes_; }

  // Takes disk space for at least `bytes` now, so that a later write cannot run out of it.
  void allocate(size_t bytes);

  void read(size_t offset, void* out, size_t bytes) const;
  bool read_if_cached(size_t offset, void* out, size_t bytes) const;  // Never waits for the disk.
  void start_reading(size_t offset, size_t bytes) const;              // Into the page cache.
  void write(size_t offset, const void* data, size_t bytes) const;
  void check_writes() const;  // Throws if the system has failed to write its cache back.

  [[noreturn]] void fail(const char* kind, int error) const;

 private:
  void open();
  int extend(size_t bytes);

  std::string folder_;
  int descriptor_ = -1;
  size_t bytes_ = 0;
};

}  // namespace longtail
