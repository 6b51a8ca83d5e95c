// Reading many small pieces of a file for as little CPU time as the system allows.
#pragma once

#include <cstddef>
#include <span>

#include "base/region.h"

namespace longtail {

// A piece that the page cache holds is copied from there. The others go around it, hundreds to a
// system call, since finding a page for each costs more than the read itself. One thread may use
// it.
class ScatteredReader {
 public:
  ScatteredReader() = default;
  ScatteredReader(const ScatteredReader&) = delete;
  ~ScatteredReader();

  // Puts `bytes` from each of the ascending offsets into `out`, end to end. It reports no failure:
  // a piece that it cannot read may be left unfinished, and is asked into the page cache instead.
  void read(int descriptor, std::span<const size_t> offsets, size_t bytes, char* out);

 private:
  struct Piece {
    size_t offset;
    char* out;  // Null once it has been read.
  };

  void read_directly(int cached, std::span<Piece> pieces, size_t bytes, bool patient);

  unsigned long context_ = 0;  // Of Linux's asynchronous I/O, made on first use.
  Region blocks_;
  bool large_blocks_ = false;  // Set once a disk has refused small ones.
};

// Has the system start to read a range into the page cache.
void start_caching(int descriptor, size_t offset, size_t bytes);

}  // namespace longtail
