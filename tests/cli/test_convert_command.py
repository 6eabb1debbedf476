import pytest
import torch
from checkpoints.cases import DEEPSPEED, assert_expected_logits
from transformers import AutoModelForCausalLM

import fastinf


@pytest.mark.parametrize("to", ["flat", "hf"])
def test_a_converted_model_answers_the_same(command, tmp_path, to):
    result = command("convert", "decoder", tmp_path / "out", "--to", to)
    assert result.stdout == f"wrote LlamaForCausalLM in float32 to {tmp_path / 'out'}\n"
    answers = [command("generate", m, "w1 w2").stdout for m in ("decoder", str(tmp_path / "out"))]
    assert answers[0] == answers[1] != ""


def test_zero3_becomes_an_ordinary_folder_by_way_of_the_flat_format(command, tmp_path):
    command("convert", str(DEEPSPEED / "zero3/checkpoint"), tmp_path / "flat")
    command("convert", str(tmp_path / "flat"), tmp_path / "hf", "--to", "hf")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "hf")
    assert_expected_logits(fastinf.replace(model), DEEPSPEED / "zero3")
    again = command("convert", str(tmp_path / "flat"), tmp_path / "hf", "--to", "hf")
    assert again.exit_code == 1
    assert "choose another folder" in again.stderr


def test_a_bare_state_dict_needs_a_config(command, folders, tmp_path):
    path = str(tmp_path / "weights.pt")
    torch.save(AutoModelForCausalLM.from_pretrained(folders["decoder"]).state_dict(), path)
    assert "--config" in command("generate", path, "w1").stderr
    found = command("generate", path, "w1", "--config", folders["decoder"])
    assert found.stdout == command("generate", "decoder", "w1").stdout != ""


@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_a_quantised_folder_answers_as_quantising_on_load_does(command, tmp_path, quantize):
    result = command("convert", "decoder", tmp_path, "--quantize", quantize)
    assert f"in float32 with {quantize} weights to" in result.stdout
    saved = command("generate", str(tmp_path), "w1 w2")
    fresh = command("generate", "decoder", "w1 w2", "--quantize", quantize)
    assert saved.stdout == fresh.stdout != ""
    assert all(f"with {quantize} weights" in run.stderr for run in (saved, fresh))
    assert "use the float checkpoint" in command("bench", str(tmp_path)).stderr


def test_a_hugging_face_folder_cannot_be_quantised(command, tmp_path):
    result = command("convert", "decoder", tmp_path / "out", "--to", "hf", "--quantize", "int8")
    assert result.exit_code == 2
    assert not (tmp_path / "out").exists()
