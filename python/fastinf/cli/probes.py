"""Runs each public op on small inputs, and compares it with its reference."""

from collections.abc import Callable
from types import ModuleType

import torch
from torch import Tensor

from fastinf import ops

Normal = Callable[..., Tensor]


def _layer_norm(module: ModuleType, normal: Normal) -> list[Tensor]:
    return [*module.layer_norm(normal(3, 256), normal(256), normal(256), residual=normal(3, 256))]


def _rms_norm(module: ModuleType, normal: Normal) -> list[Tensor]:
    return [module.rms_norm(normal(3, width), normal(width)) for width in (256, 37)]


def _linear(module: ModuleType, normal: Normal) -> list[Tensor]:
    weight, bias, norm = normal(96, 64) / 8, normal(96), ops.Norm("rms", normal(64))
    return [
        module.linear(normal(tokens, 64), weight, bias, norm=norm, activation="silu", gated=True)
        for tokens in (1, 8, 150)
    ]


def _attention(module: ModuleType, normal: Normal) -> list[Tensor]:
    keys, values = normal(2, 2, 2, 64, 64)
    rotary = ops.Rotary(torch.logspace(0, -4, 32, dtype=torch.float32, device=keys.device))
    results = []
    for lengths, cached in (([40, 9], [0, 0]), ([1, 1], [40, 9])):
        qkv = normal(sum(lengths), 8, 64).split([4, 2, 2], dim=1)
        cache = ops.KvCache(keys, values, cached)
        results.append(module.attention(*qkv, lengths, causal=True, cache=cache, rotary=rotary))
    return results


PROBES = {
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "linear": _linear,
    "attention": _attention,
}


def probe(op: str, device: torch.device, dtype: torch.dtype) -> None:
    """Raises unless the op's error against float64 is about that of PyTorch in the same dtype."""

    def run(module: ModuleType, place: torch.device | str, compute: torch.dtype) -> Tensor:
        generator = torch.Generator().manual_seed(0)

        def normal(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator).to(dtype).to(place, compute)

        return torch.cat([result.flatten() for result in PROBES[op](module, normal)]).cpu()

    exact = run(ops.reference, "cpu", torch.float64)
    error = (run(ops, device, dtype) - exact).abs().max()
    allowed = 2 * (run(ops.reference, "cpu", dtype) - exact).abs().max()
    allowed += (8 if dtype == torch.float32 else 1) * torch.finfo(dtype).eps * exact.abs().max()
    if not error <= allowed:
        raise ArithmeticError(f"off by {error:.3g}, where rounding explains {allowed:.3g}")
