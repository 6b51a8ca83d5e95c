// What all bindings share: array types, checks, and how to leave Python for a while.
//
// Python checks users' arguments and words the errors. The checks here only make sure that no
// call can reach outside its arrays.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include <unistd.h>

#include <algorithm>
#include <span>

#include "base/threads.h"
#include "table/table.h"

namespace longtail::bindings {

namespace nb = nanobind;

// Bind outputs with out_arg(): a converted copy would silently swallow the writes.
template <class T, size_t kDims = 1>
using Array = nb::ndarray<T, nb::ndim<kDims>, nb::c_contig, nb::device::cpu>;
template <class T, size_t kDims = 1>
using Maybe = std::optional<Array<T, kDims>>;
using Keys = Array<const int64_t>;
inline auto out_arg(const char* name) { return nb::arg(name).noconvert(); }

template <class T>
std::span<T> span_of(const Array<T>& array) {
  return {array.data(), array.size()};
}

inline void require(bool condition, const char* what) {
  if (!condition) throw nb::value_error(what);
}

// The data of an array that may be left out, and else has exactly `size` elements.
template <class AnyArray>
auto* data_of(const std::optional<AnyArray>& array, size_t size) {
  require(!array || array->size() == size, "an array has the wrong size");
  return array ? array->data() : nullptr;
}

template <class Pointer>
void require_tables(const std::vector<Pointer>& tables) {
  for (const auto& table : tables) require(table != nullptr, "a table is None");
}

inline void require_distinct(std::vector<Table*> tables) {
  require_tables(tables);
  std::sort(tables.begin(), tables.end());
  require(std::adjacent_find(tables.begin(), tables.end()) == tables.end(), "a table repeats");
}

// At interpreter exit, Python ends a daemon thread that asks for the GIL by unwinding its stack,
// which aborts the process at the first destructor. Such a thread sleeps until the end instead.
class WithoutGil {
 public:
  WithoutGil() : state_(PyEval_SaveThread()) {}
  WithoutGil(const WithoutGil&) = delete;
  ~WithoutGil() {
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      while (true) pause();
    }
  }

 private:
  PyThreadState* state_;
};

// Releases the GIL for one call into the core. Locks are only ever awaited without the GIL.
struct Outside {
  explicit Outside(int threads = 1) : call(threads) {}
  WithoutGil release;
  Call call;
};

template <TableLock::Access kAccess>
struct Using : Outside {
  explicit Using(Table& one, int threads = 1)
      : Outside(threads), table(&one), lock({&table, 1}, kAccess) {}
  Table* table;
  TableLock lock;
};
using Reading = Using<TableLock::kRead>;
using Writing = Using<TableLock::kWrite>;

void bind_keys(nb::module_& module);
nb::class_<Table> bind_table(nb::module_& module);
void bind_rows(nb::class_<Table>& table);
void bind_changes(nb::class_<Table>& table);
void bind_storage(nb::module_& module, nb::class_<Table>& table);
void bind_step(nb::module_& module);
void bind_network(nb::module_& module);

// Each of these fills a submodule.
void bind_pooling(nb::module_ module);
void bind_features(nb::module_ module);
void bind_dense(nb::module_ module);
void bind_repeats(nb::module_ module);
void bind_device(nb::module_ module);
void bind_serving(nb::module_ module);
void bind_exchange(nb::module_ module);
void bind_tabulated(nb::module_ module);

}  // namespace longtail::bindings
