"""The residual stream of a float16 model that has some output projections in float32.

T5's sums outgrow float16, so transformers keeps its MLPs' last matrices in float32, and with them
the stream. A kernel has one dtype, so torch converts between the two, which splits a recording.
"""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from fastinf.kernels.operands import Norm
from fastinf.model.layers.context import Buffers, ForwardContext


@dataclass
class Float32ResidualContext(ForwardContext):
    """For pre-norm sublayers with RMS norms. `hidden` holds the embeddings, then normed states."""

    _stream: Tensor | None = None  # from the first output on

    @property
    def residual_stream(self) -> Tensor:
        return self.hidden if self._stream is None else self._stream

    def prologue(self, norm: Norm | None) -> Norm | None:
        if self._stream is None or norm is None:
            return norm
        hidden, weight = self.hidden, norm.weight
        assert weight is not None
        normed = self._float32("normed", hidden.size(1))
        self.kernels.norm(normed, self._stream, norm._replace(weight=None))
        self.kernels.call(lambda: hidden.copy_(normed).mul_(weight))
        return None

    def add_outputs(self) -> None:
        width = self.hidden.size(1)
        if self._stream is None:
            self._stream = self._widened("stream", self.hidden)
        for _, x, linear in self._outputs:
            if isinstance(linear.weight, Tensor) and linear.weight.dtype == x.dtype:
                update = self.buffer("update", width)
            else:  # float32, or codes, which suit any dtype
                x, update = self._widened("input", x), self._float32("update", width)
            self.linear(update, x, linear if self.is_first_rank else linear._replace(bias=None))
            self.all_reduce(update)
            self.kernels.call(partial(self._stream.add_, update))
        self._outputs.clear()

    def keep_tokens(self, indices: Tensor, buffer: Buffers) -> None:
        super().keep_tokens(indices, buffer)
        if (stream := self._stream) is not None:
            self._stream = self._float32("stream", stream.size(1))
            self.kernels.embed(self._stream, stream, indices)

    def _float32(self, name: str, width: int) -> Tensor:
        return self.buffer(f"float32 {name}", 2 * width).view(torch.float32)

    def _widened(self, name: str, x: Tensor) -> Tensor:
        wide = self._float32(name, x.size(1))
        self.kernels.call(partial(wide.copy_, x))
        return wide
