// Reads Python's lists, NumPy's arrays and Arrow's arrays as columns, and hands buffers back.
#pragma once

#include <deque>

#include "base/buffer.h"
#include "bindings/common.h"
#include "features/column.h"

namespace longtail::bindings {

// A column of a request's body. `owner` keeps what it points into, and needs the GIL to go.
struct Cells {
  features::Column column;
  std::shared_ptr<void> owner;
  std::vector<bool> given;  // By row, whether it has the key. Empty if all have.
};

// Keeps alive whatever its columns point into. Needs the GIL, but the columns do not.
class ColumnReader {
 public:
  ColumnReader() = default;
  ColumnReader(const ColumnReader&) = delete;
  ~ColumnReader();

  // The named columns of an Arrow record batch or a dict. Throws the Fault "no_column", or
  // "column_type" for an object that Python must convert first.
  std::vector<features::Column> read(nb::handle rows, const nb::tuple& names);

 private:
  using Exported = std::pair<const features::ArrowSchema*, const features::ArrowArray*>;

  Exported export_arrow(nb::handle object);
  features::Column column(nb::handle object);
  features::Column from_buffer(nb::handle object);
  void append_cells(nb::handle sequence, features::Column& column, bool nested);
  features::Cell cell(nb::handle object, features::Column& parent, bool nested);
  features::Cell rarer_cell(nb::handle object, features::Column& parent, bool nested);

  std::vector<nb::object> held_;
  std::deque<Py_buffer> views_;
};

void bind_records(nb::module_& module);
void bind_requests(nb::module_& module);
void bind_pages(nb::module_& module);
void bind_packing(nb::module_& module);
void bind_regroup(nb::module_& module);
void bind_events(nb::module_& module);

using Bytes = Array<const uint8_t>;

inline std::string_view view_of(const Bytes& bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

// Runs `work` without the GIL.
template <class Work>
auto outside(const Work& work) {
  const Outside guard;
  return work();
}

// A NumPy array that owns the buffer.
template <class T>
nb::object to_numpy(Buffer<T>&& buffer, std::initializer_list<size_t> shape) {
  using Element = std::conditional_t<std::is_same_v<T, char>, uint8_t, T>;
  auto owned = std::make_unique<Buffer<T>>(std::move(buffer));
  owned->reserve(1);
  void* data = owned->data();
  const nb::capsule owner(owned.get(), [](void* p) noexcept { delete static_cast<Buffer<T>*>(p); });
  owned.release();
  return nb::ndarray<nb::numpy, Element>(data, shape, owner).cast();
}

template <class T>
nb::object to_numpy(Buffer<T>&& buffer) {
  const size_t size = buffer.size();
  return to_numpy(std::move(buffer), {size});
}

}  // namespace longtail::bindings
