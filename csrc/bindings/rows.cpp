// Reading and writing rows. With `pending`, a call is about the counters of unadmitted ids.
#include "bindings/common.h"

namespace longtail::bindings {
namespace {

Rows& rows_of(Table& table, bool pending) { return pending ? table.pending : table.rows; }

template <template <class> class Pointer, class Matrix, class Column>
RowArrays<Pointer> arrays_of(const Rows& rows, size_t n, const Matrix& values, const Matrix& states,
                             const Column& counts, const Column& last_steps) {
  return {data_of(values, n * rows.store.dim()), data_of(states, n * rows.store.state_width()),
          data_of(counts, n), data_of(last_steps, n)};
}

size_t size(Table& table, bool pending) {
  const Reading reading(table);
  return rows_of(table, pending).size();
}

void read(Table& table, Keys keys, Maybe<bool> found, Maybe<float, 2> values,
          Maybe<float, 2> states, Maybe<int64_t> counts, Maybe<int64_t> last_steps, bool pending,
          bool is_lookup, int threads) {
  const size_t n = keys.size();
  const Reading reading(table, threads);
  const Rows& rows = rows_of(table, pending);
  const auto out = arrays_of<Out>(rows, n, values, states, counts, last_steps);
  const Buffer<uint32_t> numbers(n);
  rows.find(span_of(keys), numbers.data());
  if (bool* flags = data_of(found, n)) {
    for (size_t i = 0; i < n; ++i) flags[i] = numbers[i] != kNoRow;
  }
  if (values || states || counts || last_steps)
    rows.read(numbers, out, is_lookup ? RowStore::kLookUp : RowStore::kRead);
}

// Fills the arrays with the rows from `cursor` on: all of them, or those written since the
// consumer began to follow. Returns how many, and the next cursor.
auto scan(Table& table, size_t cursor, Array<int64_t> keys, Maybe<float, 2> values,
          Maybe<float, 2> states, Maybe<int64_t> counts, Maybe<int64_t> last_steps, bool pending,
          uint64_t consumer, int threads) {
  const size_t n = keys.size();
  const Reading reading(table, threads);
  const Rows& rows = rows_of(table, pending);
  const auto out = arrays_of<Out>(rows, n, values, states, counts, last_steps);
  rows.store.check();
  const Changes* changes = rows.changes.find(consumer);
  const size_t end = rows.store.end();
  Buffer<uint32_t> numbers(n);
  size_t filled = changes ? 0 : rows.store.list(cursor, {numbers.data(), n});
  for (; changes && filled < n && (cursor = changes->written.next(cursor, end)) < end; ++cursor) {
    numbers[filled++] = cursor;
  }
  numbers.resize(filled);
  rows.read(numbers, out, RowStore::kRead, keys.data());
  return std::pair(filled, cursor);
}

void upsert(Table& table, Keys keys, Maybe<const float, 2> values, Maybe<const float, 2> states,
            Maybe<const int64_t> counts, Maybe<const int64_t> last_steps, bool pending,
            bool all_new, int threads) {
  require(values || pending, "rows need values");
  const Writing writing(table, threads);
  Rows& rows = rows_of(table, pending);
  const auto in = arrays_of<In>(rows, keys.size(), values, states, counts, last_steps);
  if (!all_new) return table.upsert(rows, span_of(keys), in);
  rows.reserve(keys.size());  // A full checkpoint's keys need no looking for.
  rows.insert(Buffer<int64_t>(span_of(keys)), nullptr, nullptr, in, table.clock);
}

void accumulate(Table& table, Keys keys, Array<const float, 2> deltas, Array<const bool> existed,
                Array<bool> applied, int threads) {
  const size_t n = keys.size();
  require(deltas.size() == n * table.dim && existed.size() == n && applied.size() == n,
          "each key needs a row and two flags");
  const Writing writing(table, threads);
  table.accumulate(span_of(keys), deltas.data(), existed.data(), applied.data());
}

void reserve(Table& table, uint32_t rows, uint32_t pending) {
  const Writing writing(table);
  table.rows.reserve(rows);
  table.pending.reserve(pending);
}

size_t remove(Table& table, Keys keys) {
  const Writing writing(table);
  return table.remove(span_of(keys));
}

}  // namespace

void bind_rows(nb::class_<Table>& table) {
  const auto maybe_out = [](const char* name) { return out_arg(name) = nb::none(); };
  const auto maybe = [](const char* name) { return nb::arg(name) = nb::none(); };
  const auto pending = nb::arg("pending") = false;
  const auto threads = nb::arg("threads") = 1;
  table.def("size", size, pending)
      .def("read", read, nb::arg("keys"), maybe_out("found"), maybe_out("values"),
           maybe_out("states"), maybe_out("counts"), maybe_out("last_steps"), pending,
           nb::arg("is_lookup") = false, threads)
      .def("scan", scan, nb::arg("cursor"), out_arg("keys"), maybe_out("values"),
           maybe_out("states"), maybe_out("counts"), maybe_out("last_steps"), pending,
           nb::arg("consumer") = 0, threads)
      .def("upsert", upsert, nb::arg("keys"), maybe("values"), maybe("states"), maybe("counts"),
           maybe("last_steps"), pending, nb::arg("all_new") = false, threads)
      .def("accumulate", accumulate, nb::arg("keys"), nb::arg("deltas"), nb::arg("existed"),
           out_arg("applied"), threads)
      .def("reserve", reserve)
      .def("remove", remove);
}

}  // namespace longtail::bindings
