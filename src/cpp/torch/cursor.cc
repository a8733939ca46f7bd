#include "cursor.h"

#include <algorithm>

#include "../recorder/device_clock.h"

namespace layerclock {

// In these four, what is replaced is freed after the lock, since that can run any Python code.

void Cursor::Place(Location location, int64_t next_number) {
  const std::lock_guard lock(mutex_);
  frame_ = location.frame.get();
  node_ = location.node;
  if (stretches_.back().first_number < next_number) stretches_.push_back({next_number, {}});
  std::swap(stretches_.back().location, location);
}

void Cursor::Amend(std::shared_ptr<Frame> frame) {
  const std::lock_guard lock(mutex_);
  frame_ = frame.get();
  std::swap(stretches_.back().location.frame, frame);
}

void Cursor::ForgetOldest(size_t most, std::shared_ptr<Frame> forgotten) {
  std::vector<Stretch> old;
  const std::lock_guard lock(mutex_);
  if (stretches_.size() <= std::max<size_t>(most, 1)) return;
  std::swap(old, stretches_);
  stretches_.push_back({0, {std::move(forgotten)}});
  stretches_.insert(stretches_.end(), old.begin() + old.size() / 2, old.end());
}

void Cursor::ForgetAll() {
  std::vector<Stretch> old;
  const std::lock_guard lock(mutex_);
  std::swap(old, stretches_);
  stretches_ = {{0, {}}, old.back()};
}

void Cursor::Move(CallNode* to, const Stamp* stamp, int64_t next_number) {
  int32_t thread_id, stream;
  {
    const std::lock_guard lock(mutex_);
    if (stretches_.back().first_number < next_number) {
      stretches_.push_back({next_number, stretches_.back().location});
    }
    stretches_.back().location.node = to;
    node_.store(to, std::memory_order_relaxed);
    thread_id = frame()->thread_id;
    stream = frame()->stream;
  }
  if (stamp == nullptr) return;
  const Stamps stamps{stamp->data(), 1, thread_id, kEager};
  if (stream == 0) {
    ProcessRecorder().Write(stamps);
    return;
  }
  std::optional<py::gil_scoped_release> others_may_run;  // a full launch queue blocks the driver
  if (PyGILState_Check()) others_may_run.emplace();
  ProcessDeviceClock().Write(stamps, stream);
}

void Cursor::Move(CallNode* to, int64_t next_number) {
  Move(to, node() && node()->stamp == to->stamp ? nullptr : &to->stamp, next_number);
}

Location Cursor::MakerOf(int64_t number) const {
  const std::lock_guard lock(mutex_);
  return StretchOf(number).location;
}

std::pair<const Frame*, const CallNode*> Cursor::PeekMakerOf(int64_t number) const {
  const std::lock_guard lock(mutex_);
  const Location& location = StretchOf(number).location;
  return {location.frame.get(), location.node};
}

bool Cursor::IsFull() const {
  return ProcessRecorder().Position() > last_position || stretches_.size() > most_stretches;
}

// Most nodes are recent, so the search starts from the end.
const Cursor::Stretch& Cursor::StretchOf(int64_t number) const {
  size_t reach = 1;
  while (reach < stretches_.size() && stretches_.end()[-reach].first_number > number) reach *= 2;
  const auto from = stretches_.end() - std::min(reach, stretches_.size());
  return std::upper_bound(from + 1, stretches_.end(), number,
                          [](int64_t n, const Stretch& each) { return n < each.first_number; })[-1];
}

}  // namespace layerclock
