#include "serving/plan.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <stdexcept>

#include "serving/reader.h"

namespace longtail::serving {
namespace {

constexpr size_t kLargest = size_t{1} << 30;  // So that no product of two sizes overflows.
constexpr size_t kKeysAtOnce = 2048, kKeysAhead = 128;

void require(bool condition, const char* what) {
  if (!condition) throw std::invalid_argument(what);
}

// One feature's bags. Term t is keys[t], and bag b has the terms from start(b) to start(b + 1).
struct Feature {
  Feature(const Bags& bags, const Lookup& lookup)
      : offsets(bags.offsets.data() + lookup.feature * bags.count),
        keys(bags.keys.subspan(offsets[0], offsets[bags.count] - offsets[0])),
        weights(lookup.weighted && bags.weights ? bags.weights + offsets[0] : nullptr) {}

  size_t start(size_t bag) const { return offsets[bag] - offsets[0]; }
  bool has_only_singles(size_t bags) const {
    int64_t sizes = 0;
    for (size_t bag = 0; bag < bags; ++bag) sizes |= offsets[bag + 1] - offsets[bag];
    return sizes <= 1;
  }

  const int64_t* offsets;
  std::span<const int64_t> keys;
  const float* weights;
};

void pool(const Lookup& lookup, const Feature& feature, size_t bag, Reader& reader,
          std::span<float> vector, float* __restrict out) {
  std::fill_n(out, vector.size(), 0.0f);
  double total = 0;
  for (size_t t = feature.start(bag); t < feature.start(bag + 1); ++t) {
    if (feature.keys[t] == lookup.padding) continue;
    reader.read(t, vector.data());
    const float weight = feature.weights ? feature.weights[t] : 1.0f;
    if (lookup.mode == Mode::kMax && total != 0) {
      for (size_t j = 0; j < vector.size(); ++j) out[j] = std::max(out[j], vector[j]);
    } else {
      for (size_t j = 0; j < vector.size(); ++j) out[j] += vector[j] * weight;
    }
    total += lookup.mode == Mode::kSqrtn ? double{weight} * weight : weight;
  }
  if (lookup.mode != Mode::kMean && lookup.mode != Mode::kSqrtn) return;
  const double divisor = lookup.mode == Mode::kMean ? total : std::sqrt(total);
  const float factor = divisor == 0 ? 0 : 1 / divisor;
  for (size_t j = 0; j < vector.size(); ++j) out[j] *= factor;
}

void lay_out(const Lookup& lookup, const Feature& feature, size_t bag, Reader& reader, size_t dim,
             size_t places, float* out) {
  const size_t end = feature.start(bag + 1);
  size_t t = end - std::min(end - feature.start(bag), places);
  for (size_t place = 0; place < places; ++place, ++t, out += lookup.step) {
    if (t >= end || feature.keys[t] == lookup.padding) {
      std::fill_n(out, dim, 0.0f);
    } else {
      reader.read(t, out);
    }
  }
}

void fill(const Lookup& lookup, const Feature& feature, size_t bags, Reader& reader,
          std::span<float> vector, const Output& output) {
  float* const first = output.data + lookup.column;
  const size_t places = lookup.step > 0 ? output.width / lookup.step : 1;
  const bool bare = !feature.weights && !lookup.padding;
  const bool done = bare && lookup.step == 0 && feature.has_only_singles(bags) &&
                    reader.read_singles(feature.offsets, bags, first, output.width);
  for (size_t bag = 0; bag < bags && !done; ++bag) {
    float* out = first + bag * output.width;
    if (lookup.step > 0) {
      lay_out(lookup, feature, bag, reader, vector.size(), places, out);
    } else if (bare && feature.start(bag + 1) - feature.start(bag) == 1) {
      reader.read(feature.start(bag), out);
    } else {
      pool(lookup, feature, bag, reader, vector, out);
    }
  }
  for (size_t row = bags; row < output.rows; ++row) {
    for (size_t place = 0; place < places; ++place) {
      float* shared = first + place * lookup.step;
      std::copy_n(shared, vector.size(), shared + row * output.width);
    }
  }
}

// Finds the rows of the next few lookups, and says how many those are. One alone has too few keys
// to keep the memory busy.
size_t find_some(std::span<const Lookup> lookups, const Bags& bags,
                 std::span<const Layer* const> layers, Reader& reader) {
  size_t count = 0;
  for (size_t keys = 0; count < lookups.size(); ++count) {
    const Feature feature(bags, lookups[count]);
    const Source& source = lookups[count].sources[0];
    const Lookup* last = count > 0 ? &lookups[count - 1] : nullptr;
    const bool again = last && last->feature == lookups[count].feature;
    if (keys >= kKeysAtOnce && !again) break;
    if (layers.empty() || (again && layers.back()->are_twins(source.table, last->sources[0].table)))
      continue;
    for (size_t t = 0; t < std::min(feature.keys.size(), kKeysAhead); ++t) {
      layers.back()->prefetch(source.table, source.sharing.row_key(feature.keys[t]));
    }
    keys += feature.keys.size();
  }
  for (const Lookup& lookup : lookups.first(count)) reader.find(lookup, Feature(bags, lookup).keys);
  return count;
}

void count(const Lookup& lookup, const Feature& feature, size_t first_bag, size_t end_bag,
           const Reader& reader, int64_t* counters) {
  int64_t seen = 0, unknown = 0;
  for (size_t t = feature.start(first_bag), end = feature.start(end_bag); t < end; ++t) {
    const bool real = feature.keys[t] != lookup.padding;
    seen += real;
    unknown += real && !reader.knows(t);
  }
  std::atomic_ref(counters[0]).fetch_add(seen, std::memory_order_relaxed);
  if (unknown) std::atomic_ref(counters[1]).fetch_add(unknown, std::memory_order_relaxed);
}

}  // namespace

Plan::Plan(std::vector<Shape> shapes, std::vector<Lookup> lookups)
    : shapes_(std::move(shapes)), lookups_(std::move(lookups)) {
  std::ranges::stable_sort(lookups_, {}, &Lookup::feature);  // So that twins are neighbours.
  for (const Lookup& lookup : lookups_) {
    require(!lookup.sources.empty(), "a lookup has no table");
    require(std::max({lookup.feature, lookup.column, lookup.step}) < kLargest,
            "a lookup is too large");
    size_t dim = 0;
    for (const Source& source : lookup.sources) {
      require(source.table < shapes_.size() && source.sharing.divisor.value > 0,
              "a lookup has a wrong source");
      const size_t own = shapes_[source.table].dim;
      require(lookup.combine == Combine::kConcat || dim == 0 || dim == own, "the dims differ");
      dim = lookup.combine == Combine::kConcat ? dim + own : own;
    }
    require(lookup.step == 0 || lookup.column + dim <= lookup.step, "a sequence's vectors overlap");
    dims_.push_back(dim);
  }
}

void Plan::check(const Bags& bags) const {
  require(bags.count < kLargest && !bags.offsets.empty(), "the offsets are wrong");
  require(std::ranges::is_sorted(bags.offsets) && bags.offsets.front() >= 0 &&
              static_cast<size_t>(bags.offsets.back()) <= bags.keys.size(),
          "the offsets fall, or leave the keys");
  for (const Lookup& lookup : lookups_) {
    require((lookup.feature + 1) * bags.count < bags.offsets.size(), "a feature has no bags");
  }
}

void Plan::run(std::span<const Layer* const> layers, const Bags& bags,
               std::span<const Output> outputs, std::span<int64_t> counters, bool by_bag) const {
  check(bags);
  const size_t parts = by_bag && bags.count > 0 ? bags.count : 1, each = counters.size() / parts;
  for (size_t i = 0; i < lookups_.size(); ++i) {
    const Lookup& lookup = lookups_[i];
    require(lookup.output < outputs.size(), "an output is missing");
    const Output& output = outputs[lookup.output];
    require(lookup.column + dims_[i] <= output.width, "an output is too narrow");
    require(output.rows == bags.count || (bags.count == 1 && output.rows > 1), "the rows differ");
    require(counters.empty() || lookup.tally.value_or(0) < each / 2, "too few counters");
  }
  std::vector<std::shared_lock<SharedMutex>> locks;
  for (const Layer* layer : layers) {
    require(layer && std::ranges::equal(layer->shapes(), shapes_) &&
                std::ranges::count(layers, layer) == 1,
            "a layer has other tables, or is repeated");
    locks.emplace_back(layer->mutex);
  }
  Reader reader(shapes_, layers);
  std::vector<float> vector;
  for (size_t i = 0, found = 0; i < lookups_.size() && bags.count > 0; ++i) {
    if (i == found) found += find_some(std::span(lookups_).subspan(i), bags, layers, reader);
    const Lookup& lookup = lookups_[i];
    const Feature feature(bags, lookup);
    vector.resize(dims_[i]);
    reader.next(lookup, dims_[i], feature.keys.size());
    fill(lookup, feature, bags.count, reader, vector, outputs[lookup.output]);
    for (size_t part = 0; part < parts && lookup.tally && !counters.empty(); ++part) {
      int64_t* pair = &counters[part * each + 2 * *lookup.tally];
      count(lookup, feature, part, by_bag ? part + 1 : bags.count, reader, pair);
    }
  }
}

std::vector<std::vector<int64_t>> Plan::wanted(const Bags& bags) const {
  check(bags);
  std::vector<std::vector<int64_t>> tables(shapes_.size());
  for (const Lookup& lookup : lookups_) {
    for (const Source& source : lookup.sources) {
      for (const int64_t key : Feature(bags, lookup).keys) {
        tables[source.table].push_back(source.sharing.row_key(key));
      }
    }
  }
  for (std::vector<int64_t>& keys : tables) {
    std::ranges::sort(keys);
    keys.erase(std::unique(keys.begin(), keys.end()), keys.end());
  }
  return tables;
}

}  // namespace longtail::serving
