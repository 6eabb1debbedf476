"""Each instantiation of the attention kernels on a GPU, with each group of options.

The kernels are compiled for each dtype, head size and kind of cache, so an option that is right in
one of them says nothing of the others.
"""

import pytest

from ops.attention_case import check_attention
from ops.rig import Rig
from ops.test_attention import EVERYTHING
from ops.variants import on_a_gpu, tune

pytestmark = on_a_gpu()

HEAD_DIMS = [64, 128, 256, 512]
# The options that select each instantiation.
FLASH = {f"{dim}": {"head_dim": dim} for dim in HEAD_DIMS}
FLASH |= {f"{dim}-int8": {"head_dim": dim, "int8": True} for dim in HEAD_DIMS[:-1]}
DECODE = FLASH | {f"{dim}-beams": {"head_dim": dim, "cache": "beams"} for dim in HEAD_DIMS}

LAYER_NORMS = {**EVERYTHING, "rotary": 1, "v_norm": "layer", "window": 190}
RMS_NORMS = {"qk_norm": "rms", "v_norm": "rms", "rotary": 1, "cache": "paged"}
INTERLEAVED = {"qk_norm": "rms_offset", "rotary": 1, "interleaved": True}
BIASED = {"reach": 40, "group": 1}
# Blocks take few keys, so that a short cache has 15 splits: an unrolled merge and its remainder.
MANY_SPLITS = {"sm_count": 64, "decode_split_keys": 16, "flash_split_keys": 32}

# The new tokens, the cached tokens, the options and the thresholds.
DECODE_CASES = {
    "layer-norms": ([1], [200], {**LAYER_NORMS, "group": 9, "cache": "padded"}, {}),
    "rms-norms": ([1, 1], [290, 0], RMS_NORMS, {}),
    "interleaved": ([1], [5], INTERLEAVED, {}),
    "partial-rotary": ([1], [5], {**LAYER_NORMS, "rotary": 0.1}, {}),
    "rms-partial-rotary": ([1], [5], {**RMS_NORMS, "rotary": 0.1}, {}),
    "biased": ([1], [290], BIASED, {}),
    "many-splits": ([1], [235], {**LAYER_NORMS, "window": None}, MANY_SPLITS),
    "short-queries-alone": ([1], [3], {"appends": False}, {}),
    "queries-alone": ([1], [150], {"appends": False}, {}),
    "queries-alone-paged": ([1], [150], {"appends": False, "cache": "paged"}, {}),
}
FLASH_CASES = {
    "plain": ([70], [140], {"cache": "paged", "window": 150}, {}),
    "whole-tiles": ([130], [0], {"causal": False}, {}),
    "every-option": ([33], [70], {**LAYER_NORMS, "cache": "padded"}, {}),
    "biased": ([33], [3], BIASED, {}),
    "many-splits": ([32], [440], {**LAYER_NORMS, "window": None}, MANY_SPLITS),
    "two-splits": ([3], [60], {}, MANY_SPLITS),
}


@pytest.mark.parametrize("variant", DECODE)
@pytest.mark.parametrize("case", DECODE_CASES)
def test_decode(backend, half, variant, case, monkeypatch):
    rows, cached, options, thresholds = DECODE_CASES[case]
    tune(backend, monkeypatch, thresholds)
    check_attention(Rig(backend, half), rows, cached, **options | DECODE[variant])


@pytest.mark.parametrize("head_dim", HEAD_DIMS)
def test_decode_without_a_cache(backend, half, head_dim):
    check_attention(Rig(backend, half), [1, 1], head_dim=head_dim, **LAYER_NORMS)


@pytest.mark.parametrize("variant", FLASH)
@pytest.mark.parametrize("case", FLASH_CASES)
def test_flash(backend, half, variant, case, monkeypatch):
    rows, cached, options, thresholds = FLASH_CASES[case]
    tune(backend, monkeypatch, thresholds)
    check_attention(Rig(backend, half), rows, cached, **{"group": 1} | options | FLASH[variant])


@pytest.mark.parametrize("head_dim", HEAD_DIMS)
@pytest.mark.parametrize("layout", ["dense", "offset"], ids=["chunks", "elements"])
def test_new_heads(backend, dtype, head_dim, layout):
    """rope_append takes a head in chunks, or in single elements if one operand is unaligned."""
    for cached, options in [
        ([3], {**LAYER_NORMS, "cache": "padded"}),
        ([3], RMS_NORMS),
        (None, LAYER_NORMS),
        (None, RMS_NORMS),
        ([3], {**INTERLEAVED, "int8": True}),
        ([3], {**RMS_NORMS, "int8": True}),
    ]:
        rig = Rig(backend, dtype, layout, only="q_norm.weight")
        check_attention(rig, [2], cached, head_dim=head_dim, **options)
