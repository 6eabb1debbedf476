#include "bindings/tensor.h"

#include <pybind11/gil_safe_call_once.h>

#include <algorithm>
#include <span>

#include "bindings/dlpack.h"

namespace py = pybind11;

namespace fastinf {

namespace {

constexpr int32_t kDLCpu = 1, kDLCuda = 2, kDLPinned = 3;

const py::object& to_dlpack() {
  PYBIND11_CONSTINIT static py::gil_safe_call_once_and_store<py::object> function;
  return function
      .call_once_and_store_result(
          [] { return py::module_::import("torch.utils.dlpack").attr("to_dlpack"); })
      .get_stored();
}

bool lies_on(const DLTensor& view, Device device) {
  if (device.kind == Device::Kind::kCpu) {
    return view.device_type == kDLCpu || view.device_type == kDLPinned;
  }
  return view.device_type == kDLCuda && view.device_index == device.index;
}

std::string describe(Device device) {
  return device.kind == Device::Kind::kCpu ? "cpu" : "cuda:" + std::to_string(device.index);
}

std::string describe(Element element) {
  const int code = static_cast<int>(element) / 256, bits = static_cast<int>(element) % 256;
  constexpr const char* kCodes[] = {"int", "uint", "float", "opaque", "bfloat", "complex"};
  if (code == 6) return "bool";
  return (code < 6 ? kCodes[code] : "float") + std::to_string(bits);
}

std::string describe(std::span<const int64_t> shape) {
  std::string text;
  for (const int64_t size : shape) {
    text += (text.empty() ? "" : ", ") + (size == Tensor::kAny ? "any" : std::to_string(size));
  }
  return "[" + text + "]";
}

}  // namespace

Tensor::Tensor(const char* op, const char* name, py::handle tensor, Device device)
    : op_(op), name_(name) {
  const auto reject_device = [&] {
    reject("is on " + std::string(py::str(tensor.attr("device"))) + ", expected " +
           describe(device));
  };
  try {
    capsule_ = to_dlpack()(tensor);
  } catch (const py::error_already_set& error) {
    if (!error.matches(PyExc_Exception)) throw;
    if (py::getattr(tensor, "is_meta", py::bool_(false)).cast<bool>()) reject_device();
    throw py::type_error(subject() + " must be a dense torch.Tensor, found " +
                         Py_TYPE(tensor.ptr())->tp_name + " (" +
                         std::string(py::str(error.value())) + ")");
  }
  view_ = static_cast<const DLTensor*>(PyCapsule_GetPointer(capsule_.ptr(), "dltensor"));
  if (!view_) throw py::error_already_set();
  if (!lies_on(*view_, device)) reject_device();
  if (!view_->data && !empty()) reject("has no memory of its own");
}

void* Tensor::data() const { return static_cast<char*>(view_->data) + view_->byte_offset; }
int Tensor::dims() const { return view_->dims; }
int64_t Tensor::size(int dim) const { return view_->shape[dim]; }
int64_t Tensor::stride(int dim) const { return size(dim) > 1 ? view_->strides[dim] : 0; }
Element Tensor::element() const { return static_cast<Element>(view_->code * 256 + view_->bits); }
bool Tensor::empty() const { return std::count(view_->shape, view_->shape + dims(), 0) > 0; }
std::string Tensor::subject() const { return std::string(op_) + ": " + name_; }

DType Tensor::float_dtype() const {
  if (element() == Element::kFloat32) return DType::kFloat32;
  if (element() == Element::kFloat16) return DType::kFloat16;
  if (element() == Element::kBFloat16) return DType::kBFloat16;
  throw py::type_error(subject() + " has dtype " + describe(element()) +
                       ", expected float32, float16 or bfloat16");
}

const Tensor& Tensor::expect(Element wanted, std::initializer_list<int64_t> shape) const {
  if (element() != wanted) {
    throw py::type_error(subject() + " has dtype " + describe(element()) + ", expected " +
                         describe(wanted));
  }
  const std::span<const int64_t> found(view_->shape, dims());
  if (!std::ranges::equal(shape, found, [](int64_t a, int64_t b) { return a == kAny || a == b; })) {
    reject("has shape " + describe(found) + ", expected " + describe(shape));
  }
  const int last = dims() - 1;
  if (!empty() && size(last) > 1 && stride(last) != 1) {
    reject("has stride " + std::to_string(stride(last)) +
           " in its last dimension, expected 1: pass a contiguous copy");
  }
  return *this;
}

const Tensor& Tensor::expect(DType dtype, std::initializer_list<int64_t> shape) const {
  constexpr Element kElements[] = {Element::kFloat32, Element::kFloat16, Element::kBFloat16};
  return expect(kElements[static_cast<int>(dtype)], shape);
}

const Tensor& Tensor::expect_contiguous() const {
  int64_t dense = 1;
  for (int dim = dims() - 1; dim >= 0 && !empty(); dense *= size(dim--)) {
    if (size(dim) > 1 && stride(dim) != dense) {
      reject("has stride " + std::to_string(stride(dim)) + " in dimension " + std::to_string(dim) +
             ", expected " + std::to_string(dense) + ": pass a contiguous copy");
    }
  }
  return *this;
}

void Tensor::reject(const std::string& problem) const {
  throw py::value_error(subject() + " " + problem);
}

}  // namespace fastinf
