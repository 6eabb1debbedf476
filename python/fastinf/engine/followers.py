"""How rank 0 of a tensor-parallel engine tells the other ranks what to do.

Messages go between the hosts. Only tokens that rank 0 has not read yet go between the devices.
"""

import time
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastinf.engine.pass_input import PassInput
from fastinf.parallel.group import TPGroup

_NO_PASS = PassInput()


class Command(IntEnum):
    RUN = 0  # its one value is whether the pass repeats
    COPY = 1  # its values are each source page and its target
    PING = 2
    STOP = 3


class Message(NamedTuple):
    command: Command
    values: Sequence[int] = ()
    inputs: PassInput = _NO_PASS
    device_ids: Tensor | None = None  # the first ids of the pass


class Followers:
    """The other ranks, as rank 0 sees them. After a `failure`, every `send` raises it again."""

    def __init__(self, tp_group: TPGroup) -> None:
        self._tp_group = tp_group
        self.last_message = time.monotonic()
        self.failure: BaseException | None = None

    def send(self, message: Message) -> None:
        if self.failure:
            raise self.failure
        command, values, inputs, device_ids = message
        header = np.array([command, 0 if device_ids is None else len(device_ids), *values])
        self.last_message = time.monotonic()
        try:
            self._tp_group.broadcast_arrays([header, *inputs])
            if device_ids is not None:
                self._tp_group.broadcast(device_ids)
        except RuntimeError as error:
            self.failure = error
            raise


def receive(tp_group: TPGroup, device: torch.device) -> Message:
    """Waits for rank 0's next message."""
    header, *arrays = tp_group.broadcast_arrays([_NO_PASS.ids, *_NO_PASS])
    command, count, *values = header.tolist()
    device_ids = None
    if count:
        device_ids = torch.empty(count, dtype=torch.int64, device=device)
        tp_group.broadcast(device_ids)
    return Message(Command(command), values, PassInput(*arrays), device_ids)
