import random

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from engine.rigs import Fake, alone
from fastinf import Engine
from fastinf.engine.text import Detokenizer, StopStrings, encode

TEXT = "ab 你好,  wörld 🙂🙂\nab ab ."


def byte_level():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(vocab_size=34, special_tokens=["<s>"], show_progress=False)
    tokenizer.train_from_iterator([TEXT], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>")


def byte_fallback():
    """As Llama 2's: a text's first space is dropped, and rare characters are spelt in bytes."""
    pieces = ["<s>", "▁", "a", "b", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>")


def metaspace():
    """As T5's: the first token's space is dropped."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    trainer = trainers.BpeTrainer(vocab_size=24, special_tokens=["<s>"], show_progress=False)
    tokenizer.train_from_iterator([TEXT], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>")


class Counted:
    """A tokenizer with no native one, which notes the most that it has been given at once."""

    def __init__(self, tokenizer):
        self._tokenizer, self.most = tokenizer, 0

    def decode(self, ids, **options):
        self.most = max(self.most, len(ids))
        return self._tokenizer.decode(ids, **options)

    def encode(self, text, **options):
        self.most = max(self.most, len(text))
        return self._tokenizer.encode(text, **options)


def pieces_of(tokenizer, prompt, answer):
    detokenizer = Detokenizer(tokenizer, prompt, texts=vars(tokenizer).setdefault("texts", {}))
    return [detokenizer.add(token) for token in answer]


@pytest.mark.parametrize("make", [byte_level, byte_fallback, metaspace])
def test_the_prompt_and_the_pieces_add_up(make):
    tokenizer, choices, spaces = make(), random.Random(0), 0
    for _ in range(200):
        ids = tokenizer.encode("".join(choices.choices(TEXT, k=30)))
        for _ in range(5):
            ids.insert(choices.randrange(len(ids)), choices.choice([tokenizer.bos_token_id, 999]))
        cut = choices.randrange(len(ids))
        start, whole = (
            tokenizer.decode(part, skip_special_tokens=True) for part in (ids[:cut], ids)
        )
        if "\ufffd" not in start:
            answer = "".join(pieces_of(tokenizer, ids[:cut], ids[cut:]))
            assert start + answer == whole
            spaces += answer.startswith(" ")
    assert spaces > 5


def straddling():
    """Each token ends one character and begins the next."""
    ((letters, _),) = pre_tokenizers.ByteLevel(add_prefix_space=False).pre_tokenize_str("你")
    pieces = [letters[0], letters[1:] + letters[0], letters[1:], "a"]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer)


def spelt(content):
    return [5 + byte for byte in content]


@pytest.mark.parametrize(
    ("make", "answer"),
    [
        (byte_fallback, [0] * 200 + [4]),
        (byte_fallback, [999] * 200 + [4]),
        (byte_fallback, [1] * 200 + [4]),
        (byte_fallback, [*spelt(b"\x80" * 200), 4]),
        (byte_fallback, [*spelt(("�" * 70 + "🙂").encode()), 4]),
        (straddling, [0] + [1] * 200 + [2, 3]),
        (straddling, [2] * 200 + [0, 2, 3]),
    ],
    ids=["special", "unknown", "spaces", "bad bytes", "meant", "straddling", "bad byte pairs"],
)
def test_no_run_of_tokens_costs_more_than_its_length(make, answer):
    tokenizer = make()
    counted, whole = Counted(tokenizer), tokenizer.decode([3, *answer], skip_special_tokens=True)
    assert "".join(pieces_of(counted, [3], answer)) == whole[1:]
    assert counted.most <= 16


def test_a_long_text_is_refused_by_its_start():
    counted = Counted(byte_fallback())
    with pytest.raises(ValueError, match=r"15,000,000 characters .* than the 2048 tokens that fit"):
        encode(counted, "ab " * 5_000_000, 2048)
    assert counted.most <= 1 << 16
    sparse = "ab" + "\0" * 300_000 + "ab"  # characters that this one drops
    assert encode(metaspace(), sparse, 10) == metaspace().encode(sparse)


def test_stop_strings_do_not_depend_on_how_the_text_is_cut():
    choices = random.Random(0)
    for _ in range(500):
        text = "".join(choices.choices("abc", k=12))
        stops = tuple("".join(choices.choices("abc", k=choices.randint(2, 4))) for _ in range(2))
        watcher, given, rest, stopped = StopStrings(stops), "", text, False
        while rest and not stopped:
            size = choices.randint(0, 4)
            piece, stopped = watcher.add(rest[:size], may_stop=True)
            given, rest = given + piece, rest[size:]
        heads = (text[:end] for end in range(13) if text[:end].endswith(stops))
        head = next(heads, None)
        assert stopped == (head is not None)
        expected = min(head[: -len(s)] for s in stops if head.endswith(s)) if head else text
        assert given + watcher.held == expected


@pytest.mark.parametrize(
    ("options", "text", "reason"),
    [
        ({}, TEXT, "length"),
        ({"stop_strings": ["🙂\na", "never"]}, "ab 你好,  wörld 🙂", "stop"),
        ({"stop_strings": "ab .!"}, TEXT, "length"),
        ({"stop_strings": "ab"}, "", "stop"),
        ({"stop_strings": "ab", "min_new_tokens": 4}, "ab 你好,  wörld 🙂🙂\n", "stop"),
    ],
)
def test_an_answers_text(monkeypatch, options, text, reason):
    tokenizer = byte_level()
    script = tokenizer.encode(TEXT)
    fake = Fake(
        monkeypatch,
        logits=lambda ids: np.eye(96, dtype=np.float32)[script[len(ids) - 1]],
        tokenizer=tokenizer,
    )
    updates = list(fake.engine.stream(",", max_new_tokens=len(script), **options))
    answer = updates[-1].completion
    assert (answer.text, answer.finish_reason) == (text, reason)
    assert "".join(update.text for update in updates) == text
    assert answer.tokens == [update.token for update in updates] == script[: len(updates)]


@pytest.mark.parametrize(
    ("stops", "text", "count"),
    [
        (None, " ab b a", 7),
        (" a", "", 1),
        ("<s>", " ab", 3),
        ("<s", " ab", 3),
        ("b<s> b", " a", 5),
        ("b<s>!", " ab b a", 7),
        (["<s> a", "never"], " ab b", 7),
    ],
)
def test_stop_strings_see_special_tokens_and_the_first_space(monkeypatch, stops, text, count):
    script = [4, 3, 0, 1, 3, 0, 4]  # " ab<s> b<s> a"
    fake = Fake(
        monkeypatch,
        logits=lambda ids: np.eye(96, dtype=np.float32)[script[len(ids) - 2]],
        tokenizer=byte_fallback(),
    )
    (answer,) = fake.engine.generate([[4, 0]], max_new_tokens=7, stop_strings=stops)
    assert (answer.text, answer.tokens) == (text, script[:count])


@pytest.mark.hub
def test_a_real_model():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    stock = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    engine = Engine(name, dtype=torch.float32, max_batch_tokens=8)
    prompts = ["The capital of France is", "你好,世界。你好,"]
    for text, answer in zip(prompts, engine.generate(prompts, max_new_tokens=5), strict=True):
        assert answer.tokens == alone(stock, engine.tokenizer.encode(text), 5)
        assert answer.text == engine.tokenizer.decode(answer.tokens).rstrip("\ufffd")
