import random

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from engine.rigs import Fake, alone
from fastinf.engine.text import Detokenizer, StopStrings, decoder_of
from fastinf.serving import Engine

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


@pytest.mark.parametrize("make", [byte_level, byte_fallback])
def test_pieces_are_whole_characters_and_add_up(make):
    tokenizer, choices = make(), random.Random(0)
    for _ in range(50):
        text, windows = "".join(choices.choices(TEXT, k=60)), []
        ids = tokenizer.encode(text)
        for _ in range(5):
            ids.insert(choices.randrange(len(ids)), tokenizer.bos_token_id)
        detokenizer = Detokenizer(decoder_of(tokenizer))
        pieces = [
            (detokenizer.add(token), windows.append(len(detokenizer._window))) for token in ids
        ]
        assert "".join(piece for piece, _ in pieces) == text
        assert max(windows) < 20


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


@pytest.mark.hub
def test_a_real_model():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    stock = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    engine = Engine(name, dtype=torch.float32, max_batch_tokens=8)
    prompts = ["The capital of France is", "你好,世界。你好,"]
    for text, answer in zip(prompts, engine.generate(prompts, max_new_tokens=5), strict=True):
        assert answer.tokens == alone(stock, engine.tokenizer.encode(text), 5)
        assert answer.text == engine.tokenizer.decode(answer.tokens).rstrip("\ufffd")
