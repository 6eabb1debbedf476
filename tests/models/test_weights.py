"""The model stays the user's."""

import copy
import gc
import inspect
import pickle
import weakref

import pytest
import safetensors.torch
import torch

import fastinf
from models.zoo import (
    FAMILIES,
    assert_as_accurate,
    assert_same_forward,
    assert_same_generation,
    build,
    inputs_for,
    pair,
    runs_fused,
    tokens,
)

# One with fused projections, one with transposed weights and a tied head, and an encoder.
layouts = pytest.mark.parametrize("family", ["qwen2", "gpt2", "bert"])


def assert_same_weights(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


def storages(model):
    return [parameter.untyped_storage() for parameter in model.parameters()]


@pytest.mark.parametrize("family", FAMILIES)
def test_the_kernels_read_the_only_copy(family, device, runner_of):
    stock, fused = pair(family, device)
    assert_same_weights(stock, fused)
    sizes = [{s.data_ptr(): s.nbytes() for s in storages(model)} for model in (stock, fused)]
    zeros = 6 * 64 * 4 * (family == "whisper")  # fused biases, for its six keys that have none
    assert sum(sizes[1].values()) == sum(sizes[0].values()) + zeros
    assert not runner_of(fused).recordings
    for model in (stock, fused):
        for parameter in model.parameters():
            parameter.mul_(0.9)
    assert_same_forward(stock, fused, inputs_for(family, device))


@layouts
def test_replace_holds_less_than_one_layer_twice(family, monkeypatch):
    model, cat = build(family, num_hidden_layers=6), torch.cat
    seen = weakref.WeakSet(storages(model))
    totals = [sum(storage.nbytes() for storage in seen)]

    def measuring(*args, **kwargs):
        result = cat(*args, **kwargs)
        seen.add(result.untyped_storage())
        totals.append(sum(storage.nbytes() for storage in seen))
        return result

    monkeypatch.setattr(torch, "cat", measuring)
    fastinf.replace(model, strict=True)
    layer = sum(p.nbytes for name, p in model.named_parameters() if ".0." in name)
    assert totals[0] < max(totals) < totals[0] + layer


@layouts
def test_save_pretrained(family, tmp_path):
    stock, fused = pair(family)
    fused.save_pretrained(tmp_path)
    assert_same_weights(stock, type(stock).from_pretrained(tmp_path))
    assert_same_forward(stock, fused, inputs_for(family))


@layouts
@pytest.mark.parametrize("assign", [False, True])
def test_load_state_dict(family, assign, device):
    stock, fused = pair(family, device)
    state = {name: tensor * 0.8 for name, tensor in stock.state_dict().items()}
    stock.load_state_dict(state)
    fused.load_state_dict(state, assign=assign)
    assert_same_forward(stock, fused, inputs_for(family, device))


@layouts
def test_to_frees_the_old_weights_at_once(family, device, runner_of):
    stock, fused = pair(family)
    fused(**inputs_for(family))
    runner = runner_of(fused)
    assert runner_of(fused.to("cpu")) is runner
    old = [weakref.ref(storage) for storage in storages(fused)]
    del runner
    fused.to(device, torch.bfloat16)
    assert not any(storage() is not None for storage in old)
    assert_same_forward(
        stock.to(device).bfloat16().float(), fused.float(), inputs_for(family, device)
    )


@layouts
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_fused_and_independent(family, duplicate, device):
    stock, fused = pair(family, device)
    inputs = inputs_for(family, device)
    fused(**inputs)
    twin = duplicate(fused)
    for parameter in fused.parameters():
        parameter.zero_()
    assert_same_forward(stock, twin, inputs)
    if family != "bert":
        assert_same_generation(stock, twin, inputs)


@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
def test_resizing_the_vocabulary(family, device):
    stock, fused = pair(family, device)
    fused.generate(tokens(1, 3, device), max_new_tokens=2)
    for model in (stock, fused):
        torch.manual_seed(0)
        model.resize_token_embeddings(160, mean_resizing=False)
        model.eval()
    inputs = {"input_ids": tokens(1, 3, device) + 60}
    assert_same_forward(stock, fused, inputs)
    assert_same_generation(stock, fused, inputs, do_sample=True)


@layouts
def test_a_second_replace_changes_nothing(family, runner_of):
    stock, fused = pair(family)
    runner, attributes = runner_of(fused), dict(vars(fused))
    assert fastinf.replace(fused) is fused
    assert (runner_of(fused), vars(fused)) == (runner, attributes)
    assert inspect.signature(fused.forward) == inspect.signature(stock.forward)


@layouts
def test_restore(family, tmp_path):
    stock, fused = pair(family)
    assert fastinf.restore(fused) is fused
    assert [vars(m).keys() for m in fused.modules()] == [vars(m).keys() for m in stock.modules()]
    assert_same_weights(stock, fused)
    safetensors.torch.save_model(fused, tmp_path / "weights.safetensors")
    inputs = inputs_for(family)
    assert torch.equal(fused(**inputs)[0], stock(**inputs)[0])
    assert fastinf.explain(fused).replaced_layers == 0


@layouts
def test_a_deleted_model_is_freed(family, device):
    _, fused = pair(family, device)
    fused(**inputs_for(family, device))
    if family != "bert":
        fused.generate(tokens(1, 3, device), max_new_tokens=2)
    alive = [weakref.ref(part) for part in (fused, *storages(fused))]
    del fused
    gc.collect()
    assert not any(part() is not None for part in alive)


@layouts
def test_a_model_made_in_inference_mode(family):
    with torch.inference_mode():
        stock, fused = build(family), build(family)
    fastinf.replace(fused, strict=True)
    assert_same_forward(stock, fused, inputs_for(family))
    assert_same_weights(stock, fastinf.restore(fused))


def test_dtype_converts_the_weights_but_not_the_frequencies(device):
    exact, ids = build("llama").to(device), tokens(1, 100, device)
    fused = fastinf.replace(copy.deepcopy(exact), dtype=torch.bfloat16, strict=True)
    assert {parameter.dtype for parameter in fused.parameters()} == {fused.config.dtype}
    assert (fused.dtype, fused.model.rotary_emb.inv_freq.dtype) == (torch.bfloat16, torch.float32)
    with runs_fused(fused):
        found = fused(ids).logits
    assert_as_accurate(found, fastinf.restore(fused)(ids).logits, exact(ids).logits)
