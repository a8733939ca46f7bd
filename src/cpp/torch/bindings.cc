#include "bindings.h"

#include <pybind11/stl.h>

#include "backward_pass.h"
#include "module_calls.h"

namespace layerclock {
namespace {

using Links = std::vector<std::pair<py::object, py::str>>;

// It replaces any other call of that node, so a module that is made anew each time takes no room.
void Learn(CallNode& outer, py::object module, const Links& links, CallNode& inner,
           std::optional<Stamp> entering) {
  for (auto each = outer.calls.begin(); each != outer.calls.end();) {
    each = each->second.inner == &inner ? outer.calls.erase(each) : std::next(each);
  }
  CallNode::Call call{py::weakref(module, py::handle()), {}, &inner, entering, generation};
  for (const auto& [holder, name] : links) {
    call.links.push_back({py::weakref(holder, py::handle()), name});
  }
  outer.calls.insert_or_assign(module.ptr(), std::move(call));
}

py::handle AttributionOf(const CallNode* node) { return node ? node->attribution : Py_None; }

void BindCursor(py::module_& module) {
  py::class_<Cursor>(module, "Cursor")
      .def(py::init())
      // Unwrapping this is several times quicker than unwrapping the cursor itself.
      .def("capsule", [](Cursor& cursor) { return py::capsule(&cursor); })
      .def("attribution", [](const Cursor& cursor) { return AttributionOf(cursor.node()); })
      .def("place",
           [](Cursor& cursor, std::shared_ptr<Frame> frame, CallNode* node, int64_t next_number,
              bool skips, uint64_t last_position, size_t most_stretches) {
             cursor.skips = skips;
             cursor.last_position = last_position;
             cursor.most_stretches = most_stretches;
             cursor.Place({std::move(frame), node}, next_number);
           })
      .def("amend", &Cursor::Amend)
      .def("forget_oldest", &Cursor::ForgetOldest)
      .def("forget_all", &Cursor::ForgetAll)
      .def("maker_of", [](const Cursor& cursor, int64_t number) {
        const Location maker = cursor.MakerOf(number);
        return py::make_tuple(maker.frame ? maker.frame->context : py::none(),
                              AttributionOf(maker.node));
      });
}

}  // namespace

void BindTorch(py::module_& module) {
  py::class_<CallNode>(module, "CallNode")
      .def(py::init(
          [](py::handle attribution, Stamp stamp) { return CallNode{attribution, stamp, {}}; }))
      .def_readwrite("output_shape", &CallNode::output_shape)
      .def("__len__", [](const CallNode& node) { return node.calls.size(); })
      .def("learn", &Learn);
  py::class_<Frame, std::shared_ptr<Frame>>(module, "Frame")
      .def(py::init<py::object, int32_t, int, uintptr_t, int32_t>());
  BindCursor(module);
  py::class_<BackwardPass>(module, "BackwardPass")
      .def(py::init<py::object, py::object, py::function>())
      .def("observe", &BackwardPass::Observe)
      .def("before_node",
           [](BackwardPass& pass, int64_t number, py::handle) { pass.BeforeNode(number); })
      .def("finish", &BackwardPass::Finish)
      .def("stop", &BackwardPass::Stop);
  module.def("module_call", [](py::object original, py::object call_method, py::object compiled,
                               py::str children, py::object tensor_type, py::object next_number,
                               py::object raw_stream, py::object compiler_is_watching,
                               py::object call_unknown, py::object leave) {
    return MakeModuleCall({original, call_method, compiled, children, tensor_type, next_number,
                           raw_stream, compiler_is_watching, call_unknown, leave});
  });
  module.def("forget_calls", [] { ++generation; });
  module.def("attach_node_observer", [](uintptr_t make) {
    node_observer = reinterpret_cast<MakeNodeObserver>(make)(BackwardPass::OnNode);
  });
}

}  // namespace layerclock
