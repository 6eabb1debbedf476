"""The quality, CPU and offline benchmarks at toy sizes, without the optional peers."""

import json
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers as hf

import fastinf
from benchmarks import cosine, offline, quality, sampling, sources
from benchmarks.contenders.agreement import Judge
from benchmarks.contenders.base import Entry, Reply, Request, Setup
from benchmarks.contenders.huggingface import Fastinf, Stock
from benchmarks.contenders.process import Contender, Failed
from benchmarks.cpu import __main__ as cpu
from benchmarks.cpu.report import Comparison
from benchmarks.cpu.rows import FASTINF, ROWS
from benchmarks.cpu.turns import Arena, Timing
from benchmarks.text import SOURCES, passages


@pytest.fixture(scope="module")
def setup(tmp_path_factory):
    cache = tmp_path_factory.mktemp("models")
    return Setup(sources.toy_decoder(cache), "float32", 1, cache)


@pytest.fixture
def run(setup, tmp_path, capsys):
    def run(main, name, *options):
        main(["--toy", "--cache", str(setup.cache), "--out", str(tmp_path), *options])
        lines = capsys.readouterr().out.splitlines()
        assert max(len(line) for line in lines if str(setup.cache) not in line) <= 80
        return json.loads(Path(tmp_path, f"{name}.json").read_text())

    return run


def test_quality(run):
    results = run(quality.main, "quality")["results"]
    divergence = {label: row["code"]["divergence"] for label, row in results.items()}
    assert 0 == divergence["float32"] < divergence["int8"] < divergence["int4"] < 1
    assert divergence["int4"] != divergence["int4, plain rounding"]
    assert 0 < divergence["int8 KV cache"] < divergence["int4"]


def test_cosine(run):
    found = run(cosine.main, "cosine", "--no-peer")["fastinf"]
    assert 0.999 < found["least"] < found["mean"] < 1


def test_sampling(capsys):
    sampling.main(["--toy", "--turns", "1"])
    printed = capsys.readouterr().out
    assert (printed.count("x greedy"), printed.count("target")) == (9, 6)


def test_cpu(run, tmp_path):
    parts = ["batch-fp32", "bert-singly", "overhead", "memory", "1b-load", "qwen3.5"]
    parts += ["adapters", "drafts"]
    options = ["--only", *parts, "--peers", "stock", "--turns", "2", "--threads"]
    document = run(cpu.main, "cpu", *options, str(torch.get_num_threads()))
    assert [row["key"] for row in document["rows"]] == parts[:2]
    for row in document["rows"]:
        turns = {timing["name"]: len(timing["seconds"]) for timing in row["timings"]}
        assert turns == {"fastinf": 2, "stock": 2}
    assert all(0 < step["python"] < step["step"] for step in document["decode_step"].values())
    short, long = document["attention_bytes"].values()
    assert short < long < 11 * short
    assert [len(seconds) for seconds in document["loads"].values()] == [2, 2]
    half, full = (step["bytes"] for step in document["qwen3.5"].values())
    assert half < full < 2 * half  # a recurrent state is float32 in both
    assert [each["group"] for each in document["features"]] == ["adapters"] * 4 + ["drafts"] * 6
    assert (tmp_path / "cpu.png").read_bytes().startswith(b"\x89PNG")


def test_a_prefilled_row_repeats_its_answer_and_a_reader_gives_shares(setup):
    peer, prompts = Fastinf(setup), [list(range(40, 72))]
    assert peer.resume(prompts, 4) == peer.resume(prompts, 4) == Stock(setup).generate(prompts, 4)
    row = replace(ROWS[0], new_tokens=4, prefilled=True)
    with (
        closing(Arena(setup, pytest.fail, 0)) as arena,
        closing(Contender(Entry("memory", "memory:Reader", {"megabytes": 1}), setup)) as reader,
    ):
        [timing] = arena.compare(row, [FASTINF], 2, reader)
    assert [share > 0 for share in timing.bandwidth_shares] == [True, True]


def test_a_missing_and_a_failing_peer_are_named(setup):
    peers = [Entry("Absent", "absent:Peer"), Entry("Broken", "huggingface:Stock", {"what": 1})]
    notes = []
    arena = Arena(setup, notes.append, 0)
    timings = arena.compare(ROWS[0], [FASTINF, *peers], 1)
    arena.close()
    assert [timing.name for timing in timings] == ["fastinf"]
    assert [note.split(":")[0] for note in notes] == ["Absent is missing", "Broken (what=1) failed"]


def test_a_wrong_conversion_is_no_peer(setup):
    peer, judge, prompts = Stock(setup), Judge(setup), [list(range(40, 72))]
    assert judge.check_tokens(FASTINF, prompts, peer.generate(prompts, 16)) < 1e-4
    for layer in peer.model.model.layers:
        layer.self_attn.q_proj.weight.data = layer.self_attn.q_proj.weight.data.roll(1, 0)
    with pytest.raises(Failed, match="Rolled disagrees with stock"):
        judge.check_tokens(Entry("Rolled", ""), prompts, peer.generate(prompts, 16))


def test_the_ratio_is_to_the_best_peer():
    seconds = [("fastinf", [1, 2, 9]), ("a", [5, 6, 7]), ("a", [1]), ("b", [7, 7, 7])]
    found = Comparison(ROWS[0], [Timing(name, {}, 0, each) for name, each in seconds])
    assert (found.ratios, found.ratio) == ([5, 3, 7 / 9], 3)


def test_offline(run, device):
    peers = {"stock": "stock generate"}
    if device.type == "cpu":  # on a GPU it looks for flash attention, which may not be there
        peers["continuous"] = "continuous batching"
    options = ["--device", device.type, "--only", *peers, "scaling"]
    document = run(offline.main, "offline", *options, "--threads", "1")
    assert document["notes"] == []
    names = [each["name"] for each in document["runs"]]
    assert names == ["fastinf", "fastinf", *peers.values()]
    assert len({each["new_tokens"] for each in document["runs"]}) == 1
    few, many = document["scaling"]
    assert many["new_tokens"] == 10 * few["new_tokens"]
    assert 0 < many["scheduling"] < 1


def test_offline_counts_from_the_start_and_only_what_was_asked():
    requests = [Request([1, 2, 3], 2), Request([4], 2)]
    run = offline.summarize(
        FASTINF, requests, [Reply([0, 0], [11, 12]), Reply([0, 0], [13, 14])], 10
    )
    assert (run.seconds, run.first_token_median, run.gap_95th, run.cost) == (4, 2, 1, 0.5)
    with pytest.raises(Failed, match="made 1 tokens, not 2"):
        offline.summarize(FASTINF, requests, [Reply([0], [11])] * 2, 10)


@pytest.mark.hub
@torch.no_grad()
def test_a_real_model_stays_close_when_quantised():
    tokenizer = hf.AutoTokenizer.from_pretrained(sources.SMOLLM)
    texts = torch.cat([passages(tokenizer, kind, 128)[:1] for kind in SOURCES])
    model = hf.AutoModelForCausalLM.from_pretrained(sources.SMOLLM, dtype=torch.float32)
    exact = list(quality.log_probabilities(model, texts))
    fastinf.replace(model, quantize="int4", strict=True)
    found = quality.judge(texts, exact, quality.log_probabilities(model, texts))
    # It is 0.15 on the text of Python 3.11. The smaller model loses more than the 360M one.
    assert found.divergence < 0.2
