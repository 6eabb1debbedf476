import re

import pytest
import torch
from engine.test_text import byte_fallback
from transformers import AutoModelForCausalLM, AutoTokenizer

import fastinf
from fastinf.cli import generate, terminal
from fastinf.cli.generate import TimedStreamer
from fastinf.hf import surgery


@pytest.mark.parametrize(
    ("option", "text"),
    [
        ("--chat", "user w1 w2 assistant"),
        ("--no-chat", "w1 w2"),
        ("--system=w3", "system w3 user w1 w2 assistant"),
    ],
)
def test_streams_the_answer_of_stock(command, folders, device, monkeypatch, option, text):
    replaced, replace = [], surgery.activate

    def spy(*args, **options):
        replaced.append(replace(*args, **options))
        return replaced[0]

    monkeypatch.setattr(surgery, "activate", spy)
    place = ("--device", device, "--dtype", "float32")
    result = command("generate", "decoder", "w1 w2", option, "--max-new-tokens", 12, *place)
    tokenizer = AutoTokenizer.from_pretrained(folders["decoder"])
    ids = torch.tensor([tokenizer.encode(text)])
    output = AutoModelForCausalLM.from_pretrained(folders["decoder"]).generate(
        ids, max_new_tokens=12
    )
    answer = tokenizer.decode(output[0]).removeprefix(tokenizer.decode(ids[0]))
    assert result.stdout == answer.replace("\x1b", "") + "\n"
    assert re.search(r"12 tokens: the first in .* s, then .* tokens/s \(float32, ", result.stderr)
    record = fastinf.explain(replaced[0])
    assert record.fused_calls > 0 == record.fallback_calls


def test_a_seed_repeats_a_sample(command):
    def sample(seed):
        return command("generate", "decoder", "w1", "--temperature", 3, "--seed", seed).stdout

    assert sample(1) == sample(1) != sample(2)


def test_a_tiny_nucleus_is_the_likeliest_token(command):
    sampled = command("generate", "decoder", "w1", "--temperature", 3, "--top-p", 1e-6)
    assert sampled.stdout == command("generate", "decoder", "w1").stdout


def test_a_prompt_from_standard_input(command, monkeypatch):
    prompts, encode = [], generate.encode
    monkeypatch.setattr(generate, "encode", lambda *a: prompts.append(a[1]) or encode(*a))
    piped = command("generate", "decoder", stdin="w1\r\nw2\r\n".encode("utf-8-sig"))
    assert piped.stdout == command("generate", "decoder", "w1\nw2", stdin="w3").stdout
    assert prompts == ["w1\nw2"] * 2


@pytest.mark.parametrize(
    ("options", "stdin", "status", "message"),
    [
        ([], "w1".encode("utf-16-le"), 1, "not UTF-8"),
        ([], "é".encode("latin-1"), 1, "not UTF-8"),
        ([], "w1 " * 30, 1, "longer than 64 bytes"),
        ([], "\n", 2, "pipe a prompt in"),
        (["--tp-size", 2], "w1", 2, "cannot share standard input"),
        (["--top-p", 0.5], "w1", 2, "give a --temperature"),
        (["--top-p", 0, "--temperature", 1], "w1", 2, "expected above 0"),
        (["--system", "w3", "--no-chat"], "w1", 2, "needs the chat template"),
    ],
)
def test_refusals_before_loading(command, monkeypatch, options, stdin, status, message):
    monkeypatch.setattr(terminal, "MAX_BYTES", 64)
    result = command("generate", "decoder", *options, stdin=stdin)
    assert result.exit_code == status
    assert message in " ".join(re.sub(r"\x1b\[[\d;]*m|│", "", result.stderr).split())


@pytest.mark.parametrize(("words", "summary"), [(30, "10 tokens: "), (39, "1 token: ")])
def test_stops_at_the_last_position(command, words, summary):
    result = command("generate", "decoder", "w1 " * words, "--no-chat", "--dtype", "bfloat16")
    assert summary in result.stderr
    assert "(bfloat16, " in result.stderr


def test_the_answer_is_only_text(folders, capsys):
    streamer = TimedStreamer(AutoTokenizer.from_pretrained(folders["decoder"]))
    for ids in ([[5]], [0], [1]):
        streamer.put(torch.tensor(ids))
    streamer.end()
    assert capsys.readouterr().out == " [bold] [2Jred\n"


def test_the_answer_keeps_its_first_space(capsys):
    tokenizer = byte_fallback()
    streamer, ids = TimedStreamer(tokenizer), torch.tensor(tokenizer.encode("b a é"))
    for tokens in (ids[None, :2], *ids[2:, None]):
        streamer.put(tokens)
    assert capsys.readouterr().out == " a é"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["encoder", "w1"], "BertModel does not generate text"),
        (["unsupported", "w1"], "(?i)mamba"),
        (["decoder", "", "--no-chat"], "the prompt is empty"),
        (["decoder", "w1 " * 40, "--no-chat"], "41 tokens do not fit the model's 40 positions"),
        (["decoder", "w1", "--device", "tpu"], "--device is 'tpu', expected auto, cpu, cuda"),
        (["decoder", "w1", "--device", "cuda:99"], r"--device is cuda:99, but torch sees \d+ GPUs"),
        (["/no/such/folder", "w1"], "/no/such/folder"),
        (["base", "w1", "--system", "w2"], "no chat template, and so no place for --system"),
    ],
    ids=["encoder", "unsupported", "empty", "long", "device", "gpu", "folder", "system"],
)
def test_errors_are_messages(command, arguments, message):
    result = command("generate", *arguments)
    assert (result.exit_code, result.stdout) == (1, "")
    assert re.search(message, result.stderr.partition("error: ")[2])
