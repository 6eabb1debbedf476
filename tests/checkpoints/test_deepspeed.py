import shutil

import pytest
import torch
from models import zoo

import fastinf
from checkpoints import writers
from checkpoints.cases import (
    DEEPSPEED,
    assert_expected_logits,
    assert_same_model,
    original,
    weightless,
    weightless_case,
)
from checkpoints.writers import write_json

MODEL_FILE = "checkpoint/global_step2/mp_rank_00_model_states.pt"


@pytest.mark.parametrize("case", ["plain", "zero2", "zero2_aligned", "zero3", "autotp2"])
def test_real_files_give_their_logits(case, device):
    model = fastinf.load(DEEPSPEED / case / "checkpoint", device=device)
    assert_expected_logits(model, DEEPSPEED / case)


@pytest.mark.parametrize(
    ("case", "path", "key"),
    [
        ("zero2", "checkpoint/global_step2", "logits"),
        ("zero2", MODEL_FILE, "logits_module"),
        ("zero3", "checkpoint/global_step2/zero_pp_rank_1_mp_rank_00_model_states.pt", "logits"),
        ("autotp2", "checkpoint/ds_inference_config.json", "logits"),
    ],
)
def test_other_ways_to_name_them(case, path, key):
    model = fastinf.replace(weightless_case(case), checkpoint=str(DEEPSPEED / case / path))
    assert_expected_logits(model, DEEPSPEED / case, key)


def test_zero2_without_its_optimizer_files(tmp_path):
    ignore = shutil.ignore_patterns("*optim*")
    folder = shutil.copytree(DEEPSPEED / "zero2", tmp_path / "run", ignore=ignore)
    model = fastinf.load(folder / "checkpoint")
    assert model.dtype == torch.bfloat16
    model = fastinf.load(folder / "checkpoint", dtype=torch.float32)
    assert_expected_logits(model, folder, "logits_module")


@pytest.mark.parametrize(("stage", "ranks"), [(2, 3), (3, 3), (3, 11)])
def test_zero_with_groups_and_frozen_and_shared_parameters(tmp_path, stage, ranks):
    model = original("gpt2")
    writers.write_zero(model, tmp_path, stage, ranks)
    assert_same_model(fastinf.load(tmp_path, config=model.config), model)


@pytest.mark.parametrize(
    ("case", "name"),
    [
        ("zero2", "bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt"),
        ("zero3", "zero_pp_rank_0_mp_rank_00_optim_states.pt"),
        ("autotp2", "tp_01_03.pt"),
    ],
)
def test_a_missing_file_is_named(tmp_path, case, name):
    folder = shutil.copytree(DEEPSPEED / case, tmp_path / case, ignore=shutil.ignore_patterns(name))
    with pytest.raises(FileNotFoundError, match=f"missing .*{name}"):
        fastinf.load(folder / "checkpoint")


def test_partitions_of_another_save_are_refused(tmp_path):
    writers.write_zero(original("gpt2"), tmp_path, 3, ranks=2)
    name = "zero_pp_rank_1_mp_rank_00_optim_states.pt"
    shutil.copy(DEEPSPEED / "zero3/checkpoint/global_step2" / name, tmp_path)
    with pytest.raises(ValueError, match="not all of one save"):
        fastinf.load(tmp_path, config=original("gpt2").config)


@pytest.mark.parametrize(
    "content",
    [
        {"type": "BLOOM", "checkpoints": [MODEL_FILE], "version": 1.0},
        {"type": "ds_model", "checkpoints": "checkpoint"},
        {"type": "Megatron", "checkpoints": {"non_tp": MODEL_FILE}, "version": None},
        {"checkpoint_path": "checkpoint/global_step2"},
    ],
)
def test_descriptions(content):
    source = content | {"base_dir": DEEPSPEED / "plain"}
    assert_expected_logits(fastinf.load(source), DEEPSPEED / "plain")


def test_relative_paths_try_base_dir_then_the_json_then_the_working_directory(
    tmp_path, monkeypatch
):
    places = [tmp_path / name for name in ("base", "json", "work")]
    for index, place in enumerate(places):
        place.mkdir()
        torch.save({"weight": torch.full((1, 1), float(index))}, place / "w.pt")
    monkeypatch.chdir(places[2])
    path = write_json(places[1] / "c.json", {"checkpoints": ["w.pt"], "base_dir": "../base"})
    for index, place in enumerate(places):
        with pytest.warns(UserWarning, match="stock forward"):
            model = fastinf.replace(torch.nn.Linear(1, 1, bias=False), checkpoint=path)
        assert model.weight.item() == index
        (place / "w.pt").unlink()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"type": "DeepSpeed", "version": 1}, r"lists no files.*keys found: type, version"),
        ({"checkpoints": [3]}, "expected a path"),
        ({"checkpoints": ["a.pt"], "parallelization": "dp"}, "expected pp or tp"),
        ({"checkpoints": {"tp": ["a.pt", "b.pt"]}, "tp_size": 3}, "not of 3 ranks"),
        ({"checkpoints": ["a.pt", "b.pt"]}, "weight is in both"),
    ],
)
def test_bad_descriptions(tmp_path, content, message):
    for name in ("a.pt", "b.pt"):
        torch.save({"weight": torch.ones(1)}, tmp_path / name)
    with pytest.raises(ValueError, match=message):
        fastinf.load(write_json(tmp_path / "checkpoint.json", content))


@pytest.mark.parametrize(
    ("family", "ranks"),
    [
        *((family, 2) for family in ("bloom", "gpt2", "gpt-neox", "gptj", "llama", "opt", "bert")),
        ("opt-350m", 1),
    ],
)
def test_ranks_saved_after_kernel_injection(tmp_path, family, ranks):
    model = original(family)
    states = [writers.injected_state(model, rank, ranks) for rank in range(ranks)]
    path = writers.write_ranks(states, tmp_path)
    assert_same_model(fastinf.replace(weightless(model), checkpoint=path), model)


def test_autotp_cuts_fused_weights_by_section(tmp_path):
    model = original("phi3")

    def own(name, weight, rank):
        sections = {"qkv_proj": [64, 32, 32], "gate_up_proj": 96}.get(name.split(".")[-2])
        if sections:
            return torch.cat([part.chunk(2)[rank] for part in weight.split(sections)])
        return writers.share(weight, 1 if "_proj" in name else None, rank, 2)

    states = [{n: own(n, w, rank) for n, w in model.state_dict().items()} for rank in range(2)]
    assert_same_model(
        fastinf.load(writers.write_ranks(states, tmp_path), config=model.config), model
    )
    with pytest.raises(ValueError, match="a rank is missing, or"):
        fastinf.load(tmp_path, config=zoo.config_of("phi3", intermediate_size=128))
