"""Notices writes to a model's weights, after which an engine's cache is stale."""

from operator import attrgetter

import torch
from torch import nn

from fastinf.kernels.launch import DTYPES, Kernels
from fastinf.kernels.recording import record

_SAMPLES = 64  # values read from each parameter


class WeightGuard:
    """The versions of a module's parameters, and a sample of their values. It holds the weights."""

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        # Parameters of other types are quantised, and cannot be written.
        plain = [p for p in module.parameters() if type(p) is nn.Parameter]
        self._counted = [parameter for parameter in plain if not parameter.is_inference()]
        sampled = [p for p in plain if p.dtype in DTYPES and p.device == device]
        with torch.inference_mode(False):
            # Room for any dtype, and for every value of a parameter whose step is 1.
            self._rows = torch.zeros(len(sampled), 2 * _SAMPLES, dtype=torch.float32, device=device)

        def copy_samples(kernels: Kernels) -> None:
            for parameter, row in zip(sampled, self._rows, strict=True):
                step = parameter.numel() // _SAMPLES | 1  # odd, so as not to stay in one column
                size = parameter.numel() // step, 1
                out = row.view(parameter.dtype)[: size[0], None]
                kernels.scale(out, parameter.detach().as_strided(size, (step, 1)))

        self._copy_samples = record(device, copy_samples)
        self._versions, self._sample = self._read_versions(), self._read_sample()

    def changed(self, *, thorough: bool) -> bool:
        """Whether a parameter has been written.

        A write through `.data` does not bump a parameter's version. `thorough` catches those too,
        by comparing the sample, which waits for the device.
        """
        if self._read_versions() != self._versions:
            return True
        return thorough and self._read_sample() != self._sample

    def _read_versions(self) -> list[int]:
        return list(map(attrgetter("_version"), self._counted))

    def _read_sample(self) -> bytes:
        self._copy_samples()
        return self._rows.cpu().numpy().tobytes()
