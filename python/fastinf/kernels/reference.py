"""A plain PyTorch version of each op, against which the kernels are checked.

These run on any device and in float64 too, and all but `sample` are differentiable. They do not
check their arguments.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from fastinf.kernels import sampling
from fastinf.kernels.cache import Integers, KvCache, read_lengths, token_indices
from fastinf.kernels.lora import LoraTerm
from fastinf.kernels.operands import (
    Activation,
    AttentionOptions,
    ClampedGate,
    DeltaRuleWeights,
    Norm,
    Rotary,
)

ACTIVATIONS: dict[Activation | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "silu": F.silu,
}


def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
    input_bias: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    total = add(x, input_bias, residual)
    out = normalize(total, Norm("layer", weight, bias, eps))
    return out if residual is None else (out, total)


def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    *,
    eps: float = 1e-5,
    offset: bool = False,
    input_bias: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    total = add(x, input_bias, residual)
    out = normalize(total, Norm("rms_offset" if offset else "rms", weight, None, eps))
    return out if residual is None else (out, total)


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
    products = F.linear(normalize(x, norm), weight, bias)
    if gated:
        gate, up = products.tensor_split(2, dim=-1)
        return add(ACTIVATIONS[activation](gate) * up, residual)
    return add(ACTIVATIONS[activation](products), residual)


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
    options = AttentionOptions(scale, causal, window, soft_cap, alibi_slopes, q_norm, k_norm)
    return attend(q, k, v, lengths, options, cache=cache, rotary=rotary)


def attend(
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    lengths: Integers | None,
    options: AttentionOptions,
    *,
    cache: KvCache | None = None,
    rotary: Rotary | None = None,
    gate: Tensor | None = None,
    positions: Tensor | None = None,
) -> Tensor:
    """`attention` with every option of the kernels. Without k and v, the cache has all the keys."""
    rows, cached = read_lengths(lengths, cache, len(q))
    if q.numel() == 0:
        return torch.empty_like(q)
    appends = k is not None and v is not None
    firsts = cached if appends else [old - new for new, old in zip(rows, cached, strict=True)]
    indices = token_indices(rows, firsts).to(q.device)
    if rotary is not None and rotary.positions is None:
        rotary = rotary._replace(positions=indices)
    q = _rotate(normalize(q, options.q_norm), rotary)
    if options.query_scale and positions is not None:
        beta, period = options.query_scale
        factors = 1 + beta * (positions // period).clamp(min=0).double().log1p()
        q = q * factors.to(q.dtype)[:, None, None]
    if k is not None and v is not None:
        k, v = _rotate(normalize(k, options.k_norm), rotary), normalize(v, options.v_norm)
        new = list(zip(k.split(rows), v.split(rows), strict=True))
    else:
        assert cache is not None
        new = [(cache.keys[0, :, :0].transpose(0, 1),) * 2] * len(rows)

    results = []
    sequences = zip(indices.split(rows), q.split(rows), new, strict=True)
    for sequence, (span, queries, (keys, values)) in enumerate(sequences):
        if len(span) == 0:
            continue
        if cache is not None:
            keys, values = _append(cache, sequence, cached[sequence], keys, values)
        weights = _attention_weights(queries, keys, span, options)
        results.append(torch.einsum("hgij,jhd->ihgd", weights, values).flatten(1, 2))
    return torch.cat(results) if gate is None else torch.cat(results) * gate.sigmoid()


def _attention_weights(
    queries: Tensor, keys: Tensor, indices: Tensor, options: AttentionOptions
) -> Tensor:
    """Returns one sequence's softmax, as [kv_heads, group, queries, keys]."""
    count, kv_heads, head_dim = keys.shape
    scores = _widen(torch.einsum("ihgd,jhd->hgij", queries.unflatten(1, (kv_heads, -1)), keys))
    scores = scores * options.scale_for(head_dim)
    distance = indices[:, None] - torch.arange(count, device=keys.device)
    if options.soft_cap is not None:
        scores = options.soft_cap * torch.tanh(scores / options.soft_cap)
    if options.slopes is not None:
        scores = scores - options.slopes.to(scores).view(kv_heads, -1, 1, 1) * distance.abs()
    if options.bias:
        weight, buckets = options.bias
        reach = len(buckets) // 2
        scores = scores + weight.T[:, None, buckets[reach - distance.clamp(-reach, reach)]]
    if options.causal:
        scores = scores.masked_fill(distance < 0, -torch.inf)
    if options.window is not None:
        scores = scores.masked_fill(distance.abs() >= options.window, -torch.inf)
    if options.sinks is not None:
        sinks = options.sinks.to(scores).view(kv_heads, -1, 1, 1)
        scores = torch.cat([scores, sinks.expand(-1, -1, len(queries), 1)], -1)
    return scores.softmax(-1)[..., :count].to(queries.dtype)


def scale(
    x: Tensor, by: Tensor | None = None, factor: float = 1.0, addend: Tensor | None = None
) -> Tensor:
    return add((x if by is None else x * by) * factor, addend)


def experts(
    x: Tensor,
    logits: Tensor,
    into: Tensor,
    down: Tensor,
    *,
    top_k: int,
    renormalize: bool,
    activation: Activation | None,
    clamped_gate: ClampedGate | None = None,
    down_bias: Tensor | None = None,
    scales: Tensor | None = None,
    shared: Tensor | None = None,
    shared_gate: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    count, scores = logits.size(1), _widen(logits)
    chosen = scores.argsort(dim=1, descending=True, stable=True)[:, :top_k]
    if renormalize:
        shares = scores.gather(1, chosen).softmax(1)
    else:
        shares = scores.softmax(1).gather(1, chosen)
    if scales is not None:
        shares = shares * scales[chosen]
    gate_ups, downs = into.chunk(count), down.chunk(count)
    total = torch.zeros_like(_widen(x))
    for expert in chosen.unique().tolist():
        tokens, places = (chosen == expert).nonzero(as_tuple=True)
        if clamped_gate:
            bias, alpha, limit = clamped_gate
            pairs = linear(x[tokens], gate_ups[expert]) + bias[expert]
            gate, up = pairs[:, ::2].clamp(max=limit), pairs[:, 1::2].clamp(-limit, limit)
            inner = gate * (alpha * gate).sigmoid() * (up + 1)
        else:
            inner = linear(x[tokens], gate_ups[expert], activation=activation, gated=True)
        result = add(linear(inner, downs[expert]), None if down_bias is None else down_bias[expert])
        total[tokens] += shares[tokens, places, None] * result
    if shared is not None and shared_gate is not None:
        total = total + _widen(shared_gate).sigmoid() * shared
    return add(total, residual).to(x.dtype)


def sample(
    logits: Tensor,
    draws: Sequence[sampling.Draw],
    noise: Tensor | None = None,
    ties: sampling.Ties = sampling.Ties.LOWEST_IDS,
) -> Tensor:
    """Returns each draw's token, by sorting. Scores are float32, and weights are float64."""
    noises = [None] * len(draws) if noise is None else noise.cpu()
    tokens = [
        _pick(_scores(logits[draw.row].cpu(), draw), draw, row, ties)
        for draw, row in zip(draws, noises, strict=True)
    ]
    return torch.tensor(tokens, dtype=torch.int64, device=logits.device)


def logprobs(logits: Tensor, tokens: Tensor, top: int) -> tuple[Tensor, Tensor]:
    """Returns the log-probabilities of each row's token and its `top` likeliest, and their ids."""
    top_ids = logits.argsort(dim=1, descending=True, stable=True)[:, :top]
    ids = torch.cat([tokens[:, None], top_ids], 1)
    return _widen(logits).log_softmax(1).gather(1, ids), top_ids


def _scores(logits: Tensor, draw: sampling.Draw) -> Tensor:
    scores = logits.to(torch.float32, copy=True)
    if draw.mask is not None:
        bits = np.unpackbits(np.frombuffer(draw.mask, np.uint8), bitorder="little")
        scores[torch.from_numpy(bits[: len(scores)] == 0)] = -torch.inf
    edits = sampling.EDIT.iter_unpack(draw.edits.packed) if draw.edits else ()
    for token, bias, repetition, penalty in edits:
        if 0 <= token < len(scores):
            score = scores[token] + bias
            scores[token] = (score * repetition if score < 0 else score / repetition) - penalty
    return scores


def _pick(scores: Tensor, draw: sampling.Draw, noise: Tensor | None, ties: sampling.Ties) -> int:
    largest = scores.max()
    if largest == -torch.inf:
        return sampling.NOTHING_ALLOWED
    if largest.isnan() or (largest == torch.inf and draw.temperature):
        return sampling.NOT_FINITE
    if not draw.temperature:
        return int(scores.argmax())
    weights = ((scores.double() - largest) / max(draw.temperature, sampling.MIN_TEMPERATURE)).exp()
    tied_score = None
    if draw.top_k or draw.top_p < 1 or draw.min_p or noise is not None:
        ids = scores.argsort(descending=True, stable=True)
        if ties == sampling.Ties.HIGHEST_IDS:
            ids = scores.argsort(stable=True).flip(0)
        if 0 < draw.top_k < len(ids):
            ids = ids[scores[ids] >= scores[ids[draw.top_k - 1]]]
        if draw.top_p < 1:
            mass = weights[ids].cumsum(0)
            kept = 1 + int((mass < draw.top_p * mass[-1]).sum())
            with_equals = int((scores[ids] >= scores[ids[kept - 1]]).sum())
            if ties == sampling.Ties.REPORT and with_equals > kept:
                kept, tied_score = with_equals, scores[ids[kept]]
            ids = ids[:kept]
        ids = ids[weights[ids] >= draw.min_p]
    else:
        count = sampling.BUCKETS
        totals = F.pad(weights, (0, -len(weights) % count)).view(-1, count).sum(0)
        bucket = int((totals / _noise(draw, -1 - torch.arange(count))).argmax())
        ids = torch.arange(bucket, len(weights), count)
    token = ids[(weights[ids] / (_noise(draw, ids) if noise is None else noise[ids])).argmax()]
    return sampling.TIED if scores[token] == tied_score else int(token)


def _noise(draw: sampling.Draw, ids: Tensor) -> Tensor:
    seed = _split_mix(np.array([draw.key], np.uint64), np.array([draw.step], np.uint64))
    bits = _split_mix(seed, ids.numpy().astype(np.uint64))
    return torch.from_numpy(-np.log(((bits >> np.uint64(12)) + 0.5) * 2.0**-52))


def _split_mix(seed: NDArray[np.uint64], index: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Returns output `index` of the generator SplitMix64."""
    bits = seed + (index + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ bits >> np.uint64(shift)) * np.uint64(factor)
    return bits ^ bits >> np.uint64(31)


def delta_rule(
    x: Tensor, weights: DeltaRuleWeights, conv: Tensor, recurrent: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns one sequence's output, and the conv and recurrent states that follow these."""
    (key_heads, key_dim, _), (heads, value_dim, _) = weights.k_conv.shape, weights.v_conv.shape
    qkv, z, b, a = x.split_with_sizes((len(conv), heads * value_dim, heads, heads), 1)
    taps = torch.cat([part.flatten(0, 1) for part in weights[:3]])
    inputs = torch.cat([conv, qkv.T], 1)
    windows = _widen(inputs[:, 1:]).unfold(1, taps.size(1), 1)
    qkv = _widen(F.silu((windows * taps[:, None]).sum(2)).T.to(x.dtype))
    qk = qkv[:, : 2 * key_heads * key_dim].unflatten(1, (2, key_heads, key_dim))
    qk = qk * torch.rsqrt(qk.square().sum(-1, keepdim=True) + 1e-6)
    q, k = qk.repeat_interleave(heads // key_heads, 2).unbind(1)
    v = qkv[:, 2 * key_heads * key_dim :].unflatten(1, (heads, value_dim))
    decay = torch.exp(-_widen(weights.a_log).exp() * F.softplus(_widen(a) + weights.dt_bias))
    beta = _widen(b).sigmoid()

    state, read = recurrent.to(qkv.dtype), []
    for token in range(len(x)):
        state = state * decay[token, :, None, None]
        delta = beta[token, :, None] * (v[token] - torch.einsum("hkv,hk->hv", state, k[token]))
        state = state + k[token, :, :, None] * delta[:, None]
        read.append(torch.einsum("hkv,hk->hv", state, q[token]) * key_dim**-0.5)
    normed = normalize(torch.stack(read), Norm("rms", weights.norm_weight, eps=weights.eps))
    return (normed.flatten(1) * F.silu(_widen(z))).to(x.dtype), inputs[:, len(x) :], state


def _widen(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def add(x: Tensor, *terms: Tensor | None) -> Tensor:
    return sum((term for term in terms if term is not None), _widen(x)).to(x.dtype)


def normalize(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x
    if norm.kind == "layer" and norm.weight is not None and norm.weight.dim() == 2:  # by head
        unit = F.layer_norm(_widen(x), x.shape[-1:], eps=norm.eps)
        return add(unit * norm.weight, norm.bias).to(x.dtype)
    if norm.kind == "layer":
        return F.layer_norm(x, x.shape[-1:], norm.weight, norm.bias, norm.eps)
    wide = _widen(x)
    unit = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + norm.eps)
    if norm.weight is None:
        return unit.to(x.dtype)
    if norm.kind == "rms_fp32":
        return (unit * norm.weight).to(x.dtype)
    if norm.kind == "rms_offset":
        return (unit * (1 + _widen(norm.weight))).to(x.dtype)
    return unit.to(x.dtype) * norm.weight


def rotary_table(rotary: Rotary, dtype: torch.dtype, axes: Tensor | None = None) -> Tensor:
    """Returns each token's scaled cosines and sines, as [tokens, 2, pairs]."""
    assert rotary.positions is not None
    positions = rotary.positions[:, None] if axes is None else rotary.positions[axes].T
    # The angles are float32 in every dtype, as they were when the model was trained.
    angles = (positions.float() * rotary.frequencies.float()).to(dtype)
    return rotary.scale * torch.stack([angles.cos(), angles.sin()], 1)


def _rotate(x: Tensor, rotary: Rotary | None) -> Tensor:
    if rotary is None:
        return x
    out, pairs = _widen(x).clone(), len(rotary.frequencies)
    cos, sin = rotary_table(rotary, out.dtype).split(1, 1)
    if rotary.interleaved:
        first, second = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    else:
        first, second = slice(0, pairs), slice(pairs, 2 * pairs)
    out[..., first] = x[..., first] * cos - x[..., second] * sin
    out[..., second] = x[..., second] * cos + x[..., first] * sin
    return out.to(x.dtype)


def _append(
    cache: KvCache, sequence: int, cached: int, keys: Tensor, values: Tensor
) -> tuple[Tensor, Tensor]:
    """Stores a sequence's new keys and values, and returns them after its cached ones."""
    listed = [sequence] if cache.page_table is None else cache.page_table[sequence]
    token = torch.arange(cached + len(keys), device=keys.device)
    page_size = cache.keys.size(2)
    page, slot = torch.as_tensor(listed, device=keys.device)[token // page_size], token % page_size
    cache.keys[page[cached:], :, slot[cached:]] = keys
    cache.values[page[cached:], :, slot[cached:]] = values
    return cache.keys[page, :, slot], cache.values[page, :, slot]


def lora(
    x: Tensor,
    terms: Sequence[Sequence[LoraTerm]],
    rows: int,
    adapters: Tensor,
    *,
    norm: Norm | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """Returns `bias` plus the update of each token's adapter, computed as PEFT does."""
    x = x if norm is None else normalize(x, norm)
    out = x.new_zeros(len(x), rows) + (0 if bias is None else bias)
    for index, own in enumerate(terms):
        chosen = adapters == index
        for a, b, scale, first in own:
            wide = torch.promote_types(a.dtype, x.dtype)
            update = x[chosen].to(wide) @ a.to(wide).T @ b.to(wide).T * scale
            out[chosen, first : first + len(b)] += update.to(x.dtype)
    return out
