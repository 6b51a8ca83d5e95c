// Lookups and steps on a device. Its memory is only an address here, and is never touched.
#include <algorithm>
#include <cstddef>

#include "base/fault.h"
#include "bindings/pooling.h"
#include "device/backward.h"
#include "device/step.h"
#include "kernels/dispatch.h"
#include "table/eviction.h"

namespace longtail::bindings {
namespace {

using namespace device;
using Words = Array<int32_t>;
using Wanted = std::vector<std::pair<size_t, size_t>>;  // Positions in a list, and Tier::wanted.

Arena arena_of(const Words& words) {
  require(reinterpret_cast<uintptr_t>(words.data()) % 8 == 0, "the arena is not aligned");
  return {words.data(), words.size()};
}

void require_distinct(const Mirrors& mirrors) {
  require_tables(mirrors);
  std::vector<Table*> tables = tables_of(mirrors);
  std::ranges::sort(tables);
  require(std::ranges::adjacent_find(tables) == tables.end(), "a table repeats");
}

// Calls job(i) for each of these distinct mirrors, with the tables locked for writing.
template <class Cost, class Work>
void write_each(const Mirrors& mirrors, int threads, const Cost& cost, const Work& job) {
  require_distinct(mirrors);
  const Outside outside(threads);
  const TableLock lock(tables_of(mirrors), TableLock::kWrite);
  std::vector<size_t> costs;
  for (const auto& mirror : mirrors) costs.push_back(cost(*mirror) * (mirror->table->dim + 16));
  run_jobs(costs, [&](size_t i) { blaming(i, [&] { job(i); }); });
}

void land(const Mirrors& mirrors, Words words, int threads) {
  const Arena arena = arena_of(words);
  write_each(
      mirrors, threads, [](Mirror& mirror) { return mirror.outgoing.keys.size(); },
      [&](size_t i) { mirrors[i]->land(arena); });
}

void hand_down(const Mirrors& mirrors, Array<const float> buffer, int threads) {
  write_each(
      mirrors, threads, [](Mirror& mirror) { return mirror.pending.size(); },
      [&](size_t i) { mirrors[i]->hand_down(span_of(buffer)); });
}

void write_back(Mirror& mirror, Keys slots, Array<const float, 2> values,
                Array<const float, 2> states, int threads) {
  const Writing writing(*mirror.table, threads);
  require(values.size() == slots.size() * mirror.table->dim &&
              states.size() == slots.size() * mirror.table->rows.store.state_width(),
          "each slot needs a vector and its state");
  mirror.write_back(span_of(slots), values.data(), states.data());
}

auto dirty_slots(const Mirror& mirror) {
  auto* slots = new std::vector<int64_t>(mirror.tier.dirty_slots());
  const nb::capsule owner(slots, [](void* p) noexcept { delete static_cast<decltype(slots)>(p); });
  return nb::ndarray<nb::numpy, int64_t, nb::ndim<1>>(slots->data(), {slots->size()}, owner);
}

auto tier_shape(Mirror& mirror) {
  const Reading reading(*mirror.table);
  return std::tuple(mirror.tier.used(), mirror.tier.stride(),
                    mirror.table->rows.store.state_width());
}

void bind_mirror(nb::module_& module) {
  nb::class_<Mirror>(module, "Mirror")
      .def(nb::init<std::shared_ptr<Table>, size_t>())
      .def("attach", [](Mirror& m, uint64_t at, size_t words) { m.tier.attach(at, words); })
      .def("clear", [](Mirror& m) { m.tier.clear(); })
      .def("shape", tier_shape)
      .def("dirty_slots", dirty_slots)
      .def("write_back", write_back)
      .def("stats", [](Mirror& m) { return std::tuple(m.tier.size(), m.hits, m.misses); })
      .def("pending",
           [](Mirror& m) {
             return std::tuple(m.pending.first, m.pending.size() * m.table->dim, m.pending.scale);
           })
      .def("scale",
           [](Mirror& m, float factor) { m.pending.scale *= m.pending.size() ? factor : 1; })
      .def("discard", [](Mirror& m) { m.pending = {}; })
      .def("return_borrowed",
           [](Mirror& m, Array<const float> buffer, int threads) {
             const Writing writing(*m.table, threads);
             m.return_borrowed(span_of(buffer));
           })
      .def("has_host_gradient",
           [](Mirror& m) {
             const Reading reading(*m.table);
             return m.table->gradient.reached;
           })
      .def("evict", [](Mirror& m, int threads) {
        const Writing writing(*m.table, threads);
        evict(*m.table, Due::kThisStep);
      });
  module.def("land", land, nb::arg("mirrors"), out_arg("arena"), nb::arg("threads"));
  module.def("hand_down", hand_down);
}

std::unique_ptr<Batch> new_batch(Mirrors mirrors, const std::vector<size_t>& features, Keys keys,
                                 Maybe<const int64_t> offsets, Maybe<const float> weights,
                                 size_t bags, const std::vector<Mode>& modes,
                                 std::optional<int64_t> padding, bool training, bool record,
                                 int threads, const DistinctKeys* distinct) {
  require_tables(mirrors);
  require(!mirrors.empty() && mirrors.size() == features.size() && mirrors.size() == modes.size(),
          "each table needs a feature and a mode");
  const Jagged input = checked_input(features, keys, offsets, weights, bags, distinct);
  const Outside outside(threads);
  return std::make_unique<Batch>(std::move(mirrors), features, modes, input, padding,
                                 training ? Staging::kReadInitial : Staging::kRead, record);
}

Wanted wanted_by(const Batch& batch) {
  Wanted wanted;
  for (const Batch::Part& part : batch.parts()) {
    if (const size_t words = part.staging.wanted()) wanted.emplace_back(part.members[0], words);
  }
  return wanted;
}

bool stage_batch(Batch& batch, Words words, int threads) {
  const Arena arena = arena_of(words);
  const Outside outside(threads);
  return batch.stage(arena);
}

void weight_backward(const Batch& batch, Array<const float> dots, Array<float> out) {
  require(dots.size() == batch.terms() && out.size() == batch.keys(), "weights do not fit");
  const Outside outside;
  batch.weight_backward(dots.data(), out.data());
}

std::unique_ptr<Backward> new_backward(const Batch& batch, const Mirrors& mirrors,
                                       const std::vector<bool>& trainable) {
  require_tables(mirrors);
  require(batch.is_recorded(), "the batch has no backward pass");
  require(tables_of(mirrors) == tables_of(batch.mirrors()) && trainable.size() == mirrors.size(),
          "each feature needs its table and a flag");
  const Outside outside;  // One thread: autograd's own would start a second pool of them.
  return std::make_unique<Backward>(batch, mirrors, trainable);
}

void bind_batch(nb::module_& module) {
  nb::class_<Batch>(module, "Batch")
      .def_prop_ro("tables", [](const Batch& batch) { return batch.parts().size(); })
      .def_prop_ro("words", &Batch::words)
      .def_prop_ro("first_row_word", &Batch::first_row_word)
      .def_prop_ro("floats", &Batch::floats)
      .def_prop_ro("terms", &Batch::terms)
      .def("wanted", wanted_by)
      .def("stage", stage_batch, out_arg("arena"), nb::arg("threads"))
      .def("weight_backward", weight_backward, nb::arg("dots"), out_arg("out"));
  module.def("batch", new_batch, nb::arg("mirrors"), nb::arg("features"), nb::arg("keys"),
             nb::arg("offsets").none(), nb::arg("weights").none(), nb::arg("bags"),
             nb::arg("modes"), nb::arg("padding").none(), nb::arg("training"), nb::arg("record"),
             nb::arg("threads"), nb::arg("distinct").none());
  nb::class_<Backward>(module, "Backward")
      .def_prop_ro("floats", &Backward::floats)
      .def_prop_ro("host_floats", &Backward::host_floats)
      .def_prop_ro("words", &Backward::words)
      .def(
          "stage",
          [](const Backward& backward, Words words) {
            require(backward.words() > 0 && words.size() >= backward.words(), "no room");
            backward.stage(arena_of(words));
          },
          out_arg("arena"))
      .def("commit", &Backward::commit);
  module.def("backward", new_backward);
}

void require_fit(const Mirrors& mirrors, const Payload& payload) {
  require_distinct(mirrors);
  const auto dim_of = [](const auto& mirror) { return mirror->table->dim; };
  require(!mirrors.empty() && std::ranges::equal(mirrors, payload.dims, {}, dim_of),
          "each of the payload's tables needs a mirror");
}

void bind_payload(nb::module_& module) {
  nb::class_<Payload>(module, "Payload")
      .def_ro("tables", &Payload::tables)
      .def_ro("sizes", &Payload::sizes)
      .def_prop_ro("words_for_sums", words_for_sums);
  module.def("payload_batch",
             [](Mirrors mirrors, std::shared_ptr<const Payload> payload, bool record, int threads) {
               require_fit(mirrors, *payload);
               const Outside outside(threads);
               return std::make_unique<Batch>(std::move(mirrors), payload, record);
             });
  module.def("lend",
             [](const Mirrors& mirrors, const Payload& payload, uint64_t address, int threads) {
               require_fit(mirrors, payload);
               const Outside outside(threads);
               const TableLock lock(tables_of(mirrors), TableLock::kRead);
               lend(mirrors, payload, address);
             });
  module.def(
      "stage_sums",
      [](const Mirrors& mirrors, const Payload& payload, Words words, int threads) {
        require_fit(mirrors, payload);
        const Arena arena = arena_of(words);
        const Outside outside(threads);
        stage_sums(mirrors, payload, arena);
      },
      nb::arg("mirrors"), nb::arg("payload"), out_arg("arena"), nb::arg("threads"));
}

std::vector<bool> can_update_each(const Mirrors& mirrors, const std::string& name,
                                  const std::vector<double>& settings) {
  require_tables(mirrors);
  const Rule* rule = find_rule(name);
  require(rule && rule->settings == settings.size(), "no rule takes these settings");
  const Outside outside;
  const TableLock lock(tables_of(mirrors), TableLock::kRead);
  std::vector<bool> able;
  for (const auto& mirror : mirrors) able.push_back(can_update(*mirror, *rule, settings));
  return able;
}

std::shared_ptr<Step> new_step(Mirrors mirrors, int threads) {
  require_distinct(mirrors);
  const Outside outside(threads);
  return std::make_shared<Step>(std::move(mirrors));
}

Wanted wanted_for(const Step& step) {
  Wanted wanted;
  for (size_t i = 0; i < step.size(); ++i) {
    if (const size_t words = step.wanted(i)) wanted.emplace_back(i, words);
  }
  return wanted;
}

void hand_over(Step& step, Words words) {
  const Arena arena = arena_of(words);
  const Outside outside;
  step.hand_over(arena);
}

void bind_device_step(nb::module_& module) {
  nb::class_<Step>(module, "Step")
      .def_prop_ro("words", &Step::words)
      .def_prop_ro("first_row_word", &Step::first_row_word)
      .def("wanted", wanted_for)
      .def("hand_over", hand_over, out_arg("arena"), nb::keep_alive<1, 2>())
      .def("finish", [](Step& step) {
        const Outside outside;
        return step.finish();
      });
  module.def("can_update", can_update_each);
  module.def("step", new_step);
}

// The most tiles that any job takes to cover `field` rows of its dim. 0 columns cover any dim.
int64_t most_tiles(Array<const int64_t, 2> jobs, size_t field, int64_t rows, int64_t columns) {
  require(jobs.shape(1) * 8 == sizeof(Job) && field < jobs.shape(1) && rows > 0, "no such tiles");
  int64_t most = 0;
  for (size_t j = 0; j < jobs.shape(0); ++j) {
    const int64_t dim = jobs(j, offsetof(Job, dim) / 8);
    const int64_t across = columns > 0 ? (dim + columns - 1) / columns : 1;
    most = std::max(most, (jobs(j, field) + rows - 1) / rows * across);
  }
  return most;
}

nb::dict job_fields() {
  nb::dict fields;
#define FIELD(name) fields[#name] = offsetof(Job, name) / sizeof(int64_t)
  FIELD(dim), FIELD(places), FIELD(tier), FIELD(stride), FIELD(width), FIELD(swept), FIELD(values);
  FIELD(states), FIELD(tags), FIELD(moves), FIELD(slots), FIELD(leaving), FIELD(groups);
  FIELD(starts), FIELD(sources), FIELD(scales), FIELD(mode), FIELD(column), FIELD(first_term);
  FIELD(first), FIELD(sums), FIELD(scale), FIELD(carried), FIELD(total), FIELD(target);
  FIELD(positions), FIELD(rule), FIELD(vectors), FIELD(dtype), FIELD(decay), FIELD(noise);
  FIELD(shrink), FIELD(shrink_every), FIELD(shrink_noise), FIELD(used), FIELD(coefficients);
#undef FIELD
  return fields;
}

}  // namespace

void bind_device(nb::module_ module) {
  module.attr("FIELDS") = job_fields();
  module.attr("JOB_SIZE") = sizeof(Job) / sizeof(int64_t);
  std::vector<std::string> rules;
  for (const Rule& rule : std::span(kernels().rules, kernels().rule_count))
    rules.push_back(rule.name);
  module.attr("RULES") = rules;
  module.def("most_tiles", most_tiles);
  bind_mirror(module);
  bind_batch(module);
  bind_payload(module);
  bind_device_step(module);
}

}  // namespace longtail::bindings
