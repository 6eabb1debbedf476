"""What only a GPU can run in good time: real models' shapes, huge indices, streams and overlap."""

import pytest
import torch

from fastinf import ops
from fastinf.kernels.launch import Kernels
from fastinf.kernels.recording import record
from fastinf.ops import KvCache, Norm, reference
from ops.accuracy import assert_accurate, assert_same_bits, stock_and_exact
from ops.attention_case import check_attention
from ops.cases import check_experts, check_linear, check_norm, experts_operands
from ops.chain import Chain
from ops.rig import Rig

pytestmark = [
    pytest.mark.large,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.parametrize("backend", ["cuda"], indirect=True),
]

GATED = {"norm": "rms", "activation": "silu", "gated": True}
LINEARS = {
    "llama-1b-qkv": (3072, 2048, {"norm": "rms"}),
    "llama-1b-up": (8192, 2048, GATED),
    "llama-1b-down": (2048, 8192, {"in_place": True}),
    "llama-8b-up": (14336, 4096, GATED),
    "llama-8b-down": (4096, 14336, {"in_place": True}),
    "gpt2-head": (50257, 768, {"norm": "layer"}),
    "bert-up": (3072, 768, {"bias": True, "activation": "gelu"}),
}
# (hidden, inner, experts, top_k)
MIXTURES = {"qwen3": (2048, 768, 128, 8), "qwen2": (2048, 1408, 60, 4), "few": (1024, 3584, 8, 2)}
LLAMA = {"kv_heads": 8, "group": 4, "rotary": 1, "fused": "by-kind"}
ATTENTIONS = {
    "llama-1b-decode": ([1], [159], {**LLAMA, "head_dim": 64}),
    "llama-8b-decode-32k": ([1], [32767], {**LLAMA, "head_dim": 128}),
    "decode-128k": ([1, 1], [131071, 5], {"group": 8, "head_dim": 128, "cache": "paged"}),
    "decode-batch": ([1] * 32, list(range(0, 3200, 100)), {**LLAMA, "head_dim": 128}),
    "falcon-decode": ([1] * 3, [900, 0, 2047], {"group": 71, "head_dim": 64, "rotary": 1}),
    "llama-8b-prefill": ([2048], [0], {**LLAMA, "head_dim": 128}),
    "chunked-prefill": ([512, 1, 300], [1500, 900, 0], {**LLAMA, "head_dim": 64, "cache": "paged"}),
    "gemma": ([1100], [77], {"kv_heads": 4, "head_dim": 256, "window": 512, "soft_cap": 50.0}),
    "bert": (list(range(9, 512, 21)), None, {"kv_heads": 6, "head_dim": 64, "causal": False}),
}


@pytest.mark.parametrize("tokens", [1, 4, 16, 24, 64, 128, 777])
@pytest.mark.parametrize("name", LINEARS)
@pytest.mark.parametrize("encoding", [None, "int8", "int4"])
def test_linear(backend, name, tokens, encoding):
    features, depth, options = LINEARS[name]
    for dtype, recorded in [(torch.bfloat16, True), (torch.float16, True), (torch.bfloat16, False)]:
        rig = Rig(backend, dtype, recorded=recorded)
        check_linear(rig, tokens, features, depth, encoding=encoding, **options)


@pytest.mark.parametrize("tokens", [1, 4, 16, 200, 3000])
@pytest.mark.parametrize("name", MIXTURES)
@pytest.mark.parametrize("encoding", [None, "int4"])
def test_experts(backend, name, tokens, encoding):
    rig = Rig(backend, torch.bfloat16)
    operands = experts_operands(rig, tokens, *MIXTURES[name], encoding, residual=True)
    check_experts(rig, operands, in_place=True)


@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention(backend, half, name):
    rows, cached, options = ATTENTIONS[name]
    check_attention(Rig(backend, half), rows, cached, **options)


@pytest.mark.parametrize(("rows", "width"), [(8192, 768), (8192, 4096), (70000, 64)])
def test_norm(backend, dtype, rows, width):
    check_norm(Rig(backend, dtype), rows, width, "layer", input_bias=True, residual=True)
    check_norm(Rig(backend, dtype), rows, width, "rms")


def test_more_sequences_than_a_grid_has_rows(backend, half):
    q, k, v = torch.randn(3, 70000, 1, 16, device=backend.device).to(half)
    assert_same_bits(ops.attention(q, k, v, [1] * 70000), v)
    assert_same_bits(ops.attention(q, k, v, [1] * 69998 + [2], causal=True)[:-1], v[:-1])


@pytest.fixture
def huge(backend):
    """A matrix whose last rows start beyond element 2^31."""
    if torch.cuda.mem_get_info(backend.device)[0] < 14 << 30:
        pytest.skip("needs 14 GiB of free GPU memory")
    yield torch.randn((1 << 19) + 256, 4096, dtype=torch.bfloat16, device=backend.device)
    torch.cuda.empty_cache()


def test_norm_and_embed_index_in_64_bits(backend, huge):
    assert_accurate(ops.rms_norm(huge)[-8:], *stock_and_exact(reference.rms_norm, huge[-8:]))
    out = torch.empty_like(huge[:1])
    Kernels(backend.device).embed(out, huge, torch.tensor([len(huge) - 1], device=backend.device))
    assert_same_bits(out, huge[-1:])


@pytest.mark.parametrize("few", [1, 8, 200])
def test_linear_indexes_in_64_bits(backend, huge, few):
    small = torch.randn_like(huge[:few]) / 64
    for x, weight in [(small, huge), (huge, small)]:
        out = huge.new_empty(len(x), len(weight))
        record(backend.device, lambda ops: ops.linear(out, x, weight))()  # noqa: B023
        assert_accurate(out[-64:, -64:], *stock_and_exact(reference.linear, x[-64:], weight[-64:]))


@pytest.mark.parametrize("rows", [1, 40])
def test_attention_indexes_in_64_bits(backend, huge, rows):
    keys, values = huge.view(-1, 2, 2, 16, 128).unbind(1)
    qkv = huge[:: len(huge) // 39 - 1][-rows:, :768].view(rows, 3, 2, 128).unbind(1)
    far = KvCache(keys, values, [20], [range(len(keys) - 4, len(keys))])
    near = KvCache(keys[-4:], values[-4:], [20], [range(4)])
    expected = stock_and_exact(reference.attention, *qkv, causal=True, cache=near)
    assert_accurate(ops.attention(*qkv, causal=True, cache=far), *expected)


@pytest.mark.parametrize("recorded", [False, True], ids=["eager", "recorded"])
def test_kernels_run_on_the_current_stream(backend, recorded):
    x, out = torch.zeros(2, 4, 64, device=backend.device)
    replay = record(backend.device, lambda ops: ops.norm(out, x, Norm("rms", eps=0.0)))
    replay()  # a kernel's first launch loads it, which may wait for every stream
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)  # on another stream the kernel would run before x is filled
        x.fill_(2)
        if recorded:
            replay()
        else:
            out = ops.rms_norm(x, eps=0.0)
    torch.cuda.synchronize()
    torch.testing.assert_close(out, torch.ones_like(out))


@pytest.mark.parametrize("batch", [1, 4, 40])
@pytest.mark.parametrize("width", [256, 2048])
def test_dependent_launch_changes_no_bit(backend, monkeypatch, width, batch):
    chain = Chain(
        backend.device, torch.bfloat16, batch, width=width, heads=width // 64, layers=4, slots=1400
    )
    initial, runs = chain.cache.clone(), []
    for setting in ("1", "0"):
        monkeypatch.setenv("FASTINF_DEPENDENT_LAUNCH", setting)
        replay = record(backend.device, chain.launch)
        chain.cache.copy_(initial)
        chain.start_step([1] * batch, [1000 // (row + 1) for row in range(batch)])
        outs = []
        for _ in range(300):
            replay()
            outs.append(chain.out.clone())
            chain.ids.copy_(chain.out[:, :100].argmax(1))
            chain.positions += 1
            chain.sequences[:, 2] += 1
        runs.append((torch.stack(outs), chain.cache.clone()))
    assert runs[0][0].isfinite().all()
    for on, off in zip(*runs, strict=True):
        assert_same_bits(on, off)
