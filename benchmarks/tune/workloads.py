"""What the tuner times: whole layers in a row, launched as a model would launch them.

A lone kernel after a flush would misprice dependent launch, a separate norm and the merges.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.timing import Work
from fastinf import _C
from fastinf.kernels.launch import Kernels
from fastinf.kernels.operands import AttentionOptions, KvTable, describe_cache, sequence_table
from fastinf.kernels.recording import record
from fastinf.kernels.sdpa import FreshSequences
from fastinf.kernels.weight import Encoding, QuantizedMatrix, Weight
from fastinf.ops import Norm

DEVICE = torch.device("cuda", 0)
# Layers are added until a pass reads this much, which is several times any L2 cache.
DISTINCT_BYTES = 200e6
MAX_LAYERS = 64
PAGE_SHIFT = 5  # as in the engine, by default


class Model(NamedTuple):
    hidden: int
    inner: int
    kv_heads: int
    group: int

    @property
    def head_dim(self) -> int:
        return self.hidden // (self.kv_heads * self.group)


MODELS = {
    "1B": Model(2048, 8192, 8, 4),
    "8B": Model(4096, 14336, 8, 4),
    "BERT": Model(768, 3072, 12, 1),
    "toy": Model(64, 64, 1, 1),
}


class Prepared(NamedTuple):
    """A workload's buffers. `work_on` gives what runs it on a back end, and fills `output`."""

    output: Tensor
    work_on: Callable[[_C.Backend], Work]


class Step(NamedTuple):
    """A decode step of `tokens` sequences, on a short cache."""

    model: str
    encoding: Encoding | None
    tokens: int
    dtype: torch.dtype = torch.bfloat16

    def __str__(self) -> str:
        return f"{self.model}, {self.encoding or self.dtype}, {self.tokens} tokens"

    def toy(self) -> "Step":
        return self._replace(model="toy", tokens=min(self.tokens, 3))

    def prepare(self) -> Prepared:
        model, tokens = MODELS[self.model], self.tokens
        layers = _layers(self.model, self.encoding, self.dtype)
        attend = _Attention(model, [1] * tokens, [15] * tokens, self.dtype, layers=1)
        x, hidden = _normal(self.dtype, 2, tokens, model.hidden)
        inner = _normal(self.dtype, tokens, model.inner)
        norm = Norm("rms", torch.ones_like(x[0]))

        def launch(kernels: Kernels) -> None:
            kernels.norm(hidden, x, norm)
            for qkv_proj, o_proj, gate_up, down in layers:
                kernels.linear(attend.qkv, hidden, qkv_proj, norm=norm)
                attend(kernels)
                kernels.linear(hidden, attend.out, o_proj, residual=hidden)
                kernels.linear(inner, hidden, gate_up, norm=norm, activation="silu", gated=True)
                kernels.linear(hidden, inner, down, residual=hidden)

        def work_on(backend: _C.Backend) -> Work:
            return _work(launch, backend, recorded=tokens <= backend.max_recorded_tokens)

        return Prepared(hidden, work_on)


class Attend(NamedTuple):
    """Attention alone, on pages: `rows` new tokens for each of the sequences in `cached`."""

    model: str
    rows: int
    cached: tuple[int, ...]

    def __str__(self) -> str:
        keys = f"{min(self.cached)} to {max(self.cached)} keys"
        return f"{self.model}, {len(self.cached)} x {self.rows} rows on {keys}"

    def toy(self) -> "Attend":
        return Attend("toy", min(self.rows, 3), tuple(min(keys, 40) for keys in self.cached[:2]))

    def prepare(self) -> Prepared:
        model, rows = MODELS[self.model], [self.rows] * len(self.cached)
        layer_bytes = 4 * model.kv_heads * model.head_dim * (sum(self.cached) + sum(rows))
        layers = _layer_count(self.model, layer_bytes)
        attend = _Attention(model, rows, list(self.cached), torch.bfloat16, layers)
        return Prepared(
            attend.out,
            lambda backend: _work(
                attend, backend, recorded=sum(rows) <= backend.max_recorded_tokens
            ),
        )


Workload = Step | Attend


class _Attention:
    """Launches attention once for each of its caches, as the engine does."""

    def __init__(
        self, model: Model, rows: list[int], cached: list[int], dtype: torch.dtype, layers: int
    ) -> None:
        tokens, kv_heads, head_dim = sum(rows), model.kv_heads, model.head_dim
        self.qkv = _normal(dtype, tokens, kv_heads * (model.group + 2) * head_dim)
        self.out = _normal(dtype, tokens, model.hidden)
        heads = self.qkv.view(tokens, kv_heads, model.group + 2, head_dim)
        self._heads = heads[:, :, :-2], heads[:, :, -2], heads[:, :, -1]
        self._rotary = torch.rand(tokens, 2, head_dim // 2, device=DEVICE)
        self._options = AttentionOptions(causal=True)

        counts = [-(-(new + old) >> PAGE_SHIFT) for new, old in zip(rows, cached, strict=True)]
        ids = torch.randperm(sum(counts), dtype=torch.int32).split(counts)
        pages = torch.nn.utils.rnn.pad_sequence(list(ids), batch_first=True).to(DEVICE)
        sequences = torch.tensor(sequence_table(rows, cached), dtype=torch.int32, device=DEVICE)
        self._caches = _normal(dtype, layers, 2, sum(counts), kv_heads, 1 << PAGE_SHIFT, head_dim)
        described = [describe_cache(*cache, PAGE_SHIFT) for cache in self._caches]
        fresh = None if any(cached) else FreshSequences.of(sequence_table(rows))
        self._tables = [
            KvTable(sequences, max(rows), entry, True, pages, fresh)
            for entry in torch.tensor(described, device=DEVICE)
        ]

    def __call__(self, kernels: Kernels) -> None:
        for table in self._tables:
            kernels.attention(self.out, *self._heads, table, self._options, self._rotary)


def _work(launch: Callable[[Kernels], None], backend: _C.Backend, *, recorded: bool) -> Work:
    if recorded:
        return record(DEVICE, launch, backend, libraries=True)
    kernels = Kernels(DEVICE, backend=backend)
    return lambda: launch(kernels)


@lru_cache(maxsize=4)
def _layers(name: str, encoding: Encoding | None, dtype: torch.dtype) -> list[list[Weight]]:
    hidden, inner, kv_heads, _ = model = MODELS[name]
    qkv = hidden + 2 * kv_heads * model.head_dim
    shapes = [(qkv, hidden), (hidden, hidden), (2 * inner, hidden), (hidden, inner)]

    def layer() -> list[Weight]:
        return [_weight(rows, depth, encoding, dtype) for rows, depth in shapes]

    first = layer()
    count = _layer_count(name, sum(weight.nbytes for weight in first))
    return [first, *(layer() for _ in range(count - 1))]


def _layer_count(model: str, layer_bytes: int) -> int:
    return 1 if model == "toy" else min(int(DISTINCT_BYTES // layer_bytes) + 1, MAX_LAYERS)


def _weight(rows: int, depth: int, encoding: Encoding | None, dtype: torch.dtype) -> Weight:
    """Random, centred and small, so that rounding errors do not grow from layer to layer."""
    std = 0.5 * depth**-0.5
    if encoding is None:
        return _normal(dtype, rows, depth).mul_(std)
    weight = QuantizedMatrix.empty(rows, depth, encoding, DEVICE)
    if encoding == "int8":
        weight.codes.random_(-127, 128)
        weight.scales.fill_(std / 73)
    else:
        weight.codes.random_(0, 256)
        weight.scales[..., 0], weight.scales[..., 1] = std / 4.6, -7.5 * std / 4.6
    return weight


def _normal(dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=DEVICE).normal_()
