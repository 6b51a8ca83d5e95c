// The host's half of a pooled lookup on a device: all the work on keys, and none on floats.
#pragma once

#include <vector>

#include "device/payload.h"
#include "device/staging.h"
#include "lookup/bags.h"

namespace longtail::device {

// Its arena has a Job for each distinct table, those whose sums go to the host first, then one for
// each feature.
class Batch {
 public:
  // The features that share one table. Each distinct key of theirs has one place.
  struct Part {
    Mirror* mirror;
    std::vector<size_t> members;
    Staging staging;
    std::shared_ptr<Tally> tally = std::make_shared<Tally>();
    size_t terms = 0;
    Job job = {};
  };

  // Feature features[i] of the input is looked up in mirrors[i]. Checks the input, and finds the
  // rows. With `record`, the arena will hold what a backward pass needs too.
  Batch(Mirrors mirrors, const std::vector<size_t>& features, const std::vector<Mode>& modes,
        const Jagged& input, std::optional<int64_t> padding, Staging::Use use, bool record);
  // A shard's side of a payload, where mirrors[i] is that of payload.tables[i]. Each key is a bag
  // of its own. With `record` the payload is a gradient, and otherwise it is to be filled with
  // rows.
  Batch(Mirrors mirrors, std::shared_ptr<const Payload> payload, bool record);
  Batch(const Batch&) = delete;

  const std::vector<Part>& parts() const { return parts_; }
  const Mirrors& mirrors() const { return mirrors_; }
  size_t words() const { return words_; }             // The arena's,
  size_t first_row_word() const { return rows_at_; }  // and where its rows begin.
  size_t floats() const { return floats_; }           // In a buffer of a vector for each key.
  size_t terms() const { return terms_; }
  size_t keys() const { return keys_; }
  bool is_recorded() const { return record_ && staged_; }

  // Fills the arena, and returns true. If a table or tier has changed so that the arena is now too
  // small, it only updates words(). Once it has begun to fill, the device must make the Jobs'
  // moves, even if this throws.
  bool stage(Arena arena);

  // Turns each term's dot product with its bag's gradient into the gradient of each input weight.
  void weight_backward(const float* dots, float* out) const;

 private:
  void join(Part& part);
  void locate(Part& part);
  void lay_out();
  void write_bags(const Part& part, Arena arena) const;
  void write_terms(const Part& part, Arena arena) const;
  std::vector<size_t> costs() const;

  Mirrors mirrors_;
  std::shared_ptr<const Payload> payload_;
  bool record_, staged_ = false;
  std::vector<Part> parts_;
  std::vector<Bags> bags_;
  std::vector<Job> jobs_;  // For each feature.
  size_t keys_, width_ = 0, words_ = 0, rows_at_ = 0, floats_ = 0, terms_ = 0;
};

}  // namespace longtail::device
