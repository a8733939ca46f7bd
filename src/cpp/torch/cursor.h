// Where a thread is in a PyTorch model, and where it was when it made each autograd node.
//
// Python decides who pays (`_runtime/attribution.py`). Steps repeat their moves, so it teaches each
// to these classes once, and they repeat it in a fraction of a microsecond.
#ifndef LAYERCLOCK_CURSOR_H_
#define LAYERCLOCK_CURSOR_H_

#include <pybind11/pybind11.h>

#include <array>
#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <vector>

namespace layerclock {

namespace py = pybind11;

using Stamp = std::array<int32_t, 3>;

// An `Attribution`, which owns it. Any `Frame` of its model keeps all of them alive.
struct CallNode {
  // A module's place: `holder._modules[name]`.
  struct Link {
    py::weakref holder;
    py::str name;
  };
  // A call of a module from here. It is repeated only while the module keeps its place.
  struct Call {
    py::weakref module;
    std::vector<Link> links;  // from the module up to its caller
    CallNode* inner;
    std::optional<Stamp> entering;  // none for a module without a row
    uint64_t generation;
  };

  py::handle attribution;
  Stamp stamp;
  std::unordered_map<PyObject*, Call> calls;
  // That of the module's output, or of the first of them. None is a size that varies.
  py::object output_shape = py::none();
  // Who pays for its gradients, in a backward pass that began at `mirrored_from`.
  const CallNode* mirrored_from = nullptr;
  CallNode* mirror = nullptr;
};

// What stays the same from one module to the next: the step, and where its markers go.
struct Frame {
  py::object context;  // Python's `Frame`
  int32_t thread_id;
  int device;        // -1 is the CPU
  uintptr_t handle;  // of the device's current stream
  int32_t stream;    // the recorder's number for that, or 0 for the host
};

struct Location {
  std::shared_ptr<Frame> frame;
  CallNode* node = nullptr;  // null where no model records, or several do
};

// One for each thread. Those of the autograd engine use it without the GIL, and frames hold Python
// objects, so only the methods that say so may drop one.
class Cursor {
 public:
  // With the GIL. From `next_number` on, nodes are made at `location`.
  void Place(Location location, int64_t next_number);

  // With the GIL. The work since the last move has turned out to run in this frame.
  void Amend(std::shared_ptr<Frame> frame);

  // With the GIL. If there are more than `most`, give the older half of the nodes to `forgotten`.
  void ForgetOldest(size_t most, std::shared_ptr<Frame> forgotten);

  // With the GIL. All nodes so far were made nowhere.
  void ForgetAll();

  // Moves within the frame, and writes `stamp` if there is one.
  void Move(CallNode* to, const Stamp* stamp, int64_t next_number);

  // The same, with the stamp of `to` unless that would change nothing.
  void Move(CallNode* to, int64_t next_number);

  // Where the node with this number was made. The second form needs no GIL.
  Location MakerOf(int64_t number) const;
  std::pair<const Frame*, const CallNode*> PeekMakerOf(int64_t number) const;

  // Python must make the next move, to empty the recorder or forget old nodes.
  bool IsFull() const;

  Frame* frame() const { return frame_.load(std::memory_order_relaxed); }
  CallNode* node() const { return node_.load(std::memory_order_relaxed); }

  bool skips = false;  // the thread is in a step that no model times
  uint64_t last_position = 0;
  size_t most_stretches = 0;

 private:
  // The nodes from `first_number` up to that of the next stretch.
  struct Stretch {
    int64_t first_number;
    Location location;
  };

  const Stretch& StretchOf(int64_t number) const;

  mutable std::mutex mutex_;  // guards `stretches_`, whose last is the present location
  std::vector<Stretch> stretches_{{0, {}}};
  std::atomic<Frame*> frame_{nullptr};
  std::atomic<CallNode*> node_{nullptr};
};

}  // namespace layerclock

#endif  // LAYERCLOCK_CURSOR_H_
