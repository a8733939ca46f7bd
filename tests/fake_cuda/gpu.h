// A make-believe GPU. Its memory is the host's, and its kernels compute nothing. Time is made up,
// the host's too: it passes only when a test, a matrix product or a wait says so.
#ifndef FAKE_CUDA_GPU_H_
#define FAKE_CUDA_GPU_H_

#include <cuda.h>

#include <cstdint>
#include <mutex>
#include <string>

struct CUctx_st {
  int device;
  double speed = 1;  // of the clock that its events read, against the host's
};

struct CUstream_st {
  CUcontext context;
  int64_t clock = 0;               // the host's time when all that is queued will have run
  int64_t done_until = INT64_MAX;  // later events are not ready
  bool capturing = false;
};

namespace fake {

constexpr int kDevices = 2;
constexpr int kMajor = 8;
constexpr size_t kMemory = size_t{2} << 30;

// Holds the one lock for a driver call, and counts the call under `name`.
class Call {
 public:
  explicit Call(const std::string& name);
  // What the script wants this call to return.
  CUresult result = CUDA_SUCCESS;

 private:
  std::lock_guard<std::recursive_mutex> lock_;
};

CUcontext PrimaryContext(int device);
CUcontext CurrentContext();

// Queues work. The null stream is that of the current context.
void Spend(CUstream stream, int64_t nanoseconds);

// A matrix product takes a millisecond. All other kernels take no time.
CUresult Multiply(CUstream stream);

// Counts the copy under `kind`. It takes no time unless the script gives bytes a cost.
CUresult Copy(const char* kind, void* to, const void* from, size_t bytes, CUstream stream);

template <typename Place, typename Value>
CUresult Give(Place* place, Value value) {
  *place = value;
  return CUDA_SUCCESS;
}

// Of every device. The driver and the runtime number attributes alike.
int Attribute(int attribute);

}  // namespace fake

#endif  // FAKE_CUDA_GPU_H_
