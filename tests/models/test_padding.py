"""Outputs at padding are stock's wherever they can be read, and are not computed elsewhere."""

import copy
import pickle
import random

import pytest
import torch
import transformers as hf

import fastinf
from fastinf.hf.forward import CACHE
from fastinf.model.runner import Runner
from models import zoo

LENGTHS = [9, 5, 7]  # less padding than the zoo's windows
REAL, ALL = sum(LENGTHS), max(LENGTHS) * len(LENGTHS)

TOKEN_HEADS = {
    "ForTokenClassification": hf.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING,
    "ForQuestionAnswering": hf.MODEL_FOR_QUESTION_ANSWERING_MAPPING,
    "ForMaskedLM": hf.MODEL_FOR_MASKED_LM_MAPPING,
}
READERS = [(family, None) for family in zoo.TEXT_ENCODERS] + [
    (family, task)
    for family in zoo.FAMILIES
    for task, classes in TOKEN_HEADS.items()
    if type(zoo.config_of(family)) in classes
]


@pytest.fixture
def computed(monkeypatch):
    """The number of tokens in each pass."""
    counts, forward = [], Runner.forward

    def counting(self, batch, *args):
        counts.append(len(batch.positions))
        return forward(self, batch, *args)

    monkeypatch.setattr(Runner, "forward", counting)
    return counts


def assert_same_everywhere(stock, fused, inputs, **options):
    with zoo.runs_fused(fused):
        found = fused(**inputs, **options)
    expected = stock(**inputs, **options)
    assert found.keys() == expected.keys()
    for name in found.keys() - {CACHE}:
        zoo.assert_close(found[name], expected[name])
    return found


@pytest.mark.parametrize(("family", "task"), READERS)
def test_padding_that_can_be_read_is_stock_s(family, task, device):
    stock, fused = zoo.pair(family, device, task=task)
    inputs = zoo.padded(LENGTHS, "right", device)
    assert_same_everywhere(stock, fused, inputs)
    assert_same_everywhere(stock, fused, inputs, output_hidden_states=True)
    assert len(fused(**inputs, return_dict=False)) == len(stock(**inputs, return_dict=False))


@pytest.mark.parametrize("seed", range(12))
def test_an_encoder_takes_any_mask(seed, device):
    draw = random.Random(seed)
    stock, fused = zoo.pair(draw.choice(["bert", "distilbert", "roberta"]), device)
    size = draw.randint(1, 4), draw.choice([2, 7, 33, 100])
    mask = torch.rand(size, generator=torch.Generator().manual_seed(seed)) < draw.random()
    mask[:, draw.randrange(size[1])] = True
    inputs = {"input_ids": zoo.tokens(*size, device, seed), "attention_mask": mask.to(device)}
    if seed % 3 == 0:
        inputs["inputs_embeds"] = stock.get_input_embeddings()(inputs.pop("input_ids"))
    for _ in range(3):  # the last is a replay
        assert_same_everywhere(stock, fused, inputs)


def test_on_every_back_end(model_backend):
    stock, fused = zoo.pair("bert", model_backend.device, torch.float16)
    inputs = zoo.padded([20, 3], "left", model_backend.device)
    with zoo.runs_fused(fused):
        zoo.assert_as_accurate(
            *(m(**inputs)[0] for m in (fused, stock)), stock.float()(**inputs)[0]
        )


@pytest.mark.parametrize(
    ("family", "task", "side", "options", "tokens"),
    [
        ("bert", "ForSequenceClassification", "right", {}, REAL),
        ("bert", "ForNextSentencePrediction", "right", {}, REAL),
        ("distilbert", "ForSequenceClassification", "right", {}, REAL),
        ("roberta", "ForSequenceClassification", "right", {"output_hidden_states": True}, ALL),
        ("bert", "ForSequenceClassification", "left", {}, ALL),
        ("llama", "ForSequenceClassification", "right", {}, REAL),
        ("gpt2", "ForSequenceClassification", "left", {}, REAL),
        ("llama", "ForCausalLM", "right", {}, REAL),
        ("opt", "ForCausalLM", "left", {}, REAL),
        ("llama", "", "right", {}, REAL),
    ],
)
def test_padding_is_skipped_where_nobody_sees_it(family, task, side, options, tokens, computed):
    stock, fused = zoo.pair(family, task=task)
    if task == "":
        stock, fused = stock.base_model, fused.base_model
    zoo.assert_same_forward(stock, fused, zoo.padded(LENGTHS, side), **options)
    assert computed[-1] == tokens


def test_a_hook_on_a_classifier_s_backbone_sees_stock_s_padding():
    models, seen = zoo.pair("bert", task="ForSequenceClassification"), []
    for model in models:
        model.bert.register_forward_hook(lambda module, args, output: seen.append(output[0]))
        model(**zoo.padded(LENGTHS, "right"))
    zoo.assert_close(*seen)


def test_a_classifier_of_the_user_s_may_read_anything():
    class BertForSequenceClassification(hf.BertForSequenceClassification):
        def forward(self, input_ids, attention_mask, labels=None):
            return {"mean": self.bert(input_ids, attention_mask)[0].mean(1)}

    stock = zoo.randomised(BertForSequenceClassification(zoo.config_of("bert")))
    fused = fastinf.replace(copy.deepcopy(stock), strict=True)
    assert_same_everywhere(stock, fused, zoo.padded(LENGTHS, "right"))


@pytest.mark.parametrize("cause", ["another pad token", "inputs_embeds"])
def test_a_decoder_s_classifier_that_mistakes_padding_for_text(cause):
    stock, fused = zoo.pair("llama", task="ForSequenceClassification", strict=False)
    inputs = zoo.padded(LENGTHS, "right")
    inputs["input_ids"] += 1 - inputs["attention_mask"]
    if cause == "inputs_embeds":
        inputs["inputs_embeds"] = stock.get_input_embeddings()(inputs.pop("input_ids"))
    assert_same_everywhere(stock, fused, inputs, use_cache=False)
    with zoo.falls_back(fused, "use_cache=False"):
        zoo.assert_close(fused(**inputs).logits, stock(**inputs).logits)


@pytest.mark.parametrize(
    ("family", "task"),
    [("bert", "ForMaskedLM"), ("gpt2", "ForQuestionAnswering"), ("llama", "ForCausalLM")],
)
def test_a_loss_that_counts_right_padding(family, task):
    inputs = zoo.padded(LENGTHS, "right")
    labels = {"labels": inputs["input_ids"]}
    if task == "ForQuestionAnswering":
        labels = dict.fromkeys(["start_positions", "end_positions"], torch.tensor([1, 2, 3]))
    options = {"use_cache": False} if task == "ForCausalLM" else {}
    assert_same_everywhere(*zoo.pair(family, task=task), inputs, **labels, **options)


def test_a_bidirectional_decoder_is_an_encoder_with_a_cache():
    options = {"use_bidirectional_attention": True, "sliding_window": 12}
    stock, fused = zoo.pair("gemma3", **options)
    inputs = zoo.padded(LENGTHS, "right")
    cache = assert_same_everywhere(stock.model, fused.model, inputs)[CACHE]
    zoo.assert_close(cache.layers[1].keys[0], stock.model(**inputs)[CACHE].layers[1].keys[0])


@pytest.mark.parametrize(
    ("family", "lengths", "side", "reason"),
    [
        ("llama", [6, 3], "left", "left padding"),
        ("bloom", [6, 3], "left", "left padding"),
        ("mistral", [9, 4], "right", "attention window"),
        ("bert", [4, 0], "right", "nothing but padding"),
    ],
)
def test_padding_that_sees_no_token_falls_back(family, lengths, side, reason):
    stock, fused = zoo.pair(family, task="ForTokenClassification", strict=False)
    inputs = zoo.padded(lengths, side)
    with zoo.falls_back(fused, f"can be read.*{reason}"):
        zoo.assert_close(fused(**inputs).logits, stock(**inputs).logits)


def test_a_token_head_fills_a_cache_that_it_is_given():
    _, fused = zoo.pair("llama", task="ForTokenClassification", strict=False)
    cache = hf.DynamicCache()
    with zoo.falls_back(fused, "a cache"):
        fused(**zoo.padded(LENGTHS, "right"), **{CACHE: cache})
    assert cache.get_seq_length() == max(LENGTHS)


@pytest.mark.parametrize(("family", "task"), [("bert", None), ("llama", "ForTokenClassification")])
def test_skip_padding_gives_zeros(family, task, computed):
    stock, inputs = zoo.build(family, task), zoo.padded(LENGTHS, "right")
    fused = fastinf.replace(copy.deepcopy(stock), skip_padding=True, strict=True)
    for model in (fused, pickle.loads(pickle.dumps(fused))):
        zoo.assert_same_forward(stock, model, inputs)
        assert computed[-1] == REAL
        assert not model.base_model(**inputs)[0][inputs["attention_mask"] == 0].any()


@pytest.mark.hub
def test_a_sentence_transformer_skips_what_it_pools_away(computed):
    from sentence_transformers import SentenceTransformer

    stock = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    fused, texts = fastinf.replace(copy.deepcopy(stock), strict=True), ["one two three four", "a"]
    zoo.assert_close(fused.encode(texts), stock.encode(texts))
    assert computed[-1] == 6 + 3
    zoo.assert_close(
        *(m.encode(texts, output_value=None)[1]["token_embeddings"] for m in (fused, stock))
    )
    assert computed[-1] == 6 + 6
    assert "encode" not in vars(fastinf.restore(fused))


@pytest.mark.hub
def test_a_short_question_beside_a_long_one():
    name = "distilbert/distilbert-base-cased-distilled-squad"
    stock = hf.AutoModelForQuestionAnswering.from_pretrained(name)
    contexts = [
        "Nothing here.",
        "The tower was built in 1889, and stands beside the river in Paris.",
    ]
    inputs = hf.AutoTokenizer.from_pretrained(name)(
        ["Who won?", "Where is the tower?"], contexts, padding=True, return_tensors="pt"
    )
    assert_same_everywhere(stock, fastinf.replace(copy.deepcopy(stock), strict=True), inputs)
