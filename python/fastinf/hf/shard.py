"""A backbone whose parameters are one rank's slices."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from torch import Tensor, nn

from fastinf.model.parameters import Computed, ReadOnly
from fastinf.model.ranks import Ranks
from fastinf.model.sharding import Cut


@dataclass(frozen=True)
class Shard:
    ranks: Ranks
    cuts: dict[str, Cut]  # by the backbone's names for its parameters

    @contextmanager
    def zero_extended(self, backbone: nn.Module) -> Iterator[None]:
        """Gives the parameters their whole shapes, with zeros for what other ranks hold.

        The stock forward then computes this rank's part of each sum, for any family and with no
        communication. Only one whole matrix exists at a time.
        """
        held = {name: backbone.get_parameter(name) for name in self.cuts}
        try:
            for name, part in held.items():
                cut = self.cuts[name]
                whole = Computed(partial(_extend, cut, part), cut.whole_shape(part.shape), part)
                _put(backbone, name, whole)
            yield
        finally:
            for name, part in held.items():
                _put(backbone, name, part)


def _extend(cut: Cut, part: Tensor) -> Tensor:
    return cut.extend(part.dense() if isinstance(part, ReadOnly) else part.detach())


def _put(model: nn.Module, name: str, tensor: Tensor) -> None:
    path, _, leaf = name.rpartition(".")
    model.get_submodule(path)._parameters[leaf] = tensor  # type: ignore[assignment]
