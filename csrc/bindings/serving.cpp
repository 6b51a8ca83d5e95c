// A bundle's rows, and the lookups in them.
#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstring>

#include "bindings/common.h"
#include "kernels/dispatch.h"
#include "serving/plan.h"
#include "serving/search.h"

namespace longtail::bindings {
namespace {

using serving::Layer;
using serving::Plan;
using Shapes = std::vector<std::pair<size_t, serving::Encoding>>;
using Sources = std::vector<std::tuple<size_t, bool, uint64_t, uint64_t>>;
using Floats = nb::ndarray<float, nb::c_contig, nb::device::cpu>;

std::vector<serving::Shape> shapes_of(const Shapes& given) {
  std::vector<serving::Shape> shapes;
  for (const auto& [dim, encoding] : given) {
    require(dim > 0 && dim < (1 << 24), "a dim is out of range");
    shapes.push_back({dim, encoding});
  }
  return shapes;
}

std::shared_ptr<Layer> new_layer(const Shapes& shapes, bool overlay, bool shared) {
  const arena::Scope scope(shared);
  return std::allocate_shared<Layer>(arena::Allocator<Layer>(), shapes_of(shapes), overlay);
}

// A layer of the process that forked this one, which must keep it for as long as it is read.
Layer* layer_at(uintptr_t address) {
  auto* layer = reinterpret_cast<Layer*>(address);
  require(arena::holds(layer), "no shared layer is there");
  return layer;
}

void put(Layer& layer, size_t table, Keys keys, Maybe<const uint8_t, 2> rows) {
  require(table < layer.shapes().size(), "no such table");
  const uint8_t* data = data_of(rows, keys.size() * layer.shapes()[table].row_bytes());
  const Outside outside;
  if (keys.size() > 0) layer.put(table, span_of(keys), data);
}

void absorb(Layer& base, const Layer& overlay) {
  const Outside outside;
  base.absorb(overlay);
}

size_t size(const Layer& layer, size_t table) {
  require(table < layer.shapes().size(), "no such table");
  const Outside outside;
  return layer.size(table);
}

size_t nbytes(const Layer& layer) {
  const Outside outside;
  return layer.bytes();
}

void new_lookup(serving::Lookup* lookup, size_t feature, const Sources& given,
                serving::Combine combine, Mode mode, bool weighted, float max_norm,
                std::optional<int64_t> padding, size_t output, size_t column, size_t step,
                std::optional<size_t> tally) {
  std::vector<serving::Source> sources;
  for (const auto& [table, mixed, divisor, modulus] : given) {
    sources.push_back({table, {mixed, divisor, modulus}});
  }
  new (lookup) serving::Lookup{
      feature, std::move(sources), combine, mode, weighted, max_norm, padding, output, column, step,
      tally};
}

void run(const Plan& plan, const std::vector<const Layer*>& layers, Keys keys, Keys offsets,
         Maybe<const float> weights, size_t bags, const std::vector<Floats>& arrays,
         std::optional<nb::ndarray<int64_t, nb::c_contig, nb::device::cpu>> counters) {
  std::vector<serving::Output> outputs;
  for (const Floats& array : arrays) {
    require(array.ndim() >= 2, "an output has a row for each bag");
    const size_t rows = array.shape(0);
    outputs.push_back({array.data(), rows, rows > 0 ? array.size() / rows : SIZE_MAX});
  }
  const serving::Bags input{span_of(keys), span_of(offsets), data_of(weights, keys.size()), bags};
  const auto tallies =
      counters ? std::span(counters->data(), counters->size()) : std::span<int64_t>();
  // Getting the GIL back would take longer than a small call. No writer of a layer needs the GIL.
  std::optional<Outside> outside;
  if (bags > 1 || keys.size() > 256) outside.emplace();
  plan.run(layers, input, outputs, tallies, counters && counters->ndim() == 3);
}

// Adds the sums of the rows' columns from `first` on to the counters at these places, atomically.
void add_counts(Array<const float, 2> rows, size_t first, const std::vector<size_t>& places,
                Array<int64_t, 2> counters) {
  require(first <= rows.shape(1) && places.size() <= rows.shape(1) - first,
          "an array has the wrong size");
  std::vector<int64_t> sums(places.size());
  for (size_t row = 0; row < rows.shape(0); ++row) {
    const float* counts = rows.data() + row * rows.shape(1) + first;
    for (size_t i = 0; i < sums.size(); ++i) sums[i] += static_cast<int32_t>(counts[i]);
  }
  for (size_t i = 0; i < sums.size(); ++i) {
    require(places[i] < counters.size(), "too few counters");
    std::atomic_ref(counters.data()[places[i]]).fetch_add(sums[i], std::memory_order_relaxed);
  }
}

nb::dict wanted(const Plan& plan, Keys keys, Keys offsets, size_t bags) {
  std::vector<std::vector<int64_t>> tables;
  {
    const Outside outside;
    tables = plan.wanted({span_of(keys), span_of(offsets), nullptr, bags});
  }
  nb::dict result;
  for (size_t i = 0; i < tables.size(); ++i) {
    if (tables[i].empty()) continue;
    nb::ndarray<nb::numpy, int64_t> view(tables[i].data(), {tables[i].size()});
    result[nb::int_(i)] = view.cast(nb::rv_policy::copy);
  }
  return result;
}

// Copies the keys' rows as they are stored, from the newest of the layers that knows each.
void read_rows(const std::vector<const Layer*>& layers, size_t table, Keys keys, Array<bool> found,
               Array<uint8_t, 2> out) {
  const size_t count = keys.size(), width = out.shape(1);
  require(found.size() == count && out.shape(0) == count, "an array has the wrong size");
  require_tables(layers);
  for (const Layer* layer : layers) {
    require(table < layer->shapes().size() && layer->shapes()[table].row_bytes() == width,
            "no such table");
  }
  const Outside outside;
  std::vector<std::shared_lock<SharedMutex>> locks;
  for (const Layer* layer : layers) locks.emplace_back(layer->mutex);
  std::vector<const uint8_t*> rows(count);
  std::vector<uint32_t> numbers(count);
  for (size_t i = layers.size(); i-- > 0;) {
    layers[i]->find(table, span_of(keys), numbers.data(), rows.data());
  }
  for (size_t i = 0; i < count; ++i) {
    if ((found(i) = rows[i] != nullptr)) std::memcpy(&out(i, 0), rows[i], width);
  }
}

std::pair<size_t, size_t> search(std::pair<size_t, serving::Encoding> given,
                                 Array<const uint8_t, 2> rows, Array<const float> query,
                                 Keys hidden, int64_t target, Array<int64_t> places,
                                 Array<float> scores) {
  const serving::Shape shape = shapes_of({given})[0];
  const int64_t count = rows.shape(0);
  require(rows.shape(1) == shape.row_bytes() && query.size() == shape.dim &&
              places.size() == scores.size(),
          "an array has the wrong size");
  require(target < count && std::ranges::is_sorted(span_of(hidden)) &&
              (hidden.size() == 0 || hidden(0) >= 0),
          "a row's number is out of range, or out of order");
  const Outside outside;
  const auto [best, ahead] =
      serving::search(shape, rows.data(), count, query.data(), span_of(hidden), places.size(),
                      target < 0 ? std::nullopt : std::optional<size_t>(target));
  for (size_t i = 0; i < best.size(); ++i) std::tie(scores(i), places(i)) = best[i];
  return {best.size(), ahead};
}

bool all_finite(nb::ndarray<const float, nb::c_contig, nb::device::cpu> values) {
  return std::isfinite(kernels().max_abs(values.data(), values.size()));
}

}  // namespace

void bind_serving(nb::module_ module) {
  using nb::arg, serving::Combine, serving::Encoding;
  nb::enum_<Encoding>(module, "Encoding")
      .value("float32", Encoding::kFloat32)
      .value("float16", Encoding::kFloat16)
      .value("int8", Encoding::kInt8);
  nb::enum_<Combine>(module, "Combine")
      .value("concat", Combine::kConcat)
      .value("add", Combine::kAdd)
      .value("mul", Combine::kMul)
      .value("first", Combine::kFirst);
  bind_network(module);
  module.def("read_rows", read_rows, arg(), arg(), arg(), out_arg("found"), out_arg("out"));
  module.def("search", search, arg(), arg(), arg(), arg(), arg(), out_arg("places"),
             out_arg("scores"));
  module.def("add_counts", add_counts, arg(), arg(), arg(), out_arg("counters"));
  module.def("all_finite", all_finite);
  module.def("share_layers", arena::open);
  nb::class_<Layer>(module, "Layer")
      .def(nb::new_(&new_layer), arg("shapes"), arg("overlay"), arg("shared") = false)
      .def("address", [](const Layer& layer) { return reinterpret_cast<uintptr_t>(&layer); })
      .def_static("at", layer_at, nb::rv_policy::reference)
      .def("put", put, arg("table"), arg("keys"), arg("rows").none())
      .def("absorb", absorb)
      .def("size", size)
      .def("nbytes", nbytes);
  nb::class_<serving::Lookup>(module, "Lookup")
      .def("__init__", new_lookup, arg("feature"), arg("sources"), arg("combine"), arg("mode"),
           arg("weighted"), arg("max_norm"), arg("padding").none(), arg("output"), arg("column"),
           arg("step"), arg("tally").none());
  nb::class_<Plan>(module, "Plan")
      .def("__init__",
           [](Plan* plan, const Shapes& shapes, std::vector<serving::Lookup> lookups) {
             new (plan) Plan(shapes_of(shapes), std::move(lookups));
           })
      .def("run", run, arg("layers"), arg("keys"), arg("offsets"), arg("weights").none(),
           arg("bags"), out_arg("outputs"), out_arg("counters").none())
      .def("wanted", wanted);
}

}  // namespace longtail::bindings
