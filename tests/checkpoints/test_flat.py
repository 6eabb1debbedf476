import copy
import json
import os
import resource
import shutil
import signal
from pathlib import Path

import pytest
import torch
from models import zoo
from safetensors.torch import load_file

import fastinf
from checkpoints.cases import (
    DATA,
    assert_expected_logits,
    assert_mapped,
    assert_same_model,
    assert_same_weights,
    blank,
    original,
)
from checkpoints.writers import write_json
from fastinf.checkpoints.formats import flat_writer
from fastinf.hf import backbone, saving


@pytest.fixture
def self_checks(monkeypatch):
    calls, check = [], backbone.checked_forward
    monkeypatch.setattr(backbone, "checked_forward", lambda *a: calls.append(a) or check(*a))
    return calls


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_version_1_still_loads(family, device):
    folder = DATA / "flat-v1" / family
    assert_expected_logits(fastinf.load(folder, device=device), folder)


@pytest.mark.parametrize("family", ["gpt2", "qwen2", "falcon-40b", "bert"])
def test_a_moved_save_is_mapped_and_not_checked_again(tmp_path, monkeypatch, self_checks, family):
    monkeypatch.setattr(flat_writer, "_FILE_BYTES", 100_000)
    model = original(family)
    fastinf.save(fastinf.replace(copy.deepcopy(model)), tmp_path / "here")
    folder = (tmp_path / "here").rename(tmp_path / "there")
    loaded = fastinf.load(folder)
    assert_same_model(loaded, model)
    assert len(self_checks) == 1
    assert_mapped(loaded, folder)


def test_a_receipt_covers_only_what_was_checked(tmp_path, self_checks):
    fastinf.save(fastinf.replace(zoo.build("llama")), tmp_path)
    fastinf.load(tmp_path, dtype=torch.bfloat16)
    fastinf.load(tmp_path, config=zoo.config_of("llama", rms_norm_eps=0.1))
    fastinf.replace(blank(original("llama")), checkpoint=tmp_path)
    assert len(self_checks) == 4
    model = fastinf.load(tmp_path)
    model.model.layers[0].mlp.act_fn = torch.nn.ReLU()
    assert "failed self-check" in str(fastinf.explain(model))


def test_an_edited_receipt_is_no_receipt(tmp_path, self_checks):
    fastinf.save(fastinf.replace(zoo.build("llama")), tmp_path)
    manifest = tmp_path / "fastinf.json"
    manifest.write_text(manifest.read_text().replace('"cached_heads": 2', '"cached_heads": 4'))
    fastinf.load(tmp_path, strict=True)
    assert len(self_checks) == 2


def test_a_stock_model_is_saved_as_the_kernels_read_it(tmp_path):
    model = original("llama")
    addresses = [parameter.data_ptr() for parameter in model.parameters()]
    fastinf.save(model, tmp_path)
    assert [parameter.data_ptr() for parameter in model.parameters()] == addresses
    tensors = load_file(next(tmp_path.glob("*.safetensors")))
    names = [f"model.layers.0.self_attn.{letter}_proj.weight" for letter in "qkv"]
    assert tensors["+".join(names)].equal(torch.cat([model.get_parameter(n) for n in names]))


def test_a_loaded_model_can_be_edited_and_saved_over_its_own_folder(tmp_path):
    fastinf.save(original("gpt2"), tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    model = fastinf.load(tmp_path)
    model.transformer.h[0].attn.c_attn.weight.data.mul_(2)
    model.generation_config.max_new_tokens = 7
    assert_same_weights(fastinf.load(tmp_path), original("gpt2"))
    fastinf.save(model, tmp_path)
    again = fastinf.load(tmp_path)
    assert_same_weights(again, model)
    assert again.generation_config.max_new_tokens == 7
    assert len(list(tmp_path.glob("*.safetensors"))) == len(list(tmp_path.glob("notes.txt"))) == 1


def test_a_save_killed_at_any_step_leaves_one_whole_model(tmp_path, monkeypatch):
    old, new = original("gpt2"), original("llama")
    folder, moments = tmp_path / "model", []
    fastinf.save(old, folder)

    def after_a_snapshot(function):
        def call(*args, **options):
            # What a kill would leave: the folder as it is now, with no clean-up.
            moments.append(shutil.copytree(folder, tmp_path / str(len(moments))))
            return function(*args, **options)

        return call

    with monkeypatch.context() as patch:
        for name in ("rename", "replace", "unlink", "rmdir"):
            patch.setattr(Path, name, after_a_snapshot(getattr(Path, name)))
        patch.setattr(saving, "_write_configs", after_a_snapshot(saving._write_configs))
        fastinf.save(new, folder)
    models = [fastinf.load(moment) for moment in moments]
    assert {type(model) for model in models} == {type(old), type(new)}
    for model in models:
        assert_same_weights(model, old if type(model) is type(old) else new)
    fastinf.save(new, moments[0])
    assert not list(moments[0].glob(".*"))


def test_a_save_that_runs_out_of_room_leaves_the_previous_one(tmp_path):
    fastinf.save(original("gpt2"), tmp_path)
    before, limits = sorted(os.listdir(tmp_path)), resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            fastinf.save(original("llama"), tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert sorted(os.listdir(tmp_path)) == before
    assert_same_weights(fastinf.load(tmp_path), original("gpt2"))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda manifest: manifest.update(version=3), "newer fastinf.*version 3"),
        (lambda manifest: manifest["ranks"].append({}), "is damaged"),
        (lambda m: m["ranks"][0]["weights"][0].update(encoding="int3"), "newer fastinf.*int3"),
        (lambda manifest: manifest.pop("ranks"), "is damaged"),
    ],
)
def test_a_manifest_that_cannot_be_read(tmp_path, edit, message):
    path = shutil.copytree(DATA / "flat-v1/llama", tmp_path / "model") / "fastinf.json"
    manifest = json.loads(path.read_text())
    edit(manifest)
    with pytest.raises(ValueError, match=message):
        fastinf.load(write_json(path, manifest).parent)


def test_another_model_is_not_overwritten(tmp_path):
    original("gpt2").save_pretrained(tmp_path)
    with pytest.raises(FileExistsError, match="choose another folder"):
        fastinf.save(original("llama"), tmp_path)
