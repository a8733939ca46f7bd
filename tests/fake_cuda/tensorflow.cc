// As much more of CUDA as TensorFlow and XLA need to believe in the GPU and launch kernels on it.
#include <cuda_runtime_api.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "gpu.h"

using namespace fake;

namespace {

constexpr int kVersion = 12090;

using Any = void*;

void* Host(CUdeviceptr pointer) { return reinterpret_cast<void*>(pointer); }

template <typename Place, typename Value>
cudaError_t GiveFromRuntime(Place* place, Value value) {
  *place = value;
  return cudaSuccess;
}

template <typename Pointer>
Pointer Handle() {
  return static_cast<Pointer>(std::malloc(1));
}

}  // namespace

extern "C" {

// Devices

CUresult cuDeviceGetCount(int* count) { return Give(count, kDevices); }
CUresult cuDeviceGet(CUdevice* device, int ordinal) { return Give(device, ordinal); }
CUresult cuDriverGetVersion(int* version) { return Give(version, kVersion); }
CUresult cuDeviceTotalMem(size_t* bytes, CUdevice) { return Give(bytes, kMemory); }
CUresult cuMemGetInfo(size_t* free, size_t* total) { return Give(free, *total = kMemory); }
CUresult cuCtxGetDevice(CUdevice* device) { return Give(device, CurrentContext()->device); }
CUresult cuDeviceCanAccessPeer(int* can, CUdevice, CUdevice) { return Give(can, 1); }

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  return Give(value, Attribute(attribute));
}

CUresult cuDeviceGetName(char* name, int size, CUdevice) {
  std::snprintf(name, size, "Fake GPU");
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetPCIBusId(char* id, int size, CUdevice device) {
  std::snprintf(id, size, "0000:f%d:00.0", device);
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* active) {
  return Give(flags, *active = 0);
}

cudaError_t cudaGetDevice(int* device) {
  return GiveFromRuntime(device, CurrentContext() ? CurrentContext()->device : 0);
}

cudaError_t cudaSetDevice(int device) {
  cuCtxSetCurrent(PrimaryContext(device));
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) { return GiveFromRuntime(count, kDevices); }
cudaError_t cudaRuntimeGetVersion(int* version) { return GiveFromRuntime(version, kVersion); }

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  return GiveFromRuntime(value, Attribute(attribute));
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  return GiveFromRuntime(least, *greatest = 0);
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  *properties = {};
  properties->multiProcessorCount = Attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  properties->maxThreadsPerBlock = properties->maxThreadsPerMultiProcessor = 1024;
  return GiveFromRuntime(&properties->major, kMajor);
}

// Streams and memory

CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned flags, int) {
  return cuStreamCreate(stream, flags);
}

CUresult cuLaunchHostFunc(CUstream, CUhostFn function, void* data) {
  function(data);
  return CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void** pointer, size_t bytes, unsigned) {
  return Give(pointer, std::aligned_alloc(4096, (bytes + 4095) / 4096 * 4096));
}

CUresult cuMemGetAllocationGranularity(size_t* bytes, const CUmemAllocationProp*,
                                       CUmemAllocationGranularity_flags) {
  return Give(bytes, 4096);
}

CUresult cuMemAddressReserve(CUdeviceptr* pointer, size_t bytes, size_t, CUdeviceptr,
                             unsigned long long) {
  return cuMemHostAlloc(reinterpret_cast<void**>(pointer), bytes, 0);
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr) {
  const bool wants_type = attribute == CU_POINTER_ATTRIBUTE_MEMORY_TYPE;
  return Give(static_cast<int*>(value), wants_type ? CU_MEMORYTYPE_DEVICE : 0);
}

CUresult cuMemcpyPeerAsync(CUdeviceptr to, CUcontext, CUdeviceptr from, CUcontext, size_t bytes,
                           CUstream stream) {
  return Copy("copy between devices", Host(to), Host(from), bytes, stream);
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
  return Copy("copy to device", Host(to), from, bytes, stream);
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return Copy("copy to host", to, Host(from), bytes, stream);
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return Copy("copy on device", Host(to), Host(from), bytes, stream);
}

// Kernels

CUresult cuModuleLoadData(CUmodule* module, const void*) {
  return Give(module, Handle<CUmodule>());
}

CUresult cuModuleLoadFatBinary(CUmodule* module, const void* image) {
  return cuModuleLoadData(module, image);
}

CUresult cuModuleGetFunction(CUfunction* kernel, CUmodule module, const char*) {
  return Give(kernel, reinterpret_cast<CUfunction>(module));
}

CUresult cuModuleGetGlobal(CUdeviceptr* pointer, size_t* bytes, CUmodule, const char*) {
  void* memory;
  cuMemHostAlloc(&memory, *bytes = 1 << 16, 0);
  return Give(pointer, reinterpret_cast<CUdeviceptr>(std::memset(memory, 0, *bytes)));
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute, CUfunction) { return Give(value, 0); }

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  return GiveFromRuntime(&attributes->maxThreadsPerBlock, 1024);
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int,
                                                                   size_t, unsigned) {
  return GiveFromRuntime(blocks, 2);
}

// CUDA graphs. Launching one takes no time.

CUresult cuGraphCreate(CUgraph* graph, unsigned) { return Give(graph, Handle<CUgraph>()); }
CUresult cuGraphLaunch(CUgraphExec, CUstream) { return Call("graph launch").result; }

CUresult cuGraphInstantiateWithFlags(CUgraphExec* executable, CUgraph, unsigned long long) {
  return Give(executable, Handle<CUgraphExec>());
}

// Libraries. A handle is a place for a stream.

CUresult cublasCreate_v2(CUstream** handle) { return Give(handle, new CUstream{}); }
CUresult cudnnCreate(CUstream** handle) { return cublasCreate_v2(handle); }
CUresult cublasLtCreate(CUstream** handle) { return cublasCreate_v2(handle); }
CUresult cudnnGetProperty(int which, int* number) { return Give(number, which ? 99 : 9); }
CUresult cublasSetStream_v2(CUstream* handle, CUstream stream) { return Give(handle, stream); }

CUresult cublasSgemm_v2(CUstream* handle) { return Multiply(*handle); }
CUresult cublasSgemv_v2(CUstream* handle) { return Multiply(*handle); }

CUresult cublasLtMatmulAlgoGetHeuristic(Any, Any, Any, Any, Any, Any, Any, int, Any, int* found) {
  return Give(found, 1);
}

CUresult cublasLtMatmul(Any, Any, Any, Any, Any, Any, Any, Any, Any, Any, Any, Any, Any, Any,
                        size_t, CUstream stream) {
  return Multiply(stream);
}

}  // extern "C"
