// As much of the CUDA runtime, cuBLAS and NCCL as PyTorch needs to train on the make-believe GPUs.
#include <driver_types.h>

#include <cstdio>
#include <cstdlib>
#include <utility>
#include <vector>

#include "gpu.h"

using namespace fake;

namespace {

using Any = void*;

struct Member {
  int device;
  CUstream stream;
  CUevent reached;
};

thread_local int current_device = 0;
thread_local std::vector<Member> group;  // of the collective under way

// Like the real runtime, give a thread its device's context when it first needs one.
void Bind() { cuCtxSetCurrent(PrimaryContext(current_device)); }

const char* KindOf(cudaMemcpyKind kind) {
  if (kind == cudaMemcpyHostToDevice) return "copy to device";
  return kind == cudaMemcpyDeviceToHost ? "copy to host" : "copy on device";
}

}  // namespace

#define SUCCEED(name) \
  int name() { return 0; }

// The runtime's error codes are the driver's.
extern "C" {

// Devices

CUresult cudaGetDeviceCount(int* count) { return Give(count, kDevices); }
CUresult cudaGetDevice(int* device) { return Give(device, current_device); }
CUresult cudaDriverGetVersion(int* version) { return Give(version, CUDA_VERSION); }
CUresult cudaMemGetInfo(size_t* free, size_t* total) { return Give(free, *total = kMemory); }
CUresult cudaDeviceCanAccessPeer(int* can, int, int) { return Give(can, 1); }
CUresult cudaDeviceGetAttribute(int* value, int which, int) {
  return Give(value, Attribute(which));
}
CUresult cudaDeviceSynchronize() { return Bind(), cuCtxSynchronize(); }

CUresult cudaSetDevice(int device) {
  current_device = device;
  return Bind(), CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* active) {
  *flags = 0;
  return Give(active, 1);
}

CUresult cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  *properties = {};
  std::snprintf(properties->name, sizeof properties->name, "Fake GPU");
  properties->totalGlobalMem = kMemory;
  properties->warpSize = Attribute(CU_DEVICE_ATTRIBUTE_WARP_SIZE);
  properties->multiProcessorCount = Attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  properties->maxThreadsPerBlock = properties->maxThreadsPerMultiProcessor = 1024;
  properties->sharedMemPerBlock = properties->sharedMemPerBlockOptin = 48 << 10;
  for (int axis = 0; axis < 3; ++axis) {
    properties->maxThreadsDim[axis] = 1024;
    properties->maxGridSize[axis] = 65535;
  }
  return Give(&properties->major, kMajor);
}

// Streams and events

CUresult cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  return Give(greatest, -1);
}

CUresult cudaStreamCreateWithPriority(CUstream* stream, unsigned flags, int) {
  return Bind(), cuStreamCreate(stream, flags);
}

CUresult cudaStreamQuery(CUstream) { return Bind(), CUDA_SUCCESS; }
CUresult cudaStreamSynchronize(CUstream stream) { return Bind(), cuStreamSynchronize(stream); }
CUresult cudaStreamIsCapturing(CUstream, int* status) { return Give(status, 0); }
CUresult cudaStreamGetCaptureInfo(CUstream, int* status) { return Give(status, 0); }

CUresult cudaStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
  return Bind(), cuStreamWaitEvent(stream, event, flags);
}

CUresult cudaEventCreateWithFlags(CUevent* event, unsigned flags) {
  return Bind(), cuEventCreate(event, flags);
}

CUresult cudaEventRecordWithFlags(CUevent event, CUstream stream, unsigned) {
  return Bind(), cuEventRecord(event, stream);
}

CUresult cudaEventRecord(CUevent event, CUstream stream) {
  return cudaEventRecordWithFlags(event, stream, 0);
}

CUresult cudaEventQuery(CUevent event) { return cuEventQuery(event); }
CUresult cudaEventDestroy(CUevent event) { return cuEventDestroy(event); }
CUresult cudaEventSynchronize(CUevent event) { return cuEventSynchronize(event); }

// Memory

CUresult cudaMalloc(void** pointer, size_t bytes) { return Give(pointer, std::calloc(bytes, 1)); }
CUresult cudaFree(void* pointer) { return std::free(pointer), CUDA_SUCCESS; }
CUresult cudaHostAlloc(void** pointer, size_t bytes) { return cudaMalloc(pointer, bytes); }

CUresult cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void*) {
  return Give(attributes, cudaPointerAttributes{});
}

CUresult cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                         CUstream stream) {
  return Bind(), Copy(KindOf(kind), to, from, bytes, stream);
}

CUresult cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t bytes, CUstream stream) {
  return Bind(), Copy("copy between devices", to, from, bytes, stream);
}

// Kernels

SUCCEED(__cudaGetKernel)
SUCCEED(__cudaPopCallConfiguration)
SUCCEED(__cudaPushCallConfiguration)
SUCCEED(cudaDeviceEnablePeerAccess)
SUCCEED(cudaFuncSetAttribute)
SUCCEED(cudaGetLastError)
SUCCEED(cudaMemsetAsync)
SUCCEED(cudaPeekAtLastError)
SUCCEED(cudaThreadExchangeStreamCaptureMode)

CUresult cudaLaunchKernel() { return Bind(), CUDA_SUCCESS; }
CUresult __cudaLaunchKernel() { return cudaLaunchKernel(); }

// cuBLAS. A handle is a place for a stream.

SUCCEED(cublasSetMathMode)
SUCCEED(cublasSetPointerMode_v2)
SUCCEED(cublasSetWorkspace_v2)

CUresult cublasCreate_v2(CUstream** handle) { return Give(handle, new CUstream{}); }
CUresult cublasSetStream_v2(CUstream* handle, CUstream stream) { return Give(handle, stream); }
CUresult cublasSgemm_v2(CUstream* handle) { return Bind(), Multiply(*handle); }
CUresult cublasSgemmStridedBatched(CUstream* handle) { return cublasSgemm_v2(handle); }
CUresult cublasGemmEx(CUstream* handle) { return cublasSgemm_v2(handle); }
CUresult cublasGemmStridedBatchedEx(CUstream* handle) { return cublasSgemm_v2(handle); }
CUresult cublasSgemv_v2(CUstream* handle) { return cublasSgemm_v2(handle); }

// NCCL, as DataParallel uses it. No stream of a group goes on until all have reached it.

SUCCEED(ncclCommDestroy)
SUCCEED(ncclCommInitAll)
SUCCEED(ncclGroupStart)

CUresult ncclBcast(Any, size_t, int, int, Any, CUstream stream) {
  CUevent reached;
  cudaEventCreateWithFlags(&reached, CU_EVENT_DISABLE_TIMING);
  group.push_back({current_device, stream, reached});
  return cudaEventRecord(reached, stream);
}

CUresult ncclReduce(Any, Any, size_t, int, int, int, Any, CUstream stream) {
  return ncclBcast(nullptr, 0, 0, 0, nullptr, stream);
}

CUresult ncclGroupEnd() {
  for (const Member& member : group) {
    cuCtxSetCurrent(PrimaryContext(member.device));
    for (const Member& other : group) cuStreamWaitEvent(member.stream, other.reached, 0);
  }
  for (const Member& member : std::exchange(group, {})) cuEventDestroy(member.reached);
  return Bind(), CUDA_SUCCESS;
}

}  // extern "C"
