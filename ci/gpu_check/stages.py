"""What each stage of ci/gpu-check runs, and what it makes of the result."""

import json
import os
import re
import shutil
import sys
import tempfile
from argparse import Namespace
from dataclasses import dataclass, replace
from pathlib import Path

from ci.gpu_check.machine import Machine
from ci.gpu_check.session import ROOT, Session

# The most telling first. `ranks` needs two GPUs, and runs only when it is named.
DEFAULT = ("build", "probes", "model", "decode", "test", "bench", "tune", "memcheck", "racecheck")
NAMES = (*DEFAULT, "ranks")
ALIASES = {"sanitize": ("memcheck", "racecheck")}
# These count their cases, and can start after any number of them.
RESUMABLE = ("test", "bench", "memcheck", "racecheck")
NEED_A_GPU = ("probes", "model", "test", "memcheck", "racecheck")
# What the simulated device lacks for these.
NEED_HARDWARE = {
    "build": "runs the PTX that `make simulated` extracted",
    "memcheck": "has no compute-sanitizer",
    "racecheck": "has no compute-sanitizer",
    "ranks": "has no NCCL",
}

SITE = ROOT / "build/gpu-site"
PYTHON = sys.executable
# With less time than this, the table would have too many gaps to commit.
MIN_TUNE_SECONDS = 240
# The tuner looks at its clock only between thresholds, and prints its table last.
TUNE_MARGIN_SECONDS = 45
SANITIZER_SLOWDOWN = 3
# An error, a race, or the place in a kernel of either.
SANITIZER_FINDING = re.compile(r"=========\s+(Error|Invalid|at )|Race reported")


@dataclass(frozen=True)
class Outcome:
    failed: bool = False
    stopped_at: int | None = None  # how many cases were done, if the budget ended the stage
    note: str = ""
    explained: bool = False  # whether the report already says why the stage failed


class Stages:
    """A method for each stage. Those of RESUMABLE take the number of cases to leave out."""

    def __init__(self, session: Session, machine: Machine, options: Namespace) -> None:
        self._session, self._machine, self._options = session, machine, options
        self._toy = ["--toy"] if options.toy or machine.simulated else []

    def build(self) -> Outcome:
        shutil.rmtree(SITE, ignore_errors=True)
        own = f"{self._machine.capability}-real" if self._machine.gpu else "native"
        return self._script(
            *("-m", "pip", "install", "-v", "--no-build-isolation", "--no-deps", "--no-index"),
            *("--target", SITE, "-C", "build-dir=build/gpu-build", "."),
            report="(Successfully installed.*)",
            limit=float("inf"),
            env={
                "CUDAARCHS": os.environ.get("CUDAARCHS") or own,
                "FASTINF_CUDA": "ON",
                "FASTINF_FORBID_SPILLS": os.environ.get("FASTINF_FORBID_SPILLS", "ON"),
                "FASTINF_LINEINFO": "ON",
            },
        )

    def probes(self) -> Outcome:
        """`fastinf-report`, of the fastinf that the other stages import."""
        return self._script("-c", "from fastinf.cli.report import app; app()")

    def model(self) -> Outcome:
        return self._script("-m", "ci.gpu_check.tiny_model")

    def decode(self) -> Outcome:
        options = ["--match", "^Llama-3.2-1B, batch 1$", "--timeout", str(self._options.timeout)]
        with tempfile.TemporaryDirectory() as out:
            outcome = self._benchmark(Path(out), 0, *options)
        return replace(outcome, note="")

    def test(self, skip: int) -> Outcome:
        marks = "not hub and not simulated" + " and not large" * bool(self._toy)
        return self._pytest([], "tests", ["-m", marks], skip, self._options.timeout)

    def bench(self, skip: int) -> Outcome:
        options = ["--no-compile"] * self._machine.simulated + self._options.benchmark_options
        return self._benchmark(self._options.out, skip, *options)

    def tune(self) -> Outcome:
        left = self._session.seconds_left
        if not self._toy and left < min(MIN_TUNE_SECONDS, self._options.budget / 2):
            return Outcome(stopped_at=0, note=f"{left:.0f} s are too few to start")
        budget = max(int(left - TUNE_MARGIN_SECONDS), 1)
        options = ["--out", self._options.out, "--budget", budget, *self._toy]
        outcome = self._script("-m", "benchmarks.tune", *options, limit=float("inf"))
        cut_short = any(line.startswith("The budget ended") for line in self._session.reported)
        return replace(outcome, stopped_at=0) if cut_short else outcome

    def memcheck(self, skip: int) -> Outcome:
        # Tests make calls that must fail, and every call's status is checked anyway.
        return self._sanitize(skip, "memcheck", "--report-api-errors", "no")

    def racecheck(self, skip: int) -> Outcome:
        return self._sanitize(skip, "racecheck")

    def ranks(self) -> Outcome:
        launch = ("-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 2)
        return self._script(*launch, "ci/gpu_check/two_ranks.py")

    def _script(
        self,
        *arguments: object,
        report: str = "(.*)",
        limit: float | None = None,
        env: dict[str, str] | None = None,
    ) -> Outcome:
        """Runs Python, by default for no longer than a test may take."""
        limit = limit or self._options.timeout
        self._session.say("```")
        status = self._session.run(PYTHON, *arguments, report=report, limit=limit, env=env)
        self._session.say("```")
        if status is not None:
            return Outcome(failed=status != 0)
        if self._session.seconds_left:
            return Outcome(failed=True, note=f"it ran past the limit of {limit:g} s")
        return Outcome(stopped_at=0)

    def _benchmark(self, out: Path, skip: int, *options: str) -> Outcome:
        results = out / "benchmark.json"
        if not skip:
            results.unlink(missing_ok=True)
        arguments = ["--out", out, "--skip", skip, *self._toy, *options]
        status = self._session.run(PYTHON, "-m", "benchmarks", *arguments)
        if not results.exists():
            return _unstarted(status, skip)
        progress = json.loads(results.read_text())
        return _counted(status, progress, failures=len(progress["failures"]))

    def _sanitize(self, skip: int, tool: str, *options: str) -> Outcome:
        if not shutil.which("compute-sanitizer"):
            return Outcome(failed=True, note="compute-sanitizer is not on PATH", explained=True)
        sanitizer = ["compute-sanitizer", "--tool", tool, *options, "--target-processes", "all"]
        sanitizer += ["--kernel-name", "kernel_substring=fastinf", "--show-backtrace", "device"]
        sanitizer += ["--print-limit", "10", "--error-exitcode", "1", "--launch-timeout", "0"]
        outcome = self._pytest(
            sanitizer,
            "tests/ops",
            # float16 touches what bfloat16 does, and torch cannot capture without its allocator.
            ["-m", "not large", "-k", "not fp16 and not test_graphs"],
            skip,
            SANITIZER_SLOWDOWN * self._options.timeout,
            # Without torch's caching allocator, every tensor has bounds of its own.
            PYTORCH_NO_CUDA_MEMORY_CACHING="1",
        )
        # A run that the budget ends has no exit status to tell of them.
        findings = any(map(SANITIZER_FINDING.search, self._session.reported))
        return replace(outcome, failed=outcome.failed or findings)

    def _pytest(
        self,
        wrapper: list[str],
        folder: str,
        selection: list[str],
        skip: int,
        timeout: float,
        **env: str,
    ) -> Outcome:
        with tempfile.TemporaryDirectory() as scratch:
            file = Path(scratch, "progress.json")
            self._session.say("```")
            status = self._session.run(
                *(*wrapper, PYTHON, "-m", "pytest", "-c", "pyproject.toml", "-q", "--tb=short"),
                *("--disable-plugin-autoload", "-p", "xdist", "-p", "no:cacheprovider"),
                *("-n", self._options.workers, "--maxschedchunk=1", "--max-worker-restart=100"),
                *("-p", "ci.gpu_check.pytest_plugin", f"--progress-file={file}", "--no-summary"),
                *(f"--skip-first={skip}", f"--time-limit={timeout}", "--gpu-cases", *selection),
                *("--ignore=tests/cuda", "--ignore=tests/simulated"),
                *(self._options.tests or [folder]),
                # The sanitizer's lines may follow pytest's marks of progress.
                report=r"gpu-check: (.*)|[.sxXFE]*(========= +\S.*)",
                env=env,
            )
            self._session.say("```")
            if not file.exists():
                return _unstarted(status, skip)
            progress = json.loads(file.read_text())
        counts = [f"{count} {name}" for name, count in sorted(progress["outcomes"].items())]
        return _counted(status, progress, progress["outcomes"].get("failed", 0), *counts)


def _unstarted(status: int | None, skip: int) -> Outcome:
    return Outcome(stopped_at=skip) if status is None else Outcome(failed=status != 0)


def _counted(status: int | None, progress: dict, failures: int, *notes: str) -> Outcome:
    """The outcome of a command that has kept a count of its finished cases."""
    finished, cases = progress["finished"], progress["cases"]
    return Outcome(
        failed=bool(status or failures),
        stopped_at=finished if status is None and finished != cases else None,
        note=", ".join([f"{finished} of {cases} cases done", *notes]) if cases else "",
        explained=failures > 0,
    )
