"""The GPU benchmark at toy sizes, so that no time on a GPU goes on its bugs.

tests/test_gpu_check.py runs its cases on the simulated device.
"""

import json
import os
import time

import pytest

import fastinf
from benchmarks import __main__ as command
from benchmarks import features
from benchmarks.models import TARGETS
from benchmarks.report import Report, format_row
from benchmarks.timing import COPY, Case, Clock, Result
from benchmarks.worker import CaseFailed, Worker

MACHINE = {"device": "A", "torch": "1", "transformers": "2", "toy": False}
MACHINE |= {"copy_bandwidth": 1000, "gemm_rate": 1}


def cases_for(monkeypatch, *arguments):
    monkeypatch.setattr("sys.argv", ["benchmarks", "--list", *arguments])
    return [case.name for case in command.parse_arguments().cases]


def test_the_cases_with_targets_come_first(monkeypatch):
    names = cases_for(monkeypatch)
    assert set(names[: len(TARGETS)]) == set(TARGETS)
    assert len(set(names)) == len(names)
    assert [name for name in names if "compile" in name] == ["Llama-3.2-1B, batch 1, torch.compile"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--match", "nothing"], "select no case"), (["--skip", "999"], "--skip is 999, expected 0")],
)
def test_a_selection_of_nothing_is_refused(monkeypatch, capsys, arguments, message):
    with pytest.raises(SystemExit):
        cases_for(monkeypatch, *arguments)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("targets", "toy", "cell"),
    [
        ({COPY: 0.8}, False, "80% of copy: met"),
        ({COPY: 0.88}, False, "88% of copy: MISSED"),
        ({"bf16": 1.7}, False, "bf16 1.7x: met"),
        ({"bf16": 2.4}, False, "bf16 2.4x: MISSED"),
        ({"bf16": 2.4}, True, "bf16 2.4x"),
    ],
)
def test_a_row_shows_its_target(targets, toy, cell):
    result = Result("generate", "A", 2.0, {"bf16": 4.0}, bytes=1700, targets=targets)
    row = format_row(MACHINE | {"toy": toy}, result)
    assert row == f"| generate: A | 2000.00 ms | 85.0% of copy | bf16 2.00x | {cell} |"


def test_results_are_saved_as_they_come_and_a_later_run_adds_to_them(tmp_path):
    def saved():
        document = json.loads((tmp_path / "benchmark.json").read_text())
        return [r["name"] for r in document["results"]], document["finished"], document["failures"]

    report = Report(tmp_path, MACHINE, cases=3, finished=0)
    report.add(Result("norm", "first", 1.0))
    assert saved() == (["first"], 0, {})
    report.finish_case("one", None)
    report.finish_case("two", "no memory")
    Report(tmp_path, MACHINE, cases=3, finished=2).add(Result("norm", "third", 1.0))
    assert saved() == (["first", "third"], 2, {"two": "no memory"})
    Report(tmp_path, MACHINE, cases=3, finished=0)
    assert saved() == ([], 0, {})


@pytest.mark.parametrize(
    ("kind", "encodings"), [("Q8_0", "int8_grouped"), ("Q4_K_M", "int4_fp16 and int8_grouped")]
)
def test_a_gguf_row_times_the_encodings_of_its_file(monkeypatch, kind, encodings):
    models, replace = [], fastinf.replace
    monkeypatch.setattr(
        fastinf, "replace", lambda model, **own: models.append(replace(model, **own))
    )
    assert len(list(features._as_gguf(Clock(toy=True), "Llama-3.2-1B", kind))) == 2
    assert f", {encodings} weights" in str(fastinf.explain(models[0]).replaced)


def crash(clock):
    yield "before"
    os._exit(7)


def hang(clock):
    time.sleep(600)


def test_a_case_that_kills_its_process_keeps_its_earlier_results():
    results = Worker(toy=True, timeout=300).run(Case.of(crash))
    assert next(results) == "before"
    with pytest.raises(CaseFailed, match="ended with status 7"):
        next(results)


def test_a_case_that_hangs_is_killed():
    with pytest.raises(CaseFailed, match=r"past the limit of 0\.1 s"):
        list(Worker(toy=True, timeout=0.1).run(Case.of(hang)))
