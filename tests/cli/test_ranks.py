"""The commands under --tp-size, in processes that have already joined a group."""

import json

import pytest
from parallel.pool import Pool
from typer.testing import CliRunner

from fastinf.cli.main import app


def _invoke(group, arguments):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    return result.exit_code, result.stdout, result.stderr


@pytest.fixture(scope="module")
def on_two_ranks():
    """Gives the first rank's output, once the second is seen to have been silent."""
    pool = Pool(2)

    def run(*arguments):
        arguments = [*map(str, arguments), "--tp-size", "2", "--device", "cpu"]
        (status, out, messages), second = pool.run(2, _invoke, arguments)
        assert (status, second) == (0, (0, "", "")), messages
        return out

    yield run
    pool.close()


def test_a_prompt_and_a_file(on_two_ranks, command, folders, tmp_path):
    one = command("generate", "decoder", "w1 w2", "--device", "cpu").stdout
    assert on_two_ranks("generate", folders["decoder"], "w1 w2") == one

    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text('{"prompt": "w1 w2"}\n{"prompt": "w3", "temperature": 2}\n')
    on_two_ranks("generate", folders["decoder"], "--input", source, "--output", target)
    texts = {r["line"]: r["text"] for r in map(json.loads, target.read_text().splitlines())}
    assert sorted(texts) == [1, 2]
    assert texts[1].replace("\x1b", "") + "\n" == one


def test_convert(on_two_ranks, command, folders, tmp_path):
    assert "in float32 for 2 ranks to" in on_two_ranks("convert", folders["decoder"], tmp_path)
    one = command("generate", "decoder", "w1 w2", "--device", "cpu").stdout
    assert on_two_ranks("generate", tmp_path, "w1 w2") == one
