// `Module.__call__`, for a call that has been made from the same place before.
#ifndef LAYERCLOCK_MODULE_CALLS_H_
#define LAYERCLOCK_MODULE_CALLS_H_

#include "cursor.h"
#include "node_observer.h"

namespace layerclock {

// What Python hands over. PyTorch's private names come from `private_torch.py`.
struct ModuleCalls {
  py::object original;  // the `__call__` that was replaced
  // If that is PyTorch's own, the method that it calls. Going there directly saves a Python frame.
  py::object call_method;
  py::object compiled_attribute;  // None where `original` itself sees to a compiled module
  py::str children_attribute;
  py::object tensor_type, next_number, raw_stream, compiler_is_watching;
  py::object call_unknown;  // (module, args, kwargs)
  py::object leave;         // (module, args, output, frame, attribution), if anything is unusual

  py::str shape{"shape"}, get_device{"get_device"};
};

// A function of (cursor, module, args, kwargs).
py::object MakeModuleCall(ModuleCalls calls);

// Calls that were learnt in an earlier generation must be learnt again.
inline uint64_t generation = 0;

// Null until Python has loaded it.
inline const NodeObserver* node_observer = nullptr;

}  // namespace layerclock

#endif  // LAYERCLOCK_MODULE_CALLS_H_
