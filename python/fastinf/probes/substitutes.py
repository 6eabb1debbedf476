"""Turns off a GPU kernel that fails its probe, so that dispatch selects the next one.

The device gets a new back end, which every model on it then uses. So that back end must first pass
the probe that failed, and every probe that the old one has passed.
"""

import threading
from collections import defaultdict, deque
from dataclasses import dataclass, field

import torch

from fastinf import _C
from fastinf.kernels.backends import BACKENDS, backend_for
from fastinf.probes.cases import Probe
from fastinf.probes.trial import Fault, run_probe

# What runs in place of each switch of csrc/cuda/tuning.h.
SUBSTITUTES = {
    "gemv": "a GEMM",
    "quantized_gemv": "a GEMM",
    "skinny_gemm": "another GEMM",
    "tiled_gemm": "another GEMM",
    "dequantize": "torch's ops",
    "decode_attention": "another attention kernel",
    "flash_attention": "the simple attention kernel",
    "dependent_launch": "kernels that do not overlap",
    "graphs": "a launch for each kernel",
}
_LAUNCH_SWITCHES = ("dependent_launch", "graphs")
# A race may pass by luck, and a launch switch leaves the kernel in use.
_RETRIES = 8

_Case = tuple[Probe, torch.dtype]


@dataclass
class _History:
    """What is known of one back end."""

    passed: dict[_Case, None] = field(default_factory=dict)  # an ordered set
    failed: dict[_Case, Fault] = field(default_factory=dict)  # with every substitute too
    reasons: dict[str, Fault] = field(default_factory=dict)  # for each switch that is off


_HISTORIES: dict[_C.Backend, _History] = defaultdict(_History)
_LOCK = threading.Lock()


def pass_or_substitute(probe: Probe, device: torch.device, dtype: torch.dtype) -> str | None:
    """Runs a probe, once in a process, and turns off the fewest switches that make it pass.

    Returns the probe's fault if there are no such switches, and then changes nothing.
    """
    case = probe, dtype
    with _LOCK:
        backend = backend_for(device)
        history = _HISTORIES[backend]
        if case not in history.passed and case not in history.failed:
            cases = {case: None} | history.passed
            if (fault := run_probe(probe, backend, device, dtype)) is None:
                history.passed[case] = None
            elif found := _search(backend, device, list(cases), fault):
                backend, reasons = found
                history = _HISTORIES[backend] = _History(cases, {}, history.reasons | reasons)
                BACKENDS[device] = backend
            else:
                history.failed[case] = fault
        return history.failed[case].message if case in history.failed else None


def substitutes_on(device: torch.device) -> dict[str, str]:
    """Returns each switch that is off on the device, with what runs in its place and why."""
    return {
        f"{name} on {device}": f"replaced by {SUBSTITUTES[name]}, as {fault.message}"
        for name, fault in _HISTORIES[backend_for(device)].reasons.items()
    }


def _search(
    backend: _C.Backend, device: torch.device, cases: list[_Case], fault: Fault
) -> tuple[_C.Backend, dict[str, Fault]] | None:
    """Searches breadth first for a back end that passes all the cases, of which the first failed.

    Returns it with the fault for which each further switch is off, or None if there is none.
    """
    pending: deque[tuple[dict[str, Fault], Fault]] = deque([({}, fault)])
    while pending:
        off, fault = pending.popleft()
        for name in (*_LAUNCH_SWITCHES * fault.only_recorded, *fault.kernels):
            if name not in SUBSTITUTES or name in (*off, *backend.disabled):
                continue
            reasons = off | {name: fault}
            candidate = backend.tuned(dict.fromkeys(reasons, 0))
            runs = cases[:1] * _RETRIES * (name in _LAUNCH_SWITCHES) + cases
            faults = (run_probe(probe, candidate, device, dtype) for probe, dtype in runs)
            if (remaining := next(filter(None, faults), None)) is None:
                return candidate, reasons
            pending.append((reasons, remaining))
    return None
