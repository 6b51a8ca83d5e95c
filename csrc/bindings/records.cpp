#include "features/records.h"

#include "bindings/cells.h"

namespace longtail::bindings {
namespace {

using namespace features;

std::string_view block_of(const Bytes& bytes) {
  require(bytes.size() <= kMaxBlock, "the block is too large");
  return view_of(bytes);
}

nb::tuple to_python(Records records) {
  nb::list bad;
  for (const auto& [line, flaw, detail, text] : records.bad) {
    bad.append(nb::make_tuple(line, flaw, detail, nb::bytes(text.data(), text.size())));
  }
  return nb::make_tuple(to_numpy(std::move(records.offsets)), to_numpy(std::move(records.text)),
                        to_numpy(std::move(records.lines)), to_numpy(std::move(records.nested)),
                        bad);
}

// How many bytes are whole records, and how many lines those have.
template <class Whole>
std::pair<size_t, size_t> cut(const Bytes& bytes, const Whole& whole) {
  const std::string_view text = block_of(bytes);
  const Outside guard;
  const size_t size = whole(text);
  return {size, count_lines(text.substr(0, size))};
}

void bind_csv(nb::module_& module) {
  nb::class_<CsvDialect>(module, "Csv")
      .def("__init__",
           [](CsvDialect* self, std::string separator, size_t fields, nb::bytes header,
              bool backslashes) {
             require(fields <= kMaxBlock, "there are too many fields");
             require(!separator.empty() && separator.find_first_of("\"\r\n") == separator.npos,
                     "the separator is empty, or has a quote or a line end");
             new (self) CsvDialect{separator, fields, {header.c_str(), header.size()}, backslashes};
           })
      .def("__reduce__",
           [](const CsvDialect& self) {
             const nb::bytes header(self.header.data(), self.header.size());
             return nb::make_tuple(
                 nb::type<CsvDialect>(),
                 nb::make_tuple(self.separator, self.fields, header, self.backslashes));
           })
      .def("cut",
           [](const CsvDialect& self, Bytes bytes) {
             return cut(bytes, [&](std::string_view text) { return whole_csv(text, self); });
           })
      .def("split", [](const CsvDialect& self, Bytes bytes, std::vector<size_t> wanted) {
        std::vector<bool> seen(self.fields);
        for (size_t field : wanted) {
          require(field < self.fields && !seen[field], "a field is repeated or does not exist");
          seen[field] = true;
        }
        const std::string_view block = block_of(bytes);
        return to_python(outside([&] { return split_csv(block, self, wanted); }));
      });
}

struct Json {
  bool one_a_line;
};

void bind_json(nb::module_& module) {
  nb::class_<Json>(module, "Json")
      .def(nb::init<bool>())
      .def("__reduce__",
           [](const Json& self) {
             return nb::make_tuple(nb::type<Json>(), nb::make_tuple(self.one_a_line));
           })
      .def("cut",
           [](const Json& self, Bytes bytes) {
             return cut(bytes, self.one_a_line ? end_of_last_line : whole_json);
           })
      .def("split",
           [](const Json& self, Bytes bytes, std::vector<std::string> keys, bool commas) {
             const std::string_view block = block_of(bytes);
             return to_python(
                 outside([&] { return split_json(block, self.one_a_line, keys, false, commas); }));
           })
      .def("keys", [](const Json& self, Bytes bytes) {
        const std::string_view block = block_of(bytes);
        std::vector<std::string> keys;
        outside([&] { return split_json(block, self.one_a_line, keys, true); });
        nb::list found;
        for (const std::string& key : keys) found.append(nb::bytes(key.data(), key.size()));
        return found;
      });
}

}  // namespace

void bind_records(nb::module_& module) {
  nb::enum_<Flaw>(module, "Flaw", nb::is_arithmetic())
      .value("FIELD_COUNT", Flaw::kFieldCount)
      .value("OPEN_QUOTE", Flaw::kOpenQuote)
      .value("NOT_UTF8", Flaw::kNotUtf8)
      .value("NOT_JSON", Flaw::kNotJson);
  bind_csv(module);
  bind_json(module);
  module.def("borrow", [](size_t size) {
    require(size <= kMaxBlock, "the block is too large");
    return to_numpy(Buffer<uint8_t>(size));
  });
}

}  // namespace longtail::bindings
