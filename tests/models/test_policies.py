"""Adding a family, and the self-check that keeps a wrong policy from running."""

import copy
import dataclasses
import re
from pathlib import Path

import pytest
import torch
import transformers as hf

import fastinf
from fastinf.policies import base
from fastinf.policies.llama import Llama
from models.zoo import (
    assert_same_forward,
    assert_same_generation,
    build,
    config_of,
    inputs_for,
    randomised,
)

DOCS = Path(__file__).parents[2] / "docs"


@pytest.fixture(autouse=True)
def _own_registry(monkeypatch):
    monkeypatch.setattr(base, "_REGISTRY", base.policies())


def test_the_manual_lists_the_registry():
    rows = [
        f"| {policy.family} | `{policy.backbone}` | `{policy.causal_lm}` |".replace("`None`", "")
        for policy in sorted(base.policies(), key=lambda policy: policy.family.lower())
    ]
    assert "\n".join(rows) + "\n\n" in (DOCS / "families.md").read_text()


def test_the_manuals_example(device):
    exec(
        re.search(r"```python\n(.*?)```", (DOCS / "contributing.md").read_text(), re.DOTALL)[1], {}
    )
    assert "Starcoder2" in fastinf.policies.families()
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
    config = hf.Starcoder2Config(vocab_size=96, num_hidden_layers=2, sliding_window=4, **sizes)
    stock = randomised(hf.Starcoder2ForCausalLM(config)).to(device)
    fused = fastinf.replace(copy.deepcopy(stock), strict=True)
    assert_same_forward(stock, fused, inputs_for("llama", device))
    assert_same_generation(stock, fused, inputs_for("llama", device))


def test_a_parameter_that_the_policy_forgot():
    class Forgetful(Llama):
        backbone = "Qwen3Model"

    with pytest.raises(RuntimeError, match=r"lacks \(layers\.0\.self_attn\.q_norm\.weight"):
        fastinf.replace(build("qwen3"), strict=True)


def test_a_subclass_with_its_own_forward_is_left_alone():
    class LlamaModel(hf.LlamaModel):
        def forward(self, input_ids):
            return 2 * super().forward(input_ids).last_hidden_state

    assert base.policy_for(LlamaModel(config_of("llama"))) is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "mistake",
    [
        lambda spec: {
            "rope": dataclasses.replace(spec.rope, frequencies=spec.rope.frequencies / 2)
        },
        lambda spec: {"rope": dataclasses.replace(spec.rope, interleaved=True)},
        lambda spec: {"residual": "parallel"},
        lambda spec: {"scale": 1.0},
        lambda spec: {"window": 3},
    ],
    ids=["rope-scaling", "rope-layout", "residual", "scale", "window"],
)
def test_the_self_check_catches_a_missed_option(mistake, dtype, device):
    class Mistaken(Llama):
        backbone = "LlamaModel"

        def spec(self):
            spec = super().spec()
            return dataclasses.replace(spec, **mistake(spec))

    stock, inputs = build("llama").to(device, dtype), inputs_for("llama", device)
    with pytest.warns(UserWarning, match="failed self-check"):
        kept = fastinf.replace(copy.deepcopy(stock))
        assert torch.equal(kept(**inputs).logits, stock(**inputs).logits)
    assert all(p.untyped_storage().nbytes() == p.nbytes for p in kept.parameters())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("scale", [0.02, 0.3])
@pytest.mark.parametrize("family", ["llama", "gpt-neox", "bert"])
def test_the_self_check_passes_a_deep_model(family, scale, dtype, device):
    model = build(family, num_hidden_layers=32)
    for parameter in model.parameters():
        parameter.mul_(scale / 0.15 if parameter.dim() > 1 else 1)
    state = torch.get_rng_state()
    fastinf.replace(model.to(device), dtype=dtype, strict=True)
    assert fastinf.explain(model).replaced_layers == 32
    assert torch.equal(torch.get_rng_state(), state)
