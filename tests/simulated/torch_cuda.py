"""The part of `torch._C` that a CPU-only build lacks. `torch.cuda`'s own Python runs on top of it.

Most of it is torch's interface to any accelerator, which reaches the C++ in aten/.
"""

from types import SimpleNamespace

import torch  # still being imported

import simulated

native = simulated.native()
_libraries = []  # ops are registered for as long as their library lives


class _EventBase:
    """Holds a `torch.Event`, whose `elapsed_time` would refuse a subclass."""

    def __new__(cls, external=False, **options):
        self = super().__new__(cls)
        self._event = torch.Event("cuda", **options)
        return self

    def record(self, stream):
        self._event.record(stream)

    def wait(self, stream):
        self._event.wait(stream)

    def query(self):
        return self._event.query()

    def synchronize(self):
        self._event.synchronize()

    def elapsed_time(self, end):
        return self._event.elapsed_time(end._event)

    @property
    def cuda_event(self):
        return self._event.event_id


class _GraphBase:
    def __new__(cls, keep_graph=False):
        return super().__new__(cls)

    def capture_begin(self, *_, **__):
        native.begin_capture(torch.cuda.current_stream().cuda_stream)

    def capture_end(self):
        self._graph = native.end_capture(torch.cuda.current_stream().cuda_stream)

    def replay(self):
        self._graph.replay()


def extend(_C):
    """Runs as soon as `torch._C` is loaded, and so before `torch.cuda` looks at it."""

    def current_stream(index):
        stream = _C._accelerator_getStream(index)
        return stream.stream_id, stream.device_index, stream.device_type

    def unless_negative(exchange):
        return lambda index: -1 if index < 0 else exchange(index)

    class StreamBase(_C.Stream):
        cuda_stream = property(lambda self: self.stream_id)

    functions = {
        "init": _initialize,
        "getDeviceCount": lambda: native.settings.devices,
        "getArchFlags": lambda: None,
        "getCompiledVersion": native.cuda_runtime_version,
        "hasPrimaryContext": native.has_context,
        "getDevice": _C._accelerator_getDeviceIndex,
        "setDevice": native.select_device_for_torch,
        "exchangeDevice": unless_negative(_C._accelerator_exchangeDevice),
        "maybeExchangeDevice": unless_negative(_C._accelerator_maybeExchangeDevice),
        "synchronize": lambda: _C._accelerator_synchronizeDevice(_C._cuda_getDevice()),
        "getCurrentStream": current_stream,
        "getDefaultStream": lambda index: (0, *current_stream(index)[1:]),
        "getCurrentRawStream": lambda index: current_stream(index)[0],
        "setStream": lambda **fields: _C._accelerator_setStream(_C.Stream(**fields)),
        "isCurrentStreamCapturing": lambda: _C._accelerator_getStream(-1).is_capturing(),
        "CUDAAllocator_AllocatorState": object,
        "sleep": lambda cycles: None,
        "emptyCache": _C._accelerator_emptyCache,
        "memoryStats": _C._accelerator_getDeviceStats,
        "resetPeakMemoryStats": _C._accelerator_resetPeakStats,
    }
    vars(_C).update({f"_cuda_{name}": function for name, function in functions.items()})
    vars(_C).update(
        _CudaStreamBase=StreamBase,
        _CudaEventBase=_EventBase,
        _CUDAGraph=_GraphBase,
        _graph_pool_handle=lambda: (0, 0),
        _set_cached_tensors_enabled=lambda enabled: None,
        _host_emptyCache=lambda: None,
        _cudart=SimpleNamespace(cudaMemGetInfo=_C._accelerator_getMemoryInfo),
    )


def _initialize():
    count = native.settings.devices
    if count == 0:
        raise RuntimeError("No CUDA GPUs are available")
    torch.cuda.default_generators = tuple(map(native.default_generator, range(count)))
    torch.cuda._get_device_properties = _properties


def _properties(index):
    settings = native.settings
    return SimpleNamespace(
        name=f"Simulated sm_{settings.arch}",
        major=settings.arch // 10,
        minor=settings.arch % 10,
        multi_processor_count=settings.sm_count,
        total_memory=settings.memory,
        is_integrated=False,
        # An H100's. transformers picks the stock code for experts by them.
        memory_clock_rate=2_619_000,
        memory_bus_width=5120,
    )


def finish():
    """Runs once `torch` is imported."""
    torch._C._has_cuda = True
    major, minor = divmod(native.cuda_runtime_version() // 10, 100)
    torch.version.cuda = f"{major}.{minor}"
    _extend_storages()
    _libraries.append(_extend_ops())


def _extend_storages():
    """A CPU-only build has no way to make or resize a GPU's storage without a tensor."""
    resize = torch.UntypedStorage.resize_

    def new(cls, *size, device=None, **options):
        if device is None or torch.device(device).type != "cuda":
            return torch._C.StorageBase.__new__(cls, *size, device=device, **options)
        with torch._C.DisableTorchFunction():
            return torch.empty(size or 0, dtype=torch.uint8, device=device).untyped_storage()

    def resize_anywhere(storage, size):
        if not storage.is_cuda:
            return resize(storage, size)
        native.resize_storage(storage._cdata, size)
        return storage

    torch.UntypedStorage.__new__ = staticmethod(new)
    torch.UntypedStorage.resize_ = resize_anywhere


def _extend_ops():
    """Ops whose CUDA kernels take more than their CPU kernels do."""
    aten = torch.ops.aten

    def histc(x, bins=100, min=0, max=0):
        counts = x.new_empty(bins, dtype=torch.float64)
        return aten.histc.out(x.double(), bins, min, max, out=counts).to(x.dtype)

    def widening(softmax):
        def run(x, dim, half_to_float):
            x = x.float() if half_to_float else x
            return softmax.out(x, dim, False, out=x.new_empty(x.shape))

        return run

    library = torch.library.Library("aten", "IMPL", "CUDA")
    library.impl("histc", histc)
    library.impl("_softmax", widening(aten._softmax))
    library.impl("_log_softmax", widening(aten._log_softmax))
    return library
