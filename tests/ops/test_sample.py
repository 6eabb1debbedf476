"""Sampled tokens and log-probabilities."""

import math

import numpy as np
import pytest
import torch

from fastinf.kernels import reference
from fastinf.kernels.launch import Kernels
from fastinf.kernels.sampling import (
    NOT_FINITE,
    NOTHING_ALLOWED,
    TIED,
    Draw,
    ScoreEdits,
    Ties,
    build_draw_table,
    mask_bytes,
)
from ops.accuracy import assert_accurate, assert_same_bits
from ops.rig import Rig

KINDS = [
    {"temperature": 0},
    {"temperature": 0.8},
    {"temperature": 2, "top_k": 7},
    {"temperature": 2, "top_p": 0.6},
    {"temperature": 2, "min_p": 0.2},
    {"temperature": 3, "top_k": 40, "top_p": 0.8, "min_p": 0.1},
    {"temperature": 1, "top_k": 2**40},
]


def each_kind(row=0, **options):
    return [Draw(row, 2**64 - 1 - key, row, **kind, **options) for key, kind in enumerate(KINDS)]


def mask_of(allowed):
    packed = np.packbits(np.asarray(allowed), bitorder="little").tobytes()
    return packed.ljust(mask_bytes(len(allowed)), b"\xff")  # bits past the end allow nothing


def edits_of(*edits):
    made = ScoreEdits()
    for edit in edits:
        made.set(*edit)
    return made


def sampled(rig, logits, draws=None, **options):
    tokens = torch.full((len(draws or logits),), -9, device=rig.device)
    table = draws and build_draw_table(draws, logits)._replace(**options)
    rig.run(lambda ops: ops.sample(tokens, logits, table))
    return tokens.tolist()


def logprobs_of(rig, logits, tokens, top, rows=None):
    out = rig.output("out", len(tokens), 1 + top, dtype=torch.float32)
    top_ids = torch.full((len(tokens), top), -9, device=rig.device)
    rig.run(lambda ops: ops.logprobs(out, top_ids, logits, tokens, rows), out)
    return out, top_ids


@pytest.mark.parametrize(("size", "layout"), [(1, "dense"), (37, "offset"), (2049, "odd-stride")])
def test_draws_match_the_reference(backend, dtype, size, layout):
    rig = Rig(backend, dtype, layout)
    logits = rig.input("logits", 2, size, std=2)
    logits[:, -1] = 5
    best = logits[1].argsort(descending=True).tolist()
    edits = edits_of((-1, 99), (size, 99), *((id, -0.5, 1.3, 0.25) for id in best[:50]))
    edits.set(best[-1], 6, 0.5, -1)
    draws = each_kind() + each_kind(1, edits=edits, mask=mask_of(torch.rand(size) < 0.7))
    assert sampled(rig, logits, draws) == reference.sample(logits, draws).tolist()
    assert sampled(rig, logits) == logits.argmax(1).tolist()


@pytest.mark.parametrize(("size", "layout"), [(1, "dense"), (2049, "odd-stride")])
def test_draws_with_the_callers_noise(backend, dtype, size, layout):
    rig, draws = Rig(backend, dtype, layout), each_kind(0) + each_kind(1)
    logits = rig.input("logits", 2, size, std=2)
    noise = torch.empty(len(draws), size + 3).exponential_().to(rig.device)[:, 3:]
    expected = reference.sample(logits, draws, noise).tolist()
    assert sampled(rig, logits, draws, noise=noise) == expected


@pytest.mark.parametrize("ties", Ties, ids=lambda ties: ties.name)
def test_cuts_of_every_depth_among_many_equals(backend, dtype, ties):
    rig = Rig(backend, dtype)
    logits = rig.input("logits", 1, 2500).mul_(2).round_().div_(2)
    cuts = [{"top_p": p, "top_k": k} for p in (0.02, 0.3, 0.9) for k in (0, 30, 1500)]
    draws = [Draw(0, key, temperature=0.7, **cut) for key, cut in enumerate(cuts)]
    for noise in (None, torch.empty(len(draws), 2500).exponential_().to(rig.device)):
        expected = reference.sample(logits, draws, noise, ties).tolist()
        assert sampled(rig, logits, draws, noise=noise, ties=ties) == expected


def test_a_flat_row_of_which_top_p_cuts_most(backend):
    rig = Rig(backend, torch.float32)
    logits = rig.input("logits", 1, 30_000)
    draws = [Draw(0, key, temperature=5, top_p=0.1) for key in range(8)]
    assert sampled(rig, logits, draws) == reference.sample(logits, draws).tolist()


def test_greedy_rows_long_enough_for_unrolled_loops(backend, dtype):
    rig = Rig(backend, dtype, "odd-stride")
    logits = rig.input("logits", 3, 60_001)  # seven or eight 16-bit chunks for each thread
    logits[0, 0] = logits[1, [30_000, 50_000]] = logits[2, -1] = 9
    assert sampled(rig, logits) == [0, 30_000, 60_000]


def test_a_vocabulary_so_large_that_tiles_share_a_bit(backend, dtype):
    rig = Rig(backend, dtype)
    logits = rig.input("logits", 1, 270_001)
    logits[0, [5, 262_149, 270_000]] = torch.tensor([15, 15.5, 16]).to(logits)
    draws = [Draw(0, 1, temperature=3), Draw(0, 2, temperature=1, top_k=3, top_p=0.7)]
    assert sampled(rig, logits, draws) == reference.sample(logits, draws).tolist()
    given = {
        "noise": torch.empty(2, 270_001).exponential_().to(rig.device),
        "ties": Ties.HIGHEST_IDS,
    }
    expected = reference.sample(logits, draws, **given).tolist()
    assert sampled(rig, logits, draws, **given) == expected


@pytest.mark.parametrize(
    ("cut", "kept"),
    [
        ({"top_k": 2}, {3, 40, 41, 66}),  # all that equal the last
        ({"top_p": 0.6}, {3, 40, 66}),  # among equals, the lowest ids
        ({"top_p": 0.6, "ties": Ties.HIGHEST_IDS}, {40, 41, 66}),
        ({"top_p": 0.6, "ties": Ties.REPORT}, {66, TIED}),
        ({"top_p": 0.8, "ties": Ties.REPORT}, {3, 40, 41, 66}),  # the border is beneath them
        ({"top_p": 1e-30}, {66}),
        ({"min_p": 1}, {66}),
        ({"min_p": 0.7}, {3, 40, 41, 66}),
    ],
    ids=str,
)
def test_where_a_cut_falls_among_equals(backend, cut, kept):
    rig = Rig(backend, torch.float32)
    logits = rig.place("logits", torch.full((1, 70), -30.0))
    logits[0, [3, 40, 41]], logits[0, 66], logits[0, 0] = 0, 0.25, -0.5
    options = {name: value for name, value in cut.items() if name != "ties"}
    draws = [Draw(0, key, temperature=1, **options) for key in range(24)]
    assert set(sampled(rig, logits, draws, ties=cut.get("ties", Ties.LOWEST_IDS))) == kept


def test_rows_with_infinities_and_nans(backend, dtype):
    rig = Rig(backend, dtype)
    logits = rig.input("logits", 5, 70)
    logits[0, :69] = logits[1] = -torch.inf
    logits[2, 68], logits[3, 5], logits[4, 9] = torch.nan, torch.inf, 30
    draws = [draw for row in range(4) for draw in each_kind(row)[:4]]
    expected = [69] * 4 + [NOTHING_ALLOWED] * 4 + [NOT_FINITE] * 4 + [5] + [NOT_FINITE] * 3
    draws += [
        Draw(2, mask=mask_of([True] + [False] * 69)),  # a NaN that is masked does no harm
        Draw(4, temperature=1, mask=mask_of([False] * 70)),
        Draw(0, edits=edits_of((69, -math.inf))),
        Draw(4, temperature=1e-40),
        Draw(4, temperature=1e30, top_k=1),
    ]
    expected += [0, NOTHING_ALLOWED, NOTHING_ALLOWED, 9, 9]
    assert sampled(rig, logits, draws) == reference.sample(logits, draws).tolist() == expected
    assert sampled(rig, logits) == [69, NOTHING_ALLOWED, NOT_FINITE, 5, 9]


def test_a_draw_does_not_depend_on_its_batch(backend):
    rig = Rig(backend, torch.float16)
    logits = rig.input("logits", 2, 1100)
    draws = each_kind(0) + each_kind(1, edits=edits_of((7, 3.0)))
    alone = [sampled(rig, logits[draw.row, None], [draw._replace(row=0)])[0] for draw in draws]
    assert sampled(rig, logits, draws[::-1]) == alone[::-1]


@pytest.mark.parametrize(("size", "top"), [(1, 0), (37, 37), (2049, 5)])
def test_logprobs(backend, dtype, size, top):
    rig = Rig(backend, dtype)
    logits = rig.input("logits", 2, size, mean=40, std=3)
    logits[1, ::96] = 55  # equals, of which one thread has several
    rows = torch.tensor([1, 0, 1], device=rig.device)
    tokens = torch.tensor([size - 1, int(logits[0].argmax()), 0], device=rig.device)
    out, top_ids = logprobs_of(rig, logits, tokens, top, rows)
    stock, ids = reference.logprobs(logits[rows], tokens, top)
    assert_accurate(out, stock, reference.logprobs(logits[rows].double(), tokens, top)[0])
    assert_same_bits(top_ids, ids)
    if top:  # clients compare these two, to tell whether a token was the greedy one
        assert out[1, 0] == out[1, 1]


def test_logprobs_with_infinities_and_nans(backend):
    rig = Rig(backend, torch.float32)
    logits = rig.input("logits", 6, 70)
    logits[0, :69] = logits[1] = -torch.inf
    logits[2, 68], logits[3, 5] = torch.nan, torch.inf
    tokens = torch.tensor([0, 0, 0, 0, -1, 70], device=rig.device)
    out, top_ids = logprobs_of(rig, logits, tokens, 2)
    assert (out[0].tolist(), top_ids[0].tolist()) == ([-math.inf, 0, -math.inf], [69, 0])
    assert out[1:4].isnan().all()
    assert (top_ids[1:4] == NOT_FINITE).all()
    assert out[4:].isnan().tolist() == [[True, False, False]] * 2


def test_operands_that_do_not_fit_are_named():
    ops, logits, ids = Kernels(torch.device("cpu")), torch.zeros(2, 40), torch.zeros(3).long()
    with pytest.raises(ValueError, match="logits has 2 rows, expected 3"):
        ops.sample(ids, logits)
    with pytest.raises(ValueError, match="from row 2, but the logits have 2"):
        build_draw_table([Draw(2)], logits)
    with pytest.raises(ValueError, match="a mask has 5 bytes, expected 8"):
        build_draw_table([Draw(0, mask=bytes(5))], logits)
    table = build_draw_table([Draw(0)] * 3, logits)
    with pytest.raises(ValueError, match=r"noise .*\[2, 40\]"):
        ops.sample(ids, logits, table._replace(noise=logits))
    with pytest.raises(ValueError, match="ties is 3"):
        ops.sample(ids, logits, table._replace(ties=3))
    with pytest.raises(ValueError, match="the vocabulary has only 40"):
        ops.logprobs(torch.empty(2, 42), torch.zeros(2, 41).long(), logits, ids[:2])
