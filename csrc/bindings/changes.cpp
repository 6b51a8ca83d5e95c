// Following a table's changes for deltas, and saving and loading its Bloom filter.
#include <nanobind/stl/map.h>

#include <algorithm>

#include "bindings/common.h"

namespace longtail::bindings {
namespace {

void follow(Table& table, uint64_t consumer) {
  require(consumer != 0, "consumer 0 stands for none");
  const Writing writing(table);
  for (ChangeLog* log : {&table.rows.changes, &table.pending.changes, &table.bloom.changes}) {
    log->follow(consumer);
  }
}

void forget(Table& table, uint64_t consumer) {
  const Writing writing(table);
  for (ChangeLog* log : {&table.rows.changes, &table.pending.changes, &table.bloom.changes}) {
    log->forget(consumer);
  }
}

// By section: how many rows, counters and filter lines were written, and how many keys removed.
// Nothing if the consumer needs the whole table.
std::optional<std::map<std::string, size_t>> changed(Table& table, uint64_t consumer) {
  const Reading reading(table);
  table.rows.store.check();
  const Changes* rows = table.rows.changes.find(consumer);
  const Changes* pending = table.pending.changes.find(consumer);
  const Changes* lines = table.bloom.changes.find(consumer);
  if (!rows || !pending || !lines) return std::nullopt;
  return std::map<std::string, size_t>{{"rows", rows->written.count()},
                                       {"pending", pending->written.count()},
                                       {"bloom", lines->written.count()},
                                       {"removed", rows->removed.size() + pending->removed.size()}};
}

// Fills `keys` with the removed ones from `first` on: those of rows, then those of counters.
void removed(Table& table, uint64_t consumer, size_t first, Array<int64_t> keys) {
  const Reading reading(table);
  const Changes* rows = table.rows.changes.find(consumer);
  const Changes* pending = table.pending.changes.find(consumer);
  require(rows && pending, "the consumer has no record");
  const size_t split = rows->removed.size(), total = split + pending->removed.size();
  require(first <= total && keys.size() <= total - first, "there are fewer removed keys");
  for (size_t i = first; i < first + keys.size(); ++i) {
    keys.data()[i - first] = i < split ? rows->removed[i] : pending->removed[i - split];
  }
}

// As `scan` does for rows. Without a record, it gives the lines that are not all zeros.
auto scan_bloom(Table& table, size_t cursor, Array<int64_t> numbers, Array<uint64_t, 2> words,
                uint64_t consumer) {
  require(words.size() == numbers.size() * Bloom::kWords, "each line has 8 words");
  const Reading reading(table);
  const Changes* changes = table.bloom.changes.find(consumer);
  const size_t end = table.bloom.line_count();
  size_t filled = 0;
  for (; filled < numbers.size(); ++cursor) {
    if (changes) cursor = changes->written.next(cursor, end);
    if (cursor >= end) break;
    const uint64_t* line = table.bloom.line(cursor);
    if (!changes && std::count(line, line + Bloom::kWords, 0) == Bloom::kWords) continue;
    std::copy_n(line, Bloom::kWords, words.data() + filled * Bloom::kWords);
    numbers.data()[filled++] = cursor;
  }
  return std::pair(filled, cursor);
}

void write_bloom(Table& table, Keys numbers, Array<const uint64_t, 2> words) {
  require(words.size() == numbers.size() * Bloom::kWords, "each line has 8 words");
  const Writing writing(table);
  table.bloom.changes.forget_all();
  for (size_t i = 0; i < numbers.size(); ++i) {
    const auto number = static_cast<uint64_t>(numbers.data()[i]);
    require(number < table.bloom.line_count(), "a line is past the filter's end");
    std::copy_n(words.data() + i * Bloom::kWords, Bloom::kWords, table.bloom.line(number));
  }
}

void estimate(Table& table, Keys keys, Array<int64_t> counts) {
  const Reading reading(table);
  require(table.bloom.line_count() > 0 && counts.size() == keys.size(), "nothing to estimate");
  table.bloom.estimate(span_of(keys), 0, counts.data());
}

}  // namespace

void bind_changes(nb::class_<Table>& table) {
  table.def("follow", follow)
      .def("forget", forget)
      .def("changed", changed)
      .def("removed", removed, nb::arg("consumer"), nb::arg("first"), out_arg("keys"))
      .def("scan_bloom", scan_bloom, nb::arg("cursor"), out_arg("numbers"), out_arg("words"),
           nb::arg("consumer") = 0)
      .def("write_bloom", write_bloom)
      .def("estimate", estimate, nb::arg("keys"), out_arg("counts"));
}

}  // namespace longtail::bindings
