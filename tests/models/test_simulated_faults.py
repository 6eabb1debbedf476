"""A GPU whose kernels are wrong or whose driver fails: the model stays right, and says why."""

import copy
from contextlib import ExitStack

import pytest
import simulated
import torch
from typer.testing import CliRunner

import fastinf
from fastinf.cli import report
from fastinf.hf import backbone
from fastinf.hf.forward import CACHE
from fastinf.kernels.backends import backend_for
from fastinf.kernels.launch import DTYPES
from fastinf.probes import cases, tables, trial
from fastinf.probes.substitutes import SUBSTITUTES, pass_or_substitute, substitutes_on
from fastinf.probes.tables import every_probe
from models.zoo import (
    assert_as_accurate,
    assert_close,
    assert_same_forward,
    build,
    converted,
    inputs_for,
    pair,
    tokens,
)

pytestmark = [pytest.mark.simulated, pytest.mark.filterwarnings("ignore:fastinf")]

GPU = torch.device("cuda", 0)

# For each kernel, a model that can dispatch to it: the family, the dtype and the encoding.
_DENSE = ("llama", torch.float16, None)
_CODES = ("llama", torch.float16, "int4")
_EXPERTS = ("mixtral", torch.float16, None)
USERS = {
    **dict.fromkeys(["embed", "norm", "epilogue", "rotary_table", "advance"], _DENSE),
    **dict.fromkeys(["greedy", "sample", "logprobs", "scale", "gather"], _DENSE),
    **dict.fromkeys(["lora_shrink", "lora_expand"], _DENSE),  # with an adapter
    **dict.fromkeys(["gemv", "skinny_gemm", "tiled_gemm", "simple_linear"], _DENSE),
    **dict.fromkeys(["rope_append", "flash_attention", "decode_attention"], _DENSE),
    **dict.fromkeys(["quantized_gemv", "dequantize"], _CODES),
    **dict.fromkeys(["route", "combine", "clamped_gate"], _EXPERTS),
    **dict.fromkeys(["causal_conv", "delta_rule"], ("qwen3.5", torch.float16, None)),
    "simple_attention": ("llama", torch.float32, None),
}


@pytest.fixture(autouse=True)
def _as_in_a_new_process():
    with simulated.configured():
        yield


def assert_right_on_every_path(stock, fused):
    """Runs passes of one token, a few and many, plainly and recorded, against stock."""
    exact = copy.deepcopy(stock).to("cpu", torch.float32)
    for rows, columns in [(1, 1), (3, 1), (1, 20), (2, 70)]:
        ids = tokens(rows, columns + 1, GPU)

        @torch.no_grad()
        def logits(model, ids=ids):
            prompt = model(ids[:, :-1].to(model.device))
            step = model(ids[:, -1:].to(model.device), **{CACHE: prompt[CACHE]})
            return torch.cat([prompt.logits, step.logits], 1).cpu()

        theirs, expected = logits(stock), logits(exact)
        for ours in (logits(fused), logits(fused)):
            if stock.dtype == torch.float32:
                assert_close(ours, theirs)
            else:
                assert_as_accurate(ours, theirs, expected)
    record = fastinf.explain(fused)
    assert record.fused_calls > 0 == record.fallback_calls


def test_a_wrong_kernel_of_each_kind_is_planted():
    trials = (
        trial.Trial(probe, backend_for(GPU), GPU, dtype)
        for probe in every_probe()
        for dtype in DTYPES[:2]
    )
    assert {name for each in trials for name, _ in each.record()[0].kernels} == set(USERS)


# Without its block, `route` leaves a table of wild addresses, which the host cannot survive.
@pytest.mark.parametrize(
    ("kernel", "fault"),
    [
        (name, fault)
        for name in USERS
        for fault in ("spoil", "skip_block")
        if name not in SUBSTITUTES and (name, fault) != ("route", "skip_block")
    ],
)
def test_a_wrong_kernel_with_no_substitute_is_named_and_the_model_stays_on_stock(kernel, fault):
    family, dtype, encoding = USERS[kernel]
    model, ids = build(family).to(GPU, dtype), tokens(1, 3, GPU)
    if kernel.startswith("lora"):
        model.add_adapter(pytest.importorskip("peft").LoraConfig(target_modules=["q_proj"]))
        model.eval()
    warning = rf"failed kernel probe on cuda:0: (\w+ or )*{kernel}( or \w+)* is off by"
    with simulated.planted(kernel, fault), pytest.warns(UserWarning, match=warning):
        fastinf.replace(model, quantize=encoding)
        with simulated.counting() as counts:
            found = model.generate(ids, max_new_tokens=2)
    assert counts[f"kernel {kernel}"] == fastinf.explain(model).fused_calls == 0
    assert backend_for(GPU).disabled == []
    assert torch.equal(found, model.generate(ids, max_new_tokens=2))


# The wrong kernels, the fault, a model, and kernels that then take over.
SUBSTITUTIONS = [
    ("gemv", "spoil", _DENSE, "skinny_gemm"),
    ("gemv", "skip_block", ("llama", torch.float32, None), "simple_linear"),
    ("gemv", "spoil", _EXPERTS, "skinny_gemm"),
    ("quantized_gemv", "spoil", _CODES, "skinny_gemm"),
    ("skinny_gemm", "spoil", _EXPERTS, "tiled_gemm"),
    ("skinny_gemm", "skip_block", _CODES, "tiled_gemm"),
    ("tiled_gemm", "spoil", _EXPERTS, "skinny_gemm"),
    ("skinny_gemm tiled_gemm", "skip_block", _EXPERTS, "simple_linear"),
    ("decode_attention", "spoil", _DENSE, "flash_attention"),
    ("flash_attention", "skip_block", _DENSE, "simple_attention"),
    ("decode_attention flash_attention", "spoil", _DENSE, "simple_attention"),
    ("dequantize", "spoil", _CODES, "quantized_gemv"),
]


@pytest.mark.parametrize(("wrong", "fault", "user", "substitute"), SUBSTITUTIONS, ids=str)
def test_a_wrong_kernel_gives_way_to_the_next(wrong, fault, user, substitute):
    (family, dtype, encoding), wrong = user, wrong.split()
    fused = converted(build(family), dtype).to(GPU)
    stock = copy.deepcopy(fused)
    with ExitStack() as faults:
        for kernel in wrong:
            faults.enter_context(simulated.planted(kernel, fault))
        with pytest.warns(UserWarning, match="on cuda:0 is replaced by .* is off by") as warned:
            fastinf.replace(fused, quantize=encoding, strict=True)
        if encoding:  # stock gets the values of the codes, from the CPU's kernel
            stock.load_state_dict({n: w.cpu() + 0 for n, w in fused.state_dict().items()})
        with simulated.counting() as counts:
            assert_right_on_every_path(stock, fused)
    assert [counts[f"kernel {kernel}"] for kernel in wrong] == [0] * len(wrong)
    assert counts[f"kernel {substitute}"] > 0
    record = fastinf.explain(fused)
    assert sorted(record.substitutes) == [f"{kernel} on cuda:0" for kernel in wrong]
    assert len(warned) == len(wrong)
    assert f"{wrong[0]} on cuda:0 is replaced by {SUBSTITUTES[wrong[0]]}" in str(record)


@pytest.mark.parametrize(
    ("where", "switch", "gone", "kept"),
    [
        ("dependent", "dependent_launch", "dependent kernels", "graph launches"),
        ("graph", "graphs", "graph launches", "dependent kernels"),
    ],
)
def test_a_kernel_that_is_wrong_only_in_a_recording(where, switch, gone, kept):
    with simulated.planted("gemv", where=where):
        with pytest.warns(UserWarning, match=f"{switch} .* gemv is off by .* only in a recording"):
            stock, fused = pair("llama", GPU, torch.float16)
        with simulated.counting() as counts:
            assert_right_on_every_path(stock, fused)
            engine = fastinf.Engine(fused, cache_bytes=1 << 20, max_batch_tokens=32)
            engine.put([0], [torch.tensor([5, 6, 7])])
    assert backend_for(GPU).disabled == [switch]
    assert counts[gone] == 0 < min(counts[kept], counts["kernel gemv"])


def test_a_kernel_that_is_wrong_now_and_then_is_not_kept():
    launches = 0

    def spoil_every_sixth(kernel, *_):
        nonlocal launches
        launches += kernel == "gemv"
        faults = simulated.native().Fault
        return faults.spoil if kernel == "gemv" and launches % 6 == 2 else faults.none

    with simulated.planted("gemv"):
        simulated.native().set_fault_chooser(spoil_every_sixth)
        assert pass_or_substitute(cases.Linear(1, 42, 72), GPU, torch.float16) is None
    assert backend_for(GPU).disabled == ["gemv"]


def test_a_substitute_that_is_wrong_too_declines_the_model():
    with simulated.planted("flash_attention"), simulated.planted("simple_attention"):
        record = fastinf.explain(fastinf.replace(build("llama").to(GPU, torch.float16)))
    assert "flash_attention is off by" in record.declined["model (LlamaModel)"]
    assert backend_for(GPU).disabled == []


def test_a_substitute_must_pass_the_probes_of_earlier_models():
    earlier, later = cases.Linear(1, 42, 72), cases.Linear(1, 36, 72)
    assert pass_or_substitute(earlier, GPU, torch.float32) is None
    # Without the GEMV, float16 would take the skinny GEMM, but float32 the simple kernel.
    with simulated.planted("gemv"), simulated.planted("simple_linear"):
        assert pass_or_substitute(later, GPU, torch.float16).startswith("gemv is off by")
    assert substitutes_on(GPU) == {}


def test_the_report_names_what_models_replace(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(tables, "every_probe", lambda: [cases.Linear(3, 14, 72)])
    with simulated.planted("skinny_gemm"):
        result = CliRunner().invoke(report.app, catch_exceptions=False)
    assert result.exit_code == 1
    assert "In models, skinny_gemm on cuda:0 is replaced by another GEMM" in result.stdout


def test_a_kernel_that_only_other_models_need_declines_none():
    with simulated.planted("quantized_gemv"), simulated.planted("route"):
        assert_same_forward(*pair("llama", GPU), inputs_for("llama", GPU))


def test_neither_a_receipt_nor_an_engine_skips_the_probes(tmp_path):
    fastinf.save(pair("llama", GPU)[1], tmp_path)
    with simulated.configured(), simulated.planted("advance"):
        model = fastinf.load(tmp_path, device=GPU)
        with pytest.raises(RuntimeError, match=r"Engine cannot run.*advance is off by"):
            fastinf.Engine(model)


def test_a_receipt_does_not_cover_a_substitute(tmp_path, monkeypatch):
    fastinf.save(pair("llama", GPU)[1], tmp_path)
    checks, check = [], backbone.checked_forward
    monkeypatch.setattr(backbone, "checked_forward", lambda *args: checks.append(1) or check(*args))
    fastinf.load(tmp_path, device=GPU)
    assert checks == []
    with simulated.configured(), simulated.planted("gemv"):
        model = fastinf.load(tmp_path, device=GPU, strict=True)
        assert list(fastinf.explain(model).substitutes) == ["gemv on cuda:0"]
    assert checks == [1]


def test_probes_run_once_for_each_device_and_dtype():
    def graphs(*place):
        with simulated.counting() as counts:
            pair("bert", *place)
        return counts["graphs"]

    first = graphs(GPU)
    assert first > 0
    assert [graphs(GPU), graphs("cuda:1")] == [0, first]
    assert graphs(GPU, torch.float16) > 0


def test_a_passing_error_in_a_probe_is_named_and_forgotten():
    stock = build("llama").to(GPU)
    with (
        simulated.failing("cudaGraphLaunch", nth=2),
        pytest.warns(UserWarning, match=r"norm failed in Normalize"),
    ):
        fused = fastinf.replace(copy.deepcopy(stock))
    assert_same_forward(stock, fused, inputs_for("llama", GPU))


def test_an_engine_made_on_one_stream_and_run_on_another():
    engine = fastinf.Engine(pair("llama", GPU)[1])
    with simulated.counting() as counts, torch.cuda.stream(torch.cuda.Stream(GPU)):
        engine.put([0], [torch.tensor([5, 6, 7])])
    assert counts["record_stream"] == counts["stream waits"] == 1
