// The host's half of a backward pass on a device: which keys the pending gradients will have.
#pragma once

#include "device/batch.h"

namespace longtail::device {

// The sums of all the batch's tables go to one new buffer. Where none has a gradient pending, the
// batch's own Jobs describe that. Otherwise new ones do.
class Backward {
 public:
  // For each feature: its table's mirror now, and whether it takes a gradient. Changes nothing.
  Backward(const Batch& batch, const Mirrors& mirrors, const std::vector<bool>& trainable);
  Backward(const Backward&) = delete;

  size_t floats() const { return floats_; }            // In the buffer,
  size_t host_floats() const { return host_floats_; }  // up to the first table that keeps its own.
  size_t words() const { return words_; }              // In the new Jobs' arena; 0 for none.

  void stage(Arena arena) const;
  void commit(uint64_t address) const;  // Of the buffer.

 private:
  struct Part {
    std::shared_ptr<Mirror> mirror;  // Null for a frozen table.
    std::shared_ptr<const Tally> tally;
    Job job;
    Buffer<uint32_t> positions;
  };
  static void merge(Part& part);

  std::vector<Part> parts_;
  size_t floats_ = 0, host_floats_ = 0, words_ = 0;
};

}  // namespace longtail::device
