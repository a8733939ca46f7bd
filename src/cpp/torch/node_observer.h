// What the library that is compiled against PyTorch offers to the recorder, which is not.
#ifndef LAYERCLOCK_NODE_OBSERVER_H_
#define LAYERCLOCK_NODE_OBSERVER_H_

#include <cstdint>

namespace layerclock {

// An autograd node is about to run. `thread` made it, and gave it `number`.
using OnNode = void (*)(uint64_t thread, int64_t number);

struct NodeObserver {
  // PyTorch's id for this thread, and the number that the next node made here will get.
  uint64_t (*thread)();
  int64_t (*next_number)();
  // Between these two, report the nodes of the backward passes that this thread starts.
  uint64_t (*start)();
  void (*stop)(uint64_t started);
};

// The type of that library's `layerclock_node_observer`.
using MakeNodeObserver = const NodeObserver* (*)(OnNode on_node);

}  // namespace layerclock

#endif  // LAYERCLOCK_NODE_OBSERVER_H_
