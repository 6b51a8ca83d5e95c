#include "features/records.h"

#include <algorithm>

#include "bindings/cells.h"
#include "features/packing.h"

namespace longtail::bindings {
namespace {

using namespace features;
using Bytes = Array<const uint8_t>;

std::string_view view_of(const Bytes& bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

std::string_view block_of(const Bytes& bytes) {
  require(bytes.size() <= kMaxBlock, "the block is too large");
  return view_of(bytes);
}

nb::tuple to_python(Records records) {
  nb::list bad;
  for (const auto& [line, flaw, detail, text] : records.bad) {
    bad.append(nb::make_tuple(line, int(flaw), detail, nb::bytes(text.data(), text.size())));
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
           [](CsvDialect* self, uint8_t separator, size_t fields, nb::bytes header) {
             require(fields <= kMaxBlock, "there are too many fields");
             new (self) CsvDialect{char(separator), fields, {header.c_str(), header.size()}};
           })
      .def("__reduce__",
           [](const CsvDialect& self) {
             const nb::bytes header(self.header.data(), self.header.size());
             return nb::make_tuple(nb::type<CsvDialect>(),
                                   nb::make_tuple(uint8_t(self.separator), self.fields, header));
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
           [](const Json& self, Bytes bytes, std::vector<std::string> keys) {
             const std::string_view block = block_of(bytes);
             return to_python(
                 outside([&] { return split_json(block, self.one_a_line, keys, false); }));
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

template <class Byte>
std::vector<RowMatrix<Byte>> matrices_of(const std::vector<Array<Byte, 2>>& arrays, size_t rows) {
  std::vector<RowMatrix<Byte>> matrices;
  for (const auto& array : arrays) {
    require(array.shape(0) == rows, "a matrix has the wrong number of rows");
    if (array.size() > 0) matrices.push_back({array.data(), array.shape(1)});
  }
  return matrices;
}

bool rise_within(std::span<const int64_t> offsets, size_t size) {
  uint64_t signs = 0;  // Without comparisons, so that it vectorises.
  for (size_t i = 1; i < offsets.size(); ++i) {
    signs |= offsets[i] | (static_cast<uint64_t>(offsets[i]) - offsets[i - 1]);
  }
  return !offsets.empty() && signs >> 63 == 0 && offsets[0] >= 0 && size_t(offsets.back()) <= size;
}

nb::tuple pack_rows(size_t rows, Keys keys, Keys offsets, Maybe<const float> weights,
                    std::optional<std::pair<Keys, Bytes>> texts,
                    const std::vector<Array<const uint8_t, 2>>& arrays) {
  require(rows > 0 && keys.size() <= UINT32_MAX, "there are no rows or too many keys");
  const auto matrices = matrices_of(arrays, rows);
  const BagsView bags{(offsets.size() - 1) / rows,
                      rows,
                      span_of(keys),
                      offsets.data(),
                      data_of(weights, keys.size()),
                      texts ? texts->first.data() : nullptr,
                      texts ? view_of(texts->second).data() : nullptr};
  Packed packed = outside([&] {
    const bool texts_fit = !texts || (texts->first.size() == keys.size() + 1 &&
                                      rise_within(span_of(texts->first), texts->second.size()));
    if (!texts_fit || !rise_within(span_of(offsets), keys.size())) {
      throw std::invalid_argument("offsets do not fit");
    }
    return pack(bags, matrices);
  });
  return nb::make_tuple(to_numpy(std::move(packed.bytes)), to_numpy(std::move(packed.starts)));
}

nb::tuple unpack_rows(Bytes bytes, Keys starts, size_t features, bool weighted, bool has_text,
                      const std::vector<Array<uint8_t, 2>>& arrays) {
  require(features <= bytes.size(), "there are too many features");
  const auto matrices = matrices_of(arrays, starts.size());
  Encoded all = outside([&] {
    return unpack(view_of(bytes), span_of(starts), features, weighted, has_text, matrices);
  });
  nb::object texts = nb::none();
  if (has_text) {
    texts = nb::make_tuple(to_numpy(std::move(all.text_offsets)), to_numpy(std::move(all.text)));
  }
  return nb::make_tuple(to_numpy(std::move(all.keys)), to_numpy(std::move(all.offsets)),
                        weighted ? to_numpy(std::move(all.weights)) : nb::none(), texts);
}

}  // namespace

void bind_records(nb::module_& module) {
  bind_csv(module);
  bind_json(module);
  module.def("borrow", [](size_t size) {
    require(size <= kMaxBlock, "the block is too large");
    return to_numpy(Buffer<uint8_t>(size));
  });
  module.attr("SLACK") = kPackingSlack;
  module.def("pack", pack_rows, nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg().none(),
             nb::arg());
  module.def("unpack", unpack_rows, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
             out_arg("matrices"));
  module.def("find_rows", [](Bytes bytes, size_t rows) {
    return to_numpy(outside([&] { return find_rows(view_of(bytes), rows); }));
  });
}

}  // namespace longtail::bindings
