#include "backward_pass.h"

#include <utility>

#include "module_calls.h"

namespace layerclock {
namespace {

// The innermost pass that each thread has started, by PyTorch's id for the thread.
std::mutex passes_mutex;
std::unordered_map<uint64_t, BackwardPass*> passes;

}  // namespace

BackwardPass::BackwardPass(py::object forward, py::object next_number, py::function move)
    : forward_object_(forward),
      next_number_(next_number),
      forward_(forward.cast<Cursor&>()),
      move_(move) {}

void BackwardPass::Observe() {
  observed_thread_ = node_observer->thread();
  observing_ = node_observer->start();
  const std::lock_guard lock(passes_mutex);
  outer_ = std::exchange(passes[observed_thread_], this);
}

void BackwardPass::Stop() {
  if (!observing_) return;
  node_observer->stop(*std::exchange(observing_, std::nullopt));
  const std::lock_guard lock(passes_mutex);
  if (outer_ != nullptr) {
    passes[observed_thread_] = outer_;
  } else {
    passes.erase(observed_thread_);
  }
}

void BackwardPass::Finish() {
  Stop();
  if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
}

void BackwardPass::OnNode(uint64_t thread, int64_t number) {
  std::unique_lock lock(passes_mutex);
  const auto found = passes.find(thread);
  BackwardPass* pass = found == passes.end() ? nullptr : found->second;
  lock.unlock();
  if (pass != nullptr) pass->BeforeNode(number);
}

// A node that adds to a weight's gradient has no number, and goes with the node before it.
void BackwardPass::BeforeNode(int64_t number) {
  if (number >= 0 && !Repeat(number)) MoveInPython(number);
}

bool BackwardPass::Repeat(int64_t number) {
  const auto [frame, maker] = forward_.PeekMakerOf(number);
  std::unique_lock lock(mutex_);
  if (error_) return true;
  if (thread_ != std::this_thread::get_id() || frame != from_.get()) return false;
  if (cursor_->frame() != to_.get()) return false;
  if (maker == maker_ && cursor_->node() == payer_) return true;
  if (!maker || !start_ || maker->mirrored_from != start_ || cursor_->IsFull()) return false;
  maker_ = maker;
  payer_ = maker->mirror;
  Cursor& cursor = *cursor_;
  lock.unlock();
  // Without the observer, this is called from a Python hook.
  cursor.Move(maker->mirror,
              node_observer ? node_observer->next_number() : next_number_().cast<int64_t>());
  return true;
}

void BackwardPass::MoveInPython(int64_t number) {
  const py::gil_scoped_acquire gil;
  Location maker = forward_.MakerOf(number);
  try {
    const py::object moved = move_(maker.frame ? maker.frame->context : py::none(),
                                   maker.node ? maker.node->attribution : py::none());
    if (moved.is_none()) return;  // timing has stopped after a fault
    auto [object, start] = moved.cast<std::pair<py::object, const CallNode*>>();
    Cursor& cursor = object.cast<Cursor&>();
    Location payer = cursor.MakerOf(INT64_MAX);
    const std::lock_guard lock(mutex_);  // what is swapped out is freed after this
    start_ = maker.node && payer.node ? start : nullptr;
    if (start_ != nullptr) {
      maker.node->mirrored_from = start_;
      maker.node->mirror = payer.node;
    }
    thread_ = std::this_thread::get_id();
    cursor_ = &cursor;
    maker_ = maker.node;
    payer_ = payer.node;
    std::swap(cursor_object_, object);
    std::swap(from_, maker.frame);
    std::swap(to_, payer.frame);
  } catch (const py::error_already_set&) {
    const std::lock_guard lock(mutex_);
    if (!error_) error_ = std::current_exception();
  }
}

}  // namespace layerclock
