"""GGUF files: llama.cpp's own, built ones of every type, and damaged ones."""

import json
import shutil
import struct
from unittest import mock

import numpy as np
import pytest
import torch
from models import zoo
from safetensors.torch import load_file
from typer.testing import CliRunner

import fastinf
from checkpoints.cases import DATA, assert_mapped, assert_same_weights, bytes_of, values_of
from fastinf.cli.main import app
from fastinf.kernels.weight import QuantizedMatrix

gguf = pytest.importorskip("gguf")  # a machine with no network may lack it

from fastinf.checkpoints.formats.gguf_blocks import lazy_tensor  # noqa: E402
from fastinf.checkpoints.formats.gguf_header import TensorInfo  # noqa: E402

FAMILIES = load_file(DATA / "gguf/expected.safetensors")
Q4_K_M = DATA / "prequantized/Q4_K_M.gguf"
Kind = gguf.GGMLQuantizationType

pytestmark = pytest.mark.filterwarnings("error:fastinf")


@torch.no_grad()
@pytest.mark.parametrize("family", FAMILIES)
def test_each_architecture_gives_the_logits_of_the_model_that_was_converted(family):
    path = sorted((DATA / "gguf").glob(f"{family}[.-]*"))[-1]
    model = fastinf.load(path, dtype=torch.float32, strict=True)
    ids, positions = torch.arange(3, 15)[None], 70 * torch.arange(12)[None]
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "position_ids": positions}
    floats = type(model)(model.config).eval()
    floats.load_state_dict(values_of(model), strict=False)
    zoo.assert_close(floats(**inputs).logits, FAMILIES[family])
    with zoo.runs_fused(model):  # the CPU rounds the inputs of MXFP4 experts to 8 bits
        assert (model(**inputs).logits - FAMILIES[family]).norm() < 0.02 * FAMILIES[family].norm()


# The encoding, and the error as a share of a group's largest weight: 0 for codes and scales that
# are both kept, 2^-10 where a scale is rounded to float16, and half a step of 8 bits otherwise.
TYPES = {
    **dict.fromkeys(["Q4_0", "Q4_1"], ("int4_fp16", 0)),
    "Q4_K": ("int4_fp16", 2**-9),
    **dict.fromkeys(["Q5_0", "Q8_0"], ("int8_grouped", 0)),
    "MXFP4": ("mxfp4", 0),
    **dict.fromkeys(
        ["Q5_1", "Q2_K", "Q3_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS", "IQ2_XS"],
        ("int8_grouped", 1 / 253),
    ),
}


@pytest.mark.parametrize("name", TYPES)
def test_each_type_has_the_values_that_gguf_gives_it(tmp_path, name):
    kind, (encoding, error) = Kind[name], TYPES[name]
    columns, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(0).integers(0, 256, (50_000, size), np.uint8)
    with np.errstate(all="ignore"):  # random bytes, of which the blocks of a sane size are kept
        peaks = np.abs(gguf.dequantize(blocks, kind)).reshape(len(blocks), -1, 32).max(-1)
    data = blocks[((peaks > 0.01) & (peaks < 100)).all(-1)][: 6 * 512 // columns].reshape(6, -1)
    data.tofile(tmp_path / "data")
    expected = torch.from_numpy(gguf.dequantize(data, kind))

    tensor = lazy_tensor("w", TensorInfo(tmp_path / "data", (6, 512), kind, 0))
    assert tensor.encoding == encoding
    torch.testing.assert_close(tensor.read(), expected, rtol=1e-6, atol=1e-6)
    tensor.encode_into(codes := QuantizedMatrix.empty(6, 512, encoding, torch.device("cpu")))
    errors = (codes.values(torch.float32) - expected).abs().view(6, -1, 32)
    assert (errors <= error * expected.abs().view(6, -1, 32).amax(-1, keepdim=True)).all()


@torch.no_grad()
def test_a_mixed_file_keeps_its_codes_and_runs_everywhere(tmp_path, model_backend):
    model = fastinf.load(Q4_K_M, device=model_backend.device, dtype=torch.float32, strict=True)
    layer, values = model.model.layers[0], values_of(model)
    assert (layer.mlp.up_proj.weight.encoding, layer.self_attn.q_proj.weight.encoding) == (
        "int4_fp16",
        "int8_grouped",  # beside V, which is Q6_K
    )
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(Q4_K_M).tensors}[
        "blk.0.ffn_up.weight"
    ]
    expected = torch.from_numpy(gguf.dequantize(stored.data, stored.tensor_type))
    found = values["model.layers.0.mlp.up_proj.weight"].cpu()
    torch.testing.assert_close(found, expected, rtol=0, atol=2**-10 * expected.abs().max())
    assert model.config.rope_parameters["factor"] == 32

    floats, ids = type(model)(model.config).eval(), zoo.tokens(1, 9)
    floats.load_state_dict(values, strict=False)
    with zoo.runs_fused(model):
        logits = model(ids.to(model.device)).logits.cpu()
    assert (logits - floats(ids).logits).norm() < 0.03 * logits.norm()


@torch.no_grad()
def test_an_adapter_s_base_may_be_a_file(tmp_path):
    peft = pytest.importorskip("peft")
    lora = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    model, ids = peft.get_peft_model(fastinf.load(Q4_K_M), lora).eval(), zoo.tokens(1, 5)
    model.save_pretrained(tmp_path, save_embedding_layers=False)
    found = fastinf.load(tmp_path, strict=True)(ids).logits
    with model.disable_adapter():
        base = model(ids).logits
    assert (found - model(ids).logits).norm() < 0.1 * (found - base).norm()


def test_convert_writes_version_2_with_the_tokenizer(tmp_path):
    assert CliRunner().invoke(app, ["convert", str(Q4_K_M), str(tmp_path)]).exit_code == 0
    assert json.loads((tmp_path / "fastinf.json").read_text())["version"] == 2
    saved, direct = fastinf.load(tmp_path, strict=True), fastinf.load(Q4_K_M)
    assert_same_weights(saved, direct)
    assert_mapped(saved, tmp_path)
    assert bytes_of(saved) < 1.35 * Q4_K_M.stat().st_size  # all its layers have a Q6_K V
    first, second = (fastinf.Engine(source) for source in (Q4_K_M, tmp_path))
    assert (
        first.tokenize("a tea<|end|>") == second.tokenize("a tea<|end|>") == [64, 256, 68, 64, 257]
    )
    assert first.generate("a", max_new_tokens=4) == second.generate("a", max_new_tokens=4)
    assert saved.generation_config.eos_token_id == 257


def test_ways_to_name_a_file(tmp_path, monkeypatch):
    parts = sorted((DATA / "gguf").glob("qwen3-*"))
    expected, snapshot = fastinf.load(parts[0]), tmp_path / "commit"
    (snapshot / "Q").mkdir(parents=True)
    for part in parts:
        shutil.copy(part, snapshot / "Q")
    shutil.copy(DATA / "gguf/llama.gguf", tmp_path / "LLAMA.GGUF")
    assert fastinf.load(tmp_path / "LLAMA.GGUF", quantize="int8").dtype == torch.bfloat16
    assert_same_weights(fastinf.load(snapshot / "Q"), expected)
    assert_same_weights(fastinf.load(snapshot, gguf_file=f"Q/{parts[0].name}"), expected)

    hub = mock.Mock(side_effect=lambda repository, name, revision: snapshot / name)
    monkeypatch.setattr("fastinf.checkpoints.formats.huggingface.cached_file", hub)
    assert_same_weights(fastinf.load("owner/name", gguf_file=f"Q/{parts[1].name}"), expected)
    assert hub.call_args_list == [
        mock.call("owner/name", f"Q/{part.name}", revision=revision)
        for part, revision in zip(parts, (None, "commit"), strict=True)
    ]
    (snapshot / "Q" / parts[1].name).unlink()
    with pytest.raises(FileNotFoundError, match=r"00002-of-00002.*needs all its files"):
        fastinf.load(snapshot / "Q")
    with pytest.raises(ValueError, match="one of 2 files"):
        fastinf.load(shutil.copy(parts[0], tmp_path / "renamed.gguf"))
    with pytest.raises(ValueError, match="leave quantize out"):
        fastinf.load(Q4_K_M, quantize="int4")


def after(marker, skip, layout, *values):
    """Overwrites the bytes that lie `skip` past a marker."""

    def change(data):
        at, new = data.index(marker) + len(marker) + skip, struct.pack(layout, *values)
        return data[:at] + new + data[at + len(new) :]

    return change


EMBEDDING = b"token_embd.weight"
DAMAGE = {
    "not a GGUF file": lambda data: b"JUNK" + data[4:],
    "of version 1": after(b"GGUF", 0, "<I", 1),
    "big-endian": after(b"GGUF", 0, ">I", 3),
    f"claims {2**60} tensors": after(b"GGUF", 4, "<Q", 2**60),
    "header runs past": after(b"GGUF", 20, "<Q", 2**62),
    "values: the limit": after(b"tokenizer.ggml.tokens", 8, "<Q", 2**40),
    "a value of type 9": after(b"tokenizer.ggml.tokens", 4, "<I", 9),
    "has 99 dimensions": after(EMBEDDING, 0, "<I", 99),
    "in blocks of Q6_K": after(EMBEDDING, 4, "<Q", 255),
    "ends past the file": after(EMBEDDING, 12, "<Q", 2**50),
    "has the type 999": after(EMBEDDING, 20, "<I", 999),
    "has the type I8": after(EMBEDDING, 20, "<I", Kind.I8),
    "truncated": lambda data: data[:-1000],
    "the limit is 1024": after(b"llama.block_count", 4, "<I", 2**31),
    "mis-shaped": after(b"llama.feed_forward_length", 4, "<I", 2**30),
    "architecture is 'mamba'": after(b"general.architecture", 12, "5s", b"mamba"),
    "no place for blk.0.ffn_uq": after(b"blk.0.ffn_u", 0, "1s", b"q"),
    "are not Llama 3's": after(b"llama.rope.freq_base", 4, "<f", 1e4),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damage_is_named(tmp_path, message):
    (tmp_path / "model.gguf").write_bytes(DAMAGE[message](Q4_K_M.read_bytes()))
    with pytest.raises(ValueError, match=f"(?s)(?=.*model.gguf).*{message}"):
        fastinf.load(tmp_path / "model.gguf")


def test_a_key_that_is_not_applied_is_named(tmp_path):
    data = (DATA / "gguf/llama.gguf").read_bytes().replace(b"llama.vocab_size", b"llama.novel_size")
    (tmp_path / "model.gguf").write_bytes(data)
    with pytest.warns(UserWarning, match="not applied: novel_size"):
        fastinf.load(tmp_path / "model.gguf")
