"""The yardsticks themselves: the references against outside code, and the checks against faults."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from transformers.activations import ACT2FN
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.gemma2.modeling_gemma2 import eager_attention_forward
from transformers.models.gptj import modeling_gptj
from transformers.models.llama import modeling_llama

from fastinf.ops import Rotary, reference
from ops.accuracy import assert_accurate, assert_same_bits
from ops.rig import Rig

SLOPES = torch.tensor([0.5, 0.25, 0.125, 0.0625])


@pytest.mark.parametrize("module", [modeling_llama.LlamaRMSNorm, GemmaRMSNorm])
def test_rms_norm_is_that_of_transformers(dtype, module):
    norm, x = module(64, eps=1e-3).requires_grad_(False).to(dtype), torch.randn(5, 64).to(dtype)
    norm.weight.normal_()
    found = reference.rms_norm(x, norm.weight, eps=1e-3, offset=module is GemmaRMSNorm)
    assert_same_bits(found, norm(x))


@pytest.mark.parametrize("name", ["relu", "gelu", "gelu_tanh", "quick_gelu", "silu"])
def test_gated_linear_has_the_activations_of_transformers(name):
    x, gate, up = torch.randn(3, 8, 8)
    activation = ACT2FN["gelu_new" if name == "gelu_tanh" else name]
    found = reference.linear(x, torch.cat([gate, up]), activation=name, gated=True)
    assert_close(found, activation(x @ gate.T) * (x @ up.T))


def sdpa(q, k, v, **options):
    heads_first = (tensor.transpose(0, 1) for tensor in (q, k, v))
    return F.scaled_dot_product_attention(*heads_first, enable_gqa=True, **options).transpose(0, 1)


@pytest.fixture
def qkv():
    return torch.randn(9, 8, 16).split([4, 2, 2], dim=1)


def test_attention_is_sdpa_on_each_sequence(qkv):
    pieces = zip(*(tensor.split([6, 3]) for tensor in qkv), strict=True)
    expected = torch.cat([sdpa(*piece, is_causal=True) for piece in pieces])
    assert_close(reference.attention(*qkv, [6, 3], causal=True), expected)


def test_window_and_alibi_are_a_mask(qkv):
    # BLOOM's form of the bias, which differs by a constant in each row.
    bias = SLOPES[:, None, None] * torch.arange(9)
    mask = bias.where(torch.ones(9, 9, dtype=torch.bool).tril().triu(-2), -torch.inf)
    found = reference.attention(*qkv, causal=True, window=3, alibi_slopes=SLOPES)
    assert_close(found, sdpa(*qkv, attn_mask=mask))


def test_soft_cap_is_that_of_gemma2(qkv):
    layer = SimpleNamespace(num_key_value_groups=2, training=False)
    batched = (tensor.transpose(0, 1)[None] for tensor in qkv)
    expected, _ = eager_attention_forward(layer, *batched, None, scaling=0.5, softcap=2.0)
    assert_close(reference.attention(*qkv, scale=0.5, soft_cap=2.0), expected[0])


def test_rotary_is_that_of_llama_and_of_gptj(qkv):
    q, k, v = qkv
    frequencies = torch.logspace(0, -2, 8)
    angles = torch.arange(9)[:, None] * frequencies
    doubled = angles.repeat(1, 2)
    turned = modeling_llama.apply_rotary_pos_emb(q, k, doubled.cos(), doubled.sin())
    assert_close(reference.attention(*qkv, rotary=Rotary(frequencies)), sdpa(*turned, v))
    sin, cos = angles[None].sin(), angles[None].cos()
    turned = (modeling_gptj.apply_rotary_pos_emb(x[None], sin, cos)[0] for x in (q, k))
    assert_close(reference.attention(*qkv, rotary=Rotary(frequencies, True)), sdpa(*turned, v))


def test_the_reference_is_differentiable():
    qkv = torch.randn(3, 3, 1, 4, dtype=torch.float64, requires_grad=True)
    rotary = Rotary(torch.ones(1))
    assert torch.autograd.gradcheck(lambda x: reference.attention(*x, rotary=rotary), qkv)


@pytest.mark.parametrize("wrong", [torch.nan, torch.inf, 1.03])
def test_one_wrong_value_fails(dtype, wrong):
    exact = torch.ones(4, 100, dtype=torch.float64)
    found = exact.to(dtype)
    found[2, 7] = wrong
    with pytest.raises(AssertionError, match=r"has 1 of .* at \(2, 7\)"):
        assert_accurate(found, exact.to(dtype), exact)


def test_a_write_into_a_guard_band_fails():
    rig = Rig(
        SimpleNamespace(name="cpu-any", device=torch.device("cpu")), torch.float32, recorded=False
    )
    out = rig.output("out", 2, 8)
    with pytest.raises(AssertionError, match="the memory of out differs in 1 places"):
        rig.run(lambda _: out.as_strided((17,), (1,)).zero_(), out)
