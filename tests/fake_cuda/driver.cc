// The driver's contexts, streams and events, as strict as cuda.h describes them, and the script.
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
auto& null_streams = *new std::map<CUcontext, CUstream_st>;
CUctx_st primary_contexts[kDevices] = {{0}, {1}};

thread_local CUcontext contexts[16];
thread_local int depth = 0;
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
int captures = 0;
CUstream last_stream = nullptr;

CUstream Resolve(CUstream stream) {
  if (stream != nullptr || CurrentContext() == nullptr) return stream;
  return &null_streams.try_emplace(CurrentContext(), CUstream_st{CurrentContext()}).first->second;
}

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
  last_stream->clock += nanoseconds;
}

}  // namespace fake

using namespace fake;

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

CUstream fake_stream(int device) { return new CUstream_st{PrimaryContext(device)}; }
CUstream fake_last_stream() { return last_stream; }
void fake_spend(CUstream stream, int64_t nanoseconds) { Spend(stream, nanoseconds); }

// Events queued after this, and after some work, stay unfinished until the stream is let go.
void fake_hold(CUstream stream, bool held) {
  const std::lock_guard lock(mutex);
  stream->done_until = held ? stream->clock : INT64_MAX;
}

void fake_capture(CUstream stream, bool capturing) {
  const std::lock_guard lock(mutex);
  stream->capturing = capturing;
  captures += capturing ? 1 : -1;
}

// Contexts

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

CUresult cuCtxSynchronize() { return Call("synchronise").result; }

// Streams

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

CUresult cuStreamSynchronize(CUstream) { return Call("synchronise").result; }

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
  event->time = stream->clock;
  return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent event) {
  BEGIN(event->timed ? "cuEventQuery" : "untimed event");
  if (captures > 0 && capture_mode == CU_STREAM_CAPTURE_MODE_GLOBAL) {
    return Misuse(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  }
  return !event->timed || Ready(event) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuEventSynchronize(CUevent) { return Call("synchronise").result; }

CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
  BEGIN("cuEventElapsedTime");
  if (!start->stream || !end->stream || !start->timed || !end->timed ||
      start->context != end->context) {
    return Misuse(CUDA_ERROR_INVALID_HANDLE);
  }
  if (!Ready(start) || !Ready(end)) return CUDA_ERROR_NOT_READY;
  *milliseconds = static_cast<float>((end->time - start->time) / 1e6);
  return CUDA_SUCCESS;
}

}  // extern "C"
