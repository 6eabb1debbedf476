"""Which probes to run for a model.

Together they reach every kernel instantiation that a model can dispatch to, which
tests/ops/test_probes.py checks. A probe of one kernel comes before those that launch it among
others, so that the first failure names the right kernel.
"""

from collections.abc import Collection, Iterator
from functools import partial

from fastinf.kernels.int8_cache import MAX_HEAD_DIM
from fastinf.kernels.weight import ENCODINGS, Encoding
from fastinf.probes import adapter_cases, cases
from fastinf.probes.cases import Probe

# For each size of attention kernel, a head that fills it and one that is not 16-byte aligned.
_HEAD_DIMS = (64, 128, 256, 512, 22, 70, 134, 262)

_COMMON: list[Probe] = [
    cases.Embed(),
    cases.Normalize("layer", 264),
    cases.Normalize("rms", 264),
    cases.Normalize("rms_offset", 37),
    cases.Epilogue(24),
    cases.Epilogue(21),
    cases.Scale(24),
    cases.Scale(21),
    adapter_cases.Gather(),
    cases.RotaryTable(),
    cases.RotaryTable(multi_axis=True),
    cases.Advance(),
    cases.Sample(greedy=True),
    cases.Sample(),
    cases.Logprobs(),
]

LORA_PROBES: list[Probe] = [adapter_cases.Lora(5), adapter_cases.Lora(67)]


def _linear_probes(encoding: Encoding | None) -> Iterator[Probe]:
    linear = partial(cases.Linear, encoding=encoding)
    if encoding:
        yield cases.Embed(encoding)
    # The GEMV. With plain weights, a block takes fewer rows as they get longer.
    yield linear(1, 42, 72, norm="layer")
    for depth in (2056, 4104) if encoding else (1032, 2056, 4104):
        yield linear(1, 36, depth, gated=True)
    # The simple kernel.
    yield linear(3, 13, 37, norm=None)
    # Each size of skinny GEMM, with a few long rows and with many short ones; then split-K.
    for tokens in (3, 9, 17, 33):
        yield linear(tokens, 14, 1096, norm="layer")
        yield linear(tokens, 272, 264, gated=True)
    yield linear(4, 28, 2120, gated=True, sm_count=4)
    # The tiled GEMM's narrow tile, then its wide one.
    yield linear(129, 60, 264, gated=True, norm=None, sm_count=4)
    yield linear(129, 120, 264, norm=None)


def _attention_probes(head_dim: int) -> Iterator[Probe]:
    attention = partial(cases.Attention, head_dim)
    # Flash attention alone, then after each kind of rope_append, then with splits of the keys.
    yield attention((130, 2))
    yield attention((5, 2), (0, 30), paged=True, biased=True)
    yield attention((3,), (520,), interleaved=True, sm_count=8)
    # Decode attention alone, then with its keys split among blocks (flash-decoding).
    yield attention((1, 1), (0, 21), biased=True)
    yield attention((1,), (520,), paged=True, sm_count=2)
    # Each of the two as cross-attention, and decode with the table of a beam search.
    yield cases.CachedAttention(head_dim, 3)
    yield cases.CachedAttention(head_dim, 1, per_token=True)


def _experts_probes(encoding: Encoding | None) -> Iterator[Probe]:
    # These reach the GEMV, three sizes of skinny GEMM, two of tiled GEMM, and the simple kernel.
    for tokens in (1, 5, 12, 20, 40, 100):
        yield cases.Experts(tokens, encoding)
    yield cases.Experts(3, encoding, hidden=10)
    yield cases.Experts(5, encoding, clamped=True)


def probes_for(
    encodings: Collection[Encoding | None],
    head_dims: Collection[int],
    *,
    experts: bool,
    delta_rule: bool = False,
) -> list[Probe]:
    """Returns the probes for a model with these weights and heads. None means float weights."""
    present = [encoding for encoding in (None, *ENCODINGS) if encoding in encodings]
    # These come first: after any failure, stock code still needs to know if dequantize is right.
    found: list[Probe] = [cases.Dequantize(encoding) for encoding in present if encoding]
    found += _COMMON
    for encoding in present:
        found += _linear_probes(encoding)
    for head_dim in head_dims:
        found += _attention_probes(head_dim)
    for encoding in present if experts else ():
        found += _experts_probes(encoding)
    if delta_rule:
        found.append(cases.DeltaRule(128, rows=18))
    return found


def int8_cache_probes(head_dims: Collection[int]) -> list[Probe]:
    """Returns the probes that an engine with an int8 KV cache needs besides."""
    return [cases.Int8Cache(head_dim, rows) for head_dim in head_dims for rows in (1, 5)]


def every_probe() -> list[Probe]:
    found = probes_for((None, *ENCODINGS), _HEAD_DIMS, experts=True, delta_rule=True)
    return (
        found + LORA_PROBES + int8_cache_probes([dim for dim in _HEAD_DIMS if dim <= MAX_HEAD_DIM])
    )
