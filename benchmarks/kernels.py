"""Each kernel beside torch's eager ops, cuBLAS and SDPA, in bf16 and in real models' shapes."""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F

from benchmarks.attention import attention_cases
from benchmarks.timing import Case, Clock, Result
from fastinf import ops
from fastinf.kernels import reference
from fastinf.kernels.launch import Kernels
from fastinf.kernels.recording import record
from fastinf.kernels.weight import ENCODINGS, Encoding, QuantizedMatrix, Weight, bits_of

# hidden, inner, experts, top_k
MIXTURES = {"Mixtral": (4096, 14336, 8, 2), "Qwen3-30B-A3B": (2048, 768, 128, 8)}


def kernel_cases(toy: bool) -> Iterator[Case]:
    shrink = 64 if toy else 1
    for tokens in (1, 32, 130) if toy else (1, 16, 32, 64, 256, 2048):
        yield Case.of(_gate_up, tokens, 4096 // shrink, 14336 // shrink)
        yield Case.of(_down, tokens, 14336 // shrink, 4096 // shrink)
    yield from attention_cases(toy)
    for width in (2048, 4096, 8192):
        for kind in ("rms", "layer"):
            yield Case.of(_norm, kind, 8192 // shrink, width // shrink)
    for encoding in ENCODINGS:
        yield Case.of(_dequantize, 28672 // shrink, 4096 // shrink, encoding)
    for name in MIXTURES:
        for tokens in (1, 16) if toy else (1, 16, 256, 4096):
            yield Case.of(_experts, name, tokens, shrink)


def _norm(clock: Clock, kind: str, rows: int, width: int) -> Iterator[Result]:
    x, weight, bias = clock.random(rows, width), clock.random(width), clock.random(width)
    if kind == "rms":
        ours = clock.kernel(lambda: ops.rms_norm(x, weight))
        eager = clock.kernel(lambda: F.rms_norm(x, (width,), weight, 1e-5))
    else:
        ours = clock.kernel(lambda: ops.layer_norm(x, weight, bias))
        eager = clock.kernel(lambda: F.layer_norm(x, (width,), weight, bias))
    yield Result("norm", f"{kind}, {rows} x {width}", ours, {"torch": eager}, bytes=2 * x.nbytes)


def _gate_up(clock: Clock, tokens: int, hidden: int, inner: int) -> Iterator[Result]:
    norm = ops.Norm("rms", clock.random(hidden))
    x, weight = clock.random(tokens, hidden), clock.random(2 * inner, hidden, std=0.02)

    def eager() -> torch.Tensor:
        gate, up = F.linear(F.rms_norm(x, (hidden,), norm.weight, norm.eps), weight).chunk(2, -1)
        return F.silu(gate) * up

    out = clock.random(tokens, inner)
    options = {"norm": norm, "activation": "silu", "gated": True}
    return _linear(clock, "norm + gate/up", out, x, weight, options, clock.kernel(eager))


def _down(clock: Clock, tokens: int, inner: int, hidden: int) -> Iterator[Result]:
    x, weight = clock.random(tokens, inner), clock.random(hidden, inner, std=0.02)
    out = clock.random(tokens, hidden)
    eager = clock.kernel(lambda: out + F.linear(x, weight))
    return _linear(clock, "down + residual", out, x, weight, {"residual": out}, eager)


def _linear(
    clock: Clock,
    name: str,
    out: torch.Tensor,
    x: torch.Tensor,
    weight: torch.Tensor,
    options: dict,
    eager: float,
) -> Iterator[Result]:
    """With plain weights, and then with each encoding against those."""

    def measure(weight: Weight, label: str, peers: dict[str, float]) -> Result:
        def launch(kernels: Kernels) -> None:
            kernels.linear(out, x, weight, **options)

        result = Result("linear", label, clock.kernel(lambda: launch(kernels)), peers)
        if tokens <= 64:
            result.bytes = weight.nbytes
        else:
            result.flops = 2 * tokens * math.prod(weight.shape)
            peers["own GEMM"] = clock.kernel(record(clock.device, launch))  # never calls cuBLAS
        return result

    kernels, tokens = Kernels(clock.device), len(x)
    label = f"{name}, {tokens} x {list(weight.shape)}"
    blas = clock.kernel(lambda: F.linear(x, weight))
    yield (plain := measure(weight, label, {"torch": eager, "cuBLAS alone": blas}))
    for encoding in ENCODINGS:
        codes = random_codes(clock, *weight.shape, encoding)
        yield measure(codes, f"{label}, {encoding}", {"bf16": plain.seconds})


def random_codes(clock: Clock, rows: int, depth: int, encoding: Encoding) -> QuantizedMatrix:
    weight = QuantizedMatrix.empty(rows, depth, encoding, clock.device)
    weight.codes.random_(*(-127, 128) if bits_of(encoding) == 8 else (0, 256))
    weight.scales.normal_(std=3e-4)
    return weight


def _dequantize(clock: Clock, rows: int, depth: int, encoding: Encoding) -> Iterator[Result]:
    weight, out = random_codes(clock, rows, depth, encoding), clock.random(rows, depth)
    kernels = Kernels(clock.device)
    ours = clock.kernel(lambda: kernels.dequantize(out, weight))
    peers = {"torch": clock.kernel(lambda: weight.values(out.dtype))}
    name = f"{encoding}, {rows} x {depth}"
    yield Result("dequantize", name, ours, peers, bytes=weight.nbytes + out.nbytes)


def _experts(clock: Clock, name: str, tokens: int, shrink: int) -> Iterator[Result]:
    """Recorded, as in a step. torch takes the chosen experts in turn, after a wait for the host."""
    hidden, inner, count, top_k = MIXTURES[name]
    hidden, inner = hidden // shrink, inner // shrink
    x, out = clock.random(2, tokens, hidden)
    logits = clock.random(tokens, count)
    chosen = len(logits.argsort(dim=1, descending=True, stable=True)[:, :top_k].unique())
    options = {"top_k": top_k, "renormalize": True, "activation": "silu"}

    def measure(weights: list[Weight], label: str, peers: dict[str, float]) -> Result:
        replay = record(clock.device, lambda ops: ops.experts(out, x, logits, *weights, **options))
        result = Result("experts", label, clock.kernel(replay), peers)
        if tokens * top_k <= 64 * count:
            result.bytes = sum(weight.nbytes for weight in weights) * chosen // count
        else:
            result.flops = 6 * tokens * top_k * hidden * inner
        return result

    label, shapes = (
        f"{name}, {tokens} tokens",
        [(count * 2 * inner, hidden), (count * hidden, inner)],
    )
    weights = [clock.random(*shape, std=0.02) for shape in shapes]
    eager = clock.kernel(lambda: reference.experts(x, logits, *weights, **options), repeats=3)
    yield (plain := measure(weights, label, {"torch": eager}))
    codes = [random_codes(clock, *shape, "int4") for shape in shapes]
    yield measure(codes, f"{label}, int4", {"bf16": plain.seconds})
