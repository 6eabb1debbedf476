import copy
import pickle

import pytest
import torch
from checkpoints.cases import (
    DEEPSPEED,
    assert_expected_logits,
    assert_same_weights,
    original,
    weightless,
    weightless_case,
)
from checkpoints.writers import write_json
from models import zoo

import fastinf
from fastinf.compat.config import parse


def test_a_json_of_type_deepspeed_with_a_checkpoint_path(tmp_path):
    file = DEEPSPEED / "plain/checkpoint/global_step2/mp_rank_00_model_states.pt"
    content = {"type": "DeepSpeed", "version": 0.3, "checkpoint_path": str(file)}
    engine = fastinf.init_inference(
        weightless_case("plain"),
        mp_size=1,
        dtype=torch.float,
        checkpoint=str(write_json(tmp_path / "checkpoint.json", content)),
        replace_method="auto",
        replace_with_kernel_inject=True,
    )
    assert_expected_logits(engine, DEEPSPEED / "plain")


@pytest.mark.parametrize("inject", [True, False])
def test_falcon_40b_on_the_meta_device(tmp_path, device, inject):
    model, weights = original("falcon-40b"), tmp_path / "weights"
    model.save_pretrained(weights, max_shard_size="100KB")
    files = [path.name for path in weights.glob("*.safetensors")]
    path = write_json(tmp_path / "c.json", {"type": "ds_model", "checkpoints": files, "version": 1})
    engine = fastinf.init_inference(
        weightless(model),
        dtype="fp32",
        base_dir=str(weights),
        checkpoint=str(path),
        kernel_inject=inject,
        keep_module_on_host=device.type == "cpu",
    )
    assert engine.device == device
    assert_same_weights(engine.module, model)
    ids = zoo.tokens(1, 4)
    found = engine.generate(ids.to(device), max_new_tokens=4)
    assert found.tolist() == model.generate(ids, max_new_tokens=4).tolist()
    assert (fastinf.explain(engine).fused_calls > 0) == inject


def test_the_engine_stands_for_the_model():
    model = zoo.build("gpt2").train()
    engine = fastinf.init_inference(model)
    assert engine.module is model
    assert engine.config is model.config
    with zoo.runs_fused(engine):  # with no torch.no_grad(), as DeepSpeed's users call it
        assert engine(zoo.tokens(1, 3, engine.device)).logits.dtype == torch.float16
    engine.generation_config = replacement = copy.deepcopy(model.generation_config)
    assert model.generation_config is replacement
    assert_same_weights(pickle.loads(pickle.dumps(engine)), engine)
    with pytest.raises(AttributeError, match="no_such_thing"):
        _ = engine.no_such_thing


def test_a_file_a_dict_and_keywords_agree(tmp_path):
    config = {"dtype": "bf16", "tp": {"tp_size": 1}, "max_tokens": 9, "tm": False, "moe": False}
    path, before = write_json(tmp_path / "config.json", config), copy.deepcopy(config)
    found = {parse(path, {}), parse(str(path), {}), parse(None, config)}
    assert found == {parse(config, {"dtype": torch.bfloat16, "mp_size": "1"})}
    assert (found.pop().dtype, config) == (torch.bfloat16, before)


@pytest.mark.parametrize(
    ("dtype", "spellings"),
    [
        (torch.float16, ["torch.float16", "fp16", "float16", "half", "torch.half", torch.half]),
        (torch.float32, ["torch.float32", "fp32", "float32", "float"]),
        (torch.bfloat16, ["torch.bfloat16", "bf16", "bfloat16", "bfloat"]),
        (None, [None, "auto"]),
    ],
)
def test_dtype_spellings(dtype, spellings):
    assert {parse({"dtype": spelling}, {}).dtype for spelling in spellings} == {dtype}


@pytest.mark.parametrize("spelling", [torch.int8, "int8", "torch.int8", "INT8"])
def test_int8_spellings(spelling):
    found = parse({"dtype": spelling, "quantization_setting": 8, "quant": {"enabled": True}}, {})
    assert (found.dtype, found.quantize) == (torch.float16, "int8")


def test_int8_is_saved_and_taken_back_as_deepspeeds_users_do(tmp_path):
    model, options = original("mixtral"), {"dtype": torch.int8, "moe_experts": [4]}
    engine = fastinf.init_inference(
        copy.deepcopy(model), kernel_inject=False, save_mp_checkpoint_path=tmp_path, **options
    )
    assert_same_weights(
        engine.module, fastinf.replace(copy.deepcopy(model), dtype=torch.half, quantize="int8")
    )
    path = f"{tmp_path}/ds_inference_config.json"
    again = fastinf.init_inference(weightless(model), checkpoint=path, **options)
    assert_same_weights(again, engine)
    ids = zoo.tokens(1, 5, engine.device)
    with zoo.runs_fused(engine), zoo.runs_fused(again):
        assert again(ids).logits.equal(engine(ids).logits)


def test_a_launch_without_an_address(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    with pytest.raises(ValueError, match=r"lacks .*MASTER_ADDR.*torchrun"):
        fastinf.init_inference(original("gpt2"), mp_size=2)


def test_the_defaults_of_old_scripts_ask_for_nothing():
    old = dict.fromkeys(["mpu", "ep_group", "expert_mp_group", "checkpoint", "args"])
    old |= dict.fromkeys(["injection_policy", "quantization_setting", "save_mp_checkpoint_path"])
    old |= dict.fromkeys(["mp_size", "training_mp_size", "ep_size", "moe_experts"], 1)
    old |= {"moe_type": "standard", "return_tuple": True, "quant": {"enabled": False}, "zero": {}}
    assert parse(None, old) == parse(None, {})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "fp8"}, "expected fp32, fp16, bf16"),
        ({"mp_size": 2}, "needs 2 processes, found 1.*torchrun --standalone --nproc-per-node 2"),
        ({"tensor_parallel": {"tp_size": 4}}, "needs 4 processes, found 1"),
        ({"tp_size": "3"}, "needs 3 processes, found 1"),
        ({"tp_size": 0}, "expected a whole number from 1"),
        ({"ep_size": 2}, "cannot honour moe.ep_size=2"),
        ({"dtype": "int8", "quant": {"weight": {"num_bits": 4}}}, 'quantize="int4"'),
        ({"quant": {"weight": {"num_bits": 4}}}, "cannot honour quant"),
        ({"moe": {"num_experts": [8]}}, "DeepSpeed-MoE"),
        ({"replace_with_kernel_injection": 1}, "did you mean 'replace_with_kernel_inject'"),
        ({"tp_group": 1}, "did you mean 'tensor_parallel.tp_group'"),
        ({"kernel_inject": "maybe"}, "expected True or False"),
        ({"config": {"dtype": "fp16"}, "dtype": "bf16"}, "dtype is given twice"),
        ({}, "on the meta device: pass checkpoint="),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        fastinf.init_inference(weightless(original("gpt2")), **options)
