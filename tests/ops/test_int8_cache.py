"""Attention on an int8 KV cache: the codes that it writes, and its results on those codes."""

import pytest
import torch

from fastinf.kernels.operands import AttentionOptions, KvTable
from ops.attention_case import Int8Cache, check_attention, sequence_table
from ops.rig import Rig
from ops.test_attention import EVERYTHING

KV_HEADS = 2

# New tokens, cached tokens, the head's size, and what else there is.
CASES = {
    "decode": ([1, 0, 1], [37, 5, 0], 64, {}),
    "decode-split": ([1], [700], 64, {"group": 9}),
    "decode-128": ([1, 1], [20, 90], 80, {"window": 30}),
    "decode-256": ([1], [40], 256, {}),
    "decode-read-only": ([1, 1], [20, 0], 64, {"appends": False, "group": 1, "reach": 10}),
    "prefill": ([70, 1, 9], [0, 30, 20], 64, {}),
    "prefill-split": ([3], [1100], 32, {}),
    "prefill-128": ([40], [30], 128, {"window": 25}),
    "prefill-256": ([20], [20], 256, {}),
    "prefill-read-only": ([20], [9], 64, {"appends": False, "group": 1, "reach": 10}),
    "decode-everything": ([1, 1], [70, 3], 64, {**EVERYTHING, "cache": "padded"}),
    "prefill-everything": ([20, 1], [70, 3], 64, {**EVERYTHING, "cache": "padded"}),
    "odd": ([1, 19], [33, 2], 20, {}),
    "widest": ([2], [35], 300, {}),
}


@pytest.mark.parametrize("name", CASES)
def test_attention(backend, dtype, name):
    rows, cached, head_dim, more = CASES[name]
    options = {"kv_heads": KV_HEADS, "head_dim": head_dim, "cache": "paged", "rotary": 1} | more
    check_attention(Rig(backend, dtype), rows, cached, int8=True, **options)


@pytest.mark.parametrize("rows", [1, 20])
def test_zeros_stay_zero_and_what_is_not_finite_spoils_the_result(backend, rows):
    rig = Rig(backend, torch.float16)
    q, k = rig.input("q", rows, KV_HEADS, 1, 64), rig.input("k", rows, KV_HEADS, 64)
    out, v = rig.output("out", rows, KV_HEADS * 64), torch.zeros_like(k)
    cache = Int8Cache(rig, "paged", [rows], [0], KV_HEADS, 64)
    sequences = sequence_table([rows], [0], 0, rig.device)
    table = KvTable(sequences, rows, *cache.table_fields(), cache_int8=True)
    for value in (torch.nan, torch.inf):
        k[0, 1, 7] = value
        rig.run(lambda ops: ops.attention(out, q, k, v, table, AttentionOptions(causal=True)), out)
        assert not out[:, :64].any()
        assert out[:, 64:].isnan().all()
