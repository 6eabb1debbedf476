"""Operands laid out to expose a stray access, and the launch that checks them."""

import math
from dataclasses import replace

import torch

from fastinf.kernels.backends import backend_for
from fastinf.kernels.launch import Kernels
from fastinf.kernels.recording import record
from fastinf.kernels.weight import GROUP, QuantizedMatrix, bits_of
from fastinf.ops import Norm
from ops.accuracy import assert_same_bits

GUARD = 64  # elements, so that an operand stays aligned behind it

# Elements added to the address, and to the length of each row.
LAYOUTS = {"dense": (0, 0), "strided": (0, 8), "offset": (1, 0), "odd-stride": (0, 1)}
VIEWS = [layout for layout in LAYOUTS if layout != "dense"]
NORM_KINDS = ["layer", "rms", "rms_fp32", "rms_offset"]
WITH_BYTE_DOTS = {"avxvnni", "avx512vnni", "avx512bf16", "dotprod", "i8mm", "portable16"}
ACTIVATIONS = ["relu", "gelu", "gelu_tanh", "quick_gelu", "silu"]


def input_bits(encoding, device):
    """The fewest bits to which a product with such weights may round its input."""
    has_byte_dots = backend_for(device).name.removeprefix("cpu-") in WITH_BYTE_DOTS
    return 8 if bits_of(encoding) == 4 or has_byte_dots else 16


class Rig:
    """Makes one launch's operands. `layout` applies to all of them, or to the one named `only`.

    Outputs start as NaN between guard bands, and the gaps of a view hold NaN. A dense input has no
    bands, which would hide a read past its end from the PTX interpreter and the sanitizers.
    """

    def __init__(self, backend, dtype, layout="dense", only=None, recorded=True):
        self.device, self.dtype = backend.device, dtype
        self.rounds_activations = backend.name.startswith("cpu-")
        self.has_byte_dots = backend.name.removeprefix("cpu-") in WITH_BYTE_DOTS
        self._layout, self._only, self._recorded = layout, only, recorded
        self._buffers = {}

    def output(self, name, *shape, dtype=None):
        return self._allocate(name, shape, dtype or self.dtype, guarded=True)

    def input(self, name, *shape, mean=0.0, std=1.0):
        return self.place(name, (mean + std * torch.randn(shape, device=self.device)))

    def place(self, name, values):
        return self._allocate(name, values.shape, self.dtype, guarded=False).copy_(values)

    def weight(self, name, rows, depth, encoding=None):
        """Its products with unit inputs are near 1. Codes are random, in the padding too."""
        std, groups = max(depth, 1) ** -0.5, -(-depth // GROUP)
        if encoding is None:
            return self.input(name, rows, depth, std=std)
        if encoding == "int8":
            codes = torch.randint(-127, 128, (rows, groups * GROUP), dtype=torch.int8)
            codes[:, depth::2] = -128
            scales = (0.5 + torch.rand(rows)) * std / 73
        elif encoding == "int8_grouped":
            codes = torch.randint(-128, 128, (rows, groups * GROUP), dtype=torch.int8)
            scales = ((0.5 + torch.rand(rows, groups + groups % 2)) * std / 73).half()
            scales[:, groups:] = torch.nan
        else:
            codes = torch.randint(256, (rows, groups * GROUP // 2), dtype=torch.uint8)
            steps = (0.5 + torch.rand(rows, groups)) * std / 4.6
            zero_points = torch.randn(rows, groups) + (12 if encoding == "mxfp4" else 7.5)
            scales = torch.stack([steps, -steps * zero_points], -1)
            scales = scales.half() if encoding == "int4_fp16" else scales.bfloat16()
        return self.place_quantized(name, QuantizedMatrix(codes, scales, depth, encoding))

    def place_quantized(self, name, weight):
        """As far out of line as the ops allow: codes by 16 bytes, and scales by 4."""
        offset, gap = (min(elements, 1) for elements in self._layout_of(name))
        rows, width = weight.codes.shape
        buffer = weight.codes.new_full((16 * offset + rows * (width + 16 * gap),), 0x55)
        buffer = self._buffers[name] = buffer.to(self.device)
        codes = buffer[16 * offset :].view(rows, width + 16 * gap)[:, :width]
        skipped = 4 * offset // weight.scales.element_size()
        buffer = weight.scales.new_full((skipped + weight.scales.numel(),), torch.nan)
        buffer = self._buffers[f"{name}.scales"] = buffer.to(self.device)
        scales = buffer[skipped:].view_as(weight.scales)
        return replace(weight, codes=codes.copy_(weight.codes), scales=scales.copy_(weight.scales))

    def norm(self, kind, width, name="norm", affine=True):
        if kind is None:
            return None
        eps = 0.05  # large, so that a kernel that dropped it would fail
        if not affine:
            return Norm(kind, eps=eps)
        weight = self.input(f"{name}.weight", width, mean=float(kind != "rms_offset"), std=0.3)
        bias = self.input(f"{name}.bias", width, std=0.5) if kind == "layer" else None
        return Norm(kind, weight, bias, eps)

    def run(self, launch, *written):
        """Calls `launch(kernels)`, and checks that it changed nothing outside `written`."""
        assert self._only is None or self._only in self._buffers
        before = {name: buffer.clone() for name, buffer in self._buffers.items()}
        if self._recorded:
            self._replay(launch)
        else:
            launch(Kernels(self.device))
        for name, buffer in self._buffers.items():
            for view in written:
                if view is not None and view._base is buffer:
                    place = view.shape, view.stride(), view.storage_offset()
                    before[name].as_strided(*place).copy_(view)
            assert_same_bits(buffer, before[name], f"the memory of {name}")

    def _replay(self, launch):
        # A recording never calls BLAS, and only its later ops are dependent launches.
        first = torch.ones(1, 8, device=self.device)
        record(self.device, lambda ops: (ops.norm(first, first, Norm("rms")), launch(ops)))()

    def _layout_of(self, name):
        return LAYOUTS[self._layout if self._only in (None, name) else "dense"]

    def _allocate(self, name, shape, dtype, guarded):
        offset, gap = self._layout_of(name)
        guard = GUARD if guarded or offset or gap else 0
        padded = (*shape[:-1], shape[-1] + gap)
        size, start = math.prod(padded), guard + offset
        buffer = torch.full((start + size + guard,), torch.nan, dtype=dtype, device=self.device)
        self._buffers[name] = buffer
        return buffer[start : start + size].view(padded)[..., : shape[-1]]
