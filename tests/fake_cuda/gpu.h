// A make-believe GPU. Its memory is the host's, its kernels compute nothing, and its clock moves
// only when a test or a kernel launch says so.
#ifndef FAKE_CUDA_GPU_H_
#define FAKE_CUDA_GPU_H_

#include <cuda.h>

#include <cstdint>
#include <mutex>
#include <string>

struct CUctx_st {
  int device;
};

struct CUstream_st {
  CUcontext context;
  int64_t clock = 0;               // nanoseconds, once all that is queued has run
  int64_t done_until = INT64_MAX;  // later events are not ready
  bool capturing = false;
};

namespace fake {

constexpr int kDevices = 2;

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

}  // namespace fake

#endif  // FAKE_CUDA_GPU_H_
