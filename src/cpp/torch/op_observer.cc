// Lists the ops that a thread runs, for `costs=True`. `_frameworks/torch/costs/op_log.py` reads it.
//
// A dispatch mode would see the same ops. But under one, PyTorch takes other paths through some ops
// and gradients, which round differently. A RecordFunction callback only watches.
#include <ATen/record_function.h>

#include <algorithm>
#include <exception>
#include <mutex>
#include <string>
#include <unordered_map>
#include <vector>

#include "../recorder/recorder_api.h"

namespace layerclock {
namespace {

constexpr size_t kMostBytes = size_t{1} << 27;

struct LoggedOp {
  int64_t caller;                // the number of the op that it is a part of, or -1
  std::string name, arguments;   // the second is JSON
  std::string results = "null";  // until it has returned
};

struct OpLog {
  std::mutex mutex;
  uint64_t serial = 0;  // an op may end after the log in which it began
  bool is_open = false, is_whole = true;
  size_t bytes = 0;
  std::vector<LoggedOp> ops;
  // A weak pointer keeps no data alive. It does keep the address from being used again.
  std::unordered_map<const c10::StorageImpl*, c10::weak_intrusive_ptr<c10::StorageImpl>> storages;
  std::string text;  // the last that Python was given
};

OpLog& op_log = *new OpLog;  // its storages must not be destroyed after Python is

struct RunningOp : at::ObserverContext {
  uint64_t serial;
  int64_t number;
  int exceptions = std::uncaught_exceptions();
  const RunningOp* outer;
};

thread_local const RunningOp* running_op = nullptr;

std::string IdOf(const c10::StorageImpl* storage) {
  return std::to_string(reinterpret_cast<uintptr_t>(storage));
}

// It asks nothing of a subclass, since that would run the user's Python inside an op.
void DescribeTensor(const at::Tensor& tensor, std::string& out) {
  using Key = c10::DispatchKey;
  const c10::DispatchKeySet keys = tensor.key_set();
  const c10::Storage& storage = tensor.unsafeGetTensorImpl()->unsafe_storage();
  if (keys.has(Key::Python) && storage && storage.device_type() == c10::kMeta) {
    out += R"({"kind":"fake"})";
    return;
  }
  if (keys.has_any(c10::DispatchKeySet({Key::Python, Key::FuncTorchBatched, Key::Batched,
                                        Key::FuncTorchGradWrapper, Key::Functionalize})) ||
      tensor.is_nested() || tensor.unsafeGetTensorImpl()->has_symbolic_sizes_strides()) {
    out += R"({"kind":"wrapper"})";
    return;
  }
  if (!tensor.has_storage()) {
    out += R"({"kind":"opaque"})";
    return;
  }
  if (!op_log.storages.count(storage.unsafeGetStorageImpl())) {
    op_log.storages.emplace(storage.unsafeGetStorageImpl(), storage.getWeakStorageImpl());
  }
  int64_t touched = tensor.element_size();
  out += R"({"shape":[)";
  for (int64_t axis = 0; axis < tensor.dim(); ++axis) {
    const int64_t size = tensor.sizes()[axis];
    touched *= tensor.strides()[axis] == 0 ? std::min<int64_t>(size, 1) : size;
    out += (axis ? "," : "") + std::to_string(size);
  }
  out += R"(],"dtype":")" + std::string(c10::toString(tensor.scalar_type()));
  out += R"(","storage":)" + IdOf(storage.unsafeGetStorageImpl());
  out += R"(,"storage_bytes":)" + std::to_string(storage.nbytes());
  out += R"(,"bytes":)" + std::to_string(std::min<size_t>(touched, storage.nbytes())) + "}";
}

template <typename Values>
void DescribeValues(const Values& values, std::string& out) {
  out += '[';
  for (const c10::IValue& value : values) {
    if (&value != values.data()) out += ',';
    if (value.isTensor() && value.toTensor().defined()) {
      DescribeTensor(value.toTensor(), out);
    } else if (value.isList()) {
      DescribeValues(value.toListRef(), out);
    } else if (value.isInt()) {
      out += std::to_string(value.toInt());
    } else {
      out += !value.isBool() ? "null" : value.toBool() ? "true" : "false";
    }
  }
  out += ']';
}

template <typename Values>
std::string Described(const Values& values) {
  std::string out;
  try {
    DescribeValues(values, out);
  } catch (const std::exception&) {
    op_log.is_whole = false;
  }
  op_log.bytes += out.size() + sizeof(LoggedOp);
  op_log.is_whole &= op_log.bytes < kMostBytes;
  return out;
}

std::unique_ptr<at::ObserverContext> BeforeOp(const at::RecordFunction& function) {
  const auto name = function.operator_name();
  const std::lock_guard lock(op_log.mutex);
  if (!name || !op_log.is_open || !op_log.is_whole) return nullptr;
  const bool is_part = running_op && running_op->serial == op_log.serial;
  op_log.ops.push_back({is_part ? running_op->number : -1, name->name + "." + name->overload_name,
                        Described(function.inputs())});
  auto op = std::make_unique<RunningOp>();
  op->serial = op_log.serial;
  op->number = op_log.ops.size() - 1;
  op->outer = running_op;
  running_op = op.get();
  return op;
}

void AfterOp(const at::RecordFunction& function, at::ObserverContext* context) {
  if (context == nullptr) return;
  const auto& op = *static_cast<RunningOp*>(context);
  running_op = op.outer;
  const std::lock_guard lock(op_log.mutex);
  if (op.serial != op_log.serial || std::uncaught_exceptions() > op.exceptions) return;
  op_log.ops[op.number].results = Described(function.outputs());
}

}  // namespace

// The engine hands a thread's callbacks on to its own threads, such as that of each GPU.
LAYERCLOCK_EXPORT uint64_t layerclock_open_op_log() {
  const std::lock_guard lock(op_log.mutex);
  op_log.is_open = op_log.is_whole = true;
  return at::addThreadLocalCallback(at::RecordFunctionCallback(BeforeOp, AfterOp)
                                        .needsInputs(true)
                                        .needsOutputs(true)
                                        .scopes({at::RecordScope::FUNCTION}));
}

// Only the thread that added the callback can remove it. Any other passes 0.
LAYERCLOCK_EXPORT void layerclock_close_op_log(uint64_t callback) {
  if (callback != 0) at::removeCallback(callback);
  decltype(op_log.storages) storages;  // they are freed after the lock
  const std::lock_guard lock(op_log.mutex);
  ++op_log.serial;
  op_log.is_open = false;
  op_log.bytes = 0;
  std::vector<LoggedOp>().swap(op_log.ops);
  std::string().swap(op_log.text);
  storages.swap(op_log.storages);
}

// -1 if some ops are missing.
LAYERCLOCK_EXPORT int64_t layerclock_count_logged_ops() {
  const std::lock_guard lock(op_log.mutex);
  return op_log.is_whole ? static_cast<int64_t>(op_log.ops.size()) : -1;
}

// A line for each op from `first` on, with tabs between its fields.
LAYERCLOCK_EXPORT const char* layerclock_read_logged_ops(size_t first) {
  const std::lock_guard lock(op_log.mutex);
  op_log.text.clear();
  for (size_t i = first; i < op_log.ops.size(); ++i) {
    const LoggedOp& op = op_log.ops[i];
    op_log.text += std::to_string(op.caller) + '\t' + op.name + '\t' + op.arguments + '\t';
    op_log.text += op.results + '\n';
  }
  return op_log.text.c_str();
}

// A line with the id and the present size of each storage that an op has touched, if it is alive.
LAYERCLOCK_EXPORT const char* layerclock_read_live_storages() {
  const std::lock_guard lock(op_log.mutex);
  op_log.text.clear();
  for (const auto& [storage, weak] : op_log.storages) {
    if (weak.expired()) continue;
    op_log.text += IdOf(storage) + '\t' + std::to_string(storage->nbytes()) + '\n';
  }
  return op_log.text.c_str();
}

}  // namespace layerclock
