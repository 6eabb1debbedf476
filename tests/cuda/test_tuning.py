"""The dispatch thresholds decide speed alone: any values give legal launches and right answers."""

import itertools
import random
import re
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from ops.attention_case import check_attention
from ops.cases import check_linear
from ops.rig import NORM_KINDS, Rig

from fastinf.kernels.backends import BACKENDS
from fastinf.kernels.launch import Kernels
from fastinf.kernels.recording import record
from fastinf.kernels.weight import ENCODINGS, QuantizedMatrix
from fastinf.ops import Norm

pytestmark = pytest.mark.simulated

GPU = torch.device("cuda", 0)
ARCHS = [75, 80, 86, 89, 90, 100, 120]


def range_of(backend, name):
    with pytest.raises(ValueError, match=f"{name} is -1, expected") as refusal:
        backend.tuned({name: -1})
    return tuple(map(int, re.findall(r"\d+", str(refusal.value))[-2:]))


def drawn_rig(simulate, draw):
    """On a GPU whose thresholds are the least allowed, small, or left as they are."""
    backend = simulate(arch=draw.choice(ARCHS), seed=draw.getrandbits(16))
    changes = {"sm_count": draw.choice([1, 3, 20])}
    for name, value in backend.tuning.items():
        least, most = range_of(backend, name)
        small = min(most, draw.randint(least, 4 * least + 4))
        if not name.endswith(("skinny_tokens", "sdpa_rows")):  # those lead to other kernels
            changes.setdefault(name, draw.choice([least, small, value]))
    BACKENDS[GPU] = backend.tuned(changes)
    torch.manual_seed(draw.getrandbits(32))
    dtype = draw.choice([torch.float16, torch.bfloat16])
    return Rig(SimpleNamespace(name=backend.name, device=GPU), dtype)


@pytest.mark.parametrize("seed", range(100))
def test_any_thresholds_give_the_right_product(simulate, seed):
    draw = random.Random(seed)
    check_linear(
        drawn_rig(simulate, draw),
        draw.choice([1, draw.randint(2, 16), draw.randint(17, 70)]),
        draw.choice([draw.randint(1, 300), 8 * draw.randint(1, 36)]),
        8 * draw.randint(1, 100),
        encoding=draw.choice([None, *ENCODINGS]),
        norm=draw.choice([None, *NORM_KINDS]),
        **{name: draw.random() < 0.5 for name in ["affine", "bias", "gated", "in_place"]},
    )


@pytest.mark.parametrize("seed", range(60))
def test_any_thresholds_give_the_right_attention(simulate, seed):
    draw = random.Random(seed)
    longest = draw.choice([1, 5, 64])
    rows = [
        draw.randint(1, longest),
        *(draw.randint(0, longest) for _ in range(draw.randint(0, 2))),
    ]
    check_attention(
        drawn_rig(simulate, draw),
        rows,
        [draw.randint(0, 300) for _ in rows],
        group=draw.randint(1, 2),
        head_dim=draw.choice([16, 64, 72, 128, 200]),
        cache=draw.choice(["padded", "paged"]),
        causal=draw.random() < 0.8,
        rotary=draw.choice([None, 1]),
        window=draw.choice([None, None, draw.randint(1, 200)]),
        alibi=draw.random() < 0.2,
    )


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("encoding", [None, *ENCODINGS])
def test_every_launch_of_a_real_model_fits_the_device(gpu, arch, encoding):
    """Recording checks each launch's shared memory and runs nothing, so no page is touched."""
    settings = {"arch": arch, "memory": 1 << 40, "poisoned_bytes": 0}
    gpu(**settings)
    shapes = [(576, 576), (768, 3072), (4096, 4096), (14336, 4096), (4096, 14336), (16384, 16384)]
    counts = [1, 2, 4, 8, 16, 17, 32, 64, 128, 256]
    dtypes = [torch.float32, torch.float16, torch.bfloat16]
    for (features, depth), gated, dtype in itertools.product(shapes, (False, True), dtypes):
        rows = features * (1 + gated)
        if encoding:
            shape = QuantizedMatrix.empty(1, depth, encoding, GPU)
            parts = (part.new_empty(rows, *part.shape[1:]) for part in (shape.codes, shape.scales))
            weight = QuantizedMatrix(*parts, depth, encoding)
        else:
            weight = torch.empty(rows, depth, dtype=dtype)
        for tokens, sm_count in itertools.product(counts, (40, 132)):
            gpu(sm_count=sm_count, **settings)
            x, out = (torch.empty(tokens, width, dtype=dtype) for width in (depth, features))
            launch = partial(Kernels.linear, out=out, x=x, weight=weight, gated=gated)
            assert record(GPU, partial(launch, norm=Norm("rms"))).kernels


def test_a_threshold_is_changed_in_a_copy_and_an_unknown_one_is_named(gpu):
    backend = gpu(arch=90)
    before = backend.tuning
    assert backend.tuned({"int4.stages": 3}).tuning == before | {"int4.stages": 3} != before
    assert backend.tuning == before
    with pytest.raises(ValueError, match="there is no threshold stages"):
        backend.tuned({"stages": 3})
