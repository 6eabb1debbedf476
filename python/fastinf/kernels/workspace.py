"""The memory of a pass's activations, which passes that never run at the same time can share."""

import math
from collections.abc import Hashable
from weakref import WeakSet

import torch
from torch import Tensor


class Workspace:
    """Buffers by name. All requests for one name and dtype start at the same address.

    A workspace takes its buffers from `shared` while that has room, and otherwise allocates them.
    `nbytes` counts only what it has allocated itself, which stays within `max_bytes`.
    """

    def __init__(
        self,
        device: torch.device,
        shared: "Workspace | None" = None,
        *,
        zeroed: bool = False,
        max_bytes: int | None = None,
    ) -> None:
        self._device, self._shared, self._max_bytes = device, shared, max_bytes
        self._allocate = torch.zeros if zeroed else torch.empty
        self._blocks: dict[Hashable, Tensor] = {}
        self._views: dict[Hashable, Tensor] = {}
        # Those of its blocks, and of outgrown ones that recordings keep.
        self._storages: WeakSet[torch.UntypedStorage] = WeakSet()

    @property
    def nbytes(self) -> int:
        return sum(storage.nbytes() for storage in self._storages)

    def __call__(self, name: Hashable, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Returns a contiguous buffer, and the very same one for the same arguments."""
        if (view := self._views.get((name, shape, dtype))) is None:
            size = math.prod(shape)
            block = self._shared._block(name, size, dtype) if self._shared else None
            block = self._block(name, size, dtype) if block is None else block
            assert block is not None
            view = self._views[name, shape, dtype] = block[:size].view(shape)
        return view

    def _block(self, name: Hashable, size: int, dtype: torch.dtype) -> Tensor | None:
        """Returns at least `size` elements, or None if they would exceed `max_bytes`."""
        block = self._blocks.get((name, dtype))
        if block is None or len(block) < size:
            # Recordings keep an outgrown block, so growth is geometric.
            size = size if block is None else max(size, 2 * len(block))
            if self._max_bytes and self.nbytes + size * dtype.itemsize > self._max_bytes:
                return None
            with torch.inference_mode(False):  # a later pass may run outside it
                block = self._allocate(size, dtype=dtype, device=self._device)
            self._blocks[name, dtype] = block
            self._storages.add(block.untyped_storage())
        return block
