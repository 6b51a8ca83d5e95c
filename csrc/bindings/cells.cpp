#include "bindings/cells.h"

#include <bit>

#include "base/fault.h"
#include "keys/text.h"

namespace longtail::bindings {

using features::Cell;
using features::Column;

namespace {

constexpr Cell kOther{.kind = Cell::kOther};

Column unknown() {
  Column column;
  column.layout = Column::kUnknown;
  return column;
}

// The layout of a buffer's elements, from their code in the `struct` module.
Column::Layout layout_of(const Py_buffer& view) {
  std::string_view code = view.format ? view.format : "B";
  if (code.size() == 2 && std::string_view("<=@").find(code[0]) != code.npos) code.remove_prefix(1);
  if (code.size() != 1) return Column::kUnknown;
  if (code == "f" || code == "d") return code == "f" ? Column::kFloat : Column::kDouble;
  if (code == "?") return Column::kBools;
  const size_t at = std::string_view("bhilqBHILQ").find(code[0]);
  if (at == code.npos) return Column::kUnknown;
  const int first = at < 5 ? Column::kInt8 : Column::kUint8;
  return static_cast<Column::Layout>(first + std::countr_zero<size_t>(view.itemsize));
}

Cell integer_cell(nb::handle object) {
  int overflow;
  const long long value = PyLong_AsLongLongAndOverflow(object.ptr(), &overflow);
  if (!overflow) return Cell::of_integer(value);
  // Past 64 bits it is hashed, as it would be in a text file.
  const double real = PyLong_AsDouble(object.ptr());
  if (PyErr_Occurred()) return PyErr_Clear(), kOther;
  return {.kind = Cell::kInteger, .integer = text_key(nb::str(object).c_str()), .real = real};
}

}  // namespace

ColumnReader::~ColumnReader() {
  for (Py_buffer& view : views_) PyBuffer_Release(&view);
}

std::vector<Column> ColumnReader::read(nb::handle rows, const nb::tuple& names) {
  std::vector<Column> columns(names.size());
  const bool is_dict = PyDict_Check(rows.ptr());
  const auto [schema, array] = is_dict ? Exported{} : export_arrow(rows);
  require(is_dict || (std::string_view(schema->format) == "+s" && array->offset == 0),
          "rows must be a dict or a record batch");
  for (size_t i = 0, next = 0; i < names.size(); ++i) {
    const auto item = static_cast<int64_t>(i);
    if (is_dict) {
      PyObject* found = PyDict_GetItem(rows.ptr(), names[i].ptr());
      if (!found) throw Fault{"no_column", item};
      columns[i] = column(held_.emplace_back(nb::borrow(found)));
    } else {
      // Columns tend to come in the order asked for, so the search goes on from the last.
      const std::string_view name = nb::borrow<nb::str>(names[i]).c_str();
      const auto count = static_cast<size_t>(schema->n_children);
      size_t tried = 0;
      while (tried < count && name != schema->children[next % count]->name) ++tried, ++next;
      if (tried == count) throw Fault{"no_column", item};
      columns[i] = Column(*schema->children[next % count], *array->children[next % count]);
    }
    if (!columns[i].known()) throw Fault{"column_type", item};
  }
  return columns;
}

ColumnReader::Exported ColumnReader::export_arrow(nb::handle object) {
  const nb::tuple pair(held_.emplace_back(object.attr("__arrow_c_array__")()));
  require(pair.size() == 2, "an Arrow array must export a schema and its data");
  void* schema = PyCapsule_GetPointer(pair[0].ptr(), "arrow_schema");
  void* array = schema ? PyCapsule_GetPointer(pair[1].ptr(), "arrow_array") : nullptr;
  if (!array) throw nb::python_error();
  return {static_cast<features::ArrowSchema*>(schema), static_cast<features::ArrowArray*>(array)};
}

Column ColumnReader::column(nb::handle object) {
  if (PyList_Check(object.ptr()) || PyTuple_Check(object.ptr())) {
    Column column;
    append_cells(object, column, false);
    return column;
  }
  if (const Cells* cells; nb::try_cast(object, cells, false) && cells) return cells->column;
  const std::string_view type = Py_TYPE(object.ptr())->tp_name;
  if (type == "numpy.ndarray" || type == "numpy.ma.MaskedArray" || type == "MaskedArray") {
    Column direct = type == "numpy.ndarray" ? from_buffer(object) : unknown();
    if (direct.known()) return direct;
    const nb::object list = object.attr("tolist")();
    return PyList_Check(list.ptr()) ? column(list) : unknown();
  }
  if (!nb::hasattr(object, "__arrow_c_array__")) return unknown();
  const auto [schema, array] = export_arrow(object);
  return Column(*schema, *array);
}

// A contiguous array of numbers with at most two dimensions. The rows of a matrix are lists.
Column ColumnReader::from_buffer(nb::handle object) {
  Py_buffer& view = views_.emplace_back();
  if (PyObject_GetBuffer(object.ptr(), &view, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT) != 0) {
    PyErr_Clear();
    views_.pop_back();
    return unknown();
  }
  Column flat;
  flat.layout = view.ndim <= 2 ? layout_of(view) : Column::kUnknown;
  if (!flat.known()) return flat;
  flat.values = view.buf;
  flat.size = view.len / view.itemsize;
  return view.ndim < 2 ? flat : Column::lists_of(flat, view.shape[0], view.shape[1]);
}

void ColumnReader::append_cells(nb::handle sequence, Column& column, bool nested) {
  // A tuple of its own, which no other thread can change while the GIL is released.
  const nb::tuple items(held_.emplace_back(nb::tuple(sequence)));
  column.layout = Column::kCells;
  if (!nested) column.cells.reserve(items.size());
  for (const nb::handle item : items)
    new (&column.cells.emplace_back()) Cell(cell(item, column, nested));
  column.size = column.cells.size();
}

Cell ColumnReader::cell(nb::handle object, Column& parent, bool nested) {
  PyObject* raw = object.ptr();
  if (PyUnicode_Check(raw)) {
    if (PyUnicode_IS_COMPACT_ASCII(raw)) {
      return Cell::of_text(static_cast<char*>(PyUnicode_DATA(raw)), PyUnicode_GET_LENGTH(raw));
    }
    Py_ssize_t size;
    const char* text = PyUnicode_AsUTF8AndSize(raw, &size);
    return text ? Cell::of_text(text, size) : (PyErr_Clear(), kOther);
  }
  if (PyBool_Check(raw)) return Cell::of_bool(raw == Py_True);
  if (PyLong_Check(raw)) return integer_cell(object);
  if (object.is_none()) return {};
  if (PyFloat_Check(raw)) return Cell::of_real(Cell::kDouble, PyFloat_AsDouble(raw));
  if (PyBytes_Check(raw)) return Cell::of_text(PyBytes_AsString(raw), PyBytes_Size(raw));
  return rarer_cell(object, parent, nested);
}

Cell ColumnReader::rarer_cell(nb::handle object, Column& parent, bool nested) {
  const std::string_view type = Py_TYPE(object.ptr())->tp_name;
  if (PyList_Check(object.ptr()) || PyTuple_Check(object.ptr())) {
    if (nested) return kOther;
    if (!parent.child) parent.child = std::make_shared<Column>();
    const size_t first = parent.child->size;
    append_cells(object, *parent.child, true);
    return Cell::of_list(parent.child.get(), first, parent.child->size - first);
  }
  if (type == "numpy.ndarray" || type == "numpy.datetime64") {
    return cell(held_.emplace_back(object.attr("tolist")()), parent, nested);
  }
  if (type.starts_with("numpy.")) {
    const Column scalar = from_buffer(object);
    return scalar.known() && scalar.size == 1 ? scalar.at(0) : kOther;
  }
  if (type.ends_with("NAType") || type.ends_with("NaTType")) return {};  // pandas' NA and NaT
  if (!nb::hasattr(object, "isoformat")) return kOther;
  const nb::object& text = held_.emplace_back(nb::str(object.attr("isoformat")()));
  return cell(text, parent, nested);
}

}  // namespace longtail::bindings
