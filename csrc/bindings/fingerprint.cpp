#include "bindings/fingerprint.h"

#include <pybind11/gil_safe_call_once.h>

#include <bit>
#include <vector>

#include "bindings/dlpack.h"

namespace py = pybind11;

namespace fastinf {
namespace {

using Words = std::vector<int64_t>;

int64_t address(const void* pointer) { return std::bit_cast<intptr_t>(pointer); }

// Null if torch has none that we know.
const DLPackExchangeApi* exchange_api() {
  PYBIND11_CONSTINIT static py::gil_safe_call_once_and_store<const DLPackExchangeApi*> api;
  const auto find = [] {
    const py::object tensor = py::module_::import("torch").attr("Tensor");
    const py::object capsule = py::getattr(tensor, "__dlpack_c_exchange_api__", py::none());
    const DLPackExchangeApi* table = nullptr;
    if (py::isinstance<py::capsule>(capsule)) {
      table = capsule.cast<py::capsule>().get_pointer<DLPackExchangeApi>();
    }
    while (table && table->major != 1) table = table->previous;
    return table && table->view ? table : nullptr;
  };
  return api.call_once_and_store_result(find).get_stored();
}

void append_object(Words& words, PyObject* object) {
  words.push_back(address(Py_TYPE(object)));
  if (PyDict_Check(object)) {
    size_t at = words.size();
    words.resize(at + 1 + 2 * PyDict_GET_SIZE(object));
    words[at++] = PyDict_GET_SIZE(object);
    Py_ssize_t position = 0;
    for (PyObject *key, *value;
         at < words.size() && PyDict_Next(object, &position, &key, &value);) {
      words[at++] = address(key);
      words[at++] = address(value);
    }
  } else if (PyList_Check(object) || PySet_Check(object)) {
    words.push_back(py::len(object));
    for (const py::handle item : py::handle(object)) words.push_back(address(item.ptr()));
  }
}

bool append_tensor(Words& words, PyObject* tensor, const DLPackExchangeApi* api) {
  DLTensor view;
  if (!api || api->view(tensor, &view)) {
    PyErr_Clear();
    return false;
  }
  words.insert(
      words.end(),
      {address(Py_TYPE(tensor)), address(view.data) + static_cast<int64_t>(view.byte_offset),
       view.device_type, view.device_index, view.code << 8 | view.bits, view.dims});
  words.insert(words.end(), view.shape, view.shape + view.dims);
  if (view.strides) words.insert(words.end(), view.strides, view.strides + view.dims);
  return true;
}

}  // namespace

py::object fingerprint(const py::list& objects, const py::list& tensors) {
  const DLPackExchangeApi* api = exchange_api();
  Words words;
  words.reserve(10 * (objects.size() + tensors.size()));
  for (const py::handle object : objects) append_object(words, object.ptr());
  for (const py::handle tensor : tensors) {
    if (!append_tensor(words, tensor.ptr(), api)) return py::none();
  }
  return py::bytes(reinterpret_cast<const char*>(words.data()), words.size() * sizeof(int64_t));
}

}  // namespace fastinf
