"""The attention kernels beside SDPA. Ours rotate and append as well; SDPA only attends."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.timing import Case, Clock, Result, Work
from fastinf.kernels.launch import Kernels
from fastinf.kernels.operands import AttentionOptions, KvTable, describe_cache, sequence_table
from fastinf.kernels.sdpa import FreshSequences

KV_HEADS, GROUP = 8, 4
PAGE_SHIFT = 4


def attention_cases(toy: bool) -> Iterator[Case]:
    def length(keys: int) -> int:
        return 16 + keys // 4096 if toy else keys

    for batch, rows, keys, head_dim in (
        (1, 1, 1024, 128),
        (1, 1, 32768, 64),
        (1, 1, 32768, 128),
        (1, 1, 131072, 128),
        (16, 1, 2048, 128),
        (16, 1, 32768, 128),
        (1, 4, 32768, 128),
        (1, 16, 32768, 128),
    ):
        yield Case.of(_cached_attention, batch, rows, length(keys), head_dim)
    yield Case.of(_uneven_attention, 16, length(32768), length(256), 128)
    for tokens, head_dim in ((512, 128), (2048, 64), (2048, 128), (8192, 128)):
        yield Case.of(_prefill_attention, tokens // 256 if toy else tokens, head_dim)


def _cached_attention(
    clock: Clock, batch: int, rows: int, keys: int, head_dim: int
) -> Iterator[Result]:
    """A decode step, or a few new rows, on a dense cache that then holds `keys` tokens."""
    ours, sdpa = _dense(clock, batch, rows, keys - rows, head_dim)
    group = "decode attention" if rows == 1 else "append attention"
    name = f"{f'batch {batch}' if rows == 1 else f'{rows} rows'}, {keys} keys, head {head_dim}"
    yield Result(group, name, ours, {"SDPA": sdpa}, bytes=_cache_bytes(batch * keys, head_dim))


def _prefill_attention(clock: Clock, tokens: int, head_dim: int) -> Iterator[Result]:
    ours, sdpa = _dense(clock, 1, tokens, 0, head_dim)
    flops = 2 * tokens * tokens * KV_HEADS * GROUP * head_dim  # the causal half of two products
    name = f"causal, {tokens} tokens, head {head_dim}"
    yield Result("prefill attention", name, ours, {"SDPA": sdpa}, flops=flops)


def _uneven_attention(
    clock: Clock, batch: int, long: int, short: int, head_dim: int
) -> Iterator[Result]:
    """A decode step on pages, as the engine's. SDPA takes each length in a call of its own."""
    lengths = [long] + [short] * (batch - 1)
    page = 1 << PAGE_SHIFT
    columns = -(-long // page)
    keys, values = clock.random(2, batch * columns, KV_HEADS, page, head_dim)
    table = KvTable(
        _int32(clock, sequence_table([1] * batch, [length - 1 for length in lengths]).tolist()),
        1,
        torch.tensor(describe_cache(keys, values, PAGE_SHIFT), device=clock.device),
        cache_aligned=True,
        pages=_int32(clock, torch.randperm(batch * columns).view(batch, columns).tolist()),
    )
    ours = clock.kernel(_attend(clock, table, batch, head_dim))
    calls = [_sdpa(clock, 1, 1, long, head_dim), _sdpa(clock, batch - 1, 1, short, head_dim)]
    yield Result(
        "decode attention",
        f"batch {batch}, one of {long} keys and the rest of {short}, head {head_dim}",
        ours,
        {"SDPA": clock.kernel(lambda: [call() for call in calls])},
        bytes=_cache_bytes(sum(lengths), head_dim),
    )


def _dense(clock: Clock, batch: int, rows: int, cached: int, head_dim: int) -> tuple[float, float]:
    """Our time and SDPA's, for sequences of one length."""
    sdpa = clock.kernel(_sdpa(clock, batch, rows, cached + rows, head_dim))
    keys, values = clock.random(2, batch, KV_HEADS, cached + rows, head_dim)
    table = KvTable(
        _int32(clock, sequence_table([rows] * batch, cached).tolist()),
        rows,
        torch.tensor(describe_cache(keys, values), device=clock.device),
        cache_aligned=True,
        fresh=None if cached else FreshSequences.of(sequence_table([rows] * batch)),
    )
    return clock.kernel(_attend(clock, table, batch * rows, head_dim)), sdpa


def _attend(clock: Clock, table: KvTable, tokens: int, head_dim: int) -> Work:
    q = clock.random(tokens, KV_HEADS, GROUP, head_dim)
    k, v = clock.random(2, tokens, KV_HEADS, head_dim)
    rotary = torch.rand(tokens, 2, head_dim // 2, device=clock.device)
    out, kernels = clock.random(tokens, KV_HEADS * GROUP * head_dim), Kernels(clock.device)
    options = AttentionOptions(causal=True)
    return lambda: kernels.attention(out, q, k, v, table, options, rotary)


def _sdpa(clock: Clock, batch: int, rows: int, keys: int, head_dim: int) -> Work:
    """Rows that follow cached keys get no mask, which would keep SDPA from its fastest kernels."""
    q = clock.random(batch, rows, KV_HEADS * GROUP, head_dim).transpose(1, 2)
    k, v = clock.random(2, batch, KV_HEADS, keys, head_dim)
    return lambda: scaled_dot_product_attention(q, k, v, is_causal=rows == keys, enable_gqa=True)


def _int32(clock: Clock, rows: list[list[int]]) -> Tensor:
    return torch.tensor(rows, dtype=torch.int32, device=clock.device)


def _cache_bytes(tokens: int, head_dim: int) -> int:
    return 2 * tokens * KV_HEADS * head_dim * torch.bfloat16.itemsize
