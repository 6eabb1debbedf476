// Every op on a GPU tensor runs torch's CPU kernel on the same memory, under CUDA's rules for
// devices, waits and captures.
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include <algorithm>
#include <cstring>
#include <optional>
#include <span>
#include <string_view>

#include "simulated/aten/aliases.h"
#include "simulated/aten/parts.h"
#include "simulated/cuda/stream.h"

namespace fastinf::simulated::aten {
namespace {

using c10::DispatchKey, c10::IValue, c10::OperatorHandle, torch::jit::Stack;

// Only indices come as a list of optional tensors. Asking for that type is slow, so it comes last.
bool is_index_list(const IValue& value) {
  return value.isList() && !value.isIntList() && value.isOptionalTensorList();
}

template <typename Function>
void replace_tensors(IValue& value, Function replace) {
  if (value.isTensor()) {
    value = replace(value.toTensor());
  } else if (value.isTensorList() || is_index_list(value)) {
    const c10::impl::GenericList items = value.toList().copy();
    for (size_t i = 0; i < items.size(); ++i) {
      if (const IValue& item = items.get(i); item.isTensor())
        items.set(i, replace(item.toTensor()));
    }
    value = items;
  }
}

template <typename Function>
void for_each_tensor(const IValue& value, Function visit) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) visit(value.toTensor());
  } else if (value.isList()) {
    for (const IValue& item : value.toListRef()) for_each_tensor(item, visit);
  }
}

bool is_copy(const OperatorHandle& op) { return op.schema().name() == "aten::copy_"; }
bool is_allocation(const OperatorHandle& op) {
  return op.schema().name() == "aten::empty" || op.schema().name() == "aten::empty_strided";
}

// The GPU that an op runs on. Only copies, indices and scalars may come from elsewhere.
c10::Device device_of(const OperatorHandle& op, std::span<const IValue> arguments) {
  std::optional<c10::Device> gpu, other;
  for (const IValue& argument : arguments) {
    if (argument.isDevice() && argument.toDevice().is_cuda() && !gpu) gpu = argument.toDevice();
    for_each_tensor(argument, [&](const at::Tensor& tensor) {
      if (tensor.is_cuda() && !gpu) gpu = tensor.device();
      const bool exempt = tensor.is_cpu() && (tensor.dim() == 0 || is_index_list(argument));
      if (tensor.device() != gpu && !exempt) other = tensor.device();
    });
  }
  TORCH_CHECK(gpu, "Expected a 'cpu' device type for generator but found 'cuda'");
  TORCH_CHECK(!other || is_copy(op),
              "Expected all tensors to be on the same device, but found at least two devices, ",
              *gpu, " and ", *other, "! (", op.schema().name(), ")");
  return *gpu;
}

// Whether the host would wait for the GPU: for a value, for a shape, or for a blocking copy.
bool synchronizes(const OperatorHandle& op, std::span<const IValue> arguments) {
  if (is_copy(op)) {
    return (arguments[0].toTensor().is_cpu() || arguments[1].toTensor().is_cpu()) &&
           !arguments[2].toBool();
  }
  if (op.schema().name() == "aten::index") {
    bool masked = false;
    for_each_tensor(arguments[1], [&](const at::Tensor& t) { masked |= t.dtype() == at::kBool; });
    return masked;
  }
  return op.hasTag(at::Tag::data_dependent_output) || op.hasTag(at::Tag::dynamic_output_shape);
}

// Such a copy may wait for the stream, even if it is not blocking.
bool is_pageable_upload(const OperatorHandle& op, std::span<const IValue> arguments) {
  if (!is_copy(op)) return false;
  const at::Tensor& source = arguments[1].toTensor();
  return source.is_cpu() && source.dim() > 0 && source.numel() > 0 && !source.is_pinned();
}

// Whether the op gives the GPU no work: it allocates, makes a view or changes a tensor's shape.
bool stays_on_host(const OperatorHandle& op) {
  const auto& results = op.schema().returns();
  const bool is_view =
      !results.empty() && results[0].alias_info() && !results[0].alias_info()->isWrite();
  return is_view || is_allocation(op) || op.hasTag(at::Tag::inplace_view);
}

void run_on_host(const OperatorHandle& op, Stack& stack) {
  const auto& parameters = op.schema().arguments();
  const size_t first = stack.size() - parameters.size();
  HostAliases aliases;
  for (size_t i = 0; i < parameters.size(); ++i) {
    IValue& value = stack[first + i];
    if (value.isDevice()) {
      value = c10::Device(c10::kCPU);
    } else if (value.isStorage()) {
      value = aliases.to_host(value.toStorage());
    } else if (parameters[i].name() == "generator") {
      value = host_generator(value.isNone() ? default_generator(-1) : value.toGenerator());
    } else {
      replace_tensors(value, [&](const at::Tensor& tensor) { return aliases.to_host(tensor); });
    }
  }
  {
    const c10::impl::ExcludeDispatchKeyGuard as_a_kernel(
        c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset |
        c10::python_ks);
    op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), &stack);
  }
  aliases.write_back();
  for (IValue& result : std::span(stack).subspan(first)) {
    replace_tensors(result, [&](const at::Tensor& tensor) { return aliases.to_device(tensor); });
  }
}

// A capture runs nothing, so only an op whose result is one of its arguments is within reach:
// the shape of any other's is not known until it has run.
void capture_op(const OperatorHandle& op, Stack& stack, int device, cudaStream_t stream) {
  const auto& schema = op.schema();
  const Stack arguments = torch::jit::pop(stack, schema.arguments().size());
  bool from_host = false;
  for (const IValue& argument : arguments) {
    for_each_tensor(argument, [&](const at::Tensor& t) { from_host |= t.is_cpu() && t.dim(); });
  }
  // A graph would keep the address of the host's memory, and not its contents.
  TORCH_CHECK(!from_host, "Cannot copy between CPU and CUDA tensors during CUDA graph capture");
  const auto written = std::ranges::find_if(schema.arguments(), [](const c10::Argument& argument) {
    return argument.alias_info() && argument.alias_info()->isWrite();
  });
  TORCH_CHECK_NOT_IMPLEMENTED(schema.returns().size() == 1 && written != schema.arguments().end(),
                              "the simulated GPU captures only in-place and out= ops, and not ",
                              schema.name());
  const auto replay = [op, arguments](Occasion) {
    Stack copy = arguments;
    run_on_host(op, copy);
  };
  enqueue(stream, {device, replay}, /*dependent=*/false);
  stack.push_back(arguments[written - schema.arguments().begin()]);
}

void fallback(const OperatorHandle& op, Stack* stack) {
  const auto arguments = std::span<const IValue>(*stack).last(op.schema().arguments().size());
  const c10::DeviceGuard guard(device_of(op, arguments));
  if (!stays_on_host(op)) {
    const int device = use_current_device();
    const cudaStream_t stream = current_stream(device);
    const bool waits = synchronizes(op, arguments);
    if (is_pageable_upload(op, arguments)) count("pageable uploads");
    checked([&] { waits ? synchronize_stream(stream, device) : check_sticky_error(device); });
    if (capture_of(stream)) return capture_op(op, *stack, device, stream);
  }
  run_on_host(op, *stack);
  if (is_allocation(op)) {
    const c10::Storage& storage = stack->back().toTensor().storage();
    std::fill_n(static_cast<uint8_t*>(storage.mutable_data()),
                std::min(storage.nbytes(), settings().poisoned_bytes), 0xff);
  }
}

void record_stream(const OperatorHandle& op, Stack* stack) {
  count("record_stream");
  torch::jit::drop(*stack, op.schema().arguments().size());
}

// A fallback yields to an op's generic kernel. These would look in it for code of torch's CUDA
// library, and for the rest it would only be a slower way to their CPU kernel.
bool needs_override(const OperatorHandle& op) {
  constexpr std::string_view kNames[] = {"aten::copy_", "aten::convolution", "aten::_grouped_mm"};
  if (op.schema().name().ends_with("_softmax")) return false;  // torch_cuda.py has those
  return std::ranges::count(kNames, op.schema().name()) ||
         (op.hasKernelForDispatchKey(DispatchKey::CPU) &&
          (op.hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutograd) ||
           op.hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutogradNonFunctional)));
}

// Registrations last as long as their library.
torch::Library& new_library(const char* space) {
  return *new torch::Library(torch::Library::IMPL, space, DispatchKey::CUDA, __FILE__, __LINE__);
}

}  // namespace

void install_fallback() {
  using torch::CppFunction;
  new_library("_").fallback(CppFunction::makeFromBoxedFunction<fallback>());
  torch::Library& overrides = new_library("aten");
  overrides.impl("record_stream", CppFunction::makeFromBoxedFunction<record_stream>());
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findSchema(name);
    if (op && name.name.starts_with("aten::") && needs_override(*op)) {
      overrides.impl(c10::toString(name).c_str(), CppFunction::makeFromBoxedFunction<fallback>());
    }
  }
}

}  // namespace fastinf::simulated::aten
