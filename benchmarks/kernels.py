"""Each kernel beside torch's eager ops, cuBLAS and SDPA, in bf16 and in real models' shapes."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F

from benchmarks.timing import Clock, Result
from fastinf import ops
from fastinf.ops._kernels import Kernels, record
from fastinf.ops._operands import KvTable, describe_cache


def measure_kernels(clock: Clock) -> Iterator[Result]:
    shrink = 64 if clock.toy else 1
    for width in (2048, 4096, 8192):
        for kind in ("rms", "layer"):
            yield _norm(clock, kind, 8192 // shrink, width // shrink)
    for tokens in (1, 16, 130) if clock.toy else (1, 16, 64, 256, 2048):
        yield _gate_up(clock, tokens, 4096 // shrink, 14336 // shrink)
        yield _down(clock, tokens, 14336 // shrink, 4096 // shrink)
    for batch, keys, head_dim in (
        (1, 1024, 128),
        (1, 32768, 64),
        (1, 32768, 128),
        (1, 131072, 128),
        (16, 2048, 128),
        (16, 32768, 128),
    ):
        yield _decode_attention(clock, batch, keys // shrink**2 + clock.toy, head_dim)
    for tokens, head_dim in ((512, 128), (2048, 64), (2048, 128), (8192, 128)):
        yield _prefill_attention(clock, tokens // shrink, head_dim)


def _norm(clock: Clock, kind: str, rows: int, width: int) -> Result:
    x, weight, bias = clock.random(rows, width), clock.random(width), clock.random(width)
    if kind == "rms":
        ours = clock.kernel(lambda: ops.rms_norm(x, weight))
        eager = clock.kernel(lambda: F.rms_norm(x, (width,), weight, 1e-5))
    else:
        ours = clock.kernel(lambda: ops.layer_norm(x, weight, bias))
        eager = clock.kernel(lambda: F.layer_norm(x, (width,), weight, bias))
    return Result("norm", f"{kind}, {rows} x {width}", ours, {"torch": eager}, bytes=2 * x.nbytes)


def _gate_up(clock: Clock, tokens: int, hidden: int, inner: int) -> Result:
    norm = ops.Norm("rms", clock.random(hidden))
    x, weight = clock.random(tokens, hidden), clock.random(2 * inner, hidden, std=0.02)

    def eager() -> torch.Tensor:
        gate, up = F.linear(F.rms_norm(x, (hidden,), norm.weight, norm.eps), weight).chunk(2, -1)
        return F.silu(gate) * up

    out = clock.random(tokens, inner)
    options = {"norm": norm, "activation": "silu", "gated": True}
    return _linear(clock, "norm + gate/up", out, x, weight, options, clock.kernel(eager))


def _down(clock: Clock, tokens: int, inner: int, hidden: int) -> Result:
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
) -> Result:
    def launch(kernels: Kernels) -> None:
        kernels.linear(out, x, weight, **options)

    kernels, tokens = Kernels(clock.device), len(x)
    peers = {"torch": eager, "cuBLAS alone": clock.kernel(lambda: F.linear(x, weight))}
    ours = clock.kernel(lambda: launch(kernels))
    result = Result("linear", f"{name}, {tokens} x {list(weight.shape)}", ours, peers)
    if tokens <= 64:
        result.bytes = weight.nbytes
    else:
        result.flops = 2 * tokens * weight.numel()
        peers["own GEMM"] = clock.kernel(record(clock.device, launch))  # which never calls cuBLAS
    return result


KV_HEADS, GROUP = 8, 4


def _attention(
    clock: Clock, batch: int, rows: int, cached: int, head_dim: int
) -> tuple[float, float]:
    """Ours rotates and appends as well; SDPA only attends."""
    tokens, device = batch * rows, clock.device
    q = clock.random(tokens, KV_HEADS, GROUP, head_dim)
    k, v = clock.random(2, tokens, KV_HEADS, head_dim)
    keys, values = clock.random(2, batch, KV_HEADS, cached + rows, head_dim)
    sequences = [[s * rows, rows, cached, 0] for s in range(batch)]
    table = KvTable(
        torch.tensor(sequences, dtype=torch.int32, device=device),
        rows,
        torch.tensor(describe_cache(keys, values), device=device),
        cache_aligned=True,
        fresh_rows=() if cached else [rows] * batch,
    )
    rotary = torch.rand(tokens, 2, head_dim // 2, device=device)
    out, kernels = clock.random(tokens, KV_HEADS * GROUP * head_dim), Kernels(device)
    ours = clock.kernel(
        lambda: kernels.attention(
            out, q, k, v, table, scale=head_dim**-0.5, causal=True, rotary=rotary
        )
    )
    queries = q.view(batch, rows, -1, head_dim).transpose(1, 2)
    sdpa = clock.kernel(
        lambda: F.scaled_dot_product_attention(
            queries, keys, values, is_causal=rows > 1, enable_gqa=True
        )
    )
    return ours, sdpa


def _decode_attention(clock: Clock, batch: int, keys: int, head_dim: int) -> Result:
    ours, sdpa = _attention(clock, batch, 1, keys - 1, head_dim)
    name = f"batch {batch}, {keys} keys, head {head_dim}"
    size = 2 * batch * KV_HEADS * keys * head_dim * torch.bfloat16.itemsize
    return Result("decode attention", name, ours, {"SDPA": sdpa}, bytes=size)


def _prefill_attention(clock: Clock, tokens: int, head_dim: int) -> Result:
    ours, sdpa = _attention(clock, 1, tokens, 0, head_dim)
    flops = 2 * tokens * tokens * KV_HEADS * GROUP * head_dim  # the causal half of two products
    name = f"causal, {tokens} tokens, head {head_dim}"
    return Result("prefill attention", name, ours, {"SDPA": sdpa}, flops=flops)
