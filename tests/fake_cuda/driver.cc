// The driver's contexts, streams and events, as strict as cuda.h describes them, and the script.
#include <algorithm>
#include <chrono>
#include <cstring>
#include <map>
#include <set>
#include <vector>

#include "gpu.h"

struct CUevent_st {
  CUcontext context;
  bool timed;
  CUstream stream = nullptr;
  int64_t time = 0;
};

namespace fake {
namespace {

struct Failure {
  int64_t skip, times;
};

// Never destroyed, since TensorFlow's threads outlive `main`.
auto& mutex = *new std::recursive_mutex;
auto& counts = *new std::map<std::string, int64_t>;
auto& failures = *new std::map<std::string, Failure>;
auto& events = *new std::set<CUevent>;
auto& null_streams = *new std::map<CUcontext, CUstream>;
CUctx_st primary_contexts[kDevices] = {{0}, {1}};

thread_local CUcontext contexts[16];
thread_local int depth = 0;
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
int captures = 0;
CUstream last_stream = nullptr;
auto& streams = *new std::vector<CUstream>;

int64_t host_time = 1'000'000'000, last_reading = 0, nanoseconds_a_byte = 0;
uintptr_t recorder_begin = 0, recorder_end = 0;

CUstream NewStream(CUcontext context) {
  const std::lock_guard lock(mutex);
  return streams.emplace_back(new CUstream_st{context});
}

CUstream Resolve(CUstream stream) {
  if (stream != nullptr || CurrentContext() == nullptr) return stream;
  CUstream& null_stream = null_streams[CurrentContext()];
  if (null_stream == nullptr) null_stream = NewStream(CurrentContext());
  return null_stream;
}

// When what is queued now will start.
int64_t& Tail(CUstream stream) { return stream->clock = std::max(stream->clock, host_time); }

void WaitUntil(int64_t time) { host_time = std::max(host_time, time); }

// A real driver may crash on these, or end somebody's capture.
CUresult Misuse(CUresult error) {
  ++counts["misuse"];
  return error;
}

bool Ready(CUevent event) { return !event->stream || event->time <= event->stream->done_until; }

}  // namespace

Call::Call(const std::string& name) : lock_(mutex) {
  ++counts[name];
  const auto failure = failures.find(name);
  if (failure != failures.end() && failure->second.skip-- <= 0 && failure->second.times-- > 0) {
    result = CUDA_ERROR_UNKNOWN;
  }
}

CUcontext PrimaryContext(int device) { return &primary_contexts[device]; }
CUcontext CurrentContext() { return contexts[depth]; }

void Spend(CUstream stream, int64_t nanoseconds) {
  const std::lock_guard lock(mutex);
  last_stream = Resolve(stream);
  Tail(last_stream) += nanoseconds;
}

CUresult Multiply(CUstream stream) {
  Spend(stream, 1'000'000);
  return CUDA_SUCCESS;
}

CUresult Copy(const char* kind, void* to, const void* from, size_t bytes, CUstream stream) {
  const Call call(kind);
  std::memmove(to, from, bytes);
  // A framework launches what reads the copy only once it is done.
  if (nanoseconds_a_byte != 0) WaitUntil(Tail(Resolve(stream)) += nanoseconds_a_byte * bytes);
  return CUDA_SUCCESS;
}

int Attribute(int attribute) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
      return kMajor;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
      return 0;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE:
      return 32;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
      return 108;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
      return 1024;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR:
      return 2048;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X:
      return INT32_MAX;
    default:
      return 65535;
  }
}

}  // namespace fake

using namespace fake;

// With this library preloaded, the recorder reads the made-up time. All others read the real one.
std::chrono::steady_clock::time_point std::chrono::steady_clock::now() noexcept {
  const auto caller = reinterpret_cast<uintptr_t>(__builtin_return_address(0));
  if (caller >= recorder_begin && caller < recorder_end) {
    const std::lock_guard lock(fake::mutex);
    last_reading = std::max(last_reading + 1, host_time);  // no two are equal
    return time_point(nanoseconds(last_reading));
  }
  timespec real;
  clock_gettime(CLOCK_MONOTONIC, &real);
  return time_point(seconds(real.tv_sec) + nanoseconds(real.tv_nsec));
}

#define BEGIN(name)      \
  const Call call(name); \
  if (call.result != CUDA_SUCCESS) return call.result

extern "C" {

// The script

int64_t fake_count(const char* name) {
  const std::lock_guard lock(mutex);
  return name == std::string("live events") ? events.size() : counts[name];
}

void fake_fail(const char* name, int64_t skip, int64_t times) {
  const std::lock_guard lock(mutex);
  failures[name] = {skip, times};
}

void fake_recorder_code(uintptr_t begin, uintptr_t end) {
  recorder_begin = begin;
  recorder_end = end;
}

void fake_wait(int64_t nanoseconds) {
  const std::lock_guard lock(mutex);
  host_time += nanoseconds;
}

void fake_finish() {
  const std::lock_guard lock(mutex);
  for (const CUstream stream : streams) WaitUntil(stream->clock);
  WaitUntil(last_reading);
}

int64_t fake_now() { return host_time; }
void fake_speed(int device, double speed) { PrimaryContext(device)->speed = speed; }
void fake_copy_cost(int64_t nanoseconds) { nanoseconds_a_byte = nanoseconds; }
CUstream fake_stream(int device) { return NewStream(PrimaryContext(device)); }
CUstream fake_stream_of_new_context() { return NewStream(new CUctx_st{0}); }
CUstream fake_last_stream() { return last_stream; }
void fake_spend(CUstream stream, int64_t nanoseconds) { Spend(stream, nanoseconds); }

// Events queued after this, and after some work, stay unfinished until the stream is let go.
void fake_hold(CUstream stream, bool held) {
  const std::lock_guard lock(mutex);
  stream->done_until = held ? Tail(stream) : INT64_MAX;
}

void fake_capture(CUstream stream, bool capturing) {
  const std::lock_guard lock(mutex);
  stream->capturing = capturing;
  captures += capturing ? 1 : -1;
}

// Contexts

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return Give(context, PrimaryContext(device));
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = CurrentContext();
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  contexts[depth] = context;
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  BEGIN("cuCtxPushCurrent");
  contexts[++depth] = context;
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  BEGIN("cuCtxPopCurrent");
  if (depth == 0) return Misuse(CUDA_ERROR_INVALID_CONTEXT);
  if (context != nullptr) *context = CurrentContext();
  --depth;
  return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize() {
  BEGIN("synchronise");
  for (const CUstream stream : streams) {
    if (stream->context == CurrentContext()) WaitUntil(stream->clock);
  }
  return CUDA_SUCCESS;
}

// Streams

CUresult cuStreamCreate(CUstream* stream, unsigned) {
  BEGIN("cuStreamCreate");
  return Give(stream, NewStream(CurrentContext()));
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
  BEGIN("stream wait");
  int64_t& tail = Tail(Resolve(stream));
  tail = std::max(tail, event->time);
  return CUDA_SUCCESS;
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext* context) {
  BEGIN("cuStreamGetCtx");
  if (Resolve(stream) == nullptr) return CUDA_ERROR_INVALID_CONTEXT;
  *context = Resolve(stream)->context;
  return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  BEGIN("cuStreamIsCapturing");
  if (Resolve(stream) == nullptr) return CUDA_ERROR_INVALID_CONTEXT;
  if (stream == nullptr && captures > 0) return CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
  *status =
      stream && stream->capturing ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
  return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
  BEGIN("synchronise");
  WaitUntil(Resolve(stream)->clock);
  return CUDA_SUCCESS;
}

// Events

CUresult cuEventCreate(CUevent* event, unsigned flags) {
  const bool timed = !(flags & CU_EVENT_DISABLE_TIMING);  // TensorFlow's own are not
  BEGIN(timed ? "cuEventCreate" : "untimed event");
  if (CurrentContext() == nullptr) return Misuse(CUDA_ERROR_INVALID_CONTEXT);
  *event = new CUevent_st{CurrentContext(), timed};
  if (timed) events.insert(*event);
  return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event) {
  BEGIN("cuEventDestroy");
  if (event->timed && events.erase(event) == 0) return Misuse(CUDA_ERROR_INVALID_HANDLE);
  delete event;
  return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  BEGIN(event->timed ? "cuEventRecord" : "untimed event");
  stream = Resolve(stream);
  if (!stream || stream->context != event->context) return Misuse(CUDA_ERROR_INVALID_HANDLE);
  if (stream->capturing && event->timed) return Misuse(CUDA_ERROR_CAPTURED_EVENT);
  event->stream = stream;
  event->time = Tail(stream);
  return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent event) {
  BEGIN(event->timed ? "cuEventQuery" : "untimed event");
  if (captures > 0 && capture_mode == CU_STREAM_CAPTURE_MODE_GLOBAL) {
    return Misuse(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  }
  return !event->timed || Ready(event) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuEventSynchronize(CUevent event) {
  BEGIN("synchronise");
  WaitUntil(event->time);
  return CUDA_SUCCESS;
}

CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
  BEGIN("cuEventElapsedTime");
  if (!start->stream || !end->stream || !start->timed || !end->timed ||
      start->context != end->context) {
    return Misuse(CUDA_ERROR_INVALID_HANDLE);
  }
  if (!Ready(start) || !Ready(end)) return CUDA_ERROR_NOT_READY;
  *milliseconds = static_cast<float>((end->time - start->time) * end->context->speed / 1e6);
  return CUDA_SUCCESS;
}

}  // extern "C"
