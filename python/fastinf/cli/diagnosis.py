"""The checks of `fastinf-report`. Any import may be what is broken, so they happen late."""

import importlib
import itertools
import platform
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import metadata
from types import ModuleType
from typing import Any

REINSTALL = "run `pip install --force-reinstall --no-deps .` in fastinf's source folder"
CUDA_TORCH = "install a CUDA build of torch, as https://pytorch.org/get-started/locally/ shows"
DTYPES = ("float32", "float16", "bfloat16")
TEGRA = {87, 101}  # Jetson Orin and Thor, which share no machine code with other GPUs


@dataclass(frozen=True)
class Problem:
    problem: str
    remedy: str


@dataclass(frozen=True)
class Device:
    device: str
    name: str
    code: str | None  # the instruction set, or the binary's code for this GPU, if it has any
    capability: int | None = None


@dataclass(frozen=True)
class OpResult:
    op: str
    device: str
    dtype: str
    error: str | None


@dataclass
class Report:
    versions: dict[str, str | None] = field(default_factory=dict)
    cpu_instruction_sets: list[str] = field(default_factory=list)
    cuda_architectures: list[str] = field(default_factory=list)
    devices: list[Device] = field(default_factory=list)
    families: list[str] = field(default_factory=list)
    ops: list[OpResult] = field(default_factory=list)
    substitutes: dict[str, str] = field(default_factory=dict)  # kernel: what models run instead
    problems: list[Problem] = field(default_factory=list)

    def note(self, problem: str, remedy: str) -> None:
        self.problems.append(Problem(problem, remedy))


def diagnose() -> Report:
    report = Report({name: _installed(name) for name in ("fastinf", "torch", "transformers")})
    report.versions["python"] = platform.python_version()
    torch = _load(report, "torch", "run `pip install --force-reinstall torch`")
    native = _load(report, "fastinf._C", REINSTALL)
    if torch is None or native is None:
        return report
    if _load(report, "fastinf.ops", 'run `pip install -U "torch>=2.11"`') is None:
        return report

    report.cpu_instruction_sets = native.cpu_instruction_sets()
    report.cuda_architectures = native.cuda_architectures()
    usable = [*_find_cpu(report), *_find_gpus(report, torch, native)]
    _probe_ops(report, torch, usable)
    if policies := _load(report, "fastinf.policies", 'run `pip install -U "transformers>=5.17"`'):
        report.families = policies.families()
    return report


def code_for(capability: int, architectures: list[str]) -> str | None:
    """Picks the code that a GPU runs: machine code of its major version, else older PTX."""
    older = range(capability - 1, capability // 10 * 10 - 1, -1)
    shared = [number for number in older if TEGRA.isdisjoint((capability, number))]
    names = [f"sm_{number}" for number in (capability, *shared)]
    names += [f"compute_{number}" for number in range(capability, 0, -1)]
    return next((name for name in names if name in architectures), None)


def _installed(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _load(report: Report, module: str, remedy: str) -> ModuleType | None:
    try:
        return importlib.import_module(module)
    except Exception as error:
        report.note(f"{module} does not load: {type(error).__name__}: {error}", remedy)
        return None


def _find_cpu(report: Report) -> list[str]:
    import torch

    from fastinf.kernels.backends import backend_for

    try:
        code = backend_for(torch.device("cpu")).name
    except ValueError as error:
        code = None
        report.note(str(error), "unset FASTINF_CPU_ISA")
    report.devices.append(Device("cpu", platform.machine(), code))
    return ["cpu"] if code else []


def _find_gpus(report: Report, torch: ModuleType, native: ModuleType) -> list[str]:
    runtime, driver = native.cuda_runtime_version(), native.cuda_driver_version()
    report.versions |= {
        "cuda_runtime": _dotted(runtime),
        "cuda_driver": _dotted(driver),
        "torch_cuda": torch.version.cuda,
    }
    if driver and torch.version.cuda is None:
        report.note("this machine has an NVIDIA driver, but torch is a CPU-only build", CUDA_TORCH)
    elif driver and driver // 1000 < int(torch.version.cuda.partition(".")[0]):
        report.note(
            f"the driver runs CUDA up to {_dotted(driver)}, but torch needs {torch.version.cuda}",
            f"update the driver, or install a torch built for CUDA {driver // 1000}",
        )
    too_old = 0 < driver // 1000 < runtime // 1000
    if too_old:
        report.note(
            f"the driver runs CUDA up to {_dotted(driver)}, but fastinf needs {_dotted(runtime)}",
            f"update the driver, or set CUDACXX to a CUDA {driver // 1000} nvcc and {REINSTALL}",
        )

    usable = []
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        major, minor = torch.cuda.get_device_capability(index)
        capability, name = 10 * major + minor, torch.cuda.get_device_name(index)
        gpu = Device(
            f"cuda:{index}", name, code_for(capability, report.cuda_architectures), capability
        )
        report.devices.append(gpu)
        if gpu.code is None:
            report.note(
                f"fastinf has no code for {name} (sm_{capability})",
                _remedy_for_no_code(capability, report.cuda_architectures),
            )
        elif not too_old:
            usable.append(gpu.device)
    return usable


def _remedy_for_no_code(capability: int, architectures: list[str]) -> str:
    if capability < 75:
        return "use the CPU, or a GPU of sm_75 or later"
    if not architectures:
        return f"this is a CPU-only build: unset FASTINF_CUDA and {REINSTALL}"
    return f"set CUDAARCHS={capability} and {REINSTALL}"


def _probe_ops(report: Report, torch: ModuleType, devices: list[str]) -> None:
    from fastinf.probes.tables import every_probe
    from fastinf.probes.trial import find_fault

    by_op: dict[str, list[Any]] = {}
    for probe in every_probe():
        by_op.setdefault(probe.op, []).append(probe)
    for device, op, dtype in itertools.product(devices, by_op, DTYPES):
        place = torch.device(device), getattr(torch, dtype)
        try:
            failure = next(filter(None, (find_fault(probe, *place) for probe in by_op[op])), None)
        except Exception as error:
            failure = str(error)
        report.ops.append(OpResult(op, device, dtype, failure))
    for device in devices:
        if failed := [run for run in report.ops if run.device == device and run.error is not None]:
            report.note(
                f"{failed[0].op} fails on {device} in {failed[0].dtype}: {failed[0].error}",
                "report it as a bug, with the output of `fastinf-report --json`",
            )
            if device != "cpu":
                report.substitutes |= _find_substitutes(torch, device)


def _find_substitutes(torch: ModuleType, name: str) -> dict[str, str]:
    """Returns the kernels that models would replace on this GPU, and what with."""
    from fastinf.probes.substitutes import pass_or_substitute, substitutes_on
    from fastinf.probes.tables import every_probe

    device = torch.device(name)
    with suppress(RuntimeError):  # the table of ops has the device's error
        for dtype, probe in itertools.product(DTYPES, every_probe()):
            pass_or_substitute(probe, device, getattr(torch, dtype))
        return substitutes_on(device)
    return {}


def _dotted(version: int) -> str | None:
    return f"{version // 1000}.{version % 1000 // 10}" if version else None
