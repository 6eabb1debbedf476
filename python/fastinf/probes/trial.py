"""Runs a probe on a device, and compares its results with PyTorch's."""

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from fastinf import _C
from fastinf.kernels.backends import backend_for, is_gpu
from fastinf.kernels.launch import Kernels
from fastinf.kernels.recording import Replay, record
from fastinf.kernels.weight import QuantizedMatrix, Weight
from fastinf.probes.cases import Operands, Probe, Random, poisoned

# The error always allowed, in units of the dtype's epsilon times the largest value. float32 needs
# more, as it shows the order of a long sum and the last bit of an exponential.
ROUNDING_FLOOR = {torch.float32: 8, torch.float16: 1, torch.bfloat16: 1}


class Fault(NamedTuple):
    """A wrong result of a probe."""

    message: str  # which kernel is wrong, and by how much
    kernels: list[str]  # those that the probe launched
    only_recorded: bool  # whether they were right when launched one at a time


def find_fault(probe: Probe, device: torch.device, dtype: torch.dtype) -> str | None:
    """Runs a probe on the device's back end. Returns the message of its fault, or None."""
    fault = run_probe(probe, backend_for(device), device, dtype)
    return fault.message if fault else None


def run_probe(
    probe: Probe, backend: _C.Backend, device: torch.device, dtype: torch.dtype
) -> Fault | None:
    """Runs a probe plainly and in a recording. A device's error gets the kernel's name."""
    suspects = probe.op
    try:
        with torch.device("cpu"), torch.autocast("cpu", enabled=False):
            trial = Trial(probe, backend, device, dtype)
            if not probe.applies_to(trial.backend, dtype):
                return None
            replay, written = trial.record()
            names = list(dict.fromkeys(name for name, _ in replay.kernels[1:]))
            suspects = " or ".join(names) or suspects
            if miss := trial.compare(trial.launch()):
                return Fault(f"{suspects} {miss}, in {probe}", names, False)
            replay()
            if miss := trial.compare(written):
                return Fault(f"{suspects} {miss}, in {probe}, but only in a recording", names, True)
            return None
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise RuntimeError(f"{suspects} failed in {probe}: {error}") from error


class Trial:
    """One probe on one back end. Each run gets its own copy of the operands."""

    def __init__(
        self, probe: Probe, backend: _C.Backend, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._probe, self._device, self._dtype = probe, device, dtype
        self.backend = backend.tuned({"sm_count": probe.sm_count}) if is_gpu(backend) else backend

    @cached_property
    def _operands(self) -> Operands:
        return self._probe.operands(Random(self._dtype, signs=not is_gpu(self.backend)))

    def launch(self) -> list[Tensor]:
        """Runs the probe's kernels one at a time, and returns their results."""
        return self._probe.launch(Kernels(self._device, backend=self.backend), self._on_device())

    def record(self) -> tuple[Replay, list[Tensor]]:
        """Returns a recording, and the tensors that it writes.

        The recording starts with a kernel that fills "x", which holds NaN until then. So a kernel
        that fails to wait for its predecessor, under programmatic dependent launch, reads NaN.
        """
        given, written = self._on_device(), []
        source, given["x"] = given["x"], poisoned(given["x"], *given["x"].shape)

        def launch(kernels: Kernels) -> None:
            kernels.embed(given["x"], source, None)
            written.extend(self._probe.launch(kernels, given))

        return record(self._device, launch, backend=self.backend), written

    def compare(self, results: list[Tensor]) -> str | None:
        """Describes the first result that is further from float64 than rounding explains."""
        for found, (exact, allowed) in zip(results, self._tolerances, strict=True):
            error = (found.cpu() - exact).abs().max().item()
            if not error <= allowed:
                return f"is off by {error:.3g} where rounding explains {allowed:.3g}"
        return None

    @cached_property
    def _tolerances(self) -> list[tuple[Tensor, float]]:
        """Each float64 result and its allowed error: twice PyTorch's own, plus a rounding floor."""
        found = []
        for stock, exact in zip(*map(self._expected, (self._dtype, torch.float64)), strict=True):
            allowed = 2 * (stock - exact).abs().max()
            if stock.is_floating_point():
                floor = ROUNDING_FLOOR[stock.dtype] * torch.finfo(stock.dtype).eps
                allowed += floor * exact.abs().max()
            found.append((exact, allowed.item()))
        return found

    def _expected(self, dtype: torch.dtype) -> list[Tensor]:
        def convert(value: Weight) -> Tensor:
            if isinstance(value, QuantizedMatrix):
                return value.values(dtype)
            return value.to(dtype if value.dtype == self._dtype else value.dtype, copy=True)

        return self._probe.expected(tree_map_only(Weight, convert, self._operands))

    def _on_device(self) -> Operands:
        def move(value: Weight) -> Weight:
            return (value.clone() if isinstance(value, Tensor) else value).to(self._device)

        return tree_map_only(Weight, move, self._operands)
