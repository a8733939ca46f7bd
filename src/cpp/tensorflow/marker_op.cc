// The LayerclockMark op: its definition, its kernels and its lowering to XLA.
#include <string>
#include <utility>
#include <vector>

#include "../xla/xla_handler.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "tensorflow/compiler/tf2xla/xla_op_kernel.h"
#include "tensorflow/compiler/tf2xla/xla_op_registry.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/framework/shape_inference.h"
#include "xla/ffi/api/ffi.h"
#include "xla/hlo/builder/xla_builder.h"
#include "xla/stream_executor/stream.h"
#include "xla/tsl/profiler/backends/cpu/traceme_recorder.h"

// Every supported release exports this, but the header that declares it moves.
namespace xla::ffi {
const XLA_FFI_Api* GetXlaFfiApi();
}

namespace layerclock {
namespace {

namespace tf = tensorflow;

// Writes `stamps` once all its inputs are ready, then hands on the token and `passed` unchanged.
// The token orders the markers of a step. Its value is the id of the thread that runs it.
// Its gradient is registered in `op_library.py`.
REGISTER_OP("LayerclockMark")
    .Input("token: int32")
    .Input("passed: Tpassed")
    .Input("awaited: Tawaited")
    .Output("next_token: int32")
    .Output("output: Tpassed")
    .Attr("Tpassed: list(type) >= 0")
    .Attr("Tawaited: list(type) >= 0")
    .Attr("stamps: list(int) >= 0")
    .Attr("eager: bool = false")
    .SetIsStateful()
    .SetShapeFn([](tf::shape_inference::InferenceContext* context) {
      tf::shape_inference::ShapeHandle token;
      TF_RETURN_IF_ERROR(context->WithRank(context->input(0), 0, &token));
      for (int i = 0; i < context->num_outputs(); ++i) context->set_output(i, context->input(i));
      return absl::OkStatus();
    });

absl::Status GetStamps(tf::OpKernelConstruction* context, std::vector<int32_t>* stamps) {
  TF_RETURN_IF_ERROR(context->GetAttr("stamps", stamps));
  if (stamps->size() % kStampSize != 0) {
    return absl::InvalidArgumentError("stamps must be whole (channel, code, tag) triples");
  }
  return absl::OkStatus();
}

template <bool on_gpu>
class MarkKernel : public tf::OpKernel {
 public:
  explicit MarkKernel(tf::OpKernelConstruction* context) : OpKernel(context) {
    OP_REQUIRES_OK(context, GetStamps(context, &stamps_));
    OP_REQUIRES_OK(context, context->GetAttr("eager", &eager_));
  }

  void Compute(tf::OpKernelContext* context) override {
    const tf::Tensor& token = context->input(0);
    OP_REQUIRES(context, token.dims() == 0, absl::InvalidArgumentError("token must be a scalar"));
    const Stamps stamps{stamps_.data(), stamps_.size() / kStampSize, token.scalar<int32_t>()(),
                        eager_ ? kEager : kGraph};
    if constexpr (on_gpu) {
      const tf::DeviceContext* chosen = context->op_device_context();
      const auto* stream = chosen ? chosen->stream()
                                  : context->device()->tensorflow_accelerator_device_info()->stream;
      AttachedRecorder().write_on_stream(stamps, stream->platform_specific_handle().stream);
    } else {
      AttachedRecorder().write(stamps);
    }
    for (int i = 0; i < context->num_outputs(); ++i) context->set_output(i, context->input(i));
  }

  // Lets the executor run the marker inline, with no hop to another thread.
  bool IsExpensive() override { return false; }

 private:
  std::vector<int32_t> stamps_;
  bool eager_;
};

REGISTER_KERNEL_BUILDER(Name("LayerclockMark").Device(tf::DEVICE_CPU), MarkKernel<false>);

// Outside XLA a marker is given only tensors that ops read from device memory, and the token.
REGISTER_KERNEL_BUILDER(
    Name("LayerclockMark").Device(tf::DEVICE_GPU).HostMemory("token").HostMemory("next_token"),
    MarkKernel<true>);

// A custom call refuses dynamic dimensions, so an operand is padded to its bounds on the way in
// and gets its true sizes back on the way out.
struct PaddedOperand {
  PaddedOperand(xla::XlaOp value, const xla::Shape& dynamic_shape)
      : padded(value), shape(xla::ShapeUtil::MakeStaticShape(dynamic_shape)) {
    for (size_t axis = 0; axis < dynamic_shape.dimensions().size(); ++axis) {
      if (!dynamic_shape.is_dynamic_dimension(axis)) continue;
      sizes.emplace_back(axis, xla::GetDimensionSize(value, axis));
      padded = xla::RemoveDynamicDimension(padded, axis);
    }
  }

  xla::XlaOp Unpad(xla::XlaOp result) const {
    for (const auto& [axis, size] : sizes) result = xla::SetDimensionSize(result, size, axis);
    return result;
  }

  xla::XlaOp padded;
  xla::Shape shape;
  std::vector<std::pair<int64_t, xla::XlaOp>> sizes;
};

class MarkLowering : public tf::XlaOpKernel {
 public:
  explicit MarkLowering(tf::OpKernelConstruction* context) : XlaOpKernel(context) {
    OP_REQUIRES_OK(context, GetStamps(context, &stamps_));
  }

  void Compile(tf::XlaOpKernelContext* context) override {
    AnnounceCompilation();
    std::vector<PaddedOperand> inputs;
    std::vector<xla::XlaOp> operands;
    for (int i = 0; i < context->num_inputs(); ++i) {
      const auto shape = context->builder()->GetShape(context->Input(i));
      OP_REQUIRES_OK(context, shape.status());
      operands.push_back(inputs.emplace_back(context->Input(i), *shape).padded);
    }

    // XLA takes an aliased operand as overwritten by the call, so its readers must wait.
    std::vector<xla::Shape> shapes;
    std::vector<std::pair<xla::ShapeIndex, std::pair<int64_t, xla::ShapeIndex>>> aliases;
    for (int i = 0; i < context->num_outputs(); ++i) {
      shapes.push_back(inputs[i].shape);
      aliases.push_back({{i}, {i, {}}});
    }
    const xla::XlaOp results = xla::CustomCall(
        context->builder(), kCustomCallTarget, operands, xla::ShapeUtil::MakeTupleShape(shapes),
        Attributes(), /*has_side_effect=*/true, aliases, /*literal=*/nullptr,
        xla::CustomCallSchedule::SCHEDULE_NONE, xla::CustomCallApiVersion::API_VERSION_TYPED_FFI);
    for (int i = 0; i < context->num_outputs(); ++i) {
      context->SetOutput(i, inputs[i].Unpad(xla::GetTupleElement(results, i)));
    }
  }

 private:
  // XLA compiles again for a new shape without Python noticing.
  void AnnounceCompilation() const {
    for (size_t i = 0; i < stamps_.size(); i += kStampSize) {
      const int32_t stamp[kStampSize] = {stamps_[i], kWarmUpCode, 0};
      AttachedRecorder().write({stamp, 1, kUnknownThread, kXla});
    }
  }

  std::string Attributes() const {
    return absl::StrCat("{stamps = array<i32", stamps_.empty() ? "" : ": ",
                        absl::StrJoin(stamps_, ", "), ">}");
  }

  std::vector<int32_t> stamps_;
};

// REGISTER_XLA_OP would be ignored: TensorFlow turns those into kernels once, often before this
// library is loaded.
REGISTER_KERNEL_BUILDER(Name("LayerclockMark").Device(tf::DEVICE_CPU_XLA_JIT), MarkLowering);
REGISTER_KERNEL_BUILDER(Name("LayerclockMark").Device(tf::DEVICE_GPU_XLA_JIT), MarkLowering);

XLA_FFI_REGISTER_HANDLER(xla::ffi::GetXlaFfiApi(), kCustomCallTarget, "Host",
                         layerclock_mark_on_host);
XLA_FFI_REGISTER_HANDLER(xla::ffi::GetXlaFfiApi(), kCustomCallTarget, "CUDA",
                         layerclock_mark_on_cuda);
XLA_FFI_REGISTER_HANDLER(xla::ffi::GetXlaFfiApi(), kThreadIdTarget, "Host",
                         layerclock_thread_id_on_host);

}  // namespace
}  // namespace layerclock

// Adds a finished span to this thread's line in TensorFlow's profiler. Times are since 1970.
LAYERCLOCK_EXPORT void layerclock_profiler_span(const char* name, int64_t start_ns,
                                                int64_t end_ns) {
  using tsl::profiler::TraceMeRecorder;
  if (TraceMeRecorder::Active()) TraceMeRecorder::Record({name, start_ns, end_ns});
}

// Whether XLA must know the value of this argument of this op at compile time.
LAYERCLOCK_EXPORT bool layerclock_xla_needs_constant(const char* op, const char* argument) {
  const auto* names = tensorflow::XlaOpRegistry::CompileTimeConstantInputArgNames(op);
  return names != nullptr && names->count(argument) != 0;
}
