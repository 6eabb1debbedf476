import random

import pytest
import torch

from fastinf.kernels.launch import Kernels
from fastinf.kernels.operands import KEY_TILE, AttentionOptions, KvTable
from ops.accuracy import assert_accurate, assert_same_bits
from ops.attention_case import UNUSED, Cache, check_attention, sequence_table
from ops.rig import LAYOUTS, NORM_KINDS, VIEWS, Rig

# The new and the cached tokens of each sequence.
PHASES = {
    "decode": ([1, 1, 1], [0, 37, 300]),
    "prefill": ([70, 1, 9], None),
    "continue": ([20, 1, 3], [75, 16, 0]),
}
OPTIONS = {
    "plain": {},
    "bidirectional": {"causal": False},
    "rotary": {"rotary": 1},
    "partial-rotary": {"rotary": 0.4},
    "interleaved": {"rotary": 0.7, "interleaved": True},
    "window": {"window": 11},
    "window-of-one": {"window": 1},
    "bidirectional-window": {"window": 6, "causal": False},
    "alibi": {"alibi": True},
    "bidirectional-alibi": {"alibi": True, "causal": False},
    "soft-cap": {"soft_cap": 2.0},
    "wide-soft-cap": {"soft_cap": 50.0},
    "large-scores": {"scale": 8.0},
    "negative-scale": {"scale": -0.2},
    "zero-scale": {"scale": 0.0},
    **{f"{kind}-norm": {"qk_norm": kind} for kind in NORM_KINDS},
    "norm-per-head": {"qk_norm": "layer", "norm_per_head": True, "kv_heads": 2, "rotary": 0.5},
    "value-norm": {"v_norm": "rms"},
    "query-scale": {"query_scale": (0.3, 1500)},
    "relative-bias": {"reach": 40, "kv_heads": 2, "group": 1},
    "bidirectional-bias": {"reach": 5, "group": 1, "causal": False, "window": 30},
    "sinks": {"sinks": True, "kv_heads": 2},
    "gate": {"gated": True, "kv_heads": 2},
}
EVERYTHING = {"rotary": 0.5, "qk_norm": "layer", "window": 50, "alibi": True, "soft_cap": 5.0}
EVERYTHING |= {"v_norm": "rms", "query_scale": (0.2, 900), "sinks": True, "gated": True}
CACHES = ["dense", "padded", "paged"]
OPERANDS = ["out", "q", "k", "v", "q_norm.weight", "k_norm.bias", "v_norm.weight", "gate"]

phases = pytest.mark.parametrize("phase", PHASES.values(), ids=PHASES)
caches = pytest.mark.parametrize("cache", CACHES)
precisions = pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=["fp32", "fp16"])


@phases
@precisions
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
@pytest.mark.width_independent
def test_options(backend, dtype, phase, options):
    check_attention(Rig(backend, dtype), *phase, **options)


@phases
@pytest.mark.parametrize("head_dim", [1, 6, 8, 20, 64, 72, 100, 128, 136, 250, 256, 300, 512])
def test_head_sizes(backend, dtype, phase, head_dim):
    options = EVERYTHING if head_dim > 1 else {}
    check_attention(Rig(backend, dtype), *phase, head_dim=head_dim, group=1, **options)


@pytest.mark.parametrize("group", [1, 3, 4, 8, 9, 17, 71])
def test_groups(backend, dtype, group):
    options = {"kv_heads": 2 if group < 10 else 1, "group": group, "rotary": 1, "alibi": True}
    check_attention(Rig(backend, dtype), [1, 1], [5, 70], **options)
    check_attention(Rig(backend, dtype), [4], [9], **options)


@caches
def test_decode_at_every_edge_of_a_tile(backend, dtype, cache):
    cached = [0, 1, 15, 16, 17, 31, 32, 63, 64, 65, 127, 128, 255, 256]
    check_attention(Rig(backend, dtype), [1] * len(cached), cached, cache=cache, rotary=1)


@caches
@pytest.mark.parametrize("cached", [[0], [3], [511], [1150], [1200, 2]], ids=str)
def test_decode_split_between_blocks(backend, dtype, cache, cached):
    rig = Rig(backend, dtype)
    check_attention(rig, [1] * len(cached), cached, cache=cache, group=4, head_dim=64, rotary=1)


@pytest.mark.parametrize("head_dim", [20, 128, 256, 392])
def test_split_decode_with_every_option(backend, half, head_dim):
    options = {**EVERYTHING, "window": 700, "head_dim": head_dim, "group": 9}
    check_attention(Rig(backend, half), [1], [1130], cache="paged", page_size=64, **options)


@pytest.mark.parametrize("head_dim", [128, 512])
def test_split_prefill_with_every_option(backend, head_dim):
    options = {**EVERYTHING, "window": 550, "head_dim": head_dim, "group": 1, "reach": 300}
    check_attention(Rig(backend, torch.float16), [19], [600], **options)


@precisions
@pytest.mark.parametrize(
    ("rows", "keys", "options"),
    [
        ([1, 0, 1], [1, 0, 600], {}),
        ([4, 4], [600, 3], {"cache": "padded"}),
        ([70], [21], {"cache": "paged"}),
        ([1, 1], [90, 7], {"causal": True, "window": 40, "rotary": 1, "qk_norm": "rms"}),
        ([20], [90], {"causal": True, "window": 40, "rotary": 1, "qk_norm": "rms"}),
    ],
    ids=["decode", "beams", "more-queries-than-keys", "shared-decode", "shared-prefill"],
)
def test_queries_alone_read_a_full_cache(backend, dtype, rows, keys, options):
    cached = [total - new for new, total in zip(rows, keys, strict=True)]
    check_attention(Rig(backend, dtype), rows, cached, appends=False, **{"causal": False} | options)


@precisions
@pytest.mark.parametrize(
    ("rows", "cached", "options"),
    [(1, 600, {"window": 550}), (1, 37, {"head_dim": 512}), (1, 0, {}), (5, 37, {"kv_heads": 2})],
    ids=["split-decode", "widest", "empty", "prefill"],
)
def test_beams_find_each_token_by_table(backend, dtype, rows, cached, options):
    rig = Rig(backend, dtype)
    check_attention(rig, [rows] * 3, [cached] * 3, cache="beams", rotary=1, **options)


def test_decode_without_a_cache(backend, dtype):
    check_attention(Rig(backend, dtype), [1, 1], rotary=1, qk_norm="rms")


@pytest.mark.parametrize("causal", [True, False], ids=["causal", "bidirectional"])
@pytest.mark.parametrize("rows", [[2, 16, 17], [63, 64, 65], [128], [129], [260]], ids=str)
def test_prefill_at_every_edge_of_a_tile(backend, dtype, rows, causal):
    check_attention(Rig(backend, dtype), rows, causal=causal, group=1, head_dim=16)


@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_long_prefill(backend, half, head_dim):
    check_attention(Rig(backend, half), [135], [10], group=1, head_dim=head_dim, rotary=1)


@caches
def test_long_prefill_continues_a_cache(backend, dtype, cache):
    rig = Rig(backend, dtype)
    check_attention(rig, [140, 2], [90, 130], cache=cache, group=1, head_dim=16, rotary=1)
    check_attention(Rig(backend, dtype), [18], [1040], cache=cache, group=1, head_dim=16)


@precisions
@pytest.mark.parametrize("page_size", [16, 32, 256])
def test_page_sizes(backend, dtype, page_size):
    for rows in ([1, 1], [30, 5]):
        options = {"cache": "paged", "page_size": page_size, "kv_heads": 2, "group": 1}
        check_attention(Rig(backend, dtype), rows, [256, 40], **options)


@precisions
@pytest.mark.parametrize("window", [None, 64, 65, 150])
@pytest.mark.parametrize(
    ("rows", "cached", "causal"),
    [(1, 1150, True), (200, 70, True), (200, 0, False)],
    ids=["decode", "causal", "bidirectional"],
)
def test_each_visible_key_counts_once(backend, dtype, rows, cached, causal, window):
    # With equal scores and one-hot values the result is a census of the keys, in which one key too
    # many or too few among a thousand is far more than a rounding.
    rig, head_dim = Rig(backend, dtype), 32
    key = torch.arange(cached + rows, device=rig.device)
    values = torch.nn.functional.one_hot(key % head_dim, head_dim).to(dtype)
    cache = Cache(rig, "dense", [rows], [cached], 1, head_dim)
    cache.values[0, 0, :cached] = values[:cached]
    q, k = rig.input("q", rows, 1, 1, head_dim, std=0), rig.input("k", rows, 1, head_dim)
    v, out = rig.place("v", values[cached:, None]), rig.output("out", rows, head_dim)
    table = KvTable(sequence_table([rows], [cached], [0], rig.device), rows, *cache.table_fields())
    rig.run(
        lambda ops: ops.attention(out, q, k, v, table, AttentionOptions(1.0, causal, window)),
        *(out, cache.keys, cache.values),
    )
    distance = key[cached:, None] - key
    visible = ((distance >= 0) | (not causal)) & (distance.abs() < (window or len(key)))
    exact = visible.double() @ values.double() / visible.sum(1, keepdim=True)
    assert_accurate(out, exact.to(dtype), exact)


@precisions
@caches
@pytest.mark.parametrize(
    ("rows", "window", "head_dim"),
    [(1, 40, 16), (1, 700, 16), (3, 700, 16), (70, 40, 16), (20, 40, 128), (3, 40, 22)],
    ids=["decode", "split-decode", "split-prefill", "prefill", "wide-head", "unaligned"],
)
def test_tiles_before_the_window_are_never_read(backend, dtype, cache, rows, window, head_dim):
    # The windows start on a tile's first key and on its last.
    firsts, rig = [2 * KEY_TILE, 3 * KEY_TILE - 1], Rig(backend, dtype)
    cached, lengths = [first + window - 1 for first in firsts], [rows, rows]
    stored = Cache(rig, cache, lengths, cached, 1, head_dim)
    q = rig.input("q", 2 * rows, 1, 1, head_dim)
    k, v = (rig.input(name, 2 * rows, 1, head_dim) for name in "kv")
    sequences = sequence_table(lengths, cached, stored.offsets, rig.device)
    table = KvTable(sequences, rows, *stored.table_fields())

    def attend():
        out, options = q.new_empty(2 * rows, head_dim), AttentionOptions(causal=True, window=window)
        Kernels(rig.device).attention(out, q, k, v, table, options)
        return out

    expected = attend()
    for sequence in range(2):
        page, slot = stored.locate(sequence, 0, 2 * KEY_TILE)
        stored.keys[page, :, slot] = stored.values[page, :, slot] = torch.nan
    if stored.pages is not None:
        stored.pages[:, : 2 * KEY_TILE // stored.keys.size(2)] = UNUSED
    assert expected.isfinite().all()
    assert_same_bits(attend(), expected)


@precisions
@pytest.mark.parametrize("causal", [True, False], ids=["causal", "bidirectional"])
@pytest.mark.parametrize(
    ("rows", "padding", "window"),
    [
        ([2, 1, 5], [1, 0, 4], None),
        ([70, 70, 70, 70], [0, 6, 7, 69], None),
        ([300], [43], None),
        ([128, 40], [29, 8], 30),
        ([128], [70], 30),
    ],
    ids=["short", "tile-edges", "long", "window", "no-key-in-sight"],
)
def test_padding_attends_and_is_not_attended_to(backend, dtype, causal, rows, padding, window):
    rig, tokens, head_dim = Rig(backend, dtype), sum(rows), 16
    q = rig.input("q", tokens, 1, 1, head_dim)
    k, v = (rig.input(name, tokens, 1, head_dim) for name in "kv")
    out = rig.output("out", tokens, head_dim)
    table = KvTable(sequence_table(rows, [0] * len(rows), padding, rig.device), max(rows))
    rig.run(
        lambda ops: ops.attention(out, q, k, v, table, AttentionOptions(0.3, causal, window)), out
    )
    sequences = zip(*(tensor.flatten(1).split(rows) for tensor in (out, q, k, v)), strict=True)
    for (found, queries, keys, values), skipped in zip(sequences, padding, strict=True):
        index = torch.arange(len(keys), device=rig.device)
        distance = index[:, None] - index
        visible = ((distance >= 0) | (not causal)) & (distance.abs() < (window or len(keys)))
        visible &= index < len(keys) - skipped
        stock, exact = (
            (0.3 * queries.to(wide) @ keys.to(wide).T)
            .masked_fill(~visible, -torch.inf)
            .softmax(1)
            .nan_to_num()
            @ values.to(wide)
            for wide in (dtype, torch.float64)
        )
        assert_accurate(found, stock, exact)


@phases
@pytest.mark.parametrize("fused", ["by-kind", "by-head"])
@pytest.mark.width_independent
def test_fused_projections(backend, dtype, phase, fused):
    check_attention(Rig(backend, dtype), *phase, fused=fused, kv_heads=2, head_dim=16, rotary=1)


@precisions
@pytest.mark.parametrize("layout", VIEWS)
@pytest.mark.parametrize("phase", [([1], [20]), ([9], None), ([9], [20])], ids=PHASES)
@pytest.mark.width_independent
def test_any_operand_may_be_a_view(backend, dtype, phase, layout):
    for only in [None] if layout == "strided" else [None, *OPERANDS]:
        check_attention(Rig(backend, dtype, layout, only), *phase, **EVERYTHING)
    for only in [None] if layout == "strided" else "qkv":
        check_attention(Rig(backend, dtype, layout, only), *phase)


@precisions
@pytest.mark.parametrize("only", ["keys", "values"])
def test_unaligned_cache(backend, dtype, only):
    for rows in ([1], [9]):
        check_attention(Rig(backend, dtype, "offset", only), rows, [70])


@caches
@precisions
@pytest.mark.width_independent
def test_idle_slots_and_spare_tokens_are_left_alone(backend, dtype, cache):
    for rows in ([0, 1, 0, 1, 0], [0, 19, 0, 1, 0]):
        options = {"cache": cache, "rotary": 1, "spare_tokens": 3}
        check_attention(Rig(backend, dtype), rows, [0, 40, 0, 9, 0], **options)


@precisions
@pytest.mark.width_independent
def test_idle_slots_without_a_cache(backend, dtype):
    check_attention(Rig(backend, dtype), [0, 5, 0, 18], rotary=1, spare_tokens=40)
    check_attention(Rig(backend, dtype), [0, 0], max_rows=1, spare_tokens=2)


@precisions
@pytest.mark.parametrize("max_rows", [9, 130, 300])
def test_max_rows_is_only_a_bound(backend, dtype, max_rows):
    check_attention(Rig(backend, dtype), [1, 1], [30, 0], max_rows=max_rows, rotary=1)
    check_attention(Rig(backend, dtype), [8, 3], max_rows=max_rows)


@pytest.mark.parametrize("case", range(30))
def test_random_shapes(backend, case):
    draw = random.Random(case)
    dtype = draw.choice([torch.float32, torch.float16, torch.bfloat16])
    longest = draw.choice([1, 1, 12, 80])
    rows = [draw.randint(1, longest) for _ in range(draw.randint(1, 3))]
    check_attention(
        Rig(backend, dtype, draw.choice(["dense", *LAYOUTS]), recorded=draw.random() < 0.5),
        rows,
        [draw.randint(0, 150) for _ in rows] if draw.random() < 0.7 else None,
        kv_heads=draw.randint(1, 2),
        group=draw.randint(1, 5 if longest < 80 else 2),
        head_dim=draw.randint(2, 10) * draw.choice([3, 8, 8]),
        cache=draw.choice(CACHES),
        causal=draw.random() < 0.7,
        rotary=draw.choice([None, 0.5, 1]),
        interleaved=draw.random() < 0.5,
        window=draw.choice([None, draw.randint(1, 100)]),
        alibi=draw.random() < 0.3,
        soft_cap=draw.choice([None, None, 10.0]),
        qk_norm=draw.choice([None, None, *NORM_KINDS]),
        fused=draw.choice([None, "by-kind", "by-head"]),
    )


@pytest.mark.parametrize("backend", ["cuda"] * torch.cuda.is_available(), indirect=True)
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"rotary": 0.5, "qk_norm": "rms", "fused": "by-head"},
        {"rotary": 1, "cached": [0, 0, 0], "cache": "padded"},
        {"cached": [0, 0, 0], "cache": "paged"},
        {"gated": True, "query_scale": (0.3, 1500)},
        # SDPA cannot do these, whatever the back end prefers.
        {"cached": [0, 0, 5]},
        {"window": 4},
        {"alibi": True},
        {"soft_cap": 2.0},
    ],
    ids=lambda options: "-".join(options),
)
def test_sdpa_route(backend, half, monkeypatch, causal, options):
    monkeypatch.setattr(Kernels, "_prefers_sdpa", lambda self, q, rows: bool(rows))
    rig = Rig(backend, half, recorded=False)
    check_attention(rig, [19, 0, 33], kv_heads=2, causal=causal, **options)
