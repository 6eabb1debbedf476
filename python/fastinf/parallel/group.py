"""The ranks of a tensor-parallel model, and the collectives that they use."""

import json
import threading
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from fastinf.errors import printable_errors
from fastinf.parallel.private_group import control_group

_FAILED = 1 << 32  # larger than any checksum; a rank that has failed sends this plus its rank


class TPGroup:
    """A tensor-parallel process group. All ranks must call the same methods in the same order.

    `TPGroup()` is this process alone, for which only `all_gather` and `fail_together` work.
    If the group's back end works only on GPUs, as NCCL does, `gpu` is this rank's GPU: `device` if
    that is one, or else the current one. Messages between the ranks' hosts then go over gloo,
    so that none waits for a GPU.
    """

    def __init__(
        self, group: "dist.ProcessGroup | None" = None, device: torch.device | None = None
    ) -> None:
        if group is not None and not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
            raise TypeError(
                f"tp_group is {group!r}, expected a process group that this process is in: launch "
                "with `torchrun --nproc-per-node N`, call torch.distributed.init_process_group(), "
                "and then pass torch.distributed.group.WORLD"
            )
        self.group = self._tensor_group = group
        self.rank, self.size = (0, 1) if group is None else (group.rank(), group.size())
        self.gpu: torch.device | None = None
        if self.size > 1 and "cpu" not in dist.get_backend_config(group):
            given = device is not None and device.type == "cuda"
            self.gpu = device if given else torch.device("cuda", torch.cuda.current_device())
        # A thread holds this for a whole model call, or two threads' collectives would interleave.
        self.turn = threading.RLock()
        self._comparisons = 0

    def __deepcopy__(self, memo: Any) -> "TPGroup":
        return self

    def __reduce__(self) -> Any:
        raise TypeError("a tensor-parallel model cannot be pickled: use fastinf.save")

    def all_reduce(self, tensor: Tensor) -> None:
        """Replaces the tensor with its sum over the ranks."""
        with self._explain_failure():
            dist.all_reduce(tensor, group=self._tensor_group)

    def all_gather_into(self, whole: Tensor, part: Tensor) -> None:
        """Fills the contiguous `whole` with every rank's `part`, one after another."""
        group: Any = self._tensor_group
        with self._explain_failure():
            # torch.distributed has renamed the function for this, and warns under the old name.
            if work := group._allgather_base(whole.view(-1), part.view(-1)):
                work.wait()

    def broadcast(self, tensor: Tensor) -> None:
        """Overwrites the tensor with rank 0's."""
        with self._explain_failure():
            dist.broadcast(tensor, group=self._group_for(tensor), group_src=0)

    def broadcast_arrays(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Returns rank 0's flat integer arrays. The other ranks give as many, which are ignored."""
        sizes = torch.from_numpy(np.array([len(array) for array in arrays], np.int64))
        self.broadcast(sizes)
        ends = sizes.numpy().cumsum()
        whole = np.empty(ends[-1], np.int64)
        if self.rank == 0:
            np.concatenate(arrays, out=whole)
        self.broadcast(torch.from_numpy(whole))
        return np.split(whole, ends[:-1]) if self.rank else list(arrays)

    def maximum(self, values: list[int]) -> list[int]:
        """Returns the elementwise maximum of the ranks' values."""
        largest = torch.tensor(values, dtype=torch.int64, device="cpu")
        with self._explain_failure():
            dist.all_reduce(largest, dist.ReduceOp.MAX, self._control)
        return largest.tolist()

    def minimum(self, values: list[int]) -> list[int]:
        """Returns the elementwise minimum of the ranks' values."""
        return [-value for value in self.maximum([-value for value in values])]

    def all_gather(self, value: Any) -> list[Any]:
        """Returns every rank's value, in rank order. The values travel as JSON."""
        if self.size == 1:
            return [value]
        own = torch.frombuffer(bytearray(json.dumps(value), "ascii"), dtype=torch.uint8)
        (longest,) = self.maximum([len(own)])
        texts = torch.zeros(self.size, longest, dtype=torch.uint8, device="cpu")
        texts[self.rank, : len(own)] = own
        with self._explain_failure():
            dist.all_reduce(texts, group=self._control)
        return [json.loads(text.numpy().tobytes().rstrip(b"\0")) for text in texts]

    @contextmanager
    def passes_on(self, group: "dist.ProcessGroup") -> Iterator[None]:
        """Sends a pass's collectives over another group of the same ranks, until the block ends."""
        with self.turn:
            self._tensor_group = group
            try:
                yield
            finally:
                self._tensor_group = self.group

    @contextmanager
    def fail_together(self) -> Iterator[None]:
        """Raises on every rank if the block raises on any, so that no rank is left waiting.

        Each step of a load or a save runs in such a block. Their errors quote names from files, so
        this also makes the messages printable.
        """
        try:
            with printable_errors():
                yield
        except Exception as error:
            self.all_gather(f"{type(error).__name__}: {error}")
            raise
        for rank, failure in enumerate(self.all_gather(None)):
            if failure is not None:
                raise RuntimeError(f"rank {rank} of {self.size} failed with {failure}")

    def expect_same(self, what: str, content: bytes) -> None:
        """Raises on every rank unless all have the same `content`. `what` names it in the error."""
        smallest, largest = self._compare(zlib.crc32(content))
        if smallest != largest:
            refusal = f", and rank {largest - _FAILED} refused its own" * (largest >= _FAILED)
            raise ValueError(
                f"the {self.size} tensor-parallel ranks have different {what}{refusal}: every rank "
                "must make the same calls, with the same arguments"
            )

    @contextmanager
    def together(self) -> Iterator[None]:
        """Holds the `turn` lock for a model call, whose first collective must be `expect_same`.

        A rank that raises before that comparison still joins it, so that the others raise too.
        Unlike `fail_together`, this adds no collective to a call that succeeds.
        """
        with self.turn:
            before = self._comparisons
            try:
                yield
            except Exception:
                if self._comparisons == before:
                    with suppress(RuntimeError):  # this rank's own error says more
                        self._compare(_FAILED + self.rank)
                raise

    def expect_close(self, what: str, values: Tensor) -> None:
        """Like `expect_same`, but allows for rounding, which can differ between devices."""
        first = values.clone(memory_format=torch.contiguous_format)
        self.broadcast(first)
        is_far = (values - first).abs().max() > 0.02 * first.abs().max()
        self.expect_same(what, bytes([bool(is_far)]))

    def share_random_state(self, device: torch.device) -> None:
        """Gives the device's default generator the state that it has on rank 0."""
        generator = torch.default_generator
        if device.type == "cuda":
            generator = torch.cuda.default_generators[device.index]
        state = generator.get_state()
        self.broadcast(state)
        generator.set_state(state)

    @cached_property
    def _control(self) -> "dist.ProcessGroup | None":
        return self.group and control_group(self.group)

    def _group_for(self, tensor: Tensor) -> "dist.ProcessGroup | None":
        return self._control if tensor.is_cpu else self.group

    def _compare(self, value: int) -> tuple[int, int]:
        """Returns the smallest and the largest of the ranks' values."""
        self._comparisons += 1
        largest, negated_smallest = self.maximum([value, -value])
        return -negated_smallest, largest

    @contextmanager
    def _explain_failure(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise RuntimeError(
                f"rank {self.rank} of {self.size} could not reach the others. One has died, or has "
                f"not made this call within the process group's timeout: {error}"
            ) from error
