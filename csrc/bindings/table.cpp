#include "bindings/common.h"

namespace longtail::bindings {
namespace {

constexpr size_t kMaxDim = size_t{1} << 24;

template <class T, size_t kDims = 1>
using Maybe = std::optional<Array<T, kDims>>;
using Keys = Array<const int64_t>;

void construct(Table* table, size_t dim) {
  require(dim >= 1 && dim <= kMaxDim, "dim is out of range");
  new (table) Table(dim);
}

void set_init(Table& table, uint64_t seed, bool normal, float offset, float scale) {
  const Writing writing(table);
  table.seed = seed;
  table.init = {normal, offset, scale};
}

void set_state(Table& table, std::string name, size_t vectors, size_t scalars, float initial) {
  require(vectors <= 16 && scalars <= 16, "the state is too wide");
  const Writing writing(table);
  const StateLayout layout = {std::move(name), {vectors, scalars, initial}};
  table.store.set_layout(layout, table.store.room_for(layout));
}

auto get_state(Table& table) {
  const Reading reading(table);
  const auto& [name, shape] = table.store.layout();
  return std::tuple(name, shape.vectors, shape.scalars, shape.initial);
}

void read(Table& table, Keys keys, Maybe<bool> found, Maybe<float, 2> values,
          Maybe<float, 2> states, Maybe<int64_t> counts, Maybe<int64_t> last_steps, int threads) {
  const size_t n = keys.size();
  const Reading reading(table, threads);
  const RowArrays<Out> out = {data_of(values, n * table.dim),
                              data_of(states, n * table.store.state_width()), data_of(counts, n),
                              data_of(last_steps, n)};
  const Buffer<uint32_t> rows(n);
  table.find(span_of(keys), rows.data());
  if (bool* flags = data_of(found, n)) {
    for (size_t i = 0; i < n; ++i) flags[i] = rows[i] != kNoRow;
  }
  if (values || states || counts || last_steps) table.read(rows, out);
}

// Fills the arrays with the rows from `cursor` on. Returns how many, and the next cursor.
auto scan(Table& table, size_t cursor, Array<int64_t> keys, Maybe<float, 2> values,
          Maybe<float, 2> states, Maybe<int64_t> counts, Maybe<int64_t> last_steps, int threads) {
  const size_t n = keys.size();
  const Reading reading(table, threads);
  const RowArrays<Out> out = {data_of(values, n * table.dim),
                              data_of(states, n * table.store.state_width()), data_of(counts, n),
                              data_of(last_steps, n)};
  Buffer<uint32_t> rows(n);
  size_t filled = 0;
  for (; filled < n && cursor < table.store.end(); ++cursor) {
    if (!table.store.is_live(cursor)) continue;
    keys.data()[filled] = table.store.key(cursor);
    rows[filled++] = cursor;
  }
  rows.resize(filled);
  table.read(rows, out);
  return std::pair(filled, cursor);
}

void upsert(Table& table, Keys keys, Array<const float, 2> values, Maybe<const float, 2> states,
            Maybe<const int64_t> counts, Maybe<const int64_t> last_steps, int threads) {
  const size_t n = keys.size();
  require(values.size() == n * table.dim, "values need one row for each key");
  const Writing writing(table, threads);
  table.upsert(span_of(keys), {values.data(), data_of(states, n * table.store.state_width()),
                               data_of(counts, n), data_of(last_steps, n)});
}

size_t remove(Table& table, Keys keys) {
  const Writing writing(table);
  return table.remove(span_of(keys));
}

// Swaps the contents of each pair at once, so that a reader of several sees all or none.
void swap_contents(std::vector<Table*> tables, const std::vector<Table*>& others) {
  const size_t n = tables.size();
  require(others.size() == n, "tables come in pairs");
  tables.insert(tables.end(), others.begin(), others.end());
  require_tables(tables);
  for (size_t i = 0; i < n; ++i) require(tables[i]->dim == others[i]->dim, "dims differ");
  const Outside outside;
  const TableLock lock(tables, TableLock::kWrite);
  for (size_t i = 0; i < n; ++i) {
    if (tables[i] != others[i]) tables[i]->swap_contents(*others[i]);
  }
}

// Binds `get` as a method that holds a read lock, or `change` with a write lock.
template <class Get>
auto reader(Get get) {
  return [get](Table& table) {
    const Reading reading(table);
    return get(table);
  };
}
auto writer(void (Table::*change)()) {
  return [change](Table& table) {
    const Writing writing(table);
    (table.*change)();
  };
}

}  // namespace

void bind_table(nb::module_& module) {
  const auto maybe_out = [](const char* name) { return out_arg(name) = nb::none(); };
  const auto maybe = [](const char* name) { return nb::arg(name) = nb::none(); };
  const auto threads = nb::arg("threads") = 1;
  module.attr("MAX_DIM") = kMaxDim;
  nb::class_<Table>(module, "Table")
      .def("__init__", construct, nb::arg("dim"))
      .def("set_init", set_init)
      .def("state", get_state)
      .def("set_state", set_state)
      .def("clocks", reader([](Table& t) { return std::pair(t.clock, t.updates); }))
      .def("set_clocks",
           [](Table& table, int64_t clock, int64_t updates) {
             require(std::min(clock, updates) >= 0 && std::max(clock, updates) >> 62 == 0,
                     "a clock is out of range");
             const Writing writing(table);
             table.clock = clock;
             table.updates = updates;
           })
      .def("size", reader([](Table& t) { return t.index.size(); }))
      .def("nbytes", reader([](Table& t) { return t.index.bytes() + t.store.bytes(); }))
      .def("read", read, nb::arg("keys"), maybe_out("found"), maybe_out("values"),
           maybe_out("states"), maybe_out("counts"), maybe_out("last_steps"), threads)
      .def("scan", scan, nb::arg("cursor"), out_arg("keys"), maybe_out("values"),
           maybe_out("states"), maybe_out("counts"), maybe_out("last_steps"), threads)
      .def("upsert", upsert, nb::arg("keys"), nb::arg("values"), maybe("states"), maybe("counts"),
           maybe("last_steps"), threads)
      .def("remove", remove)
      .def("clear", writer(&Table::clear))
      .def("close", writer(&Table::close));
  module.def("swap_contents", swap_contents);
}

}  // namespace longtail::bindings
