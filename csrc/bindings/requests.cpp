// The bodies of requests and answers, with no Python object for any cell.
#include "features/requests.h"

#include "bindings/cells.h"
#include "features/escapes.h"
#include "features/tensors.h"

namespace longtail::bindings {
namespace {

using namespace features;

constexpr size_t kQuick = 16 << 10;  // Bytes that take less time than getting the GIL back.

std::string_view view_of(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

nb::object to_python(const Cell& cell) {
  switch (cell.kind) {
    case Cell::kText:
      if (is_utf8(cell.text())) return nb::str(cell.text().data(), cell.size);
      return nb::bytes(cell.data, cell.size);
    case Cell::kInteger:
      if (cell.size > 0) return nb::int_(nb::str(cell.text().data(), cell.size));
      return cell.real < 0 ? nb::int_(cell.integer) : nb::int_(uint64_t(cell.integer));
    case Cell::kFloat:
    case Cell::kDouble:
      return nb::float_(cell.real);
    case Cell::kBool:
      return nb::bool_(cell.real != 0);
    case Cell::kList: {
      nb::list items;
      for (size_t i = 0; i < cell.size; ++i) {
        items.append(to_python(cell.items().at(cell.integer + i)));
      }
      return items;
    }
    default:
      return nb::none();
  }
}

// The most items or characters in any cell.
size_t longest(const Cells& cells) {
  const auto starts_character = [](char c) { return (c & 0xc0) != 0x80; };
  size_t most = 0;
  for (size_t row = 0; row < cells.column.size; ++row) {
    const Cell cell = cells.column.at(row);
    if (cell.kind == Cell::kList) most = std::max(most, cell.size);
    if (cell.kind == Cell::kText && cell.size > most) {
      most = std::max<size_t>(most, std::ranges::count_if(cell.text(), starts_character));
    }
  }
  return most;
}

// The rest of the JSON, the columns, and the count of rows.
template <class Read>
nb::object parsed(const nb::bytes& body, const Read& read) {
  std::optional<Request> request = body.size() > kQuick ? outside(read) : read();
  if (!request) return nb::none();
  const auto owner = std::make_shared<std::pair<nb::bytes, std::deque<std::string>>>(
      body, std::move(request->unescaped));
  nb::dict columns;
  for (auto& [text, column, given] : request->columns) {
    const nb::str name(text.data(), text.size());
    columns[name] = Cells{std::move(column), owner, std::move(given)};
  }
  const nb::bytes rest(request->rest.data(), request->rest.size());
  return nb::make_tuple(rest, columns, request->rows);
}

template <auto kRead>
std::optional<Cells> tensor(const std::string& datatype, size_t rows, size_t width,
                            nb::bytes contents) {
  const auto read = [&, bytes = view_of(contents)] { return kRead(datatype, rows, width, bytes); };
  std::optional<Column> column = contents.size() > kQuick ? outside(read) : read();
  if (!column) return {};
  return Cells{std::move(*column), std::make_shared<nb::bytes>(contents), {}};
}

// Marks the rows that lack the column's key, if any do.
nb::object absent(const Cells& cells) {
  if (cells.given.empty()) return nb::none();
  Buffer<bool> marks(cells.given.size());
  std::ranges::transform(cells.given, marks.begin(), std::logical_not());
  return to_numpy(std::move(marks));
}

// A vector as a list, or a matrix as a list of its rows.
nb::bytes json_floats(nb::ndarray<const float, nb::c_contig, nb::device::cpu> values) {
  require(values.ndim() == 1 || values.ndim() == 2, "only vectors and matrices are written");
  const bool nested = values.ndim() == 2;
  const auto write = [&] {
    std::string text;
    const size_t rows = nested ? values.shape(0) : 1, width = values.shape(nested);
    for (size_t row = 0; row < rows; ++row) {
      write_json({values.data() + row * width, width}, text.append(row ? "," : ""));
    }
    return nested ? '[' + text + ']' : text;
  };
  const std::string text = values.nbytes() > kQuick ? outside(write) : write();
  return nb::bytes(text.data(), text.size());
}

}  // namespace

void bind_requests(nb::module_& module) {
  nb::class_<Cells>(module, "Cells")
      .def("__len__", [](const Cells& cells) { return cells.column.size; })
      .def("__getitem__",
           [](const Cells& cells, size_t row) {
             if (row >= cells.column.size) throw nb::index_error();
             return to_python(cells.column.at(row));
           })
      .def("longest", longest)
      .def_prop_ro("absent", absent);
  module.def("json_floats", json_floats);
  module.def("read_rows", [](nb::bytes body, size_t max_rows) {
    return parsed(body, [text = view_of(body), max_rows] { return read_rows(text, max_rows); });
  });
  module.def("read_inputs", [](nb::bytes body, size_t end_of_json, size_t max_rows) {
    require(end_of_json <= body.size(), "the JSON is longer than the body");
    return parsed(body, [&, text = view_of(body)] {
      return read_inputs(text.substr(0, end_of_json), text.substr(end_of_json), max_rows);
    });
  });
  module.def("read_tensor", tensor<read_tensor>);
  module.def("read_contents", tensor<read_contents>);
}

}  // namespace longtail::bindings
