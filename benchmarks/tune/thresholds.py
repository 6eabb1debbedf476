"""For each threshold, the values to try and the workloads that it bears on."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from benchmarks.tune.workloads import Attend, Step, Workload
from fastinf.kernels.weight import QUANTIZATIONS, Encoding

NEVER = 1 << 30


class Threshold(NamedTuple):
    name: str
    values: Sequence[int]
    workloads: Sequence[Workload]


def thresholds() -> Iterator[Threshold]:
    """The most telling come first, and a kernel's shape before the crossovers that depend on it."""
    yield from _linear(None)
    yield from _attention()
    for encoding in QUANTIZATIONS:
        yield from _linear(encoding)
    small = [Step(model, None, tokens) for model in ("BERT", "1B") for tokens in (128, 256, 512)]
    yield Threshold("blas_kiloproducts", (1000, 2500, 5000, 10_000, 20_000, 40_000), small)


def _linear(encoding: Encoding | None) -> Iterator[Threshold]:
    def steps(*counts: int, dtype: torch.dtype = torch.bfloat16) -> list[Workload]:
        return [Step(model, encoding, tokens, dtype) for model in ("1B", "8B") for tokens in counts]

    skinny = steps(2, 8, 16, 32, 64)
    for name, values, workloads in (
        ("input_percent", (25, 50, 100, 125, 200, 400), skinny),
        ("few_tokens_blocks", (1, 2, 3, 4), steps(2, 8, 16)),
        ("many_tokens_blocks", (1, 2, 3), steps(32, 64)),
        ("split_depth", (256, 512, 1024, 2048, 4096), skinny),
        ("stages", (2, 3, 4, 5, 6), skinny),
        ("fused_norm_tokens", (0, 2, 4, 8, *[16] * (encoding != "int4")), steps(2, 4, 8, 16)),
        ("gemv_tokens", (0, 1, 2, 4), steps(1, 2, 4)),
        ("skinny_tokens", (32, 64, 128, 256), steps(64, 128, 256)),
        ("blas_tokens", (32, 64, 128, 256, 512, 1024), steps(64, 128, 256, 512, 1024)),
        ("cuda_core_tokens", (2, 4, 8, 16, 32), steps(4, 8, 16, 32, dtype=torch.float32)),
    ):
        yield Threshold(f"{encoding or 'plain'}.{name}", values, workloads)


def _attention() -> Iterator[Threshold]:
    few = [
        Attend(model, 1, (keys,) * batch)
        for model in ("1B", "8B")
        for batch, keys in ((1, 512), (1, 2048), (1, 32768), (4, 2048))
    ]
    full = [
        Attend("8B", 1, (longest, *[rest] * (batch - 1)))
        for batch in (16, 64)
        for longest, rest in ((32768, 256), (8192, 1024), (8192, 8192))
    ]
    appends = [Attend("8B", rows, (keys,)) for rows in (4, 16, 64) for keys in (512, 2048, 32768)]
    prompts = [Attend("8B", rows, (0,)) for rows in (512, 2048, 4096, 8192, 16384)]
    yield Threshold("decode_split_keys", (128, 256, 512, 1024, 2048), few)
    yield Threshold("decode_long_split_keys", (1024, 2048, 4096, 8192), full)
    yield Threshold("decode_max_blocks", (0, 4, 8, 16, 32), full)
    yield Threshold("flash_tile_keys", (32, 64), prompts[:2])
    yield Threshold("flash_split_keys", (128, 256, 512, 1024, 2048), appends)
    yield Threshold("flash_split_rows", (0, 4, 16, 64), appends)
    # Repeats hide the time that cuDNN takes to plan each new length, so none is shorter.
    yield Threshold("sdpa_rows", (2048, 4096, 8192, 16384, NEVER), prompts[1:])
