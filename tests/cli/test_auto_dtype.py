"""The dtype that `--dtype auto` chooses, and the advice that `explain` gives instead."""

import json
import re
from unittest import mock

import pytest
import simulated
import torch
from models import zoo
from parallel.pool import Pool

import fastinf
from fastinf.cli import auto_dtype
from fastinf.cli.auto_dtype import describe_dtype
from fastinf.cli.loading import load_fused
from fastinf.cli.options import Source
from fastinf.hf import loading, surgery
from fastinf.hf.precision import activations_overflow
from fastinf.parallel.group import TPGroup
from fastinf.policies.layout import backbones_of

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
CPU = torch.device("cpu")


def plain(model):
    pass


def large_weight(model):
    """In the row of a token that no trial has."""
    model.get_input_embeddings().weight[500, 0] = 1e5


def large_inside_the_mlp(model):
    """Only the product of the gate is large: no weight is, and neither is the residual stream."""
    mlp = model.model.layers[0].mlp
    mlp.gate_proj.weight *= 500
    mlp.up_proj.weight *= 500
    mlp.down_proj.weight /= 2.5e5


def large_on_a_rare_token(model):
    model.get_input_embeddings().weight[500] = 32_000
    model.model.layers[0].mlp.down_proj.weight *= 2000


def large_on_a_special_token(model):
    large_on_a_rare_token(model)
    model.config.bos_token_id = 500


def saved(folder, family, dtype, edit=plain):
    model = zoo.build(family, vocab_size=1000)
    with torch.no_grad():
        edit(model)
    zoo.converted(model, dtype).save_pretrained(folder)
    return Source(str(folder), None, None, None)


# The GPU, the family, the checkpoint's dtype and an edit; then the dtype that runs, and the notice.
CHOICES = [
    (90, "llama", F32, plain, F16, "this float32 checkpoint in float16, .*: --dtype float32 keeps"),
    (90, "llama", BF16, plain, BF16, None),
    (75, "llama", F16, plain, F16, None),
    (90, "llama", F32, large_weight, BF16, r"in bfloat16, .*embed_tokens.weight is too large"),
    (90, "llama", F32, large_inside_the_mlp, BF16, r"in bfloat16, .*activations overflow"),
    (90, "llama", F32, large_on_a_rare_token, F16, "in float16"),  # which the trial cannot see
    (90, "llama", F32, large_on_a_special_token, BF16, r"in bfloat16, .*activations reach"),
    (90, "gemma3", F32, plain, BF16, "in bfloat16, .*float16 does not suit Gemma 3"),
    (75, "llama", BF16, plain, F16, "this bfloat16 checkpoint in float16"),
    (75, "llama", BF16, large_inside_the_mlp, BF16, "in bfloat16, which gets no tensor cores"),
    (75, "t5", F32, plain, F32, "in float32, which gets no .*: float16 does not suit T5"),
]


@pytest.mark.simulated
@pytest.mark.parametrize(("arch", "family", "stored", "edit", "chosen", "notice"), CHOICES)
def test_the_choice_on_a_gpu(tmp_path, capsys, arch, family, stored, edit, chosen, notice):
    source = saved(tmp_path, family, stored, edit)
    capsys.readouterr()
    with simulated.configured(arch=arch):
        model = load_fused(source, "auto", "cuda", None, None, generates=True)
        assert (model.dtype, fastinf.explain(model).declined) == (chosen, {})
    said = capsys.readouterr().err
    assert re.fullmatch(f"Running .*{notice}.*\n", said) if notice else said == ""


@pytest.mark.simulated
@pytest.mark.parametrize("quantize", [None, "int8"])
def test_a_flat_save_and_quantised_weights(tmp_path, quantize):
    fastinf.save(fastinf.replace(zoo.build("llama"), quantize=quantize), tmp_path)
    source = Source(str(tmp_path), None, None, None)
    assert load_fused(source, "auto", "cuda", None, None, generates=True).dtype == F16


@pytest.mark.simulated
def test_a_family_with_no_policy_keeps_its_dtype(folders):
    source = Source(folders["unsupported"], None, None, None)
    with pytest.warns(UserWarning, match="keeps its stock forward"):
        assert load_fused(source, "auto", "cuda", None, None, generates=False).dtype == F32


@pytest.mark.parametrize("given", [None, F32, BF16])
def test_the_commands(command, device, tmp_path, given):
    options = ["--device", device, *(["--dtype", describe_dtype(given)] if given else [])]
    changes = device.type == "cuda" and given is None
    runs, stores = (describe_dtype(given or auto) for auto in (F16 if changes else F32, F32))

    generated = command("generate", "decoder", "w1", "--max-new-tokens", 2, *options)
    assert f"({runs}, " in generated.stderr
    assert generated.stderr.count("Running this float32 checkpoint in float16") == changes
    quick = ("--new-tokens", 2, "--prompt-tokens", 2, "--repeats", 1, "--json")
    assert json.loads(command("bench", "decoder", *quick, *options).stdout)["dtype"] == runs
    assert f" in {stores} to " in command("convert", "decoder", tmp_path, *options).stdout


def test_generate_reports_an_overflow_that_no_trial_met(command, device, monkeypatch):
    def activate_and_enlarge(model, **options):
        activate(model, **options).model.layers[0].mlp.down_proj.weight.data.fill_(6e4)
        return model

    activate = surgery.activate
    monkeypatch.setattr(surgery, "activate", activate_and_enlarge)
    options = ("--max-new-tokens", 2, "--dtype", "float16", "--device", device)
    result = command("generate", "decoder", "w1", *options)
    assert result.exit_code == 1
    assert "error: the model overflows float16" in result.stderr


def _choose(group, source):
    """Chooses on the CPU, as if rank 0 had a newer GPU than rank 1."""

    def load(dtype):
        return loading.load_model(source.name, dtype=dtype, tp_group=group)

    fast = [F16] if group.rank() else [F16, BF16]
    with mock.patch.object(auto_dtype, "tensor_core_dtypes", return_value=fast):
        model, notice = auto_dtype.load_for_tensor_cores(load, source, CPU, TPGroup(group))
    return model.dtype, notice


def test_ranks_choose_together(tmp_path):
    def large_on_rank_1(model):
        model.model.layers[0].mlp.down_proj.weight[0, -1] = 1e5

    pool = Pool(2)
    try:
        for edit, chosen, notice in [
            (plain, F16, "checkpoint in float16"),
            (large_on_rank_1, F32, "down_proj.weight is too large"),
            (large_on_a_special_token, F32, "its activations reach"),
        ]:
            first, second = pool.run(
                2, _choose, saved(tmp_path / edit.__name__, "llama", F32, edit)
            )
            assert first == second
            assert first[0] == chosen and notice in first[1]
    finally:
        pool.close()


@pytest.mark.parametrize("family", zoo.FAMILIES)
def test_the_trial_runs_on_every_family_and_sees_its_last_layer(family):
    model = zoo.converted(zoo.build(family), F16)
    assert activations_overflow(model) is None
    policy, _ = list(backbones_of(model))[-1]
    for weight in policy.model.get_submodule(policy.layers)[-1].parameters():
        weight.data *= 3000
    assert "its activations" in activations_overflow(model)


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("arch", "family", "dtype", "advice"),
    [
        (90, "llama", F32, r"float32 gets no .* dtype=torch.float16, if .*, or torch.bfloat16"),
        (90, "gemma3", F32, r"float32 gets no .* dtype=torch.bfloat16"),
        (90, "llama", BF16, None),
        (75, "llama", BF16, r"bfloat16 gets no .* dtype=torch.float16, if [^.]*"),
        (75, "gemma3", BF16, None),
    ],
)
def test_replace_keeps_the_dtype_and_advises(arch, family, dtype, advice):
    with simulated.configured(arch=arch):
        model = zoo.pair(family, "cuda", dtype)[1]
        said = re.findall("could be faster: torch.(.*)", str(fastinf.explain(model)))
    assert model.dtype == dtype
    assert re.fullmatch(advice, said[0]) if advice else said == []


def test_no_advice_on_the_cpu():
    assert fastinf.explain(zoo.pair("llama")[1]).advice == {}
