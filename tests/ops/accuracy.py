"""When a kernel's answer counts as right."""

from contextlib import nullcontext

import torch
import torch.nn.functional as F

from fastinf.kernels.weight import GROUP, QuantizedMatrix, bits_of

# In units of the dtype's epsilon times the largest value. In float32 the order of a long sum and
# the last bit of an exponential show, while a 16-bit result has little error but its own rounding.
ROUNDING_FLOOR = {torch.float32: 8, torch.float16: 1, torch.bfloat16: 1}


def assert_accurate(found, stock, exact, what="the result"):
    """The error against float64 may be twice that of PyTorch's `stock`, plus a rounding floor."""
    assert (found.shape, found.dtype) == (stock.shape, stock.dtype)
    assert exact.dtype == torch.float64
    if found.numel() == 0:
        return
    assert stock.isfinite().all(), "the test's own values overflow"
    error = (found - exact).abs().nan_to_num(nan=torch.inf, posinf=torch.inf)
    floor = ROUNDING_FLOOR[found.dtype] * torch.finfo(found.dtype).eps * exact.abs().max()
    allowed = 2 * (stock - exact).abs().max() + floor
    if error.max() > allowed:
        worst = tuple(int(i) for i in torch.unravel_index(error.argmax(), error.shape))
        raise AssertionError(
            f"{what} has {(error > allowed).sum()} of {list(found.shape)} values off by over "
            f"{allowed:.3g}; at {worst} it is {found[worst]:.6g}, expected {exact[worst]:.6g}"
        )


def assert_same_bits(found, expected, what="the result"):
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    integers = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[found.element_size()]
    differing = (found.view(integers) != expected.view(integers)).nonzero()
    assert len(differing) == 0, f"{what} differs in {len(differing)} places from {differing[0]} on"


def stock_and_exact(function, *args, **kwargs):
    """Calls a reference on copies of its arguments: as they are, and in float64."""
    return [
        function(*copied(args, wide), **{name: copied(kwargs[name], wide) for name in kwargs})
        for wide in (False, True)
    ]


def stock_and_exact_with_weights(rig, function, **operands):
    """Likewise, on the values of any quantised weights, which the stock result may round.

    On the CPU it also rounds what it multiplies them with: to 16 bits, or to 8 for int4 and for
    int8's GEMM on dot products of bytes, which never takes four tokens or fewer.
    """

    def call(dtype):
        plain = {
            name: value.values(dtype) if isinstance(value, QuantizedMatrix) else value
            for name, value in operands.items()
        }
        return function(**{name: copied(plain[name], dtype == torch.float64) for name in plain})

    encodings = {
        bits_of(value.encoding) for value in operands.values() if isinstance(value, QuantizedMatrix)
    }
    rounded = _to_8_bits if 4 in encodings else _to_16_bits
    if encodings == {8} and rig.has_byte_dots and len(operands["x"]) > 4:
        rounded = _to_either
    rounding = RoundedActivations(rounded)
    with rounding if encodings and rig.rounds_activations else nullcontext():
        stock = call(rig.dtype)
    return stock, call(torch.float64)


class RoundedActivations(torch.overrides.TorchFunctionMode):
    """Rounds the input of each `F.linear`."""

    def __init__(self, rounded):
        super().__init__()
        self._rounded = rounded

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is F.linear and args[0].numel() > 0:
            args = (self._rounded(args[0].float()).to(args[0].dtype), *args[1:])
        return function(*args, **(kwargs or {}))


def _to_8_bits(x):
    groups = F.pad(x, (0, -x.size(1) % GROUP)).unflatten(1, (-1, GROUP))
    step = groups.abs().amax(-1, keepdim=True) / 127
    return ((groups / step).nan_to_num(0).round() * step).flatten(1)[:, : x.size(1)]


def _to_16_bits(x):
    step = 2.0 ** (x.abs().amax(1, keepdim=True).frexp().exponent - 15)
    return (x / step).round() * step


def _to_either(x):
    """Has the error of both, since 8 bits hold a group of one value better than 16 do."""
    return _to_16_bits(_to_8_bits(x))


def copied(value, wide):
    if isinstance(value, torch.Tensor):
        return value.double() if wide and value.is_floating_point() else value.clone()
    if isinstance(value, tuple):
        fields = [copied(field, wide) for field in value]
        return value._make(fields) if hasattr(value, "_make") else tuple(fields)
    return value
