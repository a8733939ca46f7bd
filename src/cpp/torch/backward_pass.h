// Follows a backward pass from node to node, and charges each to the place that made it.
#ifndef LAYERCLOCK_BACKWARD_PASS_H_
#define LAYERCLOCK_BACKWARD_PASS_H_

#include <exception>
#include <thread>

#include "cursor.h"

namespace layerclock {

class BackwardPass {
 public:
  // `forward` is the cursor of the thread that made the nodes. Where a move is not known yet,
  // `move(frame, attribution)` makes it. That returns the cursor of the thread that it ran on, and
  // the `CallNode` at which the pass began for the model that now records, or None.
  BackwardPass(py::object forward, py::object next_number, py::function move);
  ~BackwardPass() { Stop(); }

  // Hear of the nodes from the node observer. Without that, Python hooks each of them.
  void Observe();

  // Needs no GIL.
  void BeforeNode(int64_t number);

  // Throws what `move` has raised, such as Ctrl-C, which PyTorch would have swallowed.
  void Finish();

  void Stop();

  static void OnNode(uint64_t thread, int64_t number);

 private:
  bool Repeat(int64_t number);
  void MoveInPython(int64_t number);

  py::object forward_object_, next_number_;
  const Cursor& forward_;
  py::function move_;
  std::optional<uint64_t> observing_;
  uint64_t observed_thread_ = 0;
  BackwardPass* outer_ = nullptr;

  // The last move. Each GPU's nodes run on a thread of their own.
  std::mutex mutex_;
  std::exception_ptr error_;
  std::thread::id thread_;
  py::object cursor_object_;
  Cursor* cursor_ = nullptr;
  std::shared_ptr<Frame> from_, to_;
  const CallNode *start_ = nullptr, *maker_ = nullptr, *payer_ = nullptr;
};

}  // namespace layerclock

#endif  // LAYERCLOCK_BACKWARD_PASS_H_
