"""The kinds of probe. Each makes small operands for one op, and computes it in two ways."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from fastinf import _C
from fastinf.kernels import reference
from fastinf.kernels.backends import is_gpu
from fastinf.kernels.cache import MIN_PAGE_SIZE, KvCache, build_table, read_lengths, token_indices
from fastinf.kernels.int8_cache import dequantize_heads, quantize_heads
from fastinf.kernels.launch import Kernels, prefers_blas
from fastinf.kernels.operands import (
    AttentionOptions,
    ClampedGate,
    DeltaRuleWeights,
    KvTable,
    Norm,
    NormKind,
    QueryScale,
    RelativeBias,
    Rotary,
    StateTable,
    describe_cache,
    is_aligned,
    sequence_table,
)
from fastinf.kernels.sampling import Draw, DrawTable, ScoreEdits, Ties, build_draw_table, mask_bytes
from fastinf.kernels.weight import Encoding, Weight, bits_of
from fastinf.quant.quantizer import quantize

Operands = dict[str, Any]


class Random:
    """Makes seeded operands on the CPU.

    `signs` asks for inputs of 1 and -1, which survive the CPU kernels' rounding to integers.
    """

    def __init__(self, dtype: torch.dtype, *, signs: bool) -> None:
        self._dtype, self.signs = dtype, signs
        self._generator = torch.Generator().manual_seed(0)

    def normal(self, *shape: int, std: float = 1.0) -> Tensor:
        values = torch.randn(shape, generator=self._generator, dtype=torch.float32)
        return (std * values).to(self._dtype)

    def weight(self, rows: int, depth: int, encoding: Encoding | None) -> Weight:
        matrix = self.normal(rows, depth, std=depth**-0.5)
        return self.encoded(matrix, encoding) if encoding else matrix

    def encoded(self, matrix: Tensor, encoding: Encoding) -> Weight:
        """Returns codes of about the matrix's size. Any 4-bit encoding can hold int4's."""
        if bits_of(encoding) == 8:
            return quantize(matrix, encoding)
        codes = quantize(matrix, "int4")
        scales = codes.scales.half() if encoding == "int4_fp16" else codes.scales
        return replace(codes, scales=scales, encoding=encoding)

    def norm(self, kind: NormKind, width: int) -> Norm:
        bias = self.normal(width, std=0.5) if kind == "layer" else None
        # The epsilon is large, so that a kernel that dropped it would fail.
        return Norm(kind, 1 + self.normal(width, std=0.3), bias, eps=0.05)


@dataclass(frozen=True)
class Probe(ABC):
    """One small test of an op.

    Dispatch sees a GPU of `sm_count` SMs, whatever the real one has, so that tiny shapes fill it.
    """

    sm_count: int = field(default=1, kw_only=True, repr=False)

    @property
    @abstractmethod
    def op(self) -> str:
        """The row of `fastinf-report` that this probe counts for."""

    def applies_to(self, backend: _C.Backend, dtype: torch.dtype) -> bool:
        return True

    @abstractmethod
    def operands(self, random: Random) -> Operands:
        """Makes the arguments. In a recording, an earlier kernel writes the matrix "x"."""

    @abstractmethod
    def expected(self, given: Operands) -> list[Tensor]:
        """Computes the results in PyTorch. Quantised weights arrive as floats."""

    @abstractmethod
    def launch(self, kernels: Kernels, given: Operands) -> list[Tensor]:
        """Launches the kernels, and returns the tensors that they will write."""


@dataclass(frozen=True)
class Embed(Probe):
    encoding: Encoding | None = None
    op = "embed"

    def operands(self, random: Random) -> Operands:
        x, positions = random.normal(2, 5, 40, std=0.2)
        codes = {"words": random.encoded(x, self.encoding)} if self.encoding else {}
        ids = torch.tensor([4, 0, 2])
        return {"x": x, **codes, "ids": ids, "positions": positions, "position_ids": 4 - ids}

    def expected(self, given: Operands) -> list[Tensor]:
        words = given["words" if self.encoding else "x"]
        return [1.5 * words[given["ids"]] + given["positions"][given["position_ids"]]]

    def launch(self, kernels: Kernels, given: Operands) -> list[Tensor]:
        x, ids = given.pop("x"), given.pop("ids")
        out = poisoned(x, 3, 40)
        kernels.embed(out, given.pop("words", x), ids, scale=1.5, **given)
        return [out]


@dataclass(frozen=True)
class Normalize(Probe):
    kind: NormKind
    width: int

    @property
    def op(self) -> str:
        return "layer_norm" if self.kind == "layer" else "rms_norm"

    def operands(self, random: Random) -> Operands:
        x, residual = random.normal(2, 2, self.width)
        norm, bias = random.norm(self.kind, self.width), random.normal(self.width)
        return {"x": x, "norm": norm, "input_bias": bias, "residual": residual}

    def expected(self, given: Operands) -> list[Tensor]:
        total = reference.add(given["x"], given["input_bias"], given["residual"])
        return [reference.normalize(total, given["norm"]), total]

    def launch(self, kernels: Kernels, given: Operands) -> list[Tensor]:
        out, total = poisoned(given["x"], 2, 2, self.width)
        kernels.norm(out, sum=total, **given)
        return [out, total]


@dataclass(frozen=True)
class Linear(Probe):
    """A product with a norm before it, and a bias, an activation and a residual after it."""

    tokens: int
    rows: int
    depth: int
    encoding: Encoding | None = None
    gated: bool = False
    norm: NormKind | None = "rms"

    @property
    def op(self) -> str:
        return f"linear_int{bits_of(self.encoding)}" if self.encoding else "linear"

    def applies_to(self, backend: _C.Backend, dtype: torch.dtype) -> bool:
        return not prefers_blas(backend, dtype, self.encoding, self.tokens, self.rows, self.depth)

    def operands(self, random: Random) -> Operands:
        x = random.normal(self.tokens, self.depth)
        norm = random.norm(self.norm, self.depth) if self.norm else None
        if self.encoding and random.signs:
            x, norm = x.sign(), None
        return {
            "x": x,
            "weight": random.weight(self.rows, self.depth, self.encoding),
            "bias": random.normal(self.rows),
            "norm": norm,
            "activation": "silu" if self.gated else "gelu",
            "gated": self.gated,
            "residual": random.normal(self.tokens, self.rows // (1 + self.gated)),
        }

    def expected(self, given: Operands) -> list[Tensor]:
        return [reference.linear(**given)]

    def launch(self, kernels: Kernels, given: Operands) -> list[Tensor]:
        out = poisoned(given["x"], *given["residual"].shape)
        kernels.linear(out, **given)
        return [out]


@dataclass(frozen=True)
class Epilogue(Probe):
    features: int
    op = "epilogue"

    def operands(self, random: Random) -> Operands:
        x, bias = random.normal(2, 2 * self.features), random.normal(2 * self.features)
        return {"x": x, "bias": bias, "residual": random.normal(2, self.features)}

    def expected(self, given: Operands) -> list[Tensor]:
        gate, up = (given["x"] + given["bias"]).chunk(2, 1)
        return [torch.nn.functional.silu(gate) * up + given["residual"]]

    def launch(self, kernels: Kernels, given: Operands) -> list[Tensor]:
        out = poisoned(given["x"], 2, self.features)
        kernels.epilogue(out, given["x"], given["bias"], "silu", True, given["residual"])
        return [out]


@dataclass(frozen=True)
class Scale(Probe):
    width: int
    op = "scale"

    def operands(self, random: Random) -> Operands:
        x, addend = random.normal(2, 2, self.width)
        return {"x": x, "by": random.normal(self.width), "factor": 0.3, "addend": addend}

    def expected(self, given: Operands) -> list[Tensor]:
        return [reference.scale(**given)]

    def launch(self, kernels: Kernels, given: Operands) -> list[Tensor]:
        out = poisoned(given["x"], 2, self.width)
        kernels.scale(out, **given)
        return [out]


@dataclass(frozen=True)
class Dequantize(Probe):
    encoding: Encoding
    op = "dequantize"

    def operands(self, random: Random) -> Operands:
        return {"x": random.normal(1, 8), "weight": random.weight(5, 72, self.encoding)}

    def expected(self, given: Operands) -> list[Tensor]:
        return [given["weight"]]

    def launch(self, kernels: Kernels, given: Operands) -> list[Tensor]:
        out = poisoned(given["x"], *given["weight"].shape)
        kernels.dequantize(out, given["weight"])
        return [out]


@dataclass(frozen=True)
class Experts(Probe):
    """Each token chooses two of three experts."""

    tokens: int
    encoding: Encoding | None = None
    hidden: int = 32
    clamped: bool = False  # gpt-oss's gate, with biases and scales
    op = "experts"

    def applies_to(self, backend: _C.Backend, dtype: torch.dtype) -> bool:
        # With quantised weights the CPU rounds activations to integers; the reference does not.
        return is_gpu(backend) or self.encoding is None

    def operands(self, random: Random) -> Operands:
        x, shared, residual = random.normal(3, self.tokens, self.hidden)
        extras: Operands = {}
        if self.clamped:
            extras["clamped_gate"] = ClampedGate(random.normal(3, 2 * 16), 1.702, 1.0)
            extras |= {"down_bias": random.normal(3, self.hidden), "scales": random.normal(3)}
        return extras | {
            "x": x,
            "logits": random.normal(self.tokens, 3),
            "into": random.weight(3 * 2 * 16, self.hidden, self.encoding),
            "down": random.weight(3 * self.hidden, 16, self.encoding),
            "top_k": 2,
            "renormalize": True,
            "activation": "silu",
            "shared": shared,
            "shared_gate": random.normal(self.tokens, 1),
            "residual": residual,
        }

    def expected(self, given: Operands) -> list[Tensor]:
        return [reference.experts(**given)]

    def launch(self, kernels: Kernels, given: Operands) -> list[Tensor]:
        out = poisoned(given["x"], self.tokens, self.hidden)
        kernels.experts(out, **given)
        return [out]


@dataclass(frozen=True)
class RotaryTable(Probe):
    multi_axis: bool = False
    op = "rotary_table"

    def operands(self, random: Random) -> Operands:
        positions, axes = torch.tensor([0, 3, 100_000]), None
        if self.multi_axis:
            positions, axes = torch.stack([positions, positions // 2]), torch.arange(20).int() % 2
        return {"x": random.normal(1, 8), "rotary": _rotary(20, positions), "axes": axes}

    def expected(self, given: Operands) -> list[Tensor]:
        wide = torch.promote_types(given["x"].dtype, torch.float32)
        return [reference.rotary_table(given["rotary"], wide, given["axes"])]

    def launch(self, kernels: Kernels, given: Operands) -> list[Tensor]:
        frequencies, _, scale, positions = given["rotary"]
        table = poisoned(frequencies, 3, 2, 20)
        kernels.rotary_table(table, positions, frequencies, scale, given["axes"])
        return [table]


@dataclass(frozen=True)
class Attention(Probe):
    """Two query heads on one KV head, for sequences of `rows` new and `cached` old tokens.

    Without `cached` it is an encoder's: no cache, no rotation and no causal mask. `biased` adds a
    window, a soft cap, ALiBi, sinks, a query scale, a value norm and a gate.
    """

    head_dim: int
    rows: tuple[int, ...]
    cached: tuple[int, ...] = ()
    paged: bool = False
    interleaved: bool = False
    biased: bool = False
    op = "attention"

    def operands(self, random: Random) -> Operands:
        x, dim = random.normal(sum(self.rows), 4 * self.head_dim), self.head_dim
        if not self.cached:
            return {"x": x}
        count = len(self.rows)
        slots = max(map(sum, zip(self.rows, self.cached, strict=True)))
        shape, page_table = (count, 1, slots, dim), None
        if self.paged:
            pages = count * -(-slots // MIN_PAGE_SIZE)
            shape = (pages, 1, MIN_PAGE_SIZE, dim)
            page_table = torch.arange(pages).flip(0).view(-1, count).T.tolist()
        cache = KvCache(random.normal(*shape), random.normal(*shape), [*self.cached], page_table)
        # Rotary halves that are whole 16-byte chunks take a kernel of their own, so make them so.
        pairs = dim // 2 if self.interleaved else dim // 16 * 8
        rotary = _rotary(pairs, token_indices([*self.rows], [*self.cached]), self.interleaved)
        given: Operands = {"x": x, "cache": cache, "rotary": rotary}
        given["angles"] = reference.rotary_table(rotary, torch.float32) if pairs else None
        given |= {"q_norm": random.norm("rms", dim), "k_norm": random.norm("rms", dim)}
        if self.biased:
            slopes = torch.tensor([1 / 4, 1 / 16], dtype=torch.float32)
            given |= {"window": 18, "soft_cap": 4.0, "slopes": slopes}
            given |= {"sinks": random.normal(2), "v_norm": random.norm("rms", dim)}
            given |= {"positions": rotary.positions, "gate": random.normal(len(x), 2, dim)}
        return given

    def expected(self, given: Operands) -> list[Tensor]:
        cache, rotary = given.get("cache"), given.get("rotary")
        extras: Operands = {name: given.get(name) for name in ("gate", "positions")}
        (q, k, v), options = self._split(given["x"]), self._options(given)
        out = reference.attend(q, k, v, self.rows, options, cache=cache, rotary=rotary, **extras)
        return [out.flatten(1), *(cache or ())[:2]]

    def launch(self, kernels: Kernels, given: Operands) -> list[Tensor]:
        x, cache = given["x"], given.get("cache")
        (q, k, v), out = self._split(x), poisoned(x, len(x), 2 * self.head_dim)
        table = build_table(k, *read_lengths(self.rows, cache, len(x)), cache)
        extras = (
            {"gate": given["gate"][:, None], "positions": given["positions"]} if self.biased else {}
        )
        kernels.attention(
            out, q[:, None], k, v, table, self._options(given), given.get("angles"), **extras
        )
        return [out, *(cache or ())[:2]]

    def _options(self, given: Operands) -> AttentionOptions:
        return AttentionOptions(
            causal=bool(self.cached),
            interleaved=self.interleaved,
            query_scale=QueryScale(0.25, 8) if self.biased else None,
            **{name: given[name] for name in AttentionOptions._fields if name in given},
        )

    def _split(self, x: Tensor) -> tuple[Tensor, ...]:
        return x.view(len(x), 4, self.head_dim).split_with_sizes((2, 1, 1), 1)


@dataclass(frozen=True)
class CachedAttention(Probe):
    """Queries alone, on 40 keys that the cache holds. Narrow heads have a relative bias.

    `per_token` takes the keys in turn from the cache's two rows, as a beam may.
    """

    head_dim: int
    rows: int
    per_token: bool = False
    op = "attention"

    def operands(self, random: Random) -> Operands:
        keys, values = random.normal(2, 2, 1, 40, self.head_dim)
        origins = torch.arange(40, dtype=torch.int32) % (1 + self.per_token)
        bias = RelativeBias(random.normal(5, 1), torch.arange(41, dtype=torch.int32) % 5)
        x = random.normal(self.rows, self.head_dim)
        return {
            "x": x,
            "keys": keys,
            "values": values,
            "origins": origins,
            "bias": bias if self.head_dim <= 128 else None,
        }

    def expected(self, given: Operands) -> list[Tensor]:
        held = (given[name][given["origins"], 0, range(40)] for name in ("keys", "values"))
        keys, values = (tensor[None, None] for tensor in held)
        options, cache = AttentionOptions(bias=given["bias"]), KvCache(keys, values, [40])
        out = reference.attend(given["x"][:, None], None, None, None, options, cache=cache)
        return [out[:, 0], given["keys"], given["values"]]

    def launch(self, kernels: Kernels, given: Operands) -> list[Tensor]:
        x, keys, values = given["x"], given["keys"], given["values"]
        sequences = torch.tensor(sequence_table([self.rows], 40 - self.rows), dtype=torch.int32)
        entry = torch.tensor(describe_cache(keys, values))
        table = KvTable(
            sequences.to(x.device), self.rows, entry.to(x.device), is_aligned(keys, values)
        )
        if self.per_token:
            table = table._replace(pages=given["origins"][None], per_token=True)
        out = poisoned(x, *x.shape)
        kernels.attention(
            out, x[:, None, None], None, None, table, AttentionOptions(bias=given["bias"])
        )
        return [out, keys, values]  # the table has only their addresses, and they must not change


@dataclass(frozen=True)
class Int8Cache(Probe):
    """The last `rows` of 40 tokens, on an int8 cache. Every head is one that codes hold exactly."""

    head_dim: int
    rows: int
    op = "attention"

    def operands(self, random: Random) -> Operands:
        codes = (40 * random.normal(2, 40, 1, self.head_dim)).round().clamp(-127, 127)
        codes[..., 0] = 127
        heads = codes / 2 ** (5 + torch.arange(40) % 3).view(40, 1, 1)
        return {"x": random.normal(self.rows, 2 * self.head_dim), "heads": heads}

    def expected(self, given: Operands) -> list[Tensor]:
        keys, values = held = given["heads"].transpose(1, 2)[:, None]
        cache, options = KvCache(keys, values, [40]), AttentionOptions(causal=True)
        q = given["x"].view(self.rows, 2, -1)
        return [reference.attend(q, None, None, None, options, cache=cache), held]

    def launch(self, kernels: Kernels, given: Operands) -> list[Tensor]:
        q, heads, cached = given["x"].view(self.rows, 2, -1), given["heads"], 40 - self.rows
        stored = quantize_heads(heads).transpose(1, 2)[:, None]
        stored[..., cached:, :] = 0
        sequences = torch.tensor(sequence_table([self.rows], cached), dtype=torch.int32)
        entry = torch.tensor(describe_cache(*stored))
        table = KvTable(sequences.to(q.device), self.rows, entry.to(q.device), cache_int8=True)
        out, held = poisoned(q, *q.shape), poisoned(q, 2, 1, 1, 40, self.head_dim)
        k, v = heads[:, cached:]
        kernels.attention(out.flatten(1), q[:, None], k, v, table, AttentionOptions(causal=True))
        kernels.call(lambda: held.copy_(dequantize_heads(stored, self.head_dim)))
        return [out, held]


@dataclass(frozen=True)
class DeltaRule(Probe):
    """Two value heads on one key head: a new sequence of `rows` tokens, and one that goes on."""

    head_dim: int
    rows: int
    op = "delta_rule"

    def operands(self, random: Random) -> Operands:
        dim = self.head_dim
        q, k, v = random.normal(4, dim, 4, std=0.5).split_with_sizes((1, 1, 2))
        a_log, dt_bias = random.normal(2, 2) - 1
        return {
            "x": random.normal(self.rows + 1, 6 * dim + 4),
            "weights": DeltaRuleWeights(q, k, v, a_log, dt_bias, random.normal(dim), 0.05),
            "conv": random.normal(2, 4 * dim, 4),
            "recurrent": random.normal(2, 2, dim, dim).float(),
        }

    def expected(self, given: Operands) -> list[Tensor]:
        x, weights, conv, recurrent = given.values()
        new = reference.delta_rule(x[:-1], weights, 0 * conv[1], 0 * recurrent[1])
        old = reference.delta_rule(x[-1:], weights, conv[0], recurrent[0])
        return [torch.cat([new[0], old[0]]), *map(torch.stack, zip(old[1:], new[1:], strict=True))]

    def launch(self, kernels: Kernels, given: Operands) -> list[Tensor]:
        x, weights, *states = given.values()
        out = poisoned(x, len(x), 2 * self.head_dim)
        sequences = torch.tensor(sequence_table([self.rows, 1], [0, 9]), dtype=torch.int32)
        addresses = torch.tensor([state.data_ptr() for state in states])
        slots = torch.tensor([1, 0], dtype=torch.int32)
        sequences, addresses, slots = (t.to(x.device) for t in (sequences, addresses, slots))
        kernels.delta_rule(out, x, weights, StateTable(sequences, self.rows, addresses, slots))
        return [out, *states]


@dataclass(frozen=True)
class Advance(Probe):
    """A generation's second step for three rows: one goes on, one stops, one had stopped."""

    op = "advance"

    def operands(self, random: Random) -> Operands:
        x = random.normal(3, 1100)
        x[1, 1090] = x[1, 1095] = 9  # the first of equals wins
        return {
            "x": x,
            "tokens": torch.tensor([-1, -1, -1]),
            "positions": torch.tensor([5, 6, 7]),
            "sequences": torch.arange(12, dtype=torch.int32).view(3, 4),
            "lengths": torch.tensor([0, 0, 1], dtype=torch.int32),
            "history": torch.full((3, 3), -1),
            "stop_ids": torch.tensor([1100, 1090]),
        }

    def expected(self, given: Operands) -> list[Tensor]:
        scores, tokens, positions, sequences, lengths, history, _ = given.values()
        tokens[:2], tokens[2] = scores[:2].argmax(1), 4
        history[:, 1], lengths[1] = tokens, 2
        sequences[:, 2] += 1
        return [tokens, positions + 1, sequences, lengths, history]

    def launch(self, kernels: Kernels, given: Operands) -> list[Tensor]:
        kernels.advance(given.pop("x"), step=1, pad_id=4, **given)
        return list(given.values())[:-1]


@dataclass(frozen=True)
class Sample(Probe):
    """A draw of each kind, from rows that take two warps; or, if `greedy`, no table of draws.

    Each is drawn again as `generate` would: with given noise, and the highest ids among ties.
    """

    greedy: bool = False
    op = "sample"

    def operands(self, random: Random) -> Operands:
        x = random.normal(2, 1100, std=2)
        x[1, 1090] = x[1, 1095] = 9  # the first of equals wins
        return {"x": x, "noise": random.normal(len(self._draws()), 1100).abs() + 0.01}

    def expected(self, given: Operands) -> list[Tensor]:
        options = [(None, Ties.LOWEST_IDS), (given["noise"].float(), Ties.HIGHEST_IDS)]
        options = options[: 1 if self.greedy else 2]
        return [reference.sample(given["x"], self._draws(), *option) for option in options]

    def launch(self, kernels: Kernels, given: Operands) -> list[Tensor]:
        x, draws = given["x"], self._draws()
        tables: list[DrawTable | None] = [None]
        if not self.greedy:
            table = build_draw_table(draws, x)
            tables = [table, table._replace(noise=given["noise"].float(), ties=Ties.HIGHEST_IDS)]
        outputs = [torch.full((len(draws),), -1).to(x.device) for _ in tables]
        for tokens, one in zip(outputs, tables, strict=True):
            kernels.sample(tokens, x, one)
        return outputs

    def _draws(self) -> list[Draw]:
        if self.greedy:
            return [Draw(0), Draw(1)]
        edits = ScoreEdits()
        edits.set(1090, bias=1, repetition=1.1, penalty=0.5)
        return [
            Draw(1, edits=edits),
            Draw(1, mask=b"\x55" * mask_bytes(1100)),
            Draw(0, key=1, step=2, temperature=2),
            Draw(0, key=2**63, temperature=3, top_k=40, top_p=0.7),
            Draw(0, key=3, temperature=3, min_p=0.3),
            Draw(1, key=4, temperature=1, top_k=2, top_p=0.4),  # keeps one of two equals
        ]


@dataclass(frozen=True)
class Logprobs(Probe):
    op = "logprobs"

    def operands(self, random: Random) -> Operands:
        x = random.normal(2, 1100, std=2)
        return {"x": x, "tokens": torch.tensor([1099, 3]), "rows": torch.tensor([1, 0])}

    def expected(self, given: Operands) -> list[Tensor]:
        return list(reference.logprobs(given["x"][given["rows"]], given["tokens"], 3))

    def launch(self, kernels: Kernels, given: Operands) -> list[Tensor]:
        x = given.pop("x")
        out = torch.full((2, 4), torch.nan, dtype=torch.float32).to(x.device)
        top_ids = torch.full((2, 3), -1).to(x.device)
        kernels.logprobs(out, top_ids, x, **given)
        return [out, top_ids]


def poisoned(like: Tensor, *shape: int) -> Tensor:
    """Returns NaNs with `like`'s dtype and device. Copying them there loads no GPU kernel."""
    return torch.full(shape, torch.nan, dtype=like.dtype).to(like.device)


def _rotary(pairs: int, positions: Tensor, interleaved: bool = False) -> Rotary:
    return Rotary(torch.logspace(0, -3, pairs, dtype=torch.float32), interleaved, 0.75, positions)
