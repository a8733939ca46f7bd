// Hears of each autograd node through RecordFunction. Only the observers need PyTorch's headers.
#include "node_observer.h"

#include <ATen/SequenceNumber.h>
#include <ATen/record_function.h>

#include "../recorder/recorder_api.h"

namespace layerclock {
namespace {

OnNode on_node;

std::unique_ptr<at::ObserverContext> BeforeNode(const at::RecordFunction& node) {
  on_node(node.forwardThreadId(), node.seqNr());
  return nullptr;
}

// The engine hands a thread's callbacks on to its own threads, such as that of each GPU.
uint64_t Start() {
  return at::addThreadLocalCallback(
      at::RecordFunctionCallback(BeforeNode).scopes({at::RecordScope::BACKWARD_FUNCTION}));
}

constexpr NodeObserver kObserver{
    []() -> uint64_t { return at::RecordFunction::currentThreadId(); },
    []() -> int64_t { return at::sequence_number::peek(); },
    Start,
    [](uint64_t started) { at::removeCallback(started); },
};

}  // namespace

LAYERCLOCK_EXPORT const NodeObserver* layerclock_node_observer(OnNode callback) {
  on_node = callback;
  return &kObserver;
}

}  // namespace layerclock
