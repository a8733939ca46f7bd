// The few CUDA driver calls that timing needs, found at run time. None of them synchronises.
#ifndef LAYERCLOCK_CUDA_DRIVER_H_
#define LAYERCLOCK_CUDA_DRIVER_H_

namespace layerclock::cuda {

using Context = struct OpaqueContext*;
using Stream = struct OpaqueStream*;
using Event = struct OpaqueEvent*;

enum Result : int { kSuccess = 0, kNotReady = 600, kImplicitCapture = 906 };

constexpr unsigned kNonBlocking = 1;  // a stream that does not wait for the null stream

struct Driver {
  Result (*current_context)(Context* context);
  Result (*push_context)(Context context);
  Result (*pop_context)(Context* context);
  Result (*context_of_stream)(Stream stream, Context* context);
  Result (*create_stream)(Stream* stream, unsigned flags);
  Result (*capture_status)(Stream stream, int* status);  // 0 unless it is being captured
  Result (*exchange_capture_mode)(int* mode);
  Result (*create_event)(Event* event, unsigned flags);
  Result (*destroy_event)(Event event);
  Result (*record_event)(Event event, Stream stream);
  Result (*query_event)(Event event);
  Result (*elapsed_milliseconds)(float* milliseconds, Event start, Event end);
};

// Null if there is no driver. Only a marker on a stream asks, so other machines never look.
const Driver* LoadDriver() noexcept;

// Makes a context current on this thread for a while, and leaves the thread as it was.
class InContext {
 public:
  explicit InContext(Context context) noexcept;
  ~InContext();
  InContext(const InContext&) = delete;
  InContext& operator=(const InContext&) = delete;

  bool ok() const { return ok_; }

 private:
  bool ok_ = false, pushed_ = false;
};

// Without this, a query would break a CUDA-graph capture that is under way on any other stream.
class BesideCaptures {
 public:
  BesideCaptures() noexcept;
  ~BesideCaptures();
  BesideCaptures(const BesideCaptures&) = delete;
  BesideCaptures& operator=(const BesideCaptures&) = delete;

 private:
  int mode_ = 2;  // CU_STREAM_CAPTURE_MODE_RELAXED
  bool exchanged_;
};

}  // namespace layerclock::cuda

#endif  // LAYERCLOCK_CUDA_DRIVER_H_
