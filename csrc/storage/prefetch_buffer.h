// The entries of a file that were asked for ahead of the lookup that needs them.
#pragma once

#include <cstdint>
#include <deque>
#include <unordered_map>

#include "storage/readahead.h"

namespace longtail {

// Holds a copy of each until it is forgotten, or has waited too long. Calls must take turns.
class PrefetchBuffer {
 public:
  // The offsets ascend. Past a few MiB, or without `copy`, entries go to the page cache instead.
  void ask(int descriptor, std::vector<size_t> offsets, size_t bytes, bool copy);

  // Null unless it was asked for. Waits for the disk. The bytes may be wrong: see Fetch::data.
  const char* find(size_t offset) const;
  void forget(size_t offset);

 private:
  struct Lot {
    std::shared_ptr<Fetch> fetch;  // Null once all its entries are forgotten.
    size_t left;
  };
  struct Entry {
    Lot* lot;
    size_t index;
  };

  void forget_oldest();

  std::deque<Lot> lots_;
  std::unordered_map<size_t, Entry> entries_;
  size_t bytes_ = 0;
};

}  // namespace longtail
