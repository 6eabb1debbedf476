"""For a Hugging Face folder of any shape, `load` equals `from_pretrained` and then `replace`."""

import copy
import json

import pytest
import torch
import transformers as hf
from huggingface_hub import constants
from models import zoo
from safetensors.torch import load_file, save_file

import fastinf
from checkpoints.cases import assert_same_weights, original, weightless
from checkpoints.writers import write_json
from fastinf.checkpoints import building

CAUSAL, WEIGHTS = hf.AutoModelForCausalLM, "model.safetensors"
SMALL = {"max_shard_size": "100KB"}


def config(**changes):
    def edit(folder):
        content = json.loads((folder / "config.json").read_text()) | changes
        write_json(folder / "config.json", {k: v for k, v in content.items() if v != "absent"})

    return edit


def tensors(change):
    return lambda folder: save_file(
        {name: t.clone() for name, t in change(load_file(folder / WEIGHTS)).items()},
        folder / WEIGHTS,
    )


def other_weights(**options):
    """Half of each value, beside the files that are there."""

    def write(folder):
        model = CAUSAL.from_pretrained(folder)
        state = {name: weight / 2 for name, weight in model.state_dict().items()}
        model.save_pretrained(folder / "other", state_dict=state, **options)
        for path in (folder / "other").glob("model*"):
            path.rename(folder / path.name)

    return write


def rename(old, new):
    return lambda folder: (folder / old).rename(folder / new)


def remove(name):
    return lambda folder: (folder / name).unlink()


def as_bin(folder):
    torch.save(
        {n: 2 * t for n, t in load_file(folder / WEIGHTS).items()}, folder / "pytorch_model.bin"
    )


def generation(**options):
    return lambda folder: write_json(folder / "generation_config.json", options)


def half_first(state):
    return state | {min(state): state[min(state)].half()}


MINISTRAL = config(layer_types=["sliding_attention", "full_attention"])
# The family, the edits to its folder, the options of both loads, and stock's class.
FOLDERS = {
    "plain": ("llama", [], {}, CAUSAL),
    "experts": ("mixtral", [], {"dtype": "bfloat16"}, CAUSAL),
    "dtype name": ("gemma", [], {"dtype": "float16"}, CAUSAL),
    "dtype of the config": ("gpt2", [config(dtype="bfloat16")], {"dtype": "auto"}, CAUSAL),
    "old dtype key": ("gpt2", [config(dtype="absent", torch_dtype="float16")], {}, CAUSAL),
    "dtype of the first tensor": (
        "llama",
        [config(dtype="absent"), tensors(half_first)],
        {},
        CAUSAL,
    ),
    "mistral that is ministral": ("mistral", [MINISTRAL], {}, CAUSAL),
    "another family's class": ("mistral", [config(architectures=["LlamaForCausalLM"])], {}, CAUSAL),
    "an unknown class": ("llama", [config(architectures=["LLaMAForCausalLM"])], {}, CAUSAL),
    "no class": ("opt", [config(architectures="absent")], {}, CAUSAL),
    "a stale head": ("bert", [config(architectures=["BertForMaskedLM"])], {}, hf.AutoModel),
    "variant": ("llama", [other_weights(variant="fp16")], {"variant": "fp16"}, CAUSAL),
    "sharded variant": ("llama", [other_weights(variant="v", **SMALL)], {"variant": "v"}, CAUSAL),
    "unused variant": ("llama", [other_weights(variant="fp16")], {}, CAUSAL),
    "shards beside one file": ("llama", [other_weights(**SMALL)], {}, CAUSAL),
    "shards": ("llama", [other_weights(**SMALL), remove(WEIGHTS)], {}, CAUSAL),
    "bin beside safetensors": ("gpt2", [as_bin], {}, CAUSAL),
    "bin": ("gpt2", [as_bin, remove(WEIGHTS)], {}, CAUSAL),
    "a file named in the config": (
        "llama",
        [
            rename(WEIGHTS, "w.safetensors"),
            config(transformers_weights="w.safetensors"),
        ],
        {},
        CAUSAL,
    ),
    "surplus layers": ("llama", [config(num_hidden_layers=1)], {}, CAUSAL),
    "a head that is not tied after all": ("llama", [config(tie_word_embeddings=True)], {}, CAUSAL),
    "generation options": ("llama", [generation(temperature=0.6, eos_token_id=[4, 5])], {}, CAUSAL),
    "those in the config": (
        "gpt2",
        [remove("generation_config.json"), config(top_k=7)],
        {},
        CAUSAL,
    ),
}


def assert_equivalent(found, expected):
    assert type(found) is type(expected)
    assert_same_weights(found, expected)
    assert (found.name_or_path, found.training) == (expected.name_or_path, expected.training)
    ours, theirs = (m.config.to_dict() | {"tie_word_embeddings": 0} for m in (found, expected))
    assert ours == theirs
    if expected.can_generate():
        assert found.generation_config.to_dict() == expected.generation_config.to_dict()
    with torch.no_grad():
        assert found(zoo.tokens(2, 9))[0].equal(expected(zoo.tokens(2, 9))[0])
    assert fastinf.explain(found) == fastinf.explain(expected)


@pytest.mark.filterwarnings("ignore:fastinf")
@pytest.mark.parametrize("shape", FOLDERS)
def test_folders(tmp_path, shape):
    family, edits, options, auto = FOLDERS[shape]
    original(family).save_pretrained(tmp_path)
    for edit in edits:
        edit(tmp_path)
    expected = fastinf.replace(auto.from_pretrained(tmp_path, **options))
    assert_equivalent(fastinf.load(tmp_path, **options), expected)
    if fastinf.explain(expected).replaced:  # this load streams, through fastinf's own reader
        expected = fastinf.replace(auto.from_pretrained(tmp_path, **options), quantize="int8")
        assert_equivalent(fastinf.load(tmp_path, quantize="int8", **options), expected)


def test_a_plain_load_is_transformers_own(tmp_path, monkeypatch):
    original("llama").save_pretrained(tmp_path, **SMALL)
    monkeypatch.delattr(building, "build_on_meta")
    assert_same_weights(fastinf.load(tmp_path, strict=True), original("llama"))


@pytest.mark.filterwarnings("ignore:fastinf")
@pytest.mark.parametrize("beside", [True, False])
@pytest.mark.parametrize(
    ("task", "auto"), [("CAUSAL_LM", CAUSAL), ("SEQ_CLS", hf.AutoModelForSequenceClassification)]
)
def test_adapters(tmp_path, beside, task, auto):
    import peft

    base, folder = tmp_path / "base", tmp_path / ("base" if beside else "adapter")
    original("llama").save_pretrained(base)
    lora = peft.LoraConfig(task_type=task, target_modules=["q_proj"], init_lora_weights=False)
    peft.get_peft_model(auto.from_pretrained(base), lora).save_pretrained(folder)
    with torch.random.fork_rng():  # transformers 5.17 leaves an adapter's head random
        found = fastinf.load(folder)
    expected = auto.from_pretrained(folder)
    assert any("lora" in name for name, _ in found.named_parameters())
    with torch.no_grad():
        zoo.assert_same_forward(expected, found, {"input_ids": zoo.tokens(1, 9)})
    with pytest.raises(ValueError, match="has an adapter"):
        fastinf.replace(weightless(original("llama")), checkpoint=folder)


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_no_weight_is_left_random(tmp_path, quantize):
    original("bert").save_pretrained(tmp_path / "hf")
    tensors(lambda state: {n: t for n, t in state.items() if "pooler" not in n})(tmp_path / "hf")
    with pytest.warns(UserWarning, match="loads as a BertModel with no pooler"):
        fastinf.save(fastinf.load(tmp_path / "hf", quantize=quantize), tmp_path / "flat")
        assert fastinf.load(tmp_path / "flat", strict=True).pooler is None
    tensors(lambda state: {n: t for n, t in state.items() if "1.output" not in n})(tmp_path / "hf")
    with pytest.raises(ValueError, match=r"missing:\n  encoder\.layer\.1\.output"):
        fastinf.load(tmp_path / "hf", quantize=quantize)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_what_transformers_cannot_read_still_loads(tmp_path, encoding):
    model = original("llama")
    (tmp_path / "config.json").write_text(model.config.to_json_string(), encoding)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": 7}', encoding)
    torch.save({"state_dict": model.state_dict(prefix="module.")}, tmp_path / "pytorch_model.bin")
    loaded = fastinf.load(tmp_path)
    assert_same_weights(loaded, model)
    assert loaded.generation_config.eos_token_id == 7


@pytest.mark.parametrize("family", ["bloom", "gpt2"])
def test_an_engine_on_a_bare_backbone_has_the_tied_head(tmp_path, family):
    model, ids = original(family), zoo.tokens(1, 5)
    model.base_model.save_pretrained(tmp_path)
    assert type(fastinf.load(tmp_path)) is type(model.base_model)
    (answer,) = fastinf.Engine(tmp_path, cache_bytes=1 << 20).generate(ids, max_new_tokens=4)
    assert answer.tokens == model.generate(ids, max_new_tokens=4)[0, 5:].tolist()


@pytest.mark.filterwarnings("ignore:fastinf")
def test_every_way_to_half_precision_spares_what_transformers_does(tmp_path):
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_heads": 2, "num_layers": 1, "vocab_size": 9}
    model = hf.T5ForConditionalGeneration(hf.T5Config(**sizes))
    model.save_pretrained(tmp_path)
    expected = type(model).from_pretrained(tmp_path, dtype=torch.half)
    assert {weight.dtype for weight in expected.parameters()} == {torch.half, torch.float}
    for found in (
        fastinf.load(tmp_path, dtype=torch.half),
        fastinf.load(tmp_path / WEIGHTS, dtype="half"),
        fastinf.replace(copy.deepcopy(model), dtype="float16"),
        fastinf.replace(weightless(model), dtype=torch.half, checkpoint=tmp_path),
        fastinf.init_inference(copy.deepcopy(model)).module,
    ):
        assert_same_weights(found, expected)


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_a_revision_brings_its_own_weights_and_tokenizer(tmp_path, monkeypatch, quantize):
    from checkpoints.test_saving import from_folder, tokenizer, vocabulary

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    cache = tmp_path / "models--local--tiny"
    (cache / "refs").mkdir(parents=True)
    for branch, family, letter in (("main", "gpt2", "a"), ("next", "llama", "b")):
        from_folder(cache / "snapshots" / (letter * 40), family, letter)
        (cache / "refs" / branch).write_text(letter * 40)
    model = fastinf.load("local/tiny", revision="next", quantize=quantize)
    expected = CAUSAL.from_pretrained("local/tiny", revision="next")
    assert_equivalent(model, fastinf.replace(expected, quantize=quantize))
    fastinf.save(model, tmp_path / "flat")
    engine = fastinf.Engine(model, cache_bytes=1 << 20)
    assert (
        vocabulary(tmp_path / "flat") == engine.tokenizer.get_vocab() == tokenizer("b").get_vocab()
    )


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"dtype": "fp16"}, ValueError, "expected torch.float32, float16 or bfloat16"),
        ({"dtype": "int8"}, ValueError, "dtype is 'int8'"),
        ({"variant": "fp16"}, OSError, r"model\.fp16\.safetensors"),
    ],
)
def test_bad_options(tmp_path, options, error, message):
    original("gpt2").save_pretrained(tmp_path)
    with pytest.raises(error, match=message):
        fastinf.load(tmp_path, **options)
