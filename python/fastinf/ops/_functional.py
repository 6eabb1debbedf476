"""The public ops: each allocates its result and launches on the current stream."""

import math
from typing import overload

import torch
from torch import Tensor

from fastinf.ops._cache import MAX_KEYS, Integers, KvCache, build_table, read_lengths, token_indices
from fastinf.ops._kernels import Kernels
from fastinf.ops._operands import Activation, Norm
from fastinf.ops._rotary import Rotary


@overload
def layer_norm(
    x: Tensor,
    weight: Tensor | None = ...,
    bias: Tensor | None = ...,
    *,
    eps: float = ...,
    input_bias: Tensor | None = ...,
    residual: None = ...,
) -> Tensor: ...
@overload
def layer_norm(
    x: Tensor,
    weight: Tensor | None = ...,
    bias: Tensor | None = ...,
    *,
    eps: float = ...,
    input_bias: Tensor | None = ...,
    residual: Tensor,
) -> tuple[Tensor, Tensor]: ...
def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
    input_bias: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """LayerNorm of ``x + input_bias + residual`` over the last dimension.

    With a residual the result is the pair (normalised, sum), the sum being the next residual.
    """
    return _normalise("layer_norm", x, Norm("layer", weight, bias, eps), input_bias, residual)


@overload
def rms_norm(
    x: Tensor,
    weight: Tensor | None = ...,
    *,
    eps: float = ...,
    offset: bool = ...,
    input_bias: Tensor | None = ...,
    residual: None = ...,
) -> Tensor: ...
@overload
def rms_norm(
    x: Tensor,
    weight: Tensor | None = ...,
    *,
    eps: float = ...,
    offset: bool = ...,
    input_bias: Tensor | None = ...,
    residual: Tensor,
) -> tuple[Tensor, Tensor]: ...
def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    *,
    eps: float = 1e-5,
    offset: bool = False,
    input_bias: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """RMSNorm of ``x + input_bias + residual``, with Gemma's ``1 + weight`` if `offset` is set.

    With a residual the result is the pair (normalised, sum), the sum being the next residual.
    """
    norm = Norm("rms_offset" if offset else "rms", weight, None, eps)
    return _normalise("rms_norm", x, norm, input_bias, residual)


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    norm: Norm | None = None,
    activation: Activation | None = None,
    gated: bool = False,
    residual: Tensor | None = None,
) -> Tensor:
    """``activation(norm(x) @ weight.T + bias) + residual``.

    A gated weight is the gate's rows followed by as many up-projection rows, and the result is
    ``activation(gate) * up + residual``.
    """
    _refuse_gradients("linear", x, weight, bias, norm, residual)
    rows = _as_rows("linear", "x", x)
    _expect_dims("linear", "weight", weight, "features", "depth")
    features = weight.size(0) // 2 if gated else weight.size(0)
    out = x.new_empty(*x.shape[:-1], features)
    Kernels(x.device).linear(
        out.view(len(rows), features),
        rows,
        weight,
        bias,
        norm=norm,
        activation=activation,
        gated=gated,
        residual=_residual_rows("linear", residual, out.shape),
    )
    return out


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: Integers | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    cache: KvCache | None = None,
    rotary: Rotary | None = None,
    window: int | None = None,
    alibi_slopes: Tensor | None = None,
    soft_cap: float | None = None,
    q_norm: Norm | None = None,
    k_norm: Norm | None = None,
) -> Tensor:
    """Self-attention over packed sequences of `lengths` tokens; by default there is just one.

    q and the result are [tokens, heads, head_dim]; k and v are [tokens, kv_heads, head_dim].
    Queries and keys are normalised, then rotated; keys and values then join the cache. Token i of
    a sequence, counting its cached ones, scores key j as
    ``soft_cap * tanh(scale * q.k / soft_cap) - slope * |i - j|``, and sees it if ``j <= i`` when
    causal and ``|i - j| < window``. The default scale is ``head_dim ** -0.5``.
    """
    _refuse_gradients("attention", q, k, v, cache, rotary, alibi_slopes, q_norm, k_norm)
    _expect_dims("attention", "q", q, "tokens", "heads", "head_dim")
    _expect_dims("attention", "k", k, "tokens", "kv_heads", "head_dim")
    (tokens, heads, head_dim), kv_heads = q.shape, k.size(1)
    if kv_heads == 0 or heads % kv_heads:
        raise ValueError(f"attention: q has {heads} heads, expected a multiple of k's {kv_heads}")
    for name, value in (("window", window), ("soft_cap", soft_cap)):
        if value is not None and not value > 0:
            raise ValueError(f"attention: {name} is {value}, expected a positive number or None")
    _expect_type("cache", cache, KvCache)
    _expect_type("rotary", rotary, Rotary)

    kernels = Kernels(q.device)
    rows, cached = read_lengths(lengths, cache, tokens)
    out = q.new_empty(q.shape)
    kernels.attention(
        out.flatten(1),
        q.unflatten(1, (kv_heads, heads // kv_heads)),
        k,
        v,
        build_table(k, rows, cached, cache),
        scale=max(head_dim, 1) ** -0.5 if scale is None else scale,
        causal=causal,
        q_norm=q_norm,
        k_norm=k_norm,
        rotary=None if rotary is None else _rotary_table(kernels, rotary, rows, cached, q.device),
        interleaved=rotary is not None and rotary.interleaved,
        window=window and min(window, MAX_KEYS),
        soft_cap=soft_cap,
        slopes=alibi_slopes,
    )
    return out


def _normalise(
    op: str, x: Tensor, norm: Norm, input_bias: Tensor | None, residual: Tensor | None
) -> Tensor | tuple[Tensor, Tensor]:
    _refuse_gradients(op, x, norm, input_bias, residual)
    rows = _as_rows(op, "x", x)
    out = x.new_empty(x.shape)
    total = None if residual is None else x.new_empty(x.shape)
    Kernels(x.device).norm(
        out.view(rows.shape),
        rows,
        norm,
        input_bias=input_bias,
        residual=_residual_rows(op, residual, x.shape),
        sum=None if total is None else total.view(rows.shape),
    )
    return out if total is None else (out, total)


def _rotary_table(
    kernels: Kernels, rotary: Rotary, rows: list[int], cached: list[int], device: torch.device
) -> Tensor:
    _expect_dims("attention", "rotary.frequencies", rotary.frequencies, "pairs")
    positions = rotary.positions
    if positions is None:
        positions = token_indices(rows, cached).to(device)
    table = torch.empty(sum(rows), 2, len(rotary.frequencies), dtype=torch.float32, device=device)
    kernels.rotary_table(table, positions, rotary.frequencies, rotary.scale)
    return table


def _refuse_gradients(op: str, *operands: object) -> None:
    if torch.is_grad_enabled() and _requires_grad(operands):
        raise RuntimeError(
            f"{op}: an input requires a gradient, and fastinf's kernels have no backward pass: "
            f"call it under torch.no_grad(), or train with fastinf.ops.reference.{op}"
        )


def _requires_grad(operand: object) -> bool:
    if isinstance(operand, tuple):
        return any(map(_requires_grad, operand))
    return isinstance(operand, Tensor) and operand.requires_grad


def _as_rows(op: str, name: str, tensor: Tensor) -> Tensor:
    _expect_tensor(op, name, tensor)
    if tensor.dim() == 0:
        raise ValueError(f"{op}: {name} is a scalar, expected at least one dimension")
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.size(-1))


def _residual_rows(op: str, residual: Tensor | None, shape: torch.Size) -> Tensor | None:
    if residual is None:
        return None
    rows = _as_rows(op, "residual", residual)
    if residual.shape != shape:
        raise ValueError(f"{op}: residual has shape {list(residual.shape)}, expected {list(shape)}")
    return rows


def _expect_dims(op: str, name: str, tensor: Tensor, *dims: str) -> None:
    _expect_tensor(op, name, tensor)
    if tensor.dim() != len(dims):
        raise ValueError(
            f"{op}: {name} has shape {list(tensor.shape)}, expected [{', '.join(dims)}]"
        )


def _expect_tensor(op: str, name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{op}: {name} must be a torch.Tensor, found {type(value).__name__}")


def _expect_type(name: str, value: object, kind: type) -> None:
    if value is not None and not isinstance(value, kind):
        raise TypeError(
            f"attention: {name} must be a fastinf.ops.{kind.__name__}, found {type(value).__name__}"
        )
