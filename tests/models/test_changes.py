"""A model that is not what its config builds runs as stock would, or falls back by name.

These run in bfloat16 or without the self-check, so that comparing outputs cannot find the change.
"""

import copy
import functools
import inspect
import random
import re
import warnings

import pytest
import torch
import transformers as hf
from torch import nn
from transformers import VisionTextDualEncoderModel
from transformers.models.llama import modeling_llama

import fastinf
from fastinf.hf import selfcheck
from fastinf.hf.guard import ModelGuard
from fastinf.policies import base
from fastinf.policies.layout import backbones_of
from fastinf.policies.llama import Llama
from models import zoo

moments = pytest.mark.parametrize("moment", ["before", "after"])


@pytest.fixture(autouse=True)
def _blunt_self_check(monkeypatch):
    monkeypatch.setattr(selfcheck, "_ALLOWED_SPREADS", 1e9)


def changed_pair(family, change, moment, dtype=torch.float32, **options):
    """A stock model and its twin, with the same change made before or after `replace`."""
    stock, fused = zoo.pair(family, dtype=dtype, strict=False, **options)
    if moment == "before":
        fastinf.restore(fused)
    for model in (stock, fused):
        torch.manual_seed(0)
        change(next(backbones_of(model))[0].model)
        model.eval()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return stock, fused if moment == "after" else fastinf.replace(fused)


def assign(path, value):
    """A change that sets an attribute to a value, or to a function of what it was."""

    def change(backbone):
        *parents, name = path.split(".")
        owner = functools.reduce(getattr, parents, backbone)
        is_function = callable(value) and not isinstance(value, nn.Module | type)
        setattr(owner, name, value(getattr(owner, name)) if is_function else value)

    return change


def prune_mlp(backbone):
    mlp = backbone.layers[0].mlp
    for weight in (mlp.gate_proj.weight, mlp.up_proj.weight):
        weight.data = weight.data[:48]
    mlp.down_proj.weight.data = mlp.down_proj.weight.data[:, :48]


def prune_heads(backbone):
    attention = backbone.layers[1].self_attn
    for weight in (attention.q_proj.weight, attention.k_proj.weight, attention.v_proj.weight):
        weight.data = weight.data[: len(weight) // 2]
    attention.o_proj.weight.data = attention.o_proj.weight.data[:, :32]


def tie(first, second, *, by_data=False):
    def change(backbone):
        source, target = backbone.get_submodule(first), backbone.get_submodule(second)
        if by_data:
            target.weight.data = source.weight.data
        else:
            target.weight = source.weight

    return change


def drop_a_layer(backbone):
    del backbone.encoder.layer[0]
    backbone.config.num_hidden_layers = 1


def hook_in_a_new_table(backbone):
    mlp = backbone.layers[0].mlp
    mlp._forward_hooks = type(mlp._forward_hooks)()
    mlp.register_forward_hook(lambda module, args, output: 2 * output)


def own_config(backbone):
    attention = backbone.layers[0].self_attn
    attention.config = copy.deepcopy(attention.config)
    attention.config.sliding_window = 2


DYNAMIC = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}

HONOURED = {
    "new-frequencies": ("llama", assign("rotary_emb.inv_freq", lambda old: old / 4)),
    "frequencies-in-place": ("llama", lambda m: m.rotary_emb.inv_freq.div_(4)),
    "frequencies-by-data": ("phi", assign("rotary_emb.inv_freq.data", lambda old: old / 4)),
    "local-frequencies": ("gemma3", lambda m: m.rotary_emb.sliding_attention_inv_freq.mul_(3)),
    "dynamic-frequencies": ("llama", assign("rotary_emb.inv_freq", lambda old: old / 4), DYNAMIC),
    "rotary-scale": ("qwen2", assign("rotary_emb.attention_scaling", 1.3)),
    "pruned-mlp": ("llama", prune_mlp),
    "transposed": ("llama", assign("layers.0.self_attn.o_proj.weight.data", lambda old: old.T)),
    "repeated-row": ("gpt2", assign("h.0.mlp.c_fc.weight.data", lambda w: w[:1].expand_as(w))),
    "short-vocabulary": (
        "bert",
        assign("embeddings.word_embeddings.weight.data", lambda w: w[:96]),
    ),
    "new-bias": ("llama", assign("layers.0.mlp.down_proj.bias", nn.Parameter(torch.ones(64)))),
    "tied-in-place": ("llama", tie("layers.0.self_attn.o_proj", "layers.1.self_attn.o_proj")),
    "shared-layer": ("bert", lambda m: m.encoder.layer.__setitem__(1, m.encoder.layer[0])),
    "dropped-layer": ("bert", drop_a_layer),
    "other-pooler": ("bert", assign("pooler.activation", nn.ReLU())),
    "padding-index": ("roberta", assign("embeddings.padding_idx", 2)),
    "pad-token": ("llama", assign("config.pad_token_id", 5)),
    "longer-context": ("falcon-7b", assign("config.max_position_embeddings", 4096)),
    "no-dropout": ("bert", assign("encoder.layer.0.output.dropout", nn.Identity())),
    "a-note": ("llama", assign("layers.0.mlp.note", "mine")),
    "eager": ("gpt2", lambda m: m.set_attn_implementation("eager")),
    "checkpointing": ("llama", lambda m: m.gradient_checkpointing_enable()),
}
DECLINED = {
    "layers.1.mlp.act_fn is GELU": ("llama", assign("layers.1.mlp.act_fn", nn.GELU())),
    "layers.0.self_attn.scaling": ("llama", assign("layers.0.self_attn.scaling", 0.5)),
    "norm.variance_epsilon": ("llama", assign("norm.variance_epsilon", 0.1)),
    "mlp.act_fn is SiLUActivation": ("llama", assign("config.hidden_act", "relu")),
    "input_layernorm is Identity": ("llama", assign("layers.0.input_layernorm", nn.Identity())),
    "layers.1.mlp.act_fn is Tanh": ("llama", assign("layers.1.mlp.act_fn.__class__", nn.Tanh)),
    "act_fn.act is": ("gemma", assign("layers.0.mlp.act_fn.act", lambda old: torch.relu)),
    "q_proj.weight is [32, 64]": ("llama", prune_heads),
    "1 layers where the config has 2": ("llama", assign("layers", lambda old: old[:1])),
    "layers.0.self_attn.layer_idx": ("llama", assign("layers", lambda old: old[::-1])),
    "mlp.gate.top_k": ("mixtral", assign("layers.0.mlp.gate.top_k", 1)),
    "self_attn.layer_type": ("gemma2", lambda m: m.config.layer_types.reverse()),
    "self_attn.config is not": ("mistral", own_config),
    "embeddings.position_ids": ("bert", lambda m: m.embeddings.position_ids.data.add_(1)),
    "embeddings.token_type_ids": ("bert", assign("embeddings.token_type_ids", lambda t: t + 1)),
    "attention.bias has other values": ("gpt-neo", lambda m: m.h[1].attn.attention.bias.fill_(1)),
    "embed_scale": ("gemma", lambda m: m.embed_tokens.embed_scale.mul_(2)),
    "feed_forward_chunk is overridden": (
        "bert",
        assign("encoder.layer.0.feed_forward_chunk", lambda old: lambda x: x),
    ),
    "move (layers.0.self_attn.v_proj": (
        "llama",
        tie("layers.1.self_attn.v_proj", "layers.0.self_attn.v_proj", by_data=True),
    ),
    "move (layers.1.mlp.up_proj": ("llama", tie("layers.0.mlp.up_proj", "layers.1.mlp.up_proj")),
    "move (layers.0.mlp.gate_proj": (
        "qwen2",
        tie("layers.0.mlp.gate_proj", "layers.0.mlp.up_proj"),
    ),
    "forward hooks": ("llama", hook_in_a_new_table),
}


@moments
@pytest.mark.parametrize("case", HONOURED.values(), ids=HONOURED)
def test_a_change_that_is_honoured(case, moment):
    family, change, options = (*case, {})[:3]
    stock, fused = changed_pair(family, change, moment, **options)
    inputs = zoo.inputs_for(family)
    zoo.assert_same_forward(stock, fused, inputs)
    if family in zoo.DECODERS:
        zoo.assert_same_generation(stock, fused, inputs, max_new_tokens=3)


@moments
@pytest.mark.parametrize("reason", DECLINED)
def test_a_change_that_falls_back(reason, moment):
    family, change = DECLINED[reason]
    stock, fused = changed_pair(family, change, moment, torch.bfloat16)
    inputs = zoo.inputs_for(family)
    with zoo.falls_back(fused, re.escape(reason)):
        assert fused(**inputs)[0].equal(stock(**inputs)[0])


@pytest.mark.parametrize(
    "change",
    [
        assign("encoder.layer.0.attention.self.scaling", 0.5),
        assign("encoder.layer.1.attention.output.dense.weight.data", lambda old: old.T),
        assign("embeddings.word_embeddings", lambda old: nn.Embedding(200, 64)),
    ],
    ids=["attribute", "layout", "more-words"],
)
@pytest.mark.filterwarnings("ignore:fastinf")
def test_an_encoder_follows_a_change_after_a_replay(change):
    stock, fused = zoo.pair("bert", strict=False)
    for _ in range(3):
        fused(zoo.tokens(1, 4))
    for model in (stock, fused):
        torch.manual_seed(0)
        change(model)
    ids = zoo.tokens(1, 4) + stock.get_input_embeddings().num_embeddings - zoo.VOCABULARY
    zoo.assert_close(fused.eval()(ids)[0], stock.eval()(ids)[0])


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_the_guard_looks_closer_only_after_a_touch(quantize, monkeypatch):
    fused = fastinf.replace(zoo.build("llama"), quantize=quantize, strict=True)
    ids, looks, look = zoo.tokens(1, 4), [], ModelGuard._has_same_structure
    fused.generate(ids, max_new_tokens=2)
    monkeypatch.setattr(ModelGuard, "_has_same_structure", lambda g: looks.append(g) or look(g))
    fused.generate(ids, max_new_tokens=2)
    assert not looks
    fused.model.layers[1].mlp.note = "harmless"
    for _ in range(2):
        with zoo.runs_fused(fused):
            fused(ids)
    assert len(looks) == 1


def test_frequencies_in_16_bits_are_followed_too():
    stock, fused = zoo.pair("llama", dtype=torch.float16)
    ids = zoo.tokens(1, 40)
    for model in (stock, fused):
        model.model.rotary_emb.inv_freq.data.div_(4)
    with zoo.runs_fused(fused):
        zoo.assert_as_accurate(*(m(ids).logits for m in (fused, stock)), stock.float()(ids).logits)


@pytest.mark.parametrize("family", zoo.FAMILIES)
def test_no_attribute_changes_the_answer_unseen(family):
    stock, fused = zoo.pair(family, strict=False)
    inputs, backbones = (
        zoo.inputs_for(family),
        [next(backbones_of(m))[0].model for m in (stock, fused)],
    )
    places = {
        (type(module).__name__, name): path
        for path, module in backbones[0].named_modules()
        for name, value in vars(module).items()
        if isinstance(value, int | float) and name not in ("training", "_is_hf_initialized")
    }
    for (_, name), path in random.Random(family).sample(sorted(places.items()), 4):
        modules = [backbone.get_submodule(path) for backbone in backbones]
        old = vars(modules[0])[name]
        for module in modules:
            setattr(module, name, {bool: not old, int: old + 1}.get(type(old), old / 2 + 0.2))
        if not fastinf.explain(fused).declined:
            zoo.assert_same_forward(stock, fused, inputs)
        for module in modules:
            setattr(module, name, old)
    zoo.assert_same_forward(stock, fused, inputs)


def test_a_patched_class(monkeypatch):
    stock, fused = zoo.pair("llama", strict=False)
    ids, forward = zoo.tokens(1, 4), modeling_llama.LlamaMLP.forward
    patched = functools.wraps(forward)(lambda self, x: -forward(self, x))
    with monkeypatch.context() as patch, zoo.falls_back(fused, r"patched \(LlamaMLP"):
        patch.setattr(modeling_llama.LlamaMLP, "forward", patched)
        zoo.assert_close(fused(ids).logits, stock(ids).logits)
    zoo.assert_same_forward(stock, fused, {"input_ids": ids})


@pytest.mark.parametrize("kind", ["dynamic", "longrope"])
def test_what_changes_nothing_keeps_the_fused_forward(kind, runner_of):
    factors = {"short_factor": [1.0] * 8, "long_factor": [2.0] * 8}
    rope = DYNAMIC["rope_parameters"] | {"rope_type": kind}
    rope |= factors | {"original_max_position_embeddings": 64} if kind == "longrope" else {}
    _, fused = zoo.pair("llama", strict=False, rope_parameters=rope, bos_token_id=int("300"))
    runner = runner_of(fused)
    for step in range(2):
        fused.model.layers[0].step = step
        fused.config.bos_token_id = int("300")  # equal, but another object
        with zoo.falls_back(fused.train(), "training") if step == 0 else torch.no_grad():
            fused(zoo.tokens(1, 140))  # stock rewrites its frequencies
        assert runner_of(fused.eval()) is runner


def test_gradient_checkpointing_left_in_the_config(tmp_path):
    stock = zoo.build("bert")
    stock.config.gradient_checkpointing = True
    stock.save_pretrained(tmp_path)
    fused = fastinf.replace(hf.AutoModel.from_pretrained(tmp_path)).requires_grad_(False)
    assert fused.is_gradient_checkpointing
    zoo.assert_same_forward(stock, fused, zoo.inputs_for("bert"))
    with torch.enable_grad(), zoo.falls_back(fused, "gradients"):
        assert fused(zoo.tokens(1, 4))[0].requires_grad


class Own(hf.LlamaModel):
    """A class of the user's, with attributes that no two instances share."""

    def __init__(self, config):
        super().__init__(config)
        self.helpers = {"scale": torch.ones(2), "apply": lambda x: x, "lock": object()}

    def forward(self, input_ids=None, attention_mask=None, position_ids=None, **kwargs):
        return super().forward(input_ids, attention_mask, position_ids, **kwargs)

    forward.__signature__ = inspect.signature(hf.LlamaModel.forward)


class OwnWithOptions(Own):
    def __init__(self, config, width=96):
        super().__init__(config)
        self.width = width

    def forward(self, *args, **kwargs):
        return super().forward(*args, **kwargs)

    forward.__signature__ = Own.forward.__signature__


@pytest.mark.parametrize(("cls", "arguments"), [(Own, ()), (OwnWithOptions, (7,))])
def test_a_class_and_a_policy_of_the_user_s(cls, arguments, monkeypatch):
    monkeypatch.setattr(base, "_REGISTRY", base.policies())
    type("Mine", (Llama,), {"backbone": cls})
    stock = zoo.randomised(cls(zoo.config_of("llama"), *arguments))
    fused = fastinf.replace(copy.deepcopy(stock), strict=True)
    zoo.assert_same_forward(stock, fused, zoo.inputs_for("llama"))
    fused.layers[0].mlp.act_fn = nn.GELU().eval()
    assert bool(fastinf.explain(fused).declined) == (cls is Own)


@pytest.mark.parametrize("encoding", ["int8", "int4"])
@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
def test_new_data_for_a_quantised_weight_is_quantised(family, encoding):
    floats = zoo.build(family)
    fused = fastinf.replace(copy.deepcopy(floats), quantize=encoding, strict=True)
    for name, weight in fused.named_parameters():
        weight.data = floats.get_parameter(name).data.neg_().clone()
    expected = fastinf.replace(floats, quantize=encoding, strict=True)
    assert fused(zoo.tokens(2, 5)).logits.equal(expected(zoo.tokens(2, 5)).logits)


@pytest.mark.parametrize("tied", [False, True])
def test_a_quantised_model_resizes_and_saves(tied, tmp_path):
    fused = fastinf.replace(zoo.build("llama", tie_word_embeddings=tied), quantize="int4")
    old = fused(zoo.tokens(1, 4)).logits
    fused.resize_token_embeddings(160, mean_resizing=False)
    ids = zoo.tokens(1, 4) + 60
    with zoo.runs_fused(fused.eval()):
        expected = fused(ids).logits
        assert (fused(zoo.tokens(1, 4)).logits[..., :96] - old).norm() < 0.02 * old.norm()
    fastinf.save(fused, tmp_path)
    assert (
        fastinf.load(tmp_path, strict=True)(ids).logits - expected
    ).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda model: prune_mlp(model.model), r"gate_proj\.weight is \[48, 64\]"),
        (assign("model.layers", lambda old: old[:1]), "1 model.layers where"),
        (assign("lm_head", nn.Linear(64, 5, bias=False)), r"lm_head\.weight is \[5, 64\]"),
    ],
    ids=["pruned", "fewer-layers", "other-head"],
)
@pytest.mark.parametrize("quantize", [None, "int8"])
def test_a_save_that_would_not_load_leaves_the_last_one(change, reason, quantize, tmp_path):
    model, ids = fastinf.replace(zoo.build("llama"), quantize=quantize), zoo.tokens(1, 4)
    expected = model(ids).logits
    fastinf.save(model, tmp_path)
    change(model)
    with pytest.raises(ValueError, match=f"would not load again.*{reason}"):
        fastinf.save(model, tmp_path)
    assert fastinf.load(tmp_path)(ids).logits.equal(expected)


@torch.no_grad()
def test_a_composite_of_existing_backbones_runs_fused():
    towers = {"vision_model": zoo.build("vit"), "text_model": zoo.build("bert")}
    model = VisionTextDualEncoderModel(**towers).eval()
    inputs = zoo.inputs_for("vit") | zoo.inputs_for("bert")
    expected = model(**inputs).logits_per_text
    fastinf.replace(model, strict=True)
    torch.testing.assert_close(model(**inputs).logits_per_text, expected, rtol=1e-4, atol=1e-4)
    assert fastinf.explain(model).fused_calls == 2
