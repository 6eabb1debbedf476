"""Models to load into, and checks of what arrived."""

import copy
from functools import cache
from pathlib import Path

import torch
from models import zoo
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

DATA = Path(__file__).parent / "data"
DEEPSPEED = DATA / "deepspeed"


@cache
def original(family):
    """Shared between tests, so not to be changed."""
    return zoo.build(family)


def weightless(model):
    with torch.device("meta"):
        return type(model)(copy.deepcopy(model.config))


def blank(model):
    twin = copy.deepcopy(model)
    for parameter in twin.parameters():
        parameter.data.fill_(float("nan"))
    return twin


def weightless_case(case):
    config = AutoConfig.from_pretrained(DEEPSPEED / case)
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config)


def assert_same_weights(found, expected):
    ours, theirs = (
        dict(model.named_buffers()) | dict(model.named_parameters()) for model in (found, expected)
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, check_device=False)


@torch.no_grad()
def assert_same_model(found, expected):
    assert_same_weights(found, expected)
    ids = zoo.tokens(2, 6)
    with zoo.runs_fused(found):
        zoo.assert_close(found(ids.to(found.device))[0].cpu(), expected(ids)[0])


@torch.no_grad()
def assert_expected_logits(model, folder, key="logits"):
    expected = load_file(folder / "expected.safetensors")
    with zoo.runs_fused(model):
        found = model(expected["input_ids"].to(model.device)).logits
    torch.testing.assert_close(found.cpu(), expected[key], rtol=0, atol=3e-5)
