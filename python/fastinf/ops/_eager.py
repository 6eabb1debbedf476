"""The public ops on real tensors: each allocates its result and launches on the current stream."""

import math
import operator
from typing import Any

import torch
from torch import Tensor

from fastinf.kernels.cache import Integers, KvCache, build_table, read_lengths, token_indices
from fastinf.kernels.checks import as_flag, as_number, expect_dims, expect_readable, expect_tensor
from fastinf.kernels.launch import Kernels
from fastinf.kernels.operands import MAX_KEYS, AttentionOptions, Norm, Rotary

# The least and largest soft cap: kernels take its reciprocal in float32. A larger one is clamped.
SOFT_CAPS = (1e-30, 1e30)


def normalize(
    op: str, x: Tensor, norm: Norm, input_bias: Tensor | None, residual: Tensor | None
) -> Tensor | tuple[Tensor, Tensor]:
    expect_readable(
        op, x=x, weight=norm.weight, bias=norm.bias, input_bias=input_bias, residual=residual
    )
    as_number(op, "eps", norm.eps)
    rows = _as_rows(op, "x", x)
    out = x.new_empty(x.shape)
    if residual is None:
        Kernels(x.device).norm(out.view(rows.shape), rows, norm, input_bias=input_bias)
        return out
    total = x.new_empty(x.shape)
    added = {"residual": _as_rows(op, "residual", residual, x.shape), "sum": total.view(rows.shape)}
    Kernels(x.device).norm(out.view(rows.shape), rows, norm, input_bias=input_bias, **added)
    return out, total


def linear(x: Tensor, weight: Tensor, gated: bool, residual: Tensor | None, **rest: Any) -> Tensor:
    """Checks and reshapes the operands. `rest` goes to `Kernels.linear` as it is."""
    expect_readable("linear", x=x, weight=weight, residual=residual, **rest)
    rows = _as_rows("linear", "x", x)
    expect_dims("linear", "weight", weight, "features", "depth")
    if rest["bias"] is not None:  # the kernels would also take one for each token
        expect_dims("linear", "bias", rest["bias"], "features")
    gated = as_flag("linear", "gated", gated)
    features = weight.size(0) // 2 if gated else weight.size(0)
    out = x.new_empty(*x.shape[:-1], features)
    if residual is not None:
        residual = _as_rows("linear", "residual", residual, out.shape)
    out_rows = out.view(len(rows), features)
    Kernels(x.device).linear(out_rows, rows, weight, gated=gated, residual=residual, **rest)
    return out


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: Integers | None,
    cache: KvCache | None,
    rotary: Rotary | None,
    options: AttentionOptions,
) -> Tensor:
    op = "attention"
    expect_readable(op, q=q, k=k, v=v, cache=cache, rotary=rotary, alibi_slopes=options.slopes)
    expect_readable(op, q_norm=options.q_norm, k_norm=options.k_norm)
    expect_dims(op, "q", q, "tokens", "heads", "head_dim")
    expect_dims(op, "k", k, "tokens", "kv_heads", "head_dim")
    expect_tensor(op, "v", v)
    (tokens, heads, _), kv_heads = q.shape, k.size(1)
    if kv_heads == 0 or heads % kv_heads:
        raise ValueError(f"attention: q has {heads} heads, expected a multiple of k's {kv_heads}")

    kernels = Kernels(q.device)
    rows, cached = read_lengths(lengths, cache, tokens)
    table = build_table(k, rows, cached, cache)
    if cache is not None:
        q, k, v = _unaliased(cache, q, k, v)
    out = q.new_empty(q.shape)
    options = _read_options(options, rotary)
    angles = None if rotary is None else _rotary_table(kernels, rotary, rows, cached, q.device)
    grouped = q.unflatten(1, (kv_heads, heads // kv_heads))
    kernels.attention(out.flatten(1), grouped, k, v, table, options, angles)
    if cache is not None:
        torch.autograd.graph.increment_version((cache.keys, cache.values))
    return out


def _unaliased(cache: KvCache, *tensors: Tensor) -> list[Tensor]:
    """Returns the tensors, cloning any in the cache's memory, which the append could overwrite."""
    written = {cache.keys.untyped_storage().data_ptr(), cache.values.untyped_storage().data_ptr()}
    return [t.clone() if t.untyped_storage().data_ptr() in written else t for t in tensors]


def _read_options(given: AttentionOptions, rotary: Rotary | None) -> AttentionOptions:
    """Returns the caller's options as the plain numbers and flags that the kernels take."""
    op = "attention"
    return given._replace(
        scale=None if given.scale is None else as_number(op, "scale", given.scale),
        causal=as_flag(op, "causal", given.causal),
        window=None if given.window is None else _read_window(given.window),
        soft_cap=None if given.soft_cap is None else _read_soft_cap(given.soft_cap),
        interleaved=rotary is not None and as_flag(op, "rotary.interleaved", rotary.interleaved),
    )


def _read_window(window: Any) -> int:
    size = as_number("attention", "window", window)
    if not size > 0:
        raise ValueError(f"attention: window is {window}, expected a positive number or None")
    try:
        return MAX_KEYS if size > MAX_KEYS else operator.index(window)
    except TypeError as error:
        raise TypeError(f"attention: window must be an integer ({error})") from None


def _read_soft_cap(soft_cap: Any) -> float:
    cap, (least, most) = as_number("attention", "soft_cap", soft_cap), SOFT_CAPS
    if not least <= cap < math.inf:
        raise ValueError(
            f"attention: soft_cap is {soft_cap}, expected a finite number from {least}, or None"
        )
    return min(cap, most)


def _rotary_table(
    kernels: Kernels, rotary: Rotary, rows: list[int], cached: list[int], device: torch.device
) -> Tensor:
    expect_dims("attention", "rotary.frequencies", rotary.frequencies, "pairs")
    scale = as_number("attention", "rotary.scale", rotary.scale)
    if not abs(scale) <= 2**56:  # a float32 score is multiplied by its square
        raise ValueError(f"attention: rotary.scale is {scale:g}, expected a magnitude up to 2^56")
    positions = rotary.positions
    if positions is None:
        positions = token_indices(rows, cached).to(device)
    table = torch.empty(sum(rows), 2, len(rotary.frequencies), dtype=torch.float32, device=device)
    kernels.rotary_table(table, positions, rotary.frequencies, scale)
    return table


def _as_rows(op: str, name: str, tensor: Tensor, shape: torch.Size | None = None) -> Tensor:
    """Returns the tensor as a matrix, after checking that it has `shape`, if one is given."""
    expect_tensor(op, name, tensor)
    if tensor.dim() == 0:
        raise ValueError(f"{op}: {name} is a scalar, expected at least one dimension")
    if shape is not None and tensor.shape != shape:
        raise ValueError(f"{op}: {name} has shape {list(tensor.shape)}, expected {list(shape)}")
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.size(-1))
