"""Tells natively that nothing has touched some containers and tensors, to spare a closer look."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor


class Fingerprint:
    """The classes of some objects, what those that are containers hold, and the tensors' layouts.

    Contents are compared by identity, and not recursively: `nested` finds the inner containers.
    """

    def __init__(self, objects: list[Any], tensors: list[Tensor]) -> None:
        from fastinf import _C  # only now, so that policies can be listed where it does not load

        self._read, self._objects, self._tensors = _C.fingerprint, objects, tensors
        self._bytes = self._read(objects, tensors)
        # While these live, no other object can come to have one of their addresses.
        self._kept = [(type(each), _contents(each)) for each in objects]

    def matches(self) -> bool:
        return self._bytes is not None and self._read(self._objects, self._tensors) == self._bytes


def has_fingerprint(tensor: Tensor) -> bool:
    """Whether a `Fingerprint` can see the tensor's layout, as it cannot on the meta device."""
    return Fingerprint([], [tensor]).matches()


def nested(values: Iterable[Any]) -> Iterator[Any]:
    """Yields the dicts, lists and sets among the values, and all those inside them."""
    for value in values:
        if isinstance(value, dict | list | set):
            yield value
        if isinstance(value, dict | list | set | tuple):
            yield from nested(value.values() if isinstance(value, dict) else value)


def _contents(container: Any) -> Any:
    if isinstance(container, dict):
        return (*container, *container.values())
    return tuple(container) if isinstance(container, list | set) else ()
