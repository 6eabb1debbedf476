import copy
import json
import shutil

import pytest
import torch
from models import zoo
from safetensors.torch import load_file, save_file

import fastinf
from checkpoints import writers
from checkpoints.cases import (
    DATA,
    assert_has_values,
    assert_mapped,
    assert_same_weights,
    blank,
    bytes_of,
    original,
    tensors_of,
    weightless,
)
from checkpoints.meter import STEP_BYTES, metered
from fastinf.checkpoints import lazy
from fastinf.checkpoints.sources import open_checkpoint
from fastinf.hf.loading import load_stock
from fastinf.hf.weight_plan import WeightUpdate
from fastinf.parallel.group import TPGroup

INT4 = DATA / "flat-v1/mixtral-int4"


def quantized(model, encoding, **options):
    return fastinf.replace(copy.deepcopy(model), quantize=encoding, strict=True, **options)


@torch.no_grad()
def assert_same_answers(found, expected):
    ids = zoo.tokens(2, 6, found.device)
    with zoo.runs_fused(found):
        assert found(ids)[0].equal(expected(ids)[0])


@pytest.mark.parametrize(("form", "family"), writers.FORMS)
def test_quantising_as_it_is_read_equals_quantising_the_model(
    tmp_path, monkeypatch, device, form, family
):
    monkeypatch.setattr(lazy, "_STEP_BYTES", 7000)
    model, options = original(family), {"quantize": "int4", "dtype": torch.bfloat16}
    source = writers.write_as(form, model, tmp_path)
    loaded = fastinf.load(source, config=model.config, device=device, strict=True, **options)
    expected = fastinf.replace(copy.deepcopy(model).to(device), **options)
    assert_same_weights(loaded, expected)
    assert_same_answers(loaded, expected)


@pytest.mark.parametrize("start", [weightless, blank, lambda _: zoo.pair("gemma")[1]])
def test_a_model_of_ones_own_is_quantised_from_a_checkpoint(tmp_path, start):
    model = original("gemma")
    expected = quantized(model, "int8")
    fastinf.save(expected, tmp_path)
    for options in (
        {"checkpoint": model.state_dict(), "quantize": "int8"},
        {"checkpoint": tmp_path},
    ):
        loaded = fastinf.replace(start(model), **options)
        assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
        assert_same_weights(loaded, expected)
        assert_same_answers(loaded, expected)


@pytest.mark.parametrize("form", ["hub", "stacked"])
def test_no_tensor_is_ever_whole_in_floats(tmp_path, form):
    model = zoo.build("mixtral", vocab_size=1024, num_hidden_layers=1)
    source = writers.write_as(form, model, tmp_path)
    with metered() as meter:
        loaded = fastinf.load(source, quantize="int8")
    addresses = [tensor.data_ptr() for tensor in tensors_of(loaded).values()]
    fastinf.replace(loaded, strict=True)  # which finds them fused already
    assert [tensor.data_ptr() for tensor in tensors_of(loaded).values()] == addresses
    assert meter.read == bytes_of(model)
    assert bytes_of(loaded) <= meter.peak <= bytes_of(loaded) + 8 * STEP_BYTES


@pytest.mark.parametrize(
    ("family", "encoding", "options"),
    [
        ("gpt2", "int4", {"n_inner": 75}),
        ("qwen2", "int8", {"intermediate_size": 75, "vocab_size": 97}),
        ("qwen2-moe", "int4", {}),
        ("bert", "int8", {}),
    ],
)
def test_a_save_is_mapped_back_bit_for_bit(tmp_path, family, encoding, options):
    model = quantized(zoo.build(family, **options), encoding, dtype=torch.bfloat16)
    fastinf.save(model, tmp_path)
    loaded = fastinf.load(tmp_path, quantize=encoding, strict=True)
    assert_same_weights(loaded, model)
    assert_mapped(loaded, tmp_path)
    assert_same_answers(loaded, model)


@pytest.mark.parametrize(
    "name", ["v1/gpt2-int8", "v1/mixtral-int4", "v1/llama-2-ranks", "v2/llama"]
)
def test_earlier_saves_still_load(device, name):
    folder = DATA / f"flat-{name}"
    model = fastinf.load(folder, device=device, strict=True)
    assert_has_values(model, load_file(folder / "expected.safetensors"))


def test_codes_off_their_boundary_are_copied(tmp_path):
    folder = shutil.copytree(INT4, tmp_path / "model")
    (path,) = folder.glob("weights-*")
    content = path.read_bytes()
    length = int.from_bytes(content[:8], "little")
    header, data = content[8 : 8 + length] + b" " * 8, content[8 + length :]
    path.write_bytes(len(header).to_bytes(8, "little") + header + data)
    loaded = fastinf.load(folder, strict=True)
    assert_same_weights(loaded, fastinf.load(INT4))
    assert loaded.model.layers[0].self_attn.o_proj.weight.codes.data_ptr() % 16 == 0


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"encoding": "int8"}, "int8 codes for 32 columns are torch.int8"),
        ({"columns": 64}, r"int4 codes for 64 columns are torch.uint8 \[32, 32\], found"),
        ({"scales": "model.norm.weight"}, "int4 scales for 32 columns"),
        ({"scales": "lost"}, "is damaged.*lost"),
        ({"columns": 31}, r"mis-shaped:\n.*q_proj.weight is \[32, 31\]"),
        ({"encoding": "plain"}, "is torch.uint8"),
        ({"parts": [{"names": ["x"], "rows": [0, 999]}]}, r"has no rows \[0, 999\]"),
    ],
)
def test_a_manifest_that_disagrees_with_its_tensors(tmp_path, edit, message):
    path = shutil.copytree(INT4, tmp_path / "model") / "fastinf.json"
    manifest = json.loads(path.read_text())
    manifest["ranks"][0]["weights"][0] |= edit
    with pytest.raises(ValueError, match=message):
        fastinf.load(writers.write_json(path, manifest).parent)


@pytest.mark.parametrize("family", zoo.FAMILIES)
def test_every_family_is_planned_on_the_meta_device(family):
    model = weightless(original(family))
    WeightUpdate(model, open_checkpoint(original(family).state_dict()), "int8", TPGroup())
    assert all(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))


def test_what_a_quantised_model_or_folder_refuses():
    with pytest.raises(ValueError, match=r"quantize is 'int8', but .* is int4"):
        fastinf.load(INT4, quantize="int8")
    with pytest.raises(ValueError, match="cannot take a checkpoint"):
        fastinf.replace(fastinf.load(INT4), checkpoint=INT4)
    with pytest.raises(ValueError, match="no Hugging Face form"):
        load_stock(INT4, None, torch.device("cpu"), None)
    with pytest.raises(ValueError, match=r"for 2 ranks, and loads only on 2\. To convert"):
        fastinf.load(DATA / "flat-v1/llama-int4-2-ranks")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"quantize": "int3"}, ValueError, 'expected "int8", "int4" or None'),
        ({"quantize": "int8", "dtype": torch.int8}, ValueError, "dtype is torch.int8"),
        ({"quantize": "int8", "checkpoint": INT4}, ValueError, "is int4"),
        ({"checkpoint": INT4}, ValueError, "does not fit"),
        ({"tp_group": 2}, TypeError, "torchrun"),
    ],
)
def test_bad_arguments_leave_the_model_as_it_was(options, error, message):
    model = copy.deepcopy(original("llama"))
    with pytest.raises(error, match=message):
        fastinf.replace(model, **{"dtype": torch.half} | options)
    assert_same_weights(model, original("llama"))


def test_a_value_that_is_not_finite_is_named():
    state = copy.deepcopy(original("llama").state_dict())
    state["model.layers.1.mlp.up_proj.weight"][5, 5] = 1e6  # beyond float16
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.up_proj\.weight cannot be quantised"):
        fastinf.load(state, config=original("llama").config, dtype=torch.half, quantize="int8")


@pytest.mark.parametrize("renumbered", [False, True])
def test_a_missing_expert_is_reported(tmp_path, renumbered):
    path = writers.write_as("hub", original("mixtral"), tmp_path) / "model.safetensors"
    tensors, name = load_file(path), "model.layers.0.block_sparse_moe.experts.{}.w2.weight"
    lost = tensors.pop(name.format(1)).clone()
    save_file(tensors | {name.format(4): lost} if renumbered else tensors, path.with_stem("new"))
    with pytest.raises(ValueError, match=r"missing:\n  model\.layers\.0\.mlp\.experts\.down_proj"):
        fastinf.load(path.with_stem("new"))


def test_ranks_that_each_hold_part_of_every_expert(tmp_path):
    model = original("mixtral")
    whole = load_file(writers.write_as("hub", model, tmp_path / "hub") / "model.safetensors")
    dims = {name: {"w1": 0, "w2": 1, "w3": 0}.get(name.split(".")[-2]) for name in whole}
    states = [{n: writers.share(whole[n], dims[n], rank, 2) for n in whole} for rank in range(2)]
    source = writers.write_ranks(states, tmp_path)
    assert_same_weights(fastinf.load(source, config=model.config), model)


@pytest.mark.parametrize("tied", [False, True])
@torch.no_grad()
def test_a_resized_model_loads_as_it_was_saved(tmp_path, tied):
    model = fastinf.replace(zoo.build("llama", tie_word_embeddings=tied), quantize="int8")
    model.resize_token_embeddings(zoo.VOCABULARY + 4)
    fastinf.save(fastinf.replace(model), tmp_path)  # which puts a new head on the kernel too
    ids = zoo.tokens(2, 9)
    assert fastinf.load(tmp_path, strict=True)(ids).logits.equal(model(ids).logits)
