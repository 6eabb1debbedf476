"""A GPU whose kernels are wrong or whose driver fails: the model stays right, and says why."""

import copy
from functools import cache

import pytest
import simulated
import torch

import fastinf
from fastinf.kernels.backends import MISDECODING, backend_for
from fastinf.kernels.launch import DTYPES
from fastinf.probes import trial
from fastinf.probes.tables import every_probe
from models.zoo import assert_same_forward, build, inputs_for, pair, tokens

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
def _as_in_a_new_process(monkeypatch):
    monkeypatch.setattr(trial, "_find_fault", cache(trial._find_fault.__wrapped__))
    yield
    MISDECODING.clear()


def reason_for(model):
    [reason] = fastinf.explain(model).declined.values()
    return reason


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
    [(name, "spoil") for name in USERS]
    + [(name, "skip_block") for name in USERS if name != "route"],
)
def test_a_wrong_kernel_is_named_and_the_model_stays_on_stock(kernel, fault):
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
    MISDECODING.clear()
    assert torch.equal(found, model.generate(ids, max_new_tokens=2))


@pytest.mark.parametrize("where", ["graph", "dependent"])
def test_a_kernel_that_is_wrong_only_in_a_recording(where):
    with simulated.planted("gemv", where=where):
        reason = reason_for(fastinf.replace(build("llama").to(GPU)))
    assert "gemv is off by" in reason
    assert reason.endswith("but only in a recording")


def test_a_kernel_that_only_other_models_need_declines_none():
    with simulated.planted("quantized_gemv"), simulated.planted("route"):
        assert_same_forward(*pair("llama", GPU), inputs_for("llama", GPU))


def test_neither_a_receipt_nor_an_engine_skips_the_probes(tmp_path):
    fastinf.save(pair("llama", GPU)[1], tmp_path)
    trial._find_fault.cache_clear()
    with simulated.planted("advance"):
        model = fastinf.load(tmp_path, device=GPU)
        with pytest.raises(RuntimeError, match=r"Engine cannot run.*advance is off by"):
            fastinf.Engine(model)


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
