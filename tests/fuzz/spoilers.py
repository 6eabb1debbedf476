"""Wrong and strange values for an argument."""

import math

import torch
from torch import Tensor


class Tagged(Tensor):
    """A subclass whose memory means what a tensor's does."""


class Doubled(Tensor):
    """A subclass whose memory does not."""

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        raise NotImplementedError(op)


def shrunk(tensor, keep, offset=0):
    view = tensor.new_zeros(offset + tensor.numel())[offset:].view(tensor.shape)
    view.untyped_storage().resize_(int(keep * view.untyped_storage().nbytes()))
    return view


def widened(tensor, dim, size):
    sizes = list(tensor.shape)
    sizes[dim] = size
    return tensor.narrow(dim, 0, 1).expand(sizes)


def overlapping(tensor):
    return tensor.contiguous().as_strided(tensor.shape, [1] * tensor.dim())


ANYTHING = [
    *(None, True, "text", b"\x01", 1j, object(), {}, (), [], [[]], [1.5], ["a"], (None,) * 4),
    *(0, 1, -1, 2.5, 2**31, 2**32 + 1, 2**70, 10**400, range(10**12), range(10**30)),
    *(1e-50, 1e-20, 1e20, 1e38, 1e300, -1e300, math.inf, -math.inf, math.nan),
    *(torch.tensor(2), torch.ones(3), torch.ones(0), torch.ones((), device="meta")),
]

# Tensors that have values, so that an op may take them if it then gives the right result.
READABLE = {
    **{
        str(dtype): lambda t, dtype=dtype: t.to(dtype)
        for dtype in [
            *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.float8_e5m2),
            *(torch.int32, torch.int64, torch.uint8, torch.bool),
        ]
    },
    "on the host": lambda t: t.cpu(),
    "one dimension more": lambda t: t[None],
    "one dimension fewer": lambda t: t[0],
    "no rows": lambda t: t[:0],
    "no columns": lambda t: t[..., :0],
    "a row fewer": lambda t: t[1:],
    "a column fewer": lambda t: t[..., 1:],
    "twice the rows": lambda t: torch.cat([t, t]),
    "every other element": lambda t: t.repeat_interleave(2, -1)[..., ::2],
    "expanded rows": lambda t: widened(t, 0, len(t)),
    "expanded columns": lambda t: widened(t, -1, t.size(-1)),
    "overlapping": overlapping,
    "negative bit": lambda t: torch._neg_view(-t),
    "imaginary part of a conjugate": lambda t: (t.float() * -1j).conj().imag,
    "subclass": lambda t: t.as_subclass(Tagged),
    "frozen parameter": lambda t: torch.nn.Parameter(t, requires_grad=False),
    "inference tensor": torch.inference_mode()(lambda t: t.clone()),
}

UNREADABLE = {
    "meta": lambda t: t.to("meta"),
    "sparse": lambda t: t.to_sparse(),
    "compressed": lambda t: t.reshape(1, -1).to_sparse_csr(),
    "nested": lambda t: torch.nested.nested_tensor([t, t]),
    "conjugate": lambda t: (t.float() * 1j).conj(),
    "gradient": lambda t: t.float().clone().requires_grad_(),
    "freed": lambda t: shrunk(t, 0),
    "freed, at an offset": lambda t: shrunk(t, 0, offset=64),
    "shrunk": lambda t: shrunk(t, 0.99),
    "zeros without memory": lambda t: torch._efficientzerotensor(t.shape, dtype=t.dtype),
    "wrapper": lambda t: Tensor._make_wrapper_subclass(Doubled, t.shape, dtype=t.dtype),
    "subclass with its own ops": lambda t: Tensor._make_subclass(Doubled, t),
    "huge rows": lambda t: widened(t, 0, 2**40),
    "huge columns": lambda t: widened(t, -1, 2**40),
    "huge and empty": lambda t: t.new_empty(2**40, *[0] * max(t.dim() - 1, 1)),
}


def edits(integers):
    """Copies of lengths or a page table with one entry wrong, missing or added."""
    entries = integers.tolist() if isinstance(integers, Tensor) else list(integers)
    yield from (entries[:-1], entries + entries[-1:], entries[::-1])
    for index, entry in enumerate(entries):
        if isinstance(entry, list):
            others = [row for row in entries if row is not entry]
            changes = [*edits(entry), *others, *([*row[-1:], *entry[1:]] for row in others)]
        else:
            changes = [-1, 0, entry + 1, entry + 16, entry + 2**32, 2**31 - 1, 2**62, entries[0]]
        for change in changes:
            yield [*entries[:index], change, *entries[index + 1 :]]
