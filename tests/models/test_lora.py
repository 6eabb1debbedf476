"""PEFT's LoRA on the kernels, unmerged."""

import copy

import peft
import pytest
import torch

import fastinf
from fastinf.hf import backbone
from models import zoo
from models.zoo import assert_close, assert_same_forward, assert_same_generation, runs_fused

LLAMA = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
# One family for each way in which a sublayer launches its projections.
TARGETS = {
    "llama": LLAMA,
    "qwen2": ["k_proj", "down_proj"],
    "gpt2": ["c_attn", "c_proj", "c_fc"],
    "gpt-neox": "all-linear",
    "gemma2": LLAMA,
    "qwen2-moe": ["q_proj", "shared_expert.down_proj"],
    "qwen3.5": "all-linear",
    "gemma4": "all-linear",
    "bert": ["query", "value", "dense"],
    "t5": ["q", "k", "v", "o", "wo"],
}


def lora(targets=LLAMA, **options):
    ranks = {"r": 3, "lora_alpha": 2, "init_lora_weights": False}
    return peft.LoraConfig(target_modules=targets, **ranks | options)


def adapted(model, config=None, **more):
    """The model in a PeftModel, with the same random adapters at every call."""
    torch.manual_seed(0)
    device = model.device
    wrapped = peft.get_peft_model(model.cpu(), config or lora())
    for name, other in more.items():
        wrapped.add_adapter(name, other)
    return wrapped.to(device).eval()


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("family", TARGETS)
def test_families(device, family):
    stock, fused = zoo.pair(family, device)
    inputs = zoo.inputs_for(family, device)
    base = stock(**inputs)[0]
    stock, fused = (adapted(model, lora(TARGETS[family])) for model in (stock, fused))
    assert (stock(**inputs)[0] - base).abs().max() > 0.1
    assert_same_forward(stock, fused, inputs)
    if family != "bert":
        inputs.pop("decoder_input_ids", None)
        assert_same_generation(stock, fused, inputs, max_new_tokens=4)


@pytest.mark.parametrize("autocast", [True, False])
def test_16_bits_with_either_kind_of_adapter(model_backend, autocast):
    exact = adapted(zoo.pair("llama", model_backend.device)[0])
    stock = copy.deepcopy(exact)
    for name, weight in stock.named_parameters():
        weight.data = weight.data if autocast and "lora" in name else weight.data.bfloat16()
    fused, ids = fastinf.replace(copy.deepcopy(stock), strict=True), zoo.tokens(2, 9, stock.device)
    with runs_fused(fused):
        zoo.assert_as_accurate(*(model(ids).logits for model in (fused, stock, exact)))


def test_switching_is_followed_without_another_self_check(device, monkeypatch):
    other = lora(["v_proj", "up_proj"], use_rslora=True, rank_pattern={"up_proj": 5})
    pair = [adapted(own, other=other) for own in zoo.pair("llama", device)]
    inputs, seen = {"input_ids": zoo.tokens(1, 7, device)}, []

    def check():
        assert_same_forward(*pair, inputs)
        assert_same_generation(*pair, inputs, max_new_tokens=3)
        seen.append(pair[1](**inputs).logits)

    def rescale(model):
        for layer in filter(lambda own: hasattr(own, "set_scale"), model.modules()):
            layer.set_scale("other", 0.3)

    check()
    monkeypatch.setattr(backbone, "checked_forward", None)
    for change in (
        lambda model: model.set_adapter("other"),
        lambda model: model.base_model.set_adapter(["default", "other"]),
        rescale,
        lambda model: [own.mul_(2) for name, own in model.named_parameters() if "lora_B" in name],
    ):
        for model in pair:
            change(model)
        check()
    with pair[0].disable_adapter(), pair[1].disable_adapter():
        check()
    assert len({logits.sum().item() for logits in seen}) == len(seen)
    check()
    assert_close(seen[-1], seen[-3])


def test_merging_and_unmerging(device):
    pair = [adapted(own) for own in zoo.pair("llama", device)]
    inputs = {"input_ids": zoo.tokens(2, 7, device)}
    for step in ("merge_adapter", "unmerge_adapter", "merge_and_unload"):
        pair = [getattr(model, step)() or model for model in pair]
        assert_same_forward(*pair, inputs)


@pytest.mark.parametrize("order", ["quantised first", "adapted first", "loaded"])
def test_a_quantised_base(tmp_path, device, order):
    stock = zoo.pair("llama", device)[0]
    stock.save_pretrained(tmp_path / "base")
    stock.name_or_path = str(tmp_path / "base")
    adapted(copy.deepcopy(stock)).save_pretrained(tmp_path / "adapter")
    if order == "loaded":
        fused = fastinf.load(tmp_path / "adapter", device=device, quantize="int8", strict=True)
    elif order == "adapted first":
        fused = fastinf.replace(adapted(copy.deepcopy(stock)), quantize="int8", strict=True)
    else:
        fused = adapted(fastinf.replace(copy.deepcopy(stock), quantize="int8", strict=True))
    codes = fastinf.replace(copy.deepcopy(stock), quantize="int8").state_dict()
    stock.load_state_dict({name: weight.dequantize() for name, weight in codes.items()})
    ids = zoo.tokens(1, 4, device)  # so few that no processor rounds them to 8 bits
    with runs_fused(fused):
        torch.testing.assert_close(fused(ids).logits, adapted(stock)(ids).logits, atol=5e-3, rtol=0)
    assert "int8 weights" in str(fastinf.explain(fused))


@pytest.mark.filterwarnings("ignore:.*(lora_bias|tie_word_embeddings)")
@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (lora(use_dora=True), "not plain LoRA.*Dora"),
        (lora(lora_bias=True), "lora_bias"),
        (lora(["embed_tokens"]), "embed_tokens is peft.tuners.lora.layer.Embedding"),
        (peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[]), "peft.tuners.ia3"),
        (peft.LoHaConfig(target_modules=["k_proj"]), "peft.tuners.loha"),
    ],
)
def test_other_kinds_are_declined_by_name(config, reason):
    stock, fused = (adapted(own, copy.deepcopy(config)) for own in zoo.pair("llama", strict=False))
    ids = zoo.tokens(1, 5)
    with zoo.falls_back(fused, reason):
        assert_close(fused(ids).logits, stock(ids).logits)


def test_an_adapter_that_the_kernels_would_miss_is_declined():
    config = lora(["shared_expert_gate"])
    stock, fused = (adapted(own, config) for own in zoo.pair("qwen2-moe", strict=False))
    with zoo.falls_back(fused, "not fused with it .*shared_expert_gate"):
        assert_close(fused(zoo.tokens(1, 5)).logits, stock(zoo.tokens(1, 5)).logits)
