"""LoRA adapters as a pass applies them: a table for each projection, of which tokens take a row."""

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastinf.errors import Unsupported
from fastinf.kernels.launch import Kernels
from fastinf.kernels.lora import LoraTable, LoraTerm, build_lora_table
from fastinf.model.weights import Linear

Adapter = Mapping[str, Sequence[LoraTerm]]  # by the backbone's name for the weight


class AdapterSet:
    """Adapters that one pass can mix. The kernels read their matrices in place.

    Raises `Unsupported` if one of them adapts a weight that is in none of `projections`.
    """

    def __init__(
        self, adapters: Sequence[Adapter], projections: Sequence[Linear], dtype: torch.dtype
    ) -> None:
        self.adapters = adapters
        self.tables: dict[tuple[str, ...], LoraTable] = {}  # by `Linear.names`
        unplaced = set().union(*adapters)
        for linear in projections:
            if unplaced.isdisjoint(linear.names):
                continue
            unplaced.difference_update(linear.names)
            starts = list(zip(linear.names, accumulate(linear.sizes, initial=0), strict=False))
            terms = [
                [term._replace(first_row=at) for name, at in starts for term in own.get(name, ())]
                for own in adapters
            ]
            rows, depth = linear.weight.shape
            try:
                table = build_lora_table(terms, (rows, depth), dtype, linear.weight.device)
            except ValueError as error:
                raise Unsupported(f"an adapter on {linear.names[0]} ({error})") from None
            self.tables[linear.names] = table
        if unplaced:
            raise Unsupported(f"an adapter on a layer that is not fused with it ({min(unplaced)})")


class TokenAdapters(NamedTuple):
    """The adapter of each token of a pass."""

    among: AdapterSet
    indices: Tensor | None = None  # int64 [tokens]; without it, all take the first


def project(
    kernels: Kernels,
    out: Tensor,
    x: Tensor,
    linear: Linear,
    adapters: TokenAdapters | None,
    allocate: Callable[[int], Tensor],
    **options: Any,
) -> None:
    """Launches `Kernels.linear`, after any adapters' updates, which reach it as its bias.

    `allocate` returns a [tokens, width] buffer like `x`, for a width.
    """
    bias = linear.bias
    if adapters and (table := adapters.among.tables.get(linear.names)):
        bias = allocate(len(linear.weight))
        kernels.lora(bias, x, table, adapters.indices, norm=options.get("norm"), bias=linear.bias)
    kernels.linear(out, x, linear.weight, bias, **options)
