#ifndef LAYERCLOCK_BINDINGS_H_
#define LAYERCLOCK_BINDINGS_H_

#include <pybind11/pybind11.h>

namespace layerclock {

// Adds the classes of this folder to `layerclock._core`.
void BindTorch(pybind11::module_& module);

}  // namespace layerclock

#endif  // LAYERCLOCK_BINDINGS_H_
