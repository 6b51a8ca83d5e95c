// A batch's bags without their repeats, so that each is looked up, and multiplied, once.
#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "lookup/lookup.h"

namespace longtail {

// Only a feature whose bags all have one key at a weight of 1, or none, loses any. The others keep
// a bag for each row. Any thread may use it.
class DistinctBags {
 public:
  // Throws a Fault on bad offsets, as a lookup does.
  DistinctBags(const Jagged& input, std::span<const size_t> features, std::span<const Mode> modes);
  // Those of rows [begin, end), for layers and not for lookups. `places` gets each one's number
  // among the whole's.
  DistinctBags(const DistinctBags& whole, size_t begin, size_t end, Buffer<int64_t>& places);
  DistinctBags(const DistinctBags&) = delete;

  struct Field {
    Mode mode;
    std::shared_ptr<const Bags> bags;  // Null in a part.
    Buffer<uint32_t> slots;            // By row of the batch, which of the bags it has.
    size_t first;                      // How many bags the fields before it have.
    size_t size;
    mutable Found found = {};  // By the latest lookup, which holds `looking_up`.
  };
  mutable std::mutex looking_up;

  size_t rows() const { return rows_; }
  size_t size() const { return size_; }  // The bags of all the fields.
  std::span<const Field> fields() const { return fields_; }

 private:
  size_t rows_, size_ = 0;
  std::vector<Field> fields_;
};

}  // namespace longtail
