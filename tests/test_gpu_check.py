"""ci/gpu-check: whole on the simulated device, and its bookkeeping on a stand-in for torch."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import pytest

from benchmarks.models import TARGETS

ROOT = Path(__file__).parents[1]

# Importing the real one takes seconds, in each of many processes.
TORCH = """
from types import SimpleNamespace

__version__ = "0+stand.in"
cuda = SimpleNamespace(
    is_available=lambda: {gpu},
    get_device_name=lambda: "Stand-in",
    get_device_capability=lambda: (9, 0),
)
"""


def write(path, text):
    path.write_text(dedent(text))
    path.chmod(0o755)
    return path


def gpu_check(*arguments):
    command = [sys.executable, ROOT / "ci/gpu-check", *arguments]
    return subprocess.run(list(map(str, command)), capture_output=True, text=True)


def verdicts(report):
    pattern = r"^(\w+): (passed|skipped|FAILED and out of time|FAILED|out of time)"
    return dict(re.findall(pattern, report, re.MULTILINE))


@pytest.fixture(autouse=True)
def _conftest(tmp_path):
    """What the script asks of tests/conftest.py, for the tests that are written here."""
    write(
        tmp_path / "conftest.py",
        """
        def pytest_addoption(parser):
            parser.addoption("--gpu-cases", action="store_true")

        def pytest_configure(config):
            config.addinivalue_line("markers", "simulated")
        """,
    )


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    """The script sees a GPU only if it keeps the caller's PYTHONPATH, which here is relative."""
    (tmp_path / "site").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", "site")
    return write(tmp_path / "site/torch.py", TORCH.format(gpu=True))


@pytest.mark.simulated
def test_the_script_on_the_simulated_device(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # other tests have the other cores
    tests = write(
        tmp_path / "test_fault.py",
        """
        import contextlib, pytest, simulated, torch
        from fastinf import ops

        @pytest.mark.parametrize("turn", ["before", "faulty", "after"])
        def test_case(turn):
            x = torch.ones(2, 64, device="cuda")
            if turn == "faulty":
                simulated.plant_for_good("norm", "trap")
            with contextlib.suppress(RuntimeError):  # a real GPU tells of a fault only later
                ops.rms_norm(x)
        """,
    )
    out = tmp_path / "out"
    stages = ["build", "model", "test", "bench", "tune", "sanitize"]
    options = ["--out", out, "--tests", tests, "--workers", 1, "--timeout", 500, "--budget", 3000]
    # These cases differ from others in their sizes alone, and serving has tests of its own.
    alike = "1B, batch 1[,6]|1B, batch 64|1B, prefill|8B, batch 16,|Qwen|padding$"
    alike += "|1B, as|1B, .*adapters|int8, adapters|Q8_0"
    selection = ["--only", "models", "kernels", "features", "--match", f"^(?!.*({alike}))"]
    run = gpu_check(*stages, *options, "--", *selection)

    report = (out / "report.md").read_text()
    assert (run.returncode, run.stdout) == (1, report), run.stderr
    assert "This device is simulated" in report
    assert verdicts(report) == {
        **dict.fromkeys(["build", "memcheck", "racecheck"], "skipped"),
        **dict.fromkeys(["model", "bench", "tune"], "passed"),
        "test": "FAILED",
    }, report
    assert "3 of 3 cases done, 1 failed, 2 passed" in report
    assert re.search(r"FAILED .*test_case\[faulty\]\n.*cudaErrorIllegalAddress", report)

    results = json.loads((out / "benchmark.json").read_text())["results"]
    assert all(f"| {result['group']}: {result['name']} |" in report for result in results)
    assert {result["group"] for result in results} == {
        *("norm", "linear", "dequantize", "experts", "generate", "forward", "start"),
        *("decode attention", "append attention", "prefill attention"),
        *("GGUF", "adapters", "drafts"),
    }
    models = [result for result in results if result["group"] in ("generate", "forward")]
    targets = {result["name"]: result["targets"] for result in models if result["targets"]}
    assert targets == {name: target for name, target in TARGETS.items() if "compile" not in name}
    assert (out / "benchmark.png").read_bytes().startswith(b"\x89PNG")


def test_tests_that_hang_or_kill_their_workers_cost_no_others(stand_in, tmp_path):
    tests = write(
        tmp_path / "test_bad.py",
        """
        import ctypes, os, pytest

        def test_that_hangs():
            ctypes.PyDLL(None).sleep(600)  # with the GIL held

        @pytest.mark.parametrize("case", range(5))
        def test_that_dies(case):
            os._exit(1)

        @pytest.mark.parametrize("case", range(8))
        def test_that_fails(case):
            raise ValueError(f"wrong in case {case}")

        def test_that_passes():
            pass
        """,
    )
    run = gpu_check("test", "--out", "out", "--tests", tests, "--workers", 1, "--timeout", 3)
    assert run.returncode == 1, run.stderr
    assert "15 of 15 cases done, 12 failed, 1 passed, 2 skipped" in run.stdout
    failures = re.findall(r"^FAILED .*::test_that_(.*)\n +(.*)", run.stdout, re.MULTILINE)
    assert failures == [
        ("hangs", "It ran past the limit of 3 s. The log has its stack."),
        *((f"dies[{case}]", "Its worker died.") for case in range(3)),
        *((f"fails[{case}]", f"ValueError: wrong in case {case}") for case in range(6)),
    ]
    log = (tmp_path / "out/gpu-check.log").read_text()
    assert "in test_that_hangs" in log
    assert "wrong in case 7" in log


def test_a_later_call_goes_on_where_the_budget_ended(stand_in, tmp_path, monkeypatch):
    tests = write(
        tmp_path / "test_slow.py",
        f"""
        import fcntl, os, pytest, time

        @pytest.mark.parametrize("case", range(3))
        def test_case(case):
            with open("{tmp_path}/done", "a") as done:
                fcntl.flock(done, fcntl.LOCK_EX | fcntl.LOCK_NB)  # the first call's worker is gone
                if case == 1 and "HURRY" not in os.environ:
                    time.sleep(600)
                done.write(str(case))
        """,
    )
    first = gpu_check("test", "--out", "out", "--tests", tests, "--workers", 1, "--budget", 5)
    assert (first.returncode, verdicts(first.stdout)) == (3, {"test": "out of time"}), first.stderr

    monkeypatch.setenv("HURRY", "1")
    command = shlex.split(first.stdout.partition("Not finished: test. To go on:")[2])
    second = gpu_check(*command[1:], "--budget", 500)
    assert (second.returncode, verdicts(second.stdout)) == (0, {"test": "passed"}), second.stdout
    assert (tmp_path / "done").read_text() == "012"
    assert (tmp_path / "out/report.md").read_text() == first.stdout + second.stdout


def test_a_sanitizer_s_finding_fails_a_stage_that_the_budget_ends(stand_in, tmp_path, monkeypatch):
    finding = "========= Error: Race reported between Write access at norm.cu:12"
    write(tmp_path / "compute-sanitizer", f"#!/bin/sh\necho '..s{finding}'\nsleep 600\n")
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    run = gpu_check("sanitize", "ranks", "--out", "out", "--budget", 4)
    assert (run.returncode, verdicts(run.stdout)) == (1, {"memcheck": "FAILED and out of time"})
    assert finding in run.stdout.splitlines()
    assert "    ci/gpu-check memcheck:0 racecheck ranks --out" in run.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "torch sees no GPU, which probes needs"),
        (["tset"], "tset is no stage: expected one of build, probes"),
        (["probes:3"], "a number of cases may follow only test, bench"),
        (["test:-1"], "a number of cases may follow only test, bench"),
        (["--budget", "0"], "0 is not a positive number"),
    ],
)
def test_a_call_that_cannot_work_is_refused_before_it_writes(stand_in, arguments, message):
    write(stand_in, TORCH.format(gpu=False))
    run = gpu_check("--out", "out", *arguments)
    assert run.returncode == 2
    assert message in run.stderr
    assert not Path("out").exists()
