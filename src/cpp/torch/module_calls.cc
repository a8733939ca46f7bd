#include "module_calls.h"

namespace layerclock {
namespace {

// This runs for every module of every step, so it uses Python's C API and throws nothing. An
// exception in a check only sends the call the slow way.

py::object Checked(PyObject* result) {
  if (result == nullptr) PyErr_Clear();
  return py::reinterpret_steal<py::object>(result);
}

py::object Attribute(py::handle object, py::handle name) {
  return Checked(PyObject_GetAttr(object.ptr(), name.ptr()));
}

// A model holds its modules, so the reference may be borrowed. None if the object is gone.
PyObject* Target(const py::weakref& reference) {
#if PY_VERSION_HEX < 0x030D0000
  return PyWeakref_GET_OBJECT(reference.ptr());
#else
  PyObject* target;
  return PyWeakref_GetRef(reference.ptr(), &target) == 1 ? (Py_DECREF(target), target) : Py_None;
#endif
}

bool IsUncompiled(const ModuleCalls& calls, PyObject* module) {
  return calls.compiled_attribute.is_none() ||
         Attribute(module, calls.compiled_attribute).is_none();
}

PyObject* Run(const ModuleCalls& calls, PyObject* module, PyObject* args, PyObject* kwargs,
              bool is_uncompiled) {
  const auto method =
      py::reinterpret_steal<py::object>(is_uncompiled && !calls.call_method.is_none()
                                            ? PyObject_GetAttr(module, calls.call_method.ptr())
                                            : PyMethod_New(calls.original.ptr(), module));
  return method ? PyObject_Call(method.ptr(), args, kwargs) : nullptr;
}

int64_t NextNumber(const ModuleCalls& calls) {
  if (node_observer != nullptr) return node_observer->next_number();
  const py::object number = Checked(PyObject_CallNoArgs(calls.next_number.ptr()));
  return number ? PyLong_AsLongLong(number.ptr()) : 0;
}

bool IsInPlace(const ModuleCalls& calls, const CallNode::Call& call, PyObject* module) {
  if (call.generation != generation || Target(call.module) != module) return false;
  for (const auto& link : call.links) {
    PyObject* holder = Target(link.holder);
    const py::object children = Attribute(holder, calls.children_attribute);
    if (!children || !PyDict_Check(children.ptr())) return false;
    if (PyDict_GetItem(children.ptr(), link.name.ptr()) != module) return false;
    module = holder;
  }
  return true;
}

bool IsOnItsStream(const ModuleCalls& calls, const Frame& frame) {
  if (frame.device < 0) return true;
  const py::int_ device(frame.device);
  const py::object handle = Checked(PyObject_CallOneArg(calls.raw_stream.ptr(), device.ptr()));
  return handle && PyLong_AsSize_t(handle.ptr()) == frame.handle;
}

// Whether Python has seen an output like this one, on this device.
bool IsUsual(const ModuleCalls& calls, PyObject* output, const CallNode& node, int device) {
  // One of several outputs may be on another GPU, so there Python looks at all of them.
  if (PyTuple_CheckExact(output) && PyTuple_GET_SIZE(output) > 0) {
    for (Py_ssize_t i = 1; device >= 0 && i < PyTuple_GET_SIZE(output); ++i) {
      if (PyTuple_GET_ITEM(output, i) != Py_None) return false;
    }
    output = PyTuple_GET_ITEM(output, 0);
  }
  PyObject* usual = node.output_shape.ptr();
  if (reinterpret_cast<PyObject*>(Py_TYPE(output)) != calls.tensor_type.ptr()) return false;
  const py::object shape = Attribute(output, calls.shape);
  if (!shape || !PyTuple_Check(shape.ptr()) || !PyTuple_Check(usual)) return false;
  if (PyTuple_GET_SIZE(shape.ptr()) != PyTuple_GET_SIZE(usual)) return false;
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(usual); ++i) {
    PyObject *size = PyTuple_GET_ITEM(shape.ptr(), i), *known = PyTuple_GET_ITEM(usual, i);
    if (known == Py_None || known == size) continue;
    if (!PyLong_Check(size) || PyObject_RichCompareBool(size, known, Py_EQ) != 1) return false;
  }
  const py::object index = Checked(PyObject_CallMethodNoArgs(output, calls.get_device.ptr()));
  return index && PyLong_AsLong(index.ptr()) == device;
}

const CallNode::Call* Known(const ModuleCalls& calls, const Cursor& cursor, PyObject* module) {
  const CallNode* node = cursor.node();
  if (node == nullptr || cursor.IsFull() || !IsOnItsStream(calls, *cursor.frame())) return nullptr;
  const auto found = node->calls.find(module);
  if (found == node->calls.end() || !IsInPlace(calls, found->second, module)) return nullptr;
  // It would compile the Python that an unusual call needs.
  const py::object compiler = Checked(PyObject_CallNoArgs(calls.compiler_is_watching.ptr()));
  return compiler && PyObject_Not(compiler.ptr()) == 1 ? &found->second : nullptr;
}

// The module's own exception, if there is one, goes on unless Ctrl-C strikes meanwhile.
PyObject* LeaveInPython(const ModuleCalls& calls, PyObject* module, PyObject* args,
                        PyObject* output, py::handle frame, py::handle attribution) {
  PyObject *kind, *error, *traceback;
  PyErr_Fetch(&kind, &error, &traceback);
  PyObject* left =
      PyObject_CallFunctionObjArgs(calls.leave.ptr(), module, args, output ? output : Py_None,
                                   frame.ptr(), attribution.ptr(), nullptr);
  if (left == nullptr) {
    for (PyObject* each : {kind, error, traceback, output}) Py_XDECREF(each);
    return nullptr;
  }
  Py_DECREF(left);
  PyErr_Restore(kind, error, traceback);
  return output;
}

PyObject* CallModule(PyObject* self, PyObject* const* arguments, Py_ssize_t) {
  const auto& calls = *static_cast<ModuleCalls*>(PyCapsule_GetPointer(self, nullptr));
  auto& cursor = *static_cast<Cursor*>(PyCapsule_GetPointer(arguments[0], nullptr));
  PyObject *module = arguments[1], *args = arguments[2], *kwargs = arguments[3];

  const bool is_uncompiled = IsUncompiled(calls, module);
  if (cursor.skips) return Run(calls, module, args, kwargs, is_uncompiled);
  const CallNode::Call* call = is_uncompiled ? Known(calls, cursor, module) : nullptr;
  if (call == nullptr) {
    return PyObject_Vectorcall(calls.call_unknown.ptr(), arguments + 1, 3, nullptr);
  }

  const py::object context = cursor.frame()->context;  // it also keeps the nodes alive
  CallNode *outer = cursor.node(), *inner = call->inner;
  const std::optional<Stamp> entering = call->entering;
  cursor.Move(inner, entering ? &*entering : nullptr, NextNumber(calls));
  PyObject* output = Run(calls, module, args, kwargs, true);
  const Frame* frame = cursor.frame();
  if (output == nullptr || cursor.node() != inner || !frame->context.is(context) ||
      !IsUsual(calls, output, *inner, frame->device) || !IsOnItsStream(calls, *frame)) {
    return LeaveInPython(calls, module, args, output, context, outer->attribution);
  }
  cursor.Move(outer, NextNumber(calls));
  return output;
}

PyMethodDef method{"call_module",
                   reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(CallModule)),
                   METH_FASTCALL, nullptr};

}  // namespace

py::object MakeModuleCall(ModuleCalls calls) {
  const py::capsule self(new ModuleCalls(std::move(calls)),
                         [](void* each) { delete static_cast<ModuleCalls*>(each); });
  return py::reinterpret_steal<py::object>(PyCFunction_New(&method, self.ptr()));
}

}  // namespace layerclock
