"""Bad input is a Python exception that names it."""

import re
from types import SimpleNamespace

import pytest
import torch

from fastinf import ops
from fastinf.kernels.backends import BACKENDS, backend_for
from fastinf.kernels.launch import Kernels
from fastinf.ops import KvCache, Norm, Rotary

X, WEIGHT, VECTOR = torch.ones(2, 3, 8), torch.ones(6, 8), torch.ones(8)
Q, K = torch.ones(5, 4, 8), torch.ones(5, 2, 8)
GOOD = {
    "layer_norm": {"x": X},
    "rms_norm": {"x": X},
    "linear": {"x": X, "weight": WEIGHT},
    "attention": {"q": Q, "k": K, "v": K, "lengths": [3, 2]},
}


def dense(lengths=(0, 0), shape=(2, 2, 4, 8), **options):
    return KvCache(torch.zeros(shape, **options), torch.zeros(shape, **options), lengths)


def paged(page_table, lengths=(0, 0), slots=16):
    return dense(lengths, (4, 2, slots, 8))._replace(page_table=page_table)


def storing(keys, values):
    return KvCache(keys, values, [0, 0])


KEYS = dense().keys
TYPE_ERRORS = [
    ("layer_norm", {"x": [1.0]}, "x must be a torch.Tensor, found list"),
    ("layer_norm", {"x": X.double()}, "x has dtype float64, expected float32, float16 or bfloat16"),
    ("layer_norm", {"weight": VECTOR.half()}, "weight has dtype float16, expected float32"),
    ("rms_norm", {"residual": X.bfloat16()}, "residual has dtype bfloat16, expected float32"),
    ("linear", {"x": X.long()}, "x has dtype int64"),
    ("linear", {"weight": None}, "weight must be a torch.Tensor, found NoneType"),
    ("linear", {"weight": WEIGHT.half()}, "weight has dtype float16, expected float32"),
    ("linear", {"weight": WEIGHT.to_sparse()}, "weight must be a dense torch.Tensor"),
    ("linear", {"norm": "rms"}, "a norm must be a fastinf.ops.Norm, found str"),
    ("attention", {"v": K.half()}, "v has dtype float16, expected float32"),
    ("attention", {"lengths": [2.5, 2.5]}, "lengths must be a list of integers"),
    ("attention", {"lengths": 5}, "lengths must be a list of integers"),
    ("attention", {"cache": (KEYS, KEYS)}, "cache must be a fastinf.ops.KvCache, found tuple"),
    ("attention", {"cache": dense(dtype=torch.half)}, "cache.keys has dtype torch.float16"),
    ("attention", {"cache": storing(KEYS, None)}, "cache.values must be a torch.Tensor"),
    ("attention", {"cache": paged([0, 1])}, "cache.page_table[0] must be a list of integers"),
    ("attention", {"rotary": VECTOR}, "rotary must be a fastinf.ops.Rotary, found Tensor"),
    ("attention", {"rotary": Rotary(VECTOR[:4].half())}, "frequencies has dtype float16"),
    ("attention", {"alibi_slopes": VECTOR[:4].half()}, "slopes has dtype float16"),
]
VALUE_ERRORS = [
    ("layer_norm", {"x": torch.ones(())}, "x is a scalar"),
    ("layer_norm", {"x": X.to("meta")}, "no kernels for device meta"),
    ("layer_norm", {"x": WEIGHT.T}, "x has stride 8 in its last dimension, expected 1"),
    ("layer_norm", {"bias": VECTOR[:7]}, "bias has shape [7], expected [8]"),
    ("layer_norm", {"eps": -1.0}, "eps is -1"),
    ("rms_norm", {"input_bias": VECTOR.to("meta")}, "input_bias is on meta, expected cpu"),
    ("rms_norm", {"residual": X.transpose(0, 1)}, "has shape [3, 2, 8], expected [2, 3, 8]"),
    ("linear", {"weight": VECTOR}, "weight has shape [8], expected [features, depth]"),
    ("linear", {"weight": WEIGHT[:, :7]}, "weight has shape [6, 7], expected [any, 8]"),
    ("linear", {"weight": torch.ones(8, 6).T}, "weight has stride 6 in its last dimension"),
    ("linear", {"bias": torch.ones(2, 6)}, "bias has shape [2, 6], expected [features]"),
    ("linear", {"bias": VECTOR}, "bias has shape [8], expected [6]"),
    ("linear", {"activation": "swish"}, "activation is 'swish', expected one of relu, gelu"),
    ("linear", {"weight": WEIGHT[:5], "gated": True}, "even number of weight rows, found 5"),
    ("linear", {"residual": X}, "residual has shape [2, 3, 8], expected [2, 3, 6]"),
    ("linear", {"norm": Norm("batch")}, "kind is 'batch', expected one of layer, rms"),
    ("linear", {"norm": Norm("rms", VECTOR, VECTOR)}, "only a layer norm has a bias"),
    ("attention", {"q": Q[None]}, "q has shape [1, 5, 4, 8], expected [tokens, heads, head_dim]"),
    ("attention", {"q": Q[:, :3]}, "q has 3 heads, expected a multiple of k's 2"),
    ("attention", {"v": K[:4]}, "v has shape [4, 2, 8], expected [5, 2, 8]"),
    ("attention", dict.fromkeys("qkv", torch.ones(5, 1, 513)), "513, and the limit is 512"),
    ("attention", {"lengths": [3, 3]}, "lengths sum to 6, but q has 5 tokens"),
    ("attention", {"lengths": [6, -1]}, "lengths holds -1"),
    ("attention", {"window": 0}, "window is 0, expected a positive number or None"),
    ("attention", {"soft_cap": torch.nan}, "soft_cap is nan"),
    ("attention", {"rotary": Rotary(torch.ones(2), scale=torch.nan)}, "rotary.scale is nan"),
    ("attention", {"scale": torch.inf}, "scale is not finite"),
    ("attention", {"alibi_slopes": VECTOR}, "slopes has shape [8], expected [4]"),
    ("attention", {"rotary": Rotary(VECTOR)}, "rotary turns 16 elements of a head of 8"),
    ("attention", {"rotary": Rotary(VECTOR[:4], positions=torch.arange(4))}, "expected [5]"),
]
BAD_CACHES = [
    (dense([0]), "cache.lengths has 1 entries, expected one for each of 2 sequences"),
    (dense([0, -1]), "cache.lengths holds -1"),
    (dense([1, 3]), "sequence 1 has 3 cached and 2 new tokens, but room for 4"),
    (dense([0, 2**32]), "sequence 1 has 4294967296 cached"),
    (dense(shape=(1, 2, 4, 8)), "without a page table has 1 pages, expected one for each of 2"),
    (dense(shape=(2, 4, 2, 8)), "has shape [2, 4, 2, 8], expected [pages, 2, slots, 8]"),
    (dense(device="meta"), "cache.keys is on meta, expected cpu"),
    (storing(KEYS, torch.zeros(2, 4, 2, 8).transpose(1, 2)), "expected those of cache.keys"),
    (storing(*torch.zeros(2, 2, 2, 8, 4).mT), "the cache has stride 4 in its last dimension"),
    (storing(KEYS, KEYS), "slots of the cache share memory"),
    (storing(*torch.zeros(2, 1, 2, 4, 8).expand(2, 2, 2, 4, 8)), "slots of the cache share memory"),
    (paged([[0], [1]], slots=8), "pages have 8 slots, expected a power of two from 16"),
    (paged([[0], [1]], slots=24), "pages have 24 slots"),
    (paged([[0]]), "cache.page_table has 1 rows, expected one for each of 2"),
    (paged([[0], [4]]), "cache.page_table[1] names page 4, but the cache has 4 pages"),
    (paged([[-1], [1]]), "cache.page_table[0] names page -1"),
    (paged([[0], [1]], [14, 0]), "sequence 0 has 14 cached and 3 new tokens, but room for 16"),
    (paged([[0, 1], [0]], [16, 4]), "page 0 takes new tokens but is listed 2 times"),
]


def cases(table):
    return [pytest.param(*row, id=re.sub(r"\W+", "-", row[-1])[:40]) for row in table]


ERRORS = [(TypeError, *row) for row in TYPE_ERRORS] + [(ValueError, *row) for row in VALUE_ERRORS]


@pytest.mark.parametrize(("error", "op", "changes", "message"), cases(ERRORS))
def test_bad_arguments(error, op, changes, message):
    with pytest.raises(error, match=re.escape(message)):
        getattr(ops, op)(**{**GOOD[op], **changes})


@pytest.mark.parametrize(
    ("error", "op", "changes", "message"), cases(row for row in ERRORS if row[1] == "linear")
)
def test_bad_arguments_on_the_way_to_blas(monkeypatch, error, op, changes, message):
    eager = SimpleNamespace(queue=backend_for(X.device).queue, prefers_blas=lambda *_: True)
    monkeypatch.setitem(BACKENDS, X.device, eager)
    test_bad_arguments(error, op, changes, message)


@pytest.mark.parametrize(("cache", "message"), cases(BAD_CACHES))
def test_a_bad_cache_is_refused_before_it_is_written(cache, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        ops.attention(**GOOD["attention"], cache=cache)
    assert cache.keys.is_meta or not cache.keys.any()


@pytest.mark.parametrize(
    ("op", "changes"),
    [
        ("layer_norm", {"x": torch.nn.Parameter(X)}),
        ("rms_norm", {"weight": torch.nn.Parameter(VECTOR)}),
        ("linear", {"norm": Norm("rms", torch.nn.Parameter(VECTOR))}),
        ("attention", {"v": torch.nn.Parameter(K)}),
    ],
)
def test_asking_for_a_gradient(op, changes):
    with pytest.raises(RuntimeError, match=rf"{op}: an input requires a gradient.*no_grad"):
        getattr(ops, op)(**{**GOOD[op], **changes})


def test_every_back_end_names_a_tensor_on_another_device(backend):
    x = X[0].to(backend.device)
    elsewhere = "cpu" if backend.device.type == "cuda" else "meta"
    with pytest.raises(ValueError, match=f"weight is on {elsewhere}, expected {backend.device}"):
        Kernels(backend.device).linear(x, x, torch.ones(8, 8, device=elsewhere))
