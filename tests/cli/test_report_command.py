import json
import os
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from typer.testing import CliRunner

import fastinf
from fastinf import _C, ops
from fastinf.cli import diagnosis, report
from fastinf.kernels.backends import BACKENDS
from fastinf.kernels.launch import Kernels

BINARY = ["sm_75", "sm_80", "sm_89", "sm_90", "sm_100", "sm_120", "compute_90"]


@pytest.fixture(autouse=True)
def _gpus_only_where_asked(request, monkeypatch):
    """Every probe on every GPU takes long where they are simulated."""
    if "device" not in request.fixturenames or request.getfixturevalue("device").type == "cpu":
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    else:
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)


def run_report(*options):
    return CliRunner().invoke(report.app, options, catch_exceptions=False)


def test_a_healthy_install(device):
    result = run_report("--json")
    found = json.loads(result.stdout)
    assert (result.exit_code, found["problems"]) == (0, [])
    assert found["versions"]["torch"] == metadata.version("torch")
    assert {"BERT", "GPT-2", "Llama"} <= set(found["families"])
    runs = [run for run in found["ops"] if run["device"] == str(device)]
    assert {run["op"] for run in runs} == {
        *ops.reference.__all__,
        *("linear_int8", "linear_int4", "epilogue", "dequantize", "experts", "delta_rule"),
        *("embed", "scale", "rotary_table", "advance", "sample", "logprobs", "lora", "gather"),
    }
    assert [run["error"] for run in runs] == [None] * 54


@pytest.mark.parametrize("factor", [1.1, torch.nan])
def test_ok_means_that_the_answer_was_right(monkeypatch, factor):
    def wrong(kernels, out, x, norm, **options):
        right(kernels, out, x, norm, **options)
        if norm.kind == "rms":
            out.mul_(factor)

    right = Kernels.norm
    monkeypatch.setattr(Kernels, "norm", wrong)
    result = run_report()
    rows = [line.split() for line in result.stdout.splitlines()]
    assert result.exit_code == 1
    assert ["rms_norm", "cpu", "FAILED", "FAILED", "FAILED"] in rows
    assert ["linear", "cpu", "OK", "OK", "OK"] in rows
    assert "Problem: rms_norm fails on cpu in float32: rms_norm is off by" in result.stdout


def test_a_torch_on_which_the_ops_do_not_load(monkeypatch):
    monkeypatch.setitem(sys.modules, "fastinf.ops", None)
    result = run_report()
    assert result.exit_code == 1
    assert "Problem: fastinf.ops does not load" in result.stdout
    assert 'pip install -U "torch>=2.11"' in result.stdout


def test_an_unknown_instruction_set(monkeypatch):
    monkeypatch.delitem(BACKENDS, torch.device("cpu"), raising=False)
    monkeypatch.setenv("FASTINF_CPU_ISA", "[/sparc]")
    result = run_report()
    assert result.exit_code == 1
    assert "[/sparc]" in result.stdout
    assert "Remedy: unset FASTINF_CPU_ISA" in result.stdout


@pytest.mark.parametrize("content", [None, b"not a library"], ids=["missing", "corrupt"])
def test_runs_without_the_native_library(tmp_path, content):
    copy = tmp_path / "fastinf"
    shutil.copytree(Path(fastinf.__file__).parent, copy, ignore=shutil.ignore_patterns("*.so"))
    if content:
        (copy / Path(_C.__file__).name).write_bytes(content)
    # An editable install's import hook would find the real library, so it is not started.
    command = [sys.executable, "-S", "-c", "from fastinf.cli.report import app; app()"]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    result = subprocess.run(command, capture_output=True, text=True, env=environment, cwd=tmp_path)
    assert result.returncode == 1
    assert metadata.version("torch") in result.stdout
    assert "Problem: fastinf._C does not load" in result.stdout
    assert "Remedy: run `pip install" in result.stdout


@pytest.mark.parametrize(
    ("capability", "code"),
    [
        (70, None),
        (75, "sm_75"),
        (86, "sm_80"),
        (87, None),
        (101, "compute_90"),
        (103, "sm_100"),
        (110, "compute_90"),
        (121, "sm_120"),
    ],
)
def test_the_code_that_a_gpu_runs(capability, code):
    assert diagnosis.code_for(capability, BINARY) == code


def examine(gpus=((9, 0),), driver=13000, torch_cuda="13.0", architectures=BINARY):
    """The usable GPUs and the problems of a made-up machine."""
    found = diagnosis.Report(cuda_architectures=architectures)
    cuda = SimpleNamespace(
        is_available=lambda: bool(gpus),
        device_count=lambda: len(gpus),
        get_device_capability=gpus.__getitem__,
        get_device_name=lambda _: "Card",
    )
    usable = diagnosis._find_gpus(
        found,
        SimpleNamespace(cuda=cuda, version=SimpleNamespace(cuda=torch_cuda)),
        SimpleNamespace(cuda_runtime_version=lambda: 13000, cuda_driver_version=lambda: driver),
    )
    return usable, [f"{problem.problem}: {problem.remedy}" for problem in found.problems]


def test_a_working_gpu_or_none_is_no_problem():
    assert examine() == (["cuda:0"], [])
    assert examine(gpus=(), driver=0) == ([], [])
    assert examine(gpus=(), driver=0, torch_cuda=None) == ([], [])


@pytest.mark.parametrize(
    ("machine", "text"),
    [
        ({"gpus": (), "torch_cuda": None}, "torch is a CPU-only build: install a CUDA build"),
        (
            {"driver": 12040, "torch_cuda": "12.6"},
            "12.4, but fastinf needs 13.0: update the driver",
        ),
        ({"gpus": (), "torch_cuda": "14.0"}, "13.0, but torch needs 14.0: update the driver"),
        ({"architectures": ["sm_80"]}, "no code for Card (sm_90): set CUDAARCHS=90"),
        ({"gpus": ((8, 7),)}, "no code for Card (sm_87): set CUDAARCHS=87"),
        ({"gpus": ((8, 9),), "architectures": ["sm_87"]}, "(sm_89): set CUDAARCHS=89"),
        ({"architectures": []}, "a CPU-only build: unset FASTINF_CUDA"),
        ({"gpus": ((7, 0),)}, "(sm_70): use the CPU, or a GPU of sm_75 or later"),
    ],
    ids=[
        "torch",
        "driver",
        "torch-driver",
        "no-code",
        "orin",
        "orin-build",
        "cpu-build",
        "old-gpu",
    ],
)
def test_each_problem_has_its_remedy(machine, text):
    usable, [problem] = examine(**machine)
    assert usable == []
    assert text in problem
