#include "base/fault.h"
#include "bindings/common.h"
#include "kernels/dispatch.h"

namespace longtail::bindings {

namespace {

void translate_fault(const std::exception_ptr& error, void* type) {
  try {
    std::rethrow_exception(error);
  } catch (const Fault& fault) {
    const nb::tuple args =
        nb::make_tuple(fault.kind, fault.item, fault.index, fault.value, fault.bound,
                       nb::bytes(fault.where.data(), fault.where.size()));
    PyErr_SetObject(static_cast<PyObject*>(type), args.ptr());
  }
}

}  // namespace

NB_MODULE(_core, module) {
  nb::set_leak_warnings(false);  // A table that outlives the interpreter is no fault.
  PyObject* fault = PyErr_NewException("longtail._core.Fault", nullptr, nullptr);
  module.attr("Fault") = nb::handle(fault);
  nb::register_exception_translator(translate_fault, fault);

  module.def("available_isas", available_isas);
  module.def("current_isa", current_isa);
  module.def("select_isa", select_isa);
  bind_keys(module);
  nb::class_<Table> table = bind_table(module);
  bind_rows(table);
  bind_changes(table);
  bind_storage(module, table);
  bind_step(module);
  bind_pooling(module.def_submodule("lookup"));
  bind_features(module.def_submodule("features"));
  bind_dense(module.def_submodule("dense"));
  bind_repeats(module.def_submodule("repeats"));
  bind_device(module.def_submodule("device"));
  bind_serving(module.def_submodule("serving"));
  bind_exchange(module.def_submodule("exchange"));
  bind_tabulated(module.def_submodule("tabulated"));
}

}  // namespace longtail::bindings
