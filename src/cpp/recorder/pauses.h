// The times at which Python stood still for something that is no part of the user's program.
#ifndef LAYERCLOCK_PAUSES_H_
#define LAYERCLOCK_PAUSES_H_

#include <algorithm>
#include <array>
#include <cstdint>
#include <utility>
#include <vector>

#include "recorder.h"

namespace layerclock {

// Use it with the GIL held. Its pauses are in order, and never overlap.
class Pauses {
 public:
  using Pause = std::array<int64_t, 3>;  // start, end, and 1 for a garbage collection

  // While one exists, the time is layerclock's own, with any garbage collection that it sets off.
  class Own {
   public:
    explicit Own(Pauses& pauses) : pauses_(pauses) { ++pauses_.own_; }
    Own(const Own&) = delete;
    ~Own() {
      if (--pauses_.own_ == 0) pauses_.Add(start_, /*is_collection=*/false);
    }

   private:
    Pauses& pauses_;
    const int64_t start_ = Now();
  };

  void BeginCollection() { collection_start_ = Now(); }

  void EndCollection() {
    const int64_t start = std::exchange(collection_start_, 0);
    if (start != 0 && own_ == 0) Add(start, /*is_collection=*/true);
  }

  std::vector<Pause> Take() { return std::exchange(pauses_, {}); }

 private:
  // The youngest generation is collected many times in a step, and as a part of the usual cost.
  static constexpr int64_t kShortest = 100'000;
  static constexpr size_t kMost = size_t{1} << 15;

  void Add(int64_t start, bool is_collection) {
    const int64_t end = Now();
    if (end - start < kShortest || pauses_.size() >= kMost) return;
    pauses_.push_back({std::max(start, std::exchange(last_end_, end)), end, is_collection});
  }

  std::vector<Pause> pauses_;
  int64_t collection_start_ = 0, last_end_ = 0;
  int own_ = 0;
};

}  // namespace layerclock

#endif  // LAYERCLOCK_PAUSES_H_
