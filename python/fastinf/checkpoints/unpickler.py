"""An unpickler on which a damaged length or index costs no more than the file's own size."""

import pickle
import struct
from collections.abc import Callable
from typing import Any

# Hashing a tuple recurses through all those inside it, in C and with no guard.
_HEAVIEST_TUPLE = 1 << 24


class Unpickler(pickle._Unpickler):
    """The C one sizes its memo by the largest index, and a string by its stated length.

    The stream's `read` must not allocate more than it returns, as a mapping's does not.
    """

    stack: list[Any]
    read: Callable[[int], bytes]

    def __init__(self, stream: Any) -> None:
        super().__init__(stream, encoding="utf-8", errors="replace")
        self._weights: dict[int, tuple[int, Any]] = {}  # with the tuple, which keeps its id taken
        dispatch: dict[int, Any] = {**self.dispatch, pickle.BYTEARRAY8[0]: _load_bytearray}
        for code in (pickle.TUPLE, pickle.TUPLE1, pickle.TUPLE2, pickle.TUPLE3):
            dispatch[code[0]] = _weighed(dispatch[code[0]])
        vars(self)["dispatch"] = dispatch

    def weigh(self, made: tuple[Any, ...]) -> None:
        """Each level counts double, which bounds depth as well as size."""
        inner = (self._weights.get(id(item), (0,))[0] for item in made)
        weight = len(made) + 2 * sum(inner)
        if weight > _HEAVIEST_TUPLE:
            raise ValueError("its tuples nest too deep")
        self._weights[id(made)] = weight, made


def _weighed(load: Callable[[Unpickler], None]) -> Callable[[Unpickler], None]:
    def load_and_weigh(unpickler: Unpickler) -> None:
        load(unpickler)
        unpickler.weigh(unpickler.stack[-1])

    return load_and_weigh


def _load_bytearray(unpickler: Unpickler) -> None:
    (length,) = struct.unpack("<Q", unpickler.read(8))
    unpickler.stack.append(bytearray(unpickler.read(length)))
