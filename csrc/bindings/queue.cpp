// A queue checks each op's arguments and then runs it, or keeps it for a recording.
#include "bindings/queue.h"

#include <pybind11/stl.h>

#include <utility>
#include <vector>

#include "bindings/arguments.h"

namespace py = pybind11;

namespace fastinf {
namespace {

// A fixed list of ops on fixed buffers: a CUDA graph on a GPU, a native loop anywhere else.
class Recording {
 public:
  Recording(std::shared_ptr<Backend> backend, std::vector<Step> steps,
            std::vector<py::object> owners, bool dependent, bool as_graph)
      : backend_(std::move(backend)), steps_(std::move(steps)), owners_(std::move(owners)) {
    // The first op waits for all earlier work, which may have written what the others read early.
    for (size_t i = 1; i < steps_.size(); ++i) steps_[i].launch.dependent = dependent;
    if (!as_graph) return;
    try {
      py::gil_scoped_release released;
      graph_ = backend_->make_graph(steps_);
    } catch (const DeviceError& error) {
      const std::string message =
          "fastinf: a CUDA graph could not be made, so its kernels are launched one by one, which "
          "is slower. Reason: " +
          std::string(error.what());
      if (PyErr_WarnEx(PyExc_UserWarning, message.c_str(), 1)) throw py::error_already_set();
    }
  }

  void replay(uintptr_t stream) const {
    py::gil_scoped_release released;
    void* handle = reinterpret_cast<void*>(stream);
    if (graph_) return graph_->launch(handle);
    for (const Step& step : steps_) {
      Launch launch = step.launch;
      launch.stream = handle;
      backend_->run(step.op, launch);
    }
  }

  bool is_graph() const { return graph_ != nullptr; }
  std::vector<KernelId> kernels() const { return backend_->kernels(steps_); }

 private:
  std::shared_ptr<Backend> backend_;
  std::vector<Step> steps_;
  std::vector<py::object> owners_;
  std::unique_ptr<Graph> graph_;
};

// Memory from torch, replaced when an op needs more.
struct Buffer {
  void* reserve(int64_t needed, bool zeroed, const py::function& allocate, Device device) {
    if (needed > bytes) {
      const Tensor tensor("queue", "scratch", allocate(needed, zeroed), device);
      owner = tensor.owner();
      data = tensor.data();
      bytes = needed;
    }
    return data;
  }

  py::object owner;
  void* data = nullptr;
  int64_t bytes = 0;
};

// For one thread and one stream.
class Queue {
 public:
  Queue(std::shared_ptr<Backend> backend, uintptr_t stream, py::function allocate, bool recording)
      : backend_(std::move(backend)),
        stream_(reinterpret_cast<void*>(stream)),
        allocate_(std::move(allocate)),
        recording_(recording) {}

  Device device() const { return backend_->device(); }

  void submit(const Op& op, const Reader& reader) {
    const ScratchSize size = backend_->scratch_size(op);
    const Launch launch{
        .stream = stream_,
        .scratch = scratch_.reserve(size.bytes, false, allocate_, device()),
        .counters = static_cast<int32_t*>(
            counters_.reserve(size.counters * sizeof(int32_t), true, allocate_, device())),
    };
    if (recording_) {
      steps_.push_back({op, launch});
      owners_.insert(owners_.end(), reader.owners().begin(), reader.owners().end());
      owners_.insert(owners_.end(), {scratch_.owner, counters_.owner});
    } else {
      py::gil_scoped_release released;
      backend_->run(op, launch);
    }
  }

  // The ops since the last call, or null if there are none.
  std::unique_ptr<Recording> finish(bool dependent, bool as_graph) {
    if (steps_.empty()) return nullptr;
    return std::make_unique<Recording>(backend_, std::exchange(steps_, {}),
                                       std::exchange(owners_, {}), dependent, as_graph);
  }

 private:
  std::shared_ptr<Backend> backend_;
  void* stream_;
  py::function allocate_;
  bool recording_;
  Buffer scratch_, counters_;
  std::vector<Step> steps_;
  std::vector<py::object> owners_;
};

template <typename... Arguments>
void def_op(py::class_<Queue>& queues, const char* name,
            std::optional<Op> (*read)(Reader&, Arguments...)) {
  queues.def(name, [=](Queue& queue, Arguments... values) {
    Reader reader(name, queue.device());
    if (const std::optional<Op> op = read(reader, values...)) queue.submit(*op, reader);
  });
}

// Callers already handle the device's failures under torch's names for them.
void raise_as_torch_does(std::exception_ptr thrown) {
  try {
    if (thrown) std::rethrow_exception(thrown);
  } catch (const DeviceError& error) {
    const char* name = error.out_of_memory ? "OutOfMemoryError" : "AcceleratorError";
    py::set_error(py::module_::import("torch").attr(name), error.what());
  }
}

}  // namespace

void bind_queue(py::module_& module) {
  py::register_local_exception_translator(raise_as_torch_does);

  // A dtype and an encoding each cross as an index into their enum.
  py::class_<Backend, std::shared_ptr<Backend>>(module, "Backend", py::module_local())
      .def_property_readonly("name", &Backend::name)
      .def("prefers_blas",
           [](const Backend& backend, int dtype, int encoding, int64_t tokens, int64_t rows,
              int64_t depth) {
             return backend.prefers_blas(static_cast<DType>(dtype), static_cast<Encoding>(encoding),
                                         tokens, rows, depth);
           })
      .def("prefers_sdpa",
           [](const Backend& backend, int dtype, int64_t rows, int head_dim) {
             return backend.prefers_sdpa(static_cast<DType>(dtype), rows, head_dim);
           })
      .def_property_readonly("max_recorded_tokens", &Backend::max_recorded_tokens)
      .def_property_readonly("tuning", &Backend::tuning)
      .def_property_readonly("disabled", &Backend::disabled)
      .def("tuned", &Backend::tuned)
      .def("queue", [](std::shared_ptr<Backend> backend, uintptr_t stream, py::function allocate,
                       bool recording) {
        return Queue(std::move(backend), stream, std::move(allocate), recording);
      });

  py::class_<Recording>(module, "Recording", py::module_local())
      .def("replay", &Recording::replay)
      .def_property_readonly("is_graph", &Recording::is_graph)
      .def_property_readonly("kernels", &Recording::kernels);

  py::class_<Queue> queues(module, "Queue", py::module_local());
  queues.def("finish", &Queue::finish);
  def_op(queues, "norm", arguments::norm);
  def_op(queues, "linear", arguments::linear);
  def_op(queues, "epilogue", arguments::epilogue);
  def_op(queues, "lora", arguments::lora);
  def_op(queues, "gather", arguments::gather);
  def_op(queues, "attention", arguments::attention);
  def_op(queues, "rotary_table", arguments::rotary_table);
  def_op(queues, "embed", arguments::embed);
  def_op(queues, "advance", arguments::advance);
  def_op(queues, "quantize", arguments::quantize);
  def_op(queues, "dequantize", arguments::dequantize);
  def_op(queues, "scale", arguments::scale);
  def_op(queues, "delta_rule", arguments::delta_rule);
  def_op(queues, "experts", arguments::experts);
  def_op(queues, "sample", arguments::sample);
  def_op(queues, "logprobs", arguments::logprobs);
}

}  // namespace fastinf
