import json
import os
import re
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from fastinf.cli import prompts
from fastinf.engine.paged import PagedModel

GOOD = b'{"prompt": "w1 w2"}'


@pytest.fixture
def answer(command, tmp_path):
    """Runs the command on a file of these lines, and adds the results by their line."""

    def run(lines, *options, end=b"\n"):
        encoded = [line if isinstance(line, bytes) else json.dumps(line).encode() for line in lines]
        (tmp_path / "in.jsonl").write_bytes(end.join(encoded))
        result = command(
            "generate", "decoder", "--input", tmp_path / "in.jsonl", "--max-new-tokens", 5, *options
        )
        found = [json.loads(line) for line in result.stdout.splitlines()]
        result.lines = {record.pop("line"): record for record in found}
        assert len(result.lines) == len(found)
        return result

    return run


def test_each_line_gets_the_answer_of_stock(answer, folders, device):
    tokenizer = AutoTokenizer.from_pretrained(folders["decoder"])
    stock = AutoModelForCausalLM.from_pretrained(folders["decoder"])

    def expected(text, count):
        ids = stock.generate(torch.tensor([tokenizer.encode(text)]), max_new_tokens=count)
        text = tokenizer.decode(ids[0]).removeprefix(text.strip())
        return {"text": text, "finish_reason": "length", "new_tokens": count}

    lines = [
        {"prompt": "w1 w2", "id": "first", "seed": None},
        b" ",
        {"messages": [{"role": "user", "content": "w3"}], "max_new_tokens": 2.0, "id": 7},
        {"prompt": [5, 6, 7], "max_new_tokens": None},
        {"prompt": "w4 " * 35},
    ]
    result = answer(lines, "--device", device, "--dtype", "float32")
    assert result.lines == {
        1: {"id": "first"} | expected("user w1 w2 assistant", 5),
        3: {"id": 7} | expected("user w3 assistant", 2),
        4: expected("w1 w2 w3", 5),
        5: expected("user " + "w4 " * 35 + "assistant", 3),
    }
    assert list(result.lines) == [3, 5, 1, 4]
    assert result.exit_code == 0
    assert result.stderr.startswith("4 answered: 15 tokens in ")
    assert answer([GOOD], "--no-chat").lines == {1: expected("w1 w2", 5)}
    own = [{"role": "system", "content": "w8"}, {"role": "user", "content": "w3"}]
    assert answer([GOOD, {"messages": own}], "--system", "w9").lines == {
        1: expected("w0 w9 user w1 w2 assistant", 5),  # "system" is an unknown word
        2: expected("w0 w8 user w3 assistant", 5),
    }


def test_bad_lines_lose_no_other(answer, monkeypatch):
    monkeypatch.setattr(prompts, "MAX_LINE", 300_000)
    bad = {
        b'{"prompt": "w1"': "bad JSON at column 16",
        b'{"prompt": "caf\xe9"}': "not UTF-8",
        '{"prompt": "w1"}'.encode("utf-16-le"): "not UTF-8",
        b'{"prompt": "\\ud800"}': "lone surrogate",
        b"[" * 200_000: "nests more than 64 deep",
        b'{"messages": [{"role": "user", "content": "w1", "x": %s}]}' % (b"[" * 500 + b"]" * 500): (
            "nests more than 64 deep"
        ),
        b'{"prompt": "' + b"w1 " * 90_000 + b'"}': "the first 65,536 of the prompt's 270,0",
        b'{"prompt": "' + b"w" * 700_000 + b'"}': "longer than 300,000",
        b'"w1"': "expected an object",
        b'{"Prompt": "w1"}': r"either .* found the keys \['Prompt'\]",
        b'{"prompt": "w1", "prompt": "w2"}': "'prompt' is there twice",
        b'{"prompt": "w1", "\\u001b[2J[red]": 1}': r"'\\x1b\[2J\[red\]' is not an option",
        b'{"prompt": "w1", "temperature": NaN}': "temperature is nan",
        b'{"prompt": "w1", "top_k": "5"}': "top_k is '5', expected an integer",
        b'{"prompt": "w1", "id": [1]}': "expected a string or an integer",
        b'{"prompt": null}': "expected text or token ids",
        b'{"prompt": ""}': "the prompt is empty",
        b'{"prompt": [32]}': "the id 32, expected 0 to 31",
        b'{"messages": ["w1"]}': 'a list of {"role"',
        b'{"prompt": "' + b"w1 " * 40 + b'"}': "42 tokens of prompt and 1 new do not fit .* 40",
        b'{"prompt": "w1", "max_new_tokens": 38}': "3 tokens of prompt and 38 new do not fit",
    }
    result = answer([line for one in bad for line in (one, GOOD)])
    good = answer([GOOD]).lines[1]
    for index, message in enumerate(bad.values()):
        assert re.search(message, result.lines[2 * index + 1]["error"])
        assert re.search(f"(?m)^line {2 * index + 1}: .*{message}", result.stderr)
        assert result.lines[2 * index + 2] == good
    assert result.exit_code == 1
    assert f"{len(bad)} answered, {len(bad)} failed" in result.stderr


def test_a_template_that_fails_on_one_line_loses_no_other(answer, folders, tmp_path):
    folder = shutil.copytree(folders["decoder"], tmp_path / "model")
    (folder / "chat_template.jinja").write_text("w{{ 6 // messages[0].n }}")
    lines = [{"messages": [{"role": "user", "content": "", "n": n}]} for n in (0, 2)]
    result = answer(lines, "--config", folder)
    assert "template refuses it: integer division" in result.lines[1]["error"]
    assert result.lines[2]["new_tokens"] == 5


@pytest.mark.parametrize("end", [b"\r\n", b"\r"])
def test_a_file_from_another_system(answer, end):
    expected = answer([GOOD, GOOD]).lines
    assert answer([b"\xef\xbb\xbf" + GOOD, GOOD, b"", b""], end=end).lines == expected


def test_a_seed_repeats_a_run_but_not_an_answer(answer):
    first, again = (answer([GOOD] * 2, "--temperature", 3, "--seed", 1).lines for _ in range(2))
    assert first == again
    assert first[1] != first[2]


def test_an_interrupt_keeps_what_is_done(answer, tmp_path, monkeypatch):
    run, target = PagedModel.run, tmp_path / "out.jsonl"

    def until_a_result_is_on_disk(*args, **options):
        if target.stat().st_size:
            raise KeyboardInterrupt
        return run(*args, **options)

    monkeypatch.setattr(PagedModel, "run", until_a_result_is_on_disk)
    result = answer([GOOD, {"prompt": "w1", "max_new_tokens": 2}], "--output", target)
    assert (result.exit_code, result.stdout) == (130, "")
    assert result.stderr.startswith("interrupted after 1 answered")
    assert json.loads(target.read_text())["line"] == 2


def test_no_file_is_written_over(answer, tmp_path):
    source, linked, earlier = (tmp_path / name for name in ("in.jsonl", "link", "earlier"))
    source.touch()
    os.link(source, linked)
    earlier.write_text("results")
    for target in (source, linked):
        assert "the results would go into" in answer([GOOD], "--output", target).stderr
    assert "is not empty" in answer([GOOD], "--output", earlier).stderr
    assert (source.read_bytes(), earlier.read_text()) == (GOOD, "results")


def test_the_cache_has_a_flag(answer):
    result = answer([{"prompt": "w1 " * 33}, GOOD], "--cache-gib", 2**-16)
    assert "the cache, which holds 32 (see --cache-gib)" in result.lines[1]["error"]
    assert result.lines[2]["new_tokens"] == 5
    assert "so raise --cache-gib" in answer([GOOD], "--cache-gib", 1e-6).stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "either a PROMPT or --input"),
        (["w1", "--input", __file__], "either a PROMPT or --input"),
        (["w1", "--output", "out"], "go with --input"),
        (["--input", "/no/such/file"], "--input is /no/such/file, which is not a file"),
        (["--input", __file__, "--output", "/no/such/file"], "a folder that exists"),
        (["w1", "--tp-size", 2], "torchrun --standalone --nproc-per-node 2"),
    ],
)
def test_bad_flags(command, options, message):
    result = command("generate", "decoder", *options)
    assert result.exit_code
    assert message in " ".join(re.sub(r"\x1b\[[\d;]*m", "", result.stderr).split())
