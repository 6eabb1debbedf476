"""The public description of rotary position embeddings."""

from typing import NamedTuple

from torch import Tensor


class Rotary(NamedTuple):
    """Turns pair p of each query and key head by ``position * frequencies[p]``.

    Pair p is elements (p, p + pairs), or (2p, 2p + 1) when interleaved; elements past the last pair
    stay as they are. A token's position is its index in its sequence, cached tokens included,
    unless `positions` says otherwise. `scale` multiplies the cosines and sines.
    """

    frequencies: Tensor  # float32 [pairs]
    interleaved: bool = False
    scale: float = 1.0
    positions: Tensor | None = None  # int64 [tokens]
