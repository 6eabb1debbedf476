"""The probes pass on right kernels, and reach every kernel that a model can dispatch to."""

import itertools
from functools import cache
from typing import NamedTuple

import pytest
import torch
from simulated import tracing

from fastinf.hf.selfcheck import needed_probes
from fastinf.kernels.backends import BACKENDS
from fastinf.kernels.launch import DTYPES, _allocate
from fastinf.kernels.operands import AttentionOptions
from fastinf.kernels.recording import record
from fastinf.kernels.weight import ENCODINGS, QuantizedMatrix
from fastinf.kernels.workspace import Workspace
from fastinf.model.forward_pass import ForwardPass
from fastinf.model.layers.attention import Attention
from fastinf.model.layers.context import Residual
from fastinf.model.layers.mlp import MLP
from fastinf.model.layers.moe import MoE
from fastinf.model.runner import Runner
from fastinf.model.shape import AttentionGroup, Shape
from fastinf.model.spec import ModelSpec, Rope
from fastinf.model.stack import Stack
from fastinf.model.weights import Linear
from fastinf.ops import Norm
from fastinf.probes.tables import every_probe, probes_for
from fastinf.probes.trial import Trial, find_fault

GPU = torch.device("cuda", 0)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_no_false_alarm(backend, dtype):
    faults = [find_fault(probe, backend.device, dtype) for probe in every_probe()]
    assert list(filter(None, faults)) == []


class Sizes(NamedTuple):
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    inner: int
    vocabulary: int
    pairs: int = 0  # that are rotated
    interleaved: bool = False
    gated: bool = True
    encoder: bool = False
    experts: int = 0
    top_k: int = 0


MODELS = {
    "minilm": Sizes(384, 12, 12, 32, 1536, 30522, gated=False, encoder=True),
    "bert-base": Sizes(768, 12, 12, 64, 3072, 30522, gated=False, encoder=True),
    "gpt2": Sizes(768, 12, 12, 64, 3072, 50257, gated=False),
    "smollm2-135m": Sizes(576, 9, 3, 64, 1536, 49152, 32),
    "llama-1b": Sizes(2048, 32, 8, 64, 8192, 128256, 32),
    "open-llama-3b": Sizes(3200, 32, 32, 100, 8640, 32000, 50),
    "pythia-2.8b": Sizes(2560, 32, 32, 80, 10240, 50304, 10, gated=False),
    "gpt-j": Sizes(4096, 16, 16, 256, 16384, 50400, 32, interleaved=True, gated=False),
    "falcon-7b": Sizes(4544, 71, 1, 64, 18176, 65024, 32, gated=False),
    "llama-8b": Sizes(4096, 32, 8, 128, 14336, 128256, 64),
    "llama-70b-over-8": Sizes(8192, 8, 1, 128, 3584, 32000, 64),
    "gemma-2b": Sizes(2048, 8, 1, 256, 16384, 256000, 128),
    "mixtral-over-4": Sizes(4096, 8, 2, 128, 3584, 32000, 64, experts=8, top_k=2),
    "qwen3-30b-a3b": Sizes(2048, 32, 4, 128, 768, 151936, 64, experts=128, top_k=8),
    "odd-sizes": Sizes(100, 5, 5, 20, 250, 1001, 10),
    "odd-experts": Sizes(100, 5, 5, 20, 250, 1001, 10, experts=4, top_k=2),
}
SM_COUNTS = {75: 40, 80: 108, 90: 132}
TOKENS = (1, 2, 4, 8, 9, 16, 17, 32, 48, 64, 96, 128, 192, 256, 512, 2048)


def one_layer(sizes, dtype, encoding):
    """A runner whose weights are never touched, and so take no memory."""

    def matrix(rows, depth, encoding=encoding):
        if encoding:
            return QuantizedMatrix.empty(rows, depth, encoding, GPU)
        return torch.empty(rows, depth, dtype=dtype, device=GPU)

    def linears(into_rows, out_rows, out_depth):
        return Linear(matrix(into_rows, hidden)), Linear(matrix(out_rows, out_depth))

    hidden, heads, kv_heads, head_dim, inner, vocabulary = sizes[:6]
    spec = ModelSpec(
        layers=1,
        hidden=hidden,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        norm="rms",
        norm_eps=1e-5,
        residual="post" if sizes.encoder else "pre",
        activation="silu",
        gated=sizes.gated,
        top_k=sizes.top_k,
        causal=not sizes.encoder,
    )
    norm = Norm("rms", torch.empty(hidden, dtype=dtype, device=GPU))
    residual = Residual(spec.residual, norm)
    if count := sizes.experts:
        experts = linears(count * 2 * inner, count * hidden, inner)
        router = matrix(count, hidden, None)
        mlp = MoE(residual, router, None, None, None, *experts, "silu", sizes.top_k, False)
    else:
        mlp = MLP(residual, *linears((1 + sizes.gated) * inner, hidden, inner), "silu", sizes.gated)
    projections = linears((heads + 2 * kv_heads) * head_dim, hidden, heads * head_dim)
    rope = Rope(torch.empty(sizes.pairs, device=GPU)) if sizes.pairs else None
    options = AttentionOptions(causal=spec.causal, interleaved=sizes.interleaved)
    attention = Attention(residual, *projections, heads, kv_heads, head_dim, dtype, options, rope)
    words = matrix(vocabulary, hidden, encoding and "int8")
    return Runner(Stack(spec, ((attention, mlp),), dtype, GPU, words, final_norm=norm))


def launches(runner, tokens):
    """Yields a function for each way in which a model may compute so many tokens."""
    spec, stack = runner.spec, runner.stack
    head = Linear(stack.words) if spec.causal and tokens <= 256 else None
    prompt, decodes = (AttentionGroup(1, tokens),), (AttentionGroup(tokens, 1),)
    shapes = [Shape(tokens, prompt, cached=False)]
    if spec.causal:
        shapes += [
            Shape(tokens, prompt, cached=True),
            Shape(tokens, decodes, cached=True, pages=2048),
        ]
    for shape in shapes:
        yield ForwardPass(stack, None, shape, head, Workspace(GPU)).launch

    def around_blas(kernels):
        weights = [weight for part in stack.sublayers for weight in part.linear_weights()]
        for weight in (*weights, stack.words):
            products = torch.empty(2, len(weight), dtype=runner.dtype, device=GPU)
            kernels.epilogue(products, products, None, "silu", False, None)
            if isinstance(weight, QuantizedMatrix):
                kernels.dequantize(
                    torch.empty(weight.shape, dtype=runner.dtype, device=GPU), weight
                )

    if tokens == 1:
        yield around_blas


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("arch", "dtype", "disabled"),
    [
        *itertools.product(SM_COUNTS, DTYPES, [""]),
        (90, torch.float16, "gemv quantized_gemv skinny_gemm decode_attention"),
        (90, torch.float16, "tiled_gemm flash_attention"),
        (90, torch.float16, "skinny_gemm tiled_gemm"),
    ],
    ids=str,
)
def test_every_instantiation_that_a_model_reaches_is_probed(
    arch, dtype, disabled, simulate, monkeypatch
):
    gpu = simulate(arch=arch, sm_count=SM_COUNTS[arch], memory=1 << 40, poisoned_bytes=0)
    gpu = BACKENDS[GPU] = gpu.tuned(dict.fromkeys(disabled.split(), 0))
    monkeypatch.setattr("fastinf.kernels.launch._allocate", _allocate)  # which fills in no scratch

    @cache
    def reached_by(probe):
        trial = Trial(probe, gpu, GPU, dtype)
        return trial.record()[0].kernels if probe.applies_to(trial.backend, dtype) else []

    missed = {}
    for (model, sizes), encoding in itertools.product(MODELS.items(), (None, *ENCODINGS)):
        runner = one_layer(sizes, dtype, encoding)
        probed = {kernel for probe in needed_probes(runner) for kernel in reached_by(probe)}
        for tokens in TOKENS:
            for launch in launches(runner, tokens):
                for kernel in set(record(GPU, launch).kernels) - probed:
                    missed.setdefault(kernel, f"{kernel[0]}: {model}, {encoding}, {tokens} tokens")
    assert not missed, "\n".join(["no probe reaches", *missed.values()])


@pytest.mark.simulated
@pytest.mark.parametrize("encoding", [None, *ENCODINGS])
def test_probes_split_the_depth_and_the_keys(encoding, simulate):
    gpu, split = simulate(arch=90, sm_count=SM_COUNTS[90]), set()
    for probe in probes_for([encoding], [128], experts=False):
        if probe.sm_count > 1:
            trial = Trial(probe, gpu, GPU, torch.float16)
            with tracing() as launched:
                trial.launch()
            split |= {launch.name for launch in launched if max(launch.grid[1:]) > 1}
    assert split == {"skinny_gemm", "flash_attention", "decode_attention"}
