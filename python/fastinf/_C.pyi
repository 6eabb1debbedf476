"""The native module. The structs in csrc/ops say what each op computes."""

from collections.abc import Callable

from torch import Tensor

_Norm = tuple[str, Tensor | None, Tensor | None, float]
_Weight = Tensor | tuple[Tensor, Tensor, int, str]

class Recording:
    def replay(self, stream: int, /) -> None: ...
    @property
    def is_graph(self) -> bool:
        """Whether a replay is one launch: a CUDA graph, or one parallel region on the CPU."""
    @property
    def kernels(self) -> list[tuple[str, int]]:
        """The name of each GPU kernel, and a number that identifies its instantiation."""

class Queue:
    def finish(self, dependent: bool, as_graph: bool, /) -> Recording | None: ...
    def norm(
        self,
        out: Tensor,
        x: Tensor,
        norm: _Norm,
        input_bias: Tensor | None,
        residual: Tensor | None,
        sum: Tensor | None,
        skip: Tensor | None,
        /,
    ) -> None: ...
    def linear(
        self,
        out: Tensor,
        x: Tensor,
        weight: _Weight,
        norm: _Norm | None,
        bias: Tensor | None,
        activation: str | None,
        gated: bool,
        residual: Tensor | None,
        /,
    ) -> None: ...
    def epilogue(
        self,
        out: Tensor,
        products: Tensor,
        bias: Tensor | None,
        activation: str | None,
        gated: bool,
        residual: Tensor | None,
        /,
    ) -> None: ...
    def attention(
        self,
        out: Tensor,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        keys_out: Tensor | None,
        sequences: Tensor,
        max_rows: int,
        cache: Tensor | None,
        cache_aligned: bool,
        cache_int8: bool,
        pages: Tensor | None,
        per_token: bool,
        q_norm: _Norm | None,
        k_norm: _Norm | None,
        v_norm: _Norm | None,
        rotary: Tensor | None,
        interleaved: bool,
        query_scale: tuple[float, int] | None,
        positions: Tensor | None,
        causal: bool,
        window: int,
        scale: float,
        soft_cap: float,
        slopes: Tensor | None,
        bias: tuple[Tensor, Tensor] | None,
        sinks: Tensor | None,
        gate: Tensor | None,
        /,
    ) -> None: ...
    def rotary_table(
        self,
        table: Tensor,
        positions: Tensor,
        frequencies: Tensor,
        scale: float,
        axes: Tensor | None,
        /,
    ) -> None: ...
    def embed(
        self,
        out: Tensor,
        words: _Weight,
        word_ids: Tensor | None,
        scale: float,
        types: _Weight | None,
        type_ids: Tensor | None,
        positions: _Weight | None,
        position_ids: Tensor | None,
        /,
    ) -> None: ...
    def advance(
        self,
        scores: Tensor | None,
        tokens: Tensor,
        positions: Tensor,
        sequences: Tensor,
        lengths: Tensor,
        history: Tensor,
        step: int,
        stop_ids: Tensor,
        pad_id: int,
        /,
    ) -> None: ...
    def delta_rule(
        self,
        out: Tensor,
        x: Tensor,
        q_conv: Tensor,
        k_conv: Tensor,
        v_conv: Tensor,
        a_log: Tensor,
        dt_bias: Tensor,
        norm_weight: Tensor,
        eps: float,
        sequences: Tensor,
        max_rows: int,
        states: Tensor | None,
        slots: Tensor | None,
        /,
    ) -> None: ...
    def lora(
        self,
        out: Tensor,
        x: Tensor,
        norm: _Norm | None,
        bias: Tensor | None,
        terms: Tensor,
        ranks: int,
        adapters: Tensor | None,
        /,
    ) -> None: ...
    def gather(self, out: Tensor, x: Tensor, order: Tensor, /) -> None: ...
    def quantize(self, out: _Weight, x: Tensor, /) -> None: ...
    def dequantize(self, out: Tensor, weight: _Weight, /) -> None: ...
    def scale(
        self, out: Tensor, x: Tensor, by: Tensor | None, factor: float, addend: Tensor | None, /
    ) -> None: ...
    def experts(
        self,
        out: Tensor,
        x: Tensor,
        logits: Tensor,
        into: _Weight,
        down: _Weight,
        top_k: int,
        renormalize: bool,
        activation: str | None,
        clamped_gate: tuple[Tensor, float, float] | None,
        down_bias: Tensor | None,
        scales: Tensor | None,
        shared: Tensor | None,
        shared_gate: Tensor | None,
        residual: Tensor | None,
        /,
    ) -> None: ...
    def sample(
        self,
        tokens: Tensor,
        logits: Tensor,
        draws: Tensor | None,
        edits: Tensor | None,
        masks: Tensor | None,
        noise: Tensor | None,
        ties: int,
        /,
    ) -> None: ...
    def logprobs(
        self, out: Tensor, top_ids: Tensor, logits: Tensor, rows: Tensor | None, tokens: Tensor, /
    ) -> None: ...

class Backend:
    @property
    def name(self) -> str: ...
    def prefers_blas(
        self, dtype: int, encoding: int, tokens: int, weight_rows: int, depth: int, /
    ) -> bool: ...
    def prefers_sdpa(self, dtype: int, rows: int, head_dim: int, /) -> bool: ...
    @property
    def max_recorded_tokens(self) -> int: ...
    @property
    def tuning(self) -> dict[str, int]:
        """The thresholds of csrc/cuda/tuning.h, and "sm_count". Empty on the CPU."""
    @property
    def disabled(self) -> list[str]:
        """The switches of csrc/cuda/tuning.h that are off."""
    def tuned(self, changes: dict[str, int], /) -> Backend:
        """A back end for the same device, with some of `tuning` changed, or switches set to 0."""
    def queue(
        self, stream: int, allocate: Callable[[int, bool], Tensor], recording: bool, /
    ) -> Queue: ...

def build_id() -> str: ...
def fingerprint(objects: list[object], tensors: list[Tensor], /) -> bytes | None: ...
def cpu_instruction_sets() -> list[str]: ...
def cpu_backend(instruction_set: str, /) -> Backend: ...
def cuda_architectures() -> list[str]: ...
def cuda_runtime_version() -> int: ...
def cuda_driver_version() -> int: ...
def cuda_backend(device_index: int, /) -> Backend: ...
